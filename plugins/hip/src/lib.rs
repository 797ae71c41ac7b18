//! The device plugin for AMD GPUs. It builds without ROCm, loads HIP 6 or 7 at run time, and
//! has hiprtc compile the kernels on first use. No AMD hardware has run it yet.

mod api;
mod cache;
mod capture;
mod compiler;
mod context;
mod float8;
mod kernels;
mod memory;
mod runtime;
mod stream;

anyccl_plugin_api::export_device!("hip", Hip, vendor, fused, ipc, graphs, dma_buf; addresses, bus, float8, features, one_sided, options, prepared, registration, relocation, vendor_suspension);

/// An open AMD GPU.
pub type Hip = anyccl_gpu::GpuDevice<context::Agent>;
