//! What the GPU plugins do alike. A plugin wraps its runtime's calls in a [`Context`], and exports
//! the [`GpuDevice`] of that context.

mod device;
mod gpu;
mod ipc;
mod library;
mod runtime;
mod speeds;
mod staging;

pub use anyccl_kernel::Grid;
pub use device::GpuDevice;
pub use gpu::{BLOCKS, Context, Registry, Usage, VENDOR_LIBRARY};
pub use library::{Awaited, already_loaded, text};
pub use runtime::*;
pub use speeds::Hardware;
