use std::ffi::{CStr, c_void};

use super::{Address, Extension, Status};

/// Connections to the address take no other way, and no relay.
pub const PATH_ONLY: u32 = 1;
/// A connection leaves by none of the ports, as when it is relayed.
pub const NO_PORT: u32 = 0xffff_ffff;

/// The way that a connection takes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathProperties {
    /// The port by which it leaves this host, or `NO_PORT`.
    pub port: u32,
    /// Nanoseconds there and back, or zero if that is not known.
    pub round_trip_ns: u32,
    /// The bytes a second that it can carry, as far as its traffic shows, or zero if that is not known. The core asks
    /// about once for each MiB, to decide on compression.
    pub speed: u64,
}

/// The extension `paths`, version 1: a listener of a net plugin with `messages` can be reached at
/// every port of its host, and the core chooses for each connection.
///
/// With it the core finds out which ports reach which, measures them, and stripes over them. It also
/// takes the plugin to reach a host through the relay where no port does.
#[repr(C)]
#[derive(Debug)]
pub struct PathTable {
    /// The size of this table.
    pub bytes: usize,
    /// Gives an address that leads to the listener through `port`, with these `PATH_*` flags.
    pub address_at: unsafe extern "C" fn(
        context: *mut c_void,
        listener: *mut c_void,
        port: u32,
        flags: u32,
        address: *mut Address,
    ) -> Status,
    /// Has the connecting end move to another address of the same listener, as soon as it can and
    /// with no message lost or repeated.
    pub steer: unsafe extern "C" fn(
        context: *mut c_void,
        connection: *mut c_void,
        address: *const Address,
    ) -> Status,
    /// Describes the connecting end, once it is established.
    pub describe: unsafe extern "C" fn(
        context: *mut c_void,
        connection: *mut c_void,
        properties: *mut PathProperties,
    ) -> Status,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for PathTable {
    const NAME: &'static CStr = c"paths";
    const VERSION: u32 = 1;
}
