use std::ffi::{CStr, c_void};

use super::{Extension, IpcHandle, Status};

/// The link's chunk need not pass through its ring. Only given with `RegistrationTable`, only for a
/// chunk above `INLINE_BYTES`, and for a destination only in an eager, unprepared launch.
///
/// - **A destination** is not written. `address` and `stride` say where the consumer finds the same
///   bytes once the step has run, and the producer stores that address in the slot's `lent` before
///   it publishes. Such destinations are their step's last operands. The launch does not end until
///   the consumer has freed these chunks, or the core has set `abort`.
/// - **A source** lies at the slot's `lent`, unless that is zero. The consumer does not write there.
///   The address may be exactly that of a destination.
///
/// On a link with `END_HAS_ANNEX`, a source has this flag whether or not its chunk is lent, and the
/// executor tells its other end which chunks are, in any way. An abort ends its loans. The consumer
/// then treats a chunk that it has not wholly read as that of a poisoned link, and has stopped reading
/// before the producer's launch ends. On other links, the core clears `lent`, and sees to an abort.
pub const OPERAND_LENT: u32 = 16;

/// A running kernel shares the memory with other devices and with NICs as it does memory from
/// `IpcTable::share`. Without this, only kernels of its own device use it directly.
pub const MEMORY_IS_COHERENT: u32 = 1;

/// What a runtime knows of a range of the application's memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryProperties {
    /// The same for as long as the allocation lives, and another for a later one at its address.
    pub allocation: u64,
    /// `MEMORY_*` bits. The core ignores those that it does not know.
    pub flags: u32,
}

/// The extension `registration`, version 1: calls use the application's registered buffers in place
/// of a link's ring. It promises that the fused executor keeps the contracts of `OPERAND_LENT` and
/// `FEATURE_HOLDS`. Neither function waits for the device, or leaves anything to release.
#[repr(C)]
#[derive(Debug)]
pub struct RegistrationTable {
    /// The size of this table.
    pub bytes: usize,
    /// Describes a range that is not empty. It fails unless that lies within one allocation in this
    /// device's own memory.
    pub identify: unsafe extern "C" fn(
        context: *mut c_void,
        address: u64,
        bytes: u64,
        properties: *mut MemoryProperties,
    ) -> Status,
    /// Names the allocation that holds an identified address, for `IpcTable::attach` in another
    /// process. The address lies `offset` bytes into what that gives. Success also means that a
    /// device of this process can read it, once that has attached any memory of this one.
    pub export_memory: unsafe extern "C" fn(
        context: *mut c_void,
        address: u64,
        handle: *mut IpcHandle,
        offset: *mut u64,
    ) -> Status,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for RegistrationTable {
    const NAME: &'static CStr = c"registration";
    const VERSION: u32 = 1;
}

/// The extension `regions`, version 1: the application's registered buffers may be a connection's
/// regions.
///
/// It promises that a region can be registered and deregistered while the connection has operations
/// pending in others.
#[repr(C)]
#[derive(Debug)]
pub struct RegionTable {
    /// The size of this table.
    pub bytes: usize,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for RegionTable {
    const NAME: &'static CStr = c"regions";
    const VERSION: u32 = 1;
}
