//! What `anyccl conform` leaves out, on a real GPU: `cargo test -p anyccl-cuda -- --ignored`.

#[path = "../../../gpu/tests/checks/mod.rs"]
mod checks;
mod runtime;

use anyccl_cuda::Cuda as Gpu;
use anyccl_plugin_api::{Device, Host};

fn open() -> Gpu {
    Gpu::open(&Host::default(), 0).unwrap()
}
