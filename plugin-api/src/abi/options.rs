use std::ffi::{CStr, c_char};

use super::Extension;

/// The extension `options`, version 1: what users can set for a plugin, and when anyccl picks it.
///
/// anyccl puts the options in the schema of the settings file, warns of options that are not among
/// them, and fills them in from NCCL's variables. A plugin without this table gets whatever options
/// the user gives it, unchecked, and has no alias and no role. All text is static and in UTF-8.
#[repr(C)]
#[derive(Debug)]
pub struct OptionTable {
    /// The size of this table.
    pub bytes: usize,
    /// The options, but for those that `HostTable` gives every net plugin. May be null if empty.
    pub options: *const OptionEntry,
    /// How many `options` there are.
    pub option_count: usize,
    /// Other names by which `NCCL_NET` selects this net plugin, separated by commas. May be null.
    pub aliases: *const c_char,
    /// `ROLE_*` bits. anyccl ignores those that it does not know.
    pub roles: u32,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for OptionTable {
    const NAME: &'static CStr = c"options";
    const VERSION: u32 = 1;
}

/// One option that a plugin reads from `HostTable::settings`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct OptionEntry {
    /// Its name, of lower-case letters, digits and `_`.
    pub name: *const c_char,
    /// An `OPTION_*` kind. One that anyccl does not know counts as text.
    pub kind: u32,
    /// What it does, and what happens if it is unset, on one line.
    pub description: *const c_char,
    /// The values of an `OPTION_CHOICE`, separated by commas. Null for the other kinds.
    pub choices: *const c_char,
    /// The variable `NCCL_*` that gives its value if the user has not set the option. May be null.
    pub variable: *const c_char,
}

/// Any text.
pub const OPTION_TEXT: u32 = 0;
/// A whole number. `open` must refuse other text with `STATUS_INVALID`. A value from `variable` is
/// read as NCCL reads numbers, and arrives in decimal.
pub const OPTION_INTEGER: u32 = 1;
/// One of `choices`, which arrives spelt as it is declared. `open` must refuse other text with
/// `STATUS_INVALID`.
pub const OPTION_CHOICE: u32 = 2;
/// Items separated by commas. In the settings file it may be an array.
pub const OPTION_LIST: u32 = 3;
/// A file or folder, which arrives as an absolute path.
pub const OPTION_PATH: u32 = 4;
/// A library's name or path. A path from a settings file arrives absolute.
pub const OPTION_LIBRARY: u32 = 5;

/// This device plugin serves ranks that use no GPU runtime. Its device has `DEVICE_IS_HOST`.
pub const ROLE_DEFAULT_DEVICE: u32 = 1;
/// This net plugin uses RDMA hardware. `NCCL_IB_DISABLE` rules it out.
pub const ROLE_RDMA: u32 = 2;
/// This net plugin works between any hosts, but slowly. Hosts with RDMA hardware get a warning when
/// they fall back to it.
pub const ROLE_LAST_RESORT: u32 = 4;
/// This net plugin runs NCCL's network plugins, so `NCCL_NET` selects it by any unknown name.
pub const ROLE_NCCL_ADAPTER: u32 = 8;
