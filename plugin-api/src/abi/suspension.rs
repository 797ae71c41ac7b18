use std::ffi::{CStr, c_void};

use super::{Extension, Status, Stream, Submission};

/// The extension `relocation`, version 1: launches that find links and scratch memory again after
/// these have moved. With it, a graph outlasts the suspension of its communicator.
#[repr(C)]
#[derive(Debug)]
pub struct RelocationTable {
    /// The size of this table.
    pub bytes: usize,
    /// Like `FusedTable::launch`. Each run first reads the `Forwarding` of every relocation that
    /// applies to it. There are `count` relocations, in the order of their addresses.
    pub launch: unsafe extern "C" fn(
        context: *mut c_void,
        stream: Stream,
        submission: *const Submission,
        relocations: *const Relocation,
        count: usize,
    ) -> Status,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for RelocationTable {
    const NAME: &'static CStr = c"relocation";
    const VERSION: u32 = 1;
}

/// Memory that may move between the runs of a launch. It applies to each link end whose `control`
/// is `address`, and to each local operand whose `address` is in the range. No two ranges overlap.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    /// Where the range starts.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
    /// The address of its `Forwarding`, in device memory. A multiple of 8.
    pub forwarding: u64,
    /// The range has moved only if the `Forwarding` holds this key. Until then, that may hold anything.
    pub key: u64,
}

/// Says where memory has moved. It changes only while no launch that reads it runs.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, bytemuck::NoUninit)]
pub struct Forwarding {
    /// See `Relocation::key`.
    pub key: u64,
    /// Where the range starts now. Zero means that it is gone: the lanes that need it then take no
    /// step, and report a fault as with `END_HOLDS`, with a `wrong_link` of zero. Other lanes of the
    /// launch may do the same.
    pub address: u64,
    /// For a link end, its `payload` now.
    pub payload: u64,
}

/// The extension `vendor_suspension`, version 1: has the vendor's library give its memory back.
///
/// Both functions take what `VendorTable::join` gave. All of its ranks call them, with no work
/// enqueued, on a thread whose current device is theirs. `abort` ends their wait for a peer.
#[repr(C)]
#[derive(Debug)]
pub struct VendorSuspensionTable {
    /// The size of this table.
    pub bytes: usize,
    /// Frees what the communicator can do without until `resume`. `STATUS_UNSUPPORTED` means that
    /// the library cannot, and that nothing has changed.
    pub suspend: unsafe extern "C" fn(communicator: *mut c_void) -> Status,
    /// Undoes a `suspend` that has succeeded. Graphs that were captured before work again.
    pub resume: unsafe extern "C" fn(communicator: *mut c_void) -> Status,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for VendorSuspensionTable {
    const NAME: &'static CStr = c"vendor_suspension";
    const VERSION: u32 = 1;
}
