use std::ffi::{CStr, c_void};

use super::{Extension, HostTable, Status};

/// The extension `context`, version 1: for a runtime whose memory and streams belong to a context
/// that the application has made, and that no thread has as its current one.
#[repr(C)]
#[derive(Debug)]
pub struct ContextTable {
    /// The size of this table.
    pub bytes: usize,
    /// Like `DeviceTable::open`, within `native`: the runtime's own handle, such as a `cl_context`
    /// or a pointer to a `sycl::context`. The plugin takes its own reference, and gives
    /// `STATUS_INVALID` if the device is not in that context, or if the handle is null.
    pub open: unsafe extern "C" fn(
        host: *const HostTable,
        ordinal: u32,
        native: *mut c_void,
        context: *mut *mut c_void,
    ) -> Status,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for ContextTable {
    const NAME: &'static CStr = c"context";
    const VERSION: u32 = 1;
}
