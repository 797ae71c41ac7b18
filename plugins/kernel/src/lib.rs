//! What the GPU plugins share: the kernel source in `device/`, and the packing of its arguments.
//!
//! The source has three entries. [`REDUCE`] runs one reduction or copy on a whole grid, and takes
//! [`ReduceArguments`]. [`EXECUTE`] is the fused executor, and takes the arguments of a
//! [`Program`]. [`SERVE`] is a one-sided call. A plugin compiles `device/kernel.h` with the few
//! primitives that its first comment lists.

mod arrays;
pub mod layout;
mod program;
mod recipe;

use std::ffi::CStr;

use anyccl_plugin_api::abi::{FEATURE_HOLDS, FEATURE_OPEN_PLACES, FEATURE_WEIGHTS};
pub use layout::ReduceArguments;
pub use program::Program;

/// The name of the kernel that runs one reduction.
pub const REDUCE: &CStr = c"anyccl_reduce";

/// The name of the kernel that runs a submission.
pub const EXECUTE: &CStr = c"anyccl_execute";

/// The name of the kernel that serves a mailbox.
pub const SERVE: &CStr = c"anyccl_serve";

/// The name and text of each file in `device/`, for a plugin that compiles them at run time.
pub const HEADERS: [(&str, &str); 9] = [
    ("average.h", include_str!("../device/average.h")),
    ("bytes.h", include_str!("../device/bytes.h")),
    ("execute.h", include_str!("../device/execute.h")),
    ("kernel.h", include_str!("../device/kernel.h")),
    ("layout.h", include_str!("../device/layout.h")),
    ("number.h", include_str!("../device/number.h")),
    ("plain.h", include_str!("../device/plain.h")),
    ("reduce.h", include_str!("../device/reduce.h")),
    ("serve.h", include_str!("../device/serve.h")),
];

/// The size of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// The number of blocks.
    pub blocks: u32,
    /// The number of threads in each.
    pub threads: u32,
}

/// The `FEATURE_*` bits that the kernels bring.
pub const FEATURES: u64 = FEATURE_WEIGHTS | FEATURE_OPEN_PLACES | FEATURE_HOLDS;
