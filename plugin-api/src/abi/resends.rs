use std::ffi::{CStr, c_void};

use super::{Extension, Status};

/// The extension `resends`, version 1: a net plugin with `messages` tells how much it has had to
/// send again. The core only shows that to users.
#[repr(C)]
#[derive(Debug)]
pub struct ResendTable {
    /// The size of this table.
    pub bytes: usize,
    /// Gives the bytes that the connecting end has sent again since it was established, as far as
    /// the plugin knows. The number never falls. The core asks about once a second.
    pub resent_bytes: unsafe extern "C" fn(
        context: *mut c_void,
        connection: *mut c_void,
        bytes: *mut u64,
    ) -> Status,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for ResendTable {
    const NAME: &'static CStr = c"resends";
    const VERSION: u32 = 1;
}
