use std::ffi::{CStr, c_void};

use super::{Extension, Status};

/// The extension `costs`, version 1: what a device's operations take, from which the planner
/// chooses algorithms and sizes chunks.
#[repr(C)]
#[derive(Debug)]
pub struct CostTable {
    /// The size of this table.
    pub bytes: usize,
    /// Describes an open device. Like devices must give like answers on every run, since a plan
    /// decides the bits of a sum. So look the numbers up, and do not measure them.
    pub describe: unsafe extern "C" fn(context: *mut c_void, costs: *mut DeviceCosts) -> Status,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for CostTable {
    const NAME: &'static CStr = c"costs";
    const VERSION: u32 = 1;
}

/// Estimates in nanoseconds, each below a second. For a zero the core takes that of a data-centre
/// GPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceCosts {
    /// From a call until an idle stream starts its work.
    pub launch_ns: u32,
    /// A `copy` or `reduce` of a few bytes, among many in a stream.
    pub work_ns: u32,
    /// A `write_flags`, or a `wait_flags` whose flags are set, among many in a stream.
    pub flags_ns: u32,
    /// A step of a few bytes in the fused executor.
    pub fused_step_ns: u32,
    /// With `DEVICE_IS_TIME_SLICED`, a switch from one process to another.
    pub switch_ns: u32,
}
