//! Memory. HIP promises that its ordinary kind is coherent only between kernels, so all that
//! anyccl allocates for a running kernel to share is of the fine-grained kind.

use std::ffi::{c_char, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;

use anyccl_gpu::{Exported, Extent, Memory, call};
use anyccl_plugin_api::abi::{MemoryKind, Stream};
use anyccl_plugin_api::{Error, Result};

use crate::api::*;
use crate::context::{Entered, raw_stream};

impl Memory for Entered<'_> {
    fn alloc(&self, kind: MemoryKind, bytes: usize) -> Result<u64> {
        if kind == MemoryKind::Device {
            return self.alloc_on_device(bytes, hipDeviceMallocDefault);
        }
        // Without the last, HIP_HOST_COHERENT would decide.
        let flags = hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent;
        // SAFETY: the pointer is writable.
        address(|out| unsafe { call!(self.hipHostMalloc(out, bytes, flags)) })
    }

    fn alloc_shared(&self, bytes: usize) -> Result<u64> {
        // Fine-grained, and kept out of the caches that a peer's accesses pass by.
        self.alloc_on_device(bytes, hipDeviceMallocUncached)
    }

    unsafe fn free(&self, kind: MemoryKind, address: u64) -> Result<()> {
        // SAFETY: `alloc` gave this address for this kind, and no work uses it any more.
        unsafe {
            match kind {
                MemoryKind::Device => call!(self.hipFree(address as _)),
                MemoryKind::Host => call!(self.hipHostFree(address as _)),
            }
        }
    }

    unsafe fn register(&self, host: *mut c_void, bytes: usize) -> Result<()> {
        // It is fine-grained unless a flag asks otherwise.
        let flags = hipHostRegisterPortable | hipHostRegisterMapped;
        // SAFETY: the range stays mapped until `unregister`.
        unsafe { call!(self.hipHostRegister(host, bytes, flags)) }
    }

    unsafe fn registered_address(&self, host: *mut c_void) -> Result<u64> {
        // SAFETY: the pointer is writable.
        address(|out| unsafe { call!(self.hipHostGetDevicePointer(out, host, 0)) })
    }

    unsafe fn unregister(&self, host: *mut c_void) -> Result<()> {
        // SAFETY: `register` pinned this pointer, and no work uses the memory any more.
        unsafe { call!(self.hipHostUnregister(host)) }
    }

    fn kernel_address(&self, address: u64) -> Result<Option<u64>> {
        let address = self
            .describe(address)
            .map(|found| found.devicePointer as u64);
        Ok(address.filter(|&address| address != 0))
    }

    unsafe fn copy(&self, stream: Stream, to: u64, from: u64, bytes: usize) -> Result<()> {
        let to = to as _;
        let from = from as _;
        let stream = raw_stream(stream);
        // SAFETY: the stream is live, and both ranges stay valid until the copy has run.
        unsafe { call!(self.hipMemcpyAsync(to, from, bytes, hipMemcpyDefault, stream)) }
    }

    fn extent(&self, pointer: u64) -> Result<Option<Extent>> {
        let is_own = |found: hipPointerAttribute_t| {
            (found.r#type, found.isManaged, found.device)
                == (hipMemoryTypeDevice, 0, self.agent.ordinal)
        };
        if !self.describe(pointer).is_some_and(is_own) {
            return Ok(None);
        }
        let (mut id, mut bytes, pointer) = (0u64, 0, pointer as _);
        let out = (&raw mut id).cast();
        // SAFETY: the pointers are writable, and an id has at most 64 bits.
        let start = address(|start| unsafe {
            call!(self.hipPointerGetAttribute(out, HIP_POINTER_ATTRIBUTE_BUFFER_ID, pointer))?;
            call!(self.hipMemGetAddressRange(start, &mut bytes, pointer))
        })?;
        let bytes = bytes as u64;
        Ok(Some(Extent { id, start, bytes }))
    }

    fn export(&self, address: u64) -> Result<Exported> {
        let mut handle = hipIpcMemHandle_t { reserved: [0; _] };
        // SAFETY: the pointer is writable, and the runtime checks the address.
        let named = unsafe { call!(self.hipIpcGetMemHandle(&mut handle, address as _)) };
        named.map_err(|error| {
            Error::failed(format!(
                "{error}; newer kernel drivers need HSA_ENABLE_IPC_MODE_LEGACY=0, and GPUs on PCIe \
                 may need HSA_FORCE_FINE_GRAIN_PCIE=1"
            ))
        })?;
        Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
    }

    fn import(&self, exported: &Exported) -> Result<u64> {
        let reserved = exported.map(|byte| c_char::from_ne_bytes([byte]));
        let handle = hipIpcMemHandle_t { reserved };
        let flags = hipIpcMemLazyEnablePeerAccess;
        // SAFETY: the pointer is writable, and the runtime checks the handle.
        address(|out| unsafe { call!(self.hipIpcOpenMemHandle(out, handle, flags)) })
    }

    unsafe fn close(&self, address: u64) -> Result<()> {
        // SAFETY: `import` gave this address, and no work uses it any more.
        unsafe { call!(self.hipIpcCloseMemHandle(address as _)) }
    }

    fn dma_buf(&self, address: u64, bytes: usize) -> Result<(OwnedFd, u64)> {
        let (mut descriptor, mut offset) = (-1, 0);
        // HIP has no call of its own for this before release 7.
        let export = self.functions.hsa_amd_portable_export_dmabuf;
        // SAFETY: the pointers are writable, and the runtime checks the range.
        match unsafe { export(address as _, bytes, &mut descriptor, &mut offset) } {
            // SAFETY: the descriptor is new, and ours to close.
            HSA_STATUS_SUCCESS => Ok((unsafe { OwnedFd::from_raw_fd(descriptor) }, offset)),
            status => Err(Error::failed(format!(
                "hsa_amd_portable_export_dmabuf failed (HSA status {status:#x})"
            ))),
        }
    }
}

impl Entered<'_> {
    /// `None` for memory that the runtime does not know.
    fn describe(&self, address: u64) -> Option<hipPointerAttribute_t> {
        // SAFETY: zeros are valid for every field, and the runtime takes any address.
        let found = unsafe {
            let mut found: hipPointerAttribute_t = std::mem::zeroed();
            call!(self.hipPointerGetAttributes(&mut found, address as _)).map(|()| found)
        };
        // Early releases of ROCm 6 fail on such memory.
        found
            .ok()
            .filter(|found| found.r#type != hipMemoryTypeUnregistered)
    }

    fn alloc_on_device(&self, bytes: usize, flags: c_uint) -> Result<u64> {
        // SAFETY: the pointer is writable.
        address(|out| unsafe { call!(self.hipExtMallocWithFlags(out, bytes, flags)) })
    }
}

/// The address that `fill` stores.
fn address(fill: impl FnOnce(&mut *mut c_void) -> Result<()>) -> Result<u64> {
    let mut pointer = null_mut();
    fill(&mut pointer)?;
    match pointer.expose_provenance() as u64 {
        0 => Err(Error::failed("the HIP runtime gave a null address")),
        address => Ok(address),
    }
}
