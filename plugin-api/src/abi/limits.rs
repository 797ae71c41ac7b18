use std::ffi::{CStr, c_void};

use super::{DataType, Extension, Status};

/// The extension `limits`, version 1: what a device lacks of level 1. The core works round it.
#[repr(C)]
#[derive(Debug)]
pub struct LimitTable {
    /// The size of this table.
    pub bytes: usize,
    /// Describes an open device. The answer never changes.
    pub describe: unsafe extern "C" fn(context: *mut c_void, limits: *mut DeviceLimits) -> Status,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for LimitTable {
    const NAME: &'static CStr = c"limits";
    const VERSION: u32 = 1;
}

/// What a device lacks. All zeros mean nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceLimits {
    /// The bit `1 << t` is set for each float `DataType` `t` that `reduce` refuses with
    /// `STATUS_UNSUPPORTED`. The core has the processor do those reductions. It must be zero with
    /// `DEVICE_IS_HOST` or a `FusedTable`.
    pub lacking_types: u64,
    /// `LIMIT_*` bits.
    pub flags: u32,
    /// How many streams can have unfinished work at once, each going on whatever the others wait
    /// for. The core keeps each group of calls within it. It is two or more, or zero for no limit.
    pub waiting_streams: u32,
}

/// `map_host` refuses with `STATUS_UNSUPPORTED`. The core takes all host memory from `alloc`, and
/// uses no transport that maps its links. Its threads read that memory until the process is gone, so
/// no exit handler may unmap it.
pub const LIMIT_NO_MAPPING: u32 = 1;

impl DeviceLimits {
    /// Whether `reduce` takes this type.
    #[inline]
    pub const fn reduces(&self, data_type: DataType) -> bool {
        self.lacking_types >> data_type as u32 & 1 == 0
    }

    /// Whether `map_host` works.
    pub const fn maps_host(&self) -> bool {
        self.flags & LIMIT_NO_MAPPING == 0
    }
}
