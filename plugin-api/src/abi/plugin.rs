use std::ffi::c_char;

use abi_stable::StableAbi;

use super::{DeviceTable, NetTable};

/// The highest level of the ABI that this interface describes.
pub const ABI_LEVEL: u32 = 1;

/// The outcome of a call. A code that the caller does not know is a failure.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
#[must_use]
pub struct Status(pub i32);

/// The call did its work.
pub const STATUS_OK: Status = Status(0);
/// Nothing is wrong, but the work is not done yet. Call again.
pub const STATUS_WOULD_BLOCK: Status = Status(1);
/// An argument or option is wrong.
pub const STATUS_INVALID: Status = Status(2);
/// The plugin does not do this.
pub const STATUS_UNSUPPORTED: Status = Status(3);
/// The driver, library or hardware is absent.
pub const STATUS_UNAVAILABLE: Status = Status(4);
/// The other end closed the connection, or cannot be reached.
pub const STATUS_PEER_LOST: Status = Status(5);
/// The operating system or the device's runtime reported an error.
pub const STATUS_FAILED: Status = Status(6);
/// The plugin found a fault in itself.
pub const STATUS_INTERNAL: Status = Status(7);

/// Something the user should see even when all goes on.
pub const LOG_WARN: u32 = 1;
/// A choice made at start-up.
pub const LOG_INFO: u32 = 2;
/// Detail for a developer.
pub const LOG_TRACE: u32 = 3;

/// One option of a plugin, as the user set it.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Setting {
    /// The name, in lower case.
    pub name: *const c_char,
    /// The value, as text.
    pub value: *const c_char,
}

/// What the core offers a plugin. The settings are valid only during the call that gets them.
///
/// Besides the user's options, every net plugin gets these, and ignores names that it does not know:
///
/// - `interfaces`: the IP interfaces that the user allows, best first, as
///   `NAME=ADDRESS,NAME=ADDRESS`.
/// - `port_range`, if the user set one: the ports to listen on, as `FIRST-LAST`.
/// - `patience`: the seconds for which a connection may be cut before it counts as lost.
/// - `stop_patience`: the seconds for which a peer's process may be stopped while its host answers.
/// - `relay`, between hosts: where a TCP dial with no path may go, for the crate `anyccl-socket`.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct HostTable {
    /// Writes one line to the log, from any thread. Valid for the life of the process.
    pub log: unsafe extern "C" fn(level: u32, message: *const c_char),
    /// This plugin's options.
    pub settings: *const Setting,
    /// How many `settings` there are.
    pub setting_count: usize,
}

/// What a plugin file provides.
///
/// `libanyccl_NAME.so` exports `const AnycclPlugin *anyccl_plugin_NAME(uint32_t level)`, with any
/// `-` in the symbol written as `_`. It gets the core's highest level, and returns static tables of
/// the highest level that both know, or null if there is none. It must not touch any hardware.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct Plugin {
    /// The level of these tables.
    pub level: u32,
    /// The plugin's own version, for people.
    pub version: *const c_char,
    /// Why this thread's last failed call failed. Valid until the thread next calls the plugin.
    pub last_error: unsafe extern "C" fn() -> *const c_char,
    /// Null unless this is a device plugin.
    pub device: *const DeviceTable,
    /// Null unless this is a net plugin.
    pub net: *const NetTable,
}

// SAFETY: the pointers lead to static tables and text that never change.
unsafe impl Sync for Plugin {}
