use std::ffi::{CStr, c_void};

use super::{Extension, Status, Stream, Submission};

/// The extension `prepared`, version 1: a submission that the plugin translates once, and then
/// launches for many calls with other buffers.
#[repr(C)]
#[derive(Debug)]
pub struct PreparedTable {
    /// The size of this table.
    pub bytes: usize,
    /// Translates a submission, and enqueues nothing. `buffers` has a byte for each operand: the
    /// index in `LaunchArguments::shifts` of the buffer that it lies in, or `NO_BUFFER`.
    pub prepare: unsafe extern "C" fn(
        context: *mut c_void,
        submission: *const Submission,
        buffers: *const u8,
        prepared: *mut *mut c_void,
    ) -> Status,
    /// Like `FusedTable::launch`, in a stream that is not being captured. One thread at a time uses
    /// `prepared`, and may launch it again or release it as soon as this returns.
    pub launch: unsafe extern "C" fn(
        context: *mut c_void,
        stream: Stream,
        prepared: *mut c_void,
        arguments: *const LaunchArguments,
    ) -> Status,
    /// Frees what `prepare` gave, perhaps after its context has closed. It must not call the
    /// runtime, since a graph's release may call it.
    pub release: unsafe extern "C" fn(prepared: *mut c_void),
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for PreparedTable {
    const NAME: &'static CStr = c"prepared";
    const VERSION: u32 = 1;
}

/// Marks an operand that is the same in every launch.
pub const NO_BUFFER: u8 = 2;

/// How one launch differs from the submission that was prepared.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct LaunchArguments {
    /// What is added to the addresses in each buffer, modulo 2 to the 64. Two operands then overlap
    /// only as they did in the submission.
    pub shifts: [u64; 2],
    /// The signature of every loop.
    pub signature: u32,
}
