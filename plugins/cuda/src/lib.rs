//! The device plugin for NVIDIA GPUs, from Volta on. It needs only the driver, release 525 or
//! later, which compiles the embedded PTX on first use and caches the result.
//!
//! It works in each device's primary context, so the application's streams and memory can be used.
//! Its options are those of [`anyccl_gpu`].

mod capture;
mod context;
mod driver;
mod flags;
mod kernels;
mod memory;
mod peers;
mod program;
mod properties;
mod stream;

anyccl_plugin_api::export_device!("cuda", Cuda, vendor, fused, ipc, graphs, dma_buf; addresses, bus, features, one_sided, options, prepared, registration, relocation, vendor_suspension);

/// An open NVIDIA GPU.
pub type Cuda = anyccl_gpu::GpuDevice<context::Primary>;
