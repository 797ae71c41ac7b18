//! Device memory, and host memory that the device reaches.

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;

use anyccl_gpu::{Exported, Extent, Memory, call};
use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::{MemoryKind, Stream};
use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP,
    CU_MEMHOSTREGISTER_PORTABLE, CUipcMem_flags, CUipcMemHandle, CUmemRangeHandleType,
    CUmemorytype, CUpointer_attribute,
};

use crate::context::{Entered, raw_stream};

impl Memory for Entered<'_> {
    fn alloc(&self, kind: MemoryKind, bytes: usize) -> Result<u64> {
        if kind == MemoryKind::Device {
            return self.alloc_shared(bytes);
        }
        let mut host = null_mut();
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the pointer is writable.
        unsafe { call!(self.cuMemHostAlloc(&mut host, bytes, flags)) }?;
        // With unified addressing, which every 64-bit process has, the driver's own host memory has
        // one address.
        Ok(host.expose_provenance() as u64)
    }

    fn alloc_shared(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the pointer is writable.
        unsafe { call!(self.cuMemAlloc_v2(&mut address, bytes)) }?;
        Ok(address)
    }

    unsafe fn free(&self, kind: MemoryKind, address: u64) -> Result<()> {
        // SAFETY: `alloc` gave this address for this kind, and no work uses it any more.
        unsafe {
            match kind {
                MemoryKind::Device => call!(self.cuMemFree_v2(address)),
                MemoryKind::Host => call!(self.cuMemFreeHost(address as *mut c_void)),
            }
        }
    }

    unsafe fn register(&self, host: *mut c_void, bytes: usize) -> Result<()> {
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range stays mapped until `unregister`.
        unsafe { call!(self.cuMemHostRegister_v2(host, bytes, flags)) }
    }

    unsafe fn registered_address(&self, host: *mut c_void) -> Result<u64> {
        let mut device = 0;
        // SAFETY: the pointer is writable.
        unsafe { call!(self.cuMemHostGetDevicePointer_v2(&mut device, host, 0)) }?;
        Ok(device)
    }

    unsafe fn unregister(&self, host: *mut c_void) -> Result<()> {
        // SAFETY: `register` pinned this pointer, and no work uses the memory any more.
        unsafe { call!(self.cuMemHostUnregister(host)) }
    }

    fn kernel_address(&self, address: u64) -> Result<Option<u64>> {
        let mut attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
        let mut found = 0u64;
        let mut out = (&raw mut found).cast();
        // SAFETY: the attribute is a 64-bit address. The driver gives zero for unknown memory.
        unsafe { call!(self.cuPointerGetAttributes(1, &mut attribute, &mut out, address)) }?;
        Ok((found != 0).then_some(found))
    }

    unsafe fn copy(&self, stream: Stream, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the stream is live, and both ranges stay valid until the copy has run.
        unsafe { call!(self.cuMemcpyAsync(to, from, bytes, raw_stream(stream))) }
    }

    fn extent(&self, address: u64) -> Result<Option<Extent>> {
        use CUpointer_attribute::*;
        let mut attributes = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut found = [0u64; 6];
        let mut outs = found.each_mut().map(|out| std::ptr::from_mut(out).cast());
        let (attributes, outs) = (attributes.as_mut_ptr(), outs.as_mut_ptr());
        // SAFETY: no attribute has more than 64 bits. The driver gives zeros for unknown memory.
        unsafe { call!(self.cuPointerGetAttributes(6, attributes, outs, address)) }?;
        let [kind, is_managed, ordinal, id, start, bytes] = found;
        let is_own = kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as u64
            && is_managed == 0
            && ordinal == self.device as u64;
        Ok(is_own.then_some(Extent { id, start, bytes }))
    }

    fn export(&self, address: u64) -> Result<Exported> {
        let mut handle = CUipcMemHandle { reserved: [0; _] };
        // SAFETY: the pointer is writable, and the driver checks the address.
        unsafe { call!(self.cuIpcGetMemHandle(&mut handle, address)) }?;
        Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
    }

    fn import(&self, exported: &Exported) -> Result<u64> {
        let reserved = exported.map(|byte| c_char::from_ne_bytes([byte]));
        let handle = CUipcMemHandle { reserved };
        let mut address = 0;
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the pointer is writable, and the driver checks the handle.
        unsafe { call!(self.cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
        Ok(address)
    }

    unsafe fn close(&self, address: u64) -> Result<()> {
        // SAFETY: `import` gave this address, and no work uses it any more.
        unsafe { call!(self.cuIpcCloseMemHandle(address)) }
    }

    fn dma_buf(&self, address: u64, bytes: usize) -> Result<(OwnedFd, u64)> {
        // The driver exports whole pages of the host's size.
        let page = rustix::param::page_size();
        let offset = address % page as u64;
        let start = address - offset;
        let bytes = (offset as usize + bytes).next_multiple_of(page);
        let kind = CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        let mut descriptor: c_int = -1;
        let out = (&raw mut descriptor).cast();
        // SAFETY: this kind of handle is a new descriptor, and the driver checks the range.
        unsafe {
            call!(self.cuMemGetHandleForAddressRange(out, start, bytes, kind, 0))?;
            Ok((OwnedFd::from_raw_fd(descriptor), offset))
        }
    }
}
