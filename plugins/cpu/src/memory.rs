//! Host memory, straight from the kernel.

use std::ffi::c_void;

use anyccl_plugin_api::abi::Allocation;
use anyccl_plugin_api::{Error, Result};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

const HUGE_PAGE: usize = 2 << 20;

pub fn alloc(bytes: u64) -> Result<Allocation> {
    let address = map(bytes as usize).map_err(|error| {
        Error::failed(format!(
            "cannot allocate {bytes} bytes of host memory: {error}"
        ))
    })?;
    Ok(Allocation {
        device: address as u64,
        host: address as u64,
        bytes,
    })
}

/// # Safety
///
/// The allocation must come from `alloc`, and not be used again.
pub unsafe fn free(allocation: &Allocation) -> Result<()> {
    // SAFETY: `alloc` mapped exactly this range, and it is not used again.
    let unmapped = unsafe { munmap(allocation.host as *mut c_void, allocation.bytes as usize) };
    unmapped.map_err(|error| Error::failed(format!("cannot free {allocation:x?}: {error}")))
}

/// # Safety
///
/// The ranges must be valid, and either the same or apart.
#[inline]
pub unsafe fn copy(destination: u64, source: u64, bytes: u64) {
    if destination != source {
        let from = source as *const u8;
        let to = destination as *mut u8;
        // SAFETY: both ranges are valid, and since they are not the same they do not overlap.
        unsafe { std::ptr::copy_nonoverlapping(from, to, bytes as usize) }
    }
}

fn map(bytes: usize) -> Result<*mut c_void, Errno> {
    let page = rustix::param::page_size();
    // Only an aligned range can be huge pages, so map more and trim both ends.
    let slack = if bytes < HUGE_PAGE { 0 } else { HUGE_PAGE };
    let pages = bytes.checked_next_multiple_of(page).ok_or(Errno::NOMEM)?;
    let padded = pages.checked_add(slack).ok_or(Errno::NOMEM)?;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping disturbs nothing.
    let base = unsafe { mmap_anonymous(std::ptr::null_mut(), padded, access, MapFlags::PRIVATE) }?;
    if slack == 0 {
        return Ok(base);
    }
    let head = base.addr().next_multiple_of(HUGE_PAGE) - base.addr();
    // SAFETY: all three ranges lie in the new mapping, which nothing uses yet.
    unsafe {
        let start = base.byte_add(head);
        if head > 0 {
            munmap(base, head)?;
        }
        munmap(start.byte_add(pages), slack - head)?;
        // A kernel without huge pages refuses, and the memory serves as it is.
        let _ = madvise(start, pages, Advice::LinuxHugepage);
        Ok(start)
    }
}
