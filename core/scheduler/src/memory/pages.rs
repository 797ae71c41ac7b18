//! Host memory that no GPU runtime owns.

use std::ptr::null_mut;

use anyccl_host::{Error, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// Whole pages of zeros, which stay mapped until this is dropped.
pub(super) struct Pages {
    pub address: u64,
    pub bytes: u64,
}

impl Pages {
    pub fn new(bytes: u64) -> Result<Self> {
        let length = (bytes as usize).next_multiple_of(rustix::param::page_size());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // Shared, or a write after a fork could move a page away from the device that pinned it.
        // SAFETY: the kernel chooses the address, so no other mapping is touched.
        let mapped = unsafe { mmap_anonymous(null_mut(), length, access, MapFlags::SHARED) };
        let start = mapped.map_err(|error| Error::system("map memory", error))?;
        Ok(Self {
            address: start.expose_provenance() as u64,
            bytes: length as u64,
        })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `new` made this mapping, and its block, which was its only user, is gone.
        let _ = unsafe { munmap(self.address as *mut _, self.bytes as usize) };
    }
}
