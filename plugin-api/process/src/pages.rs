//! Host memory that no GPU runtime owns.

use std::io;
use std::ptr::null_mut;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// Whole pages of zeros, which stay mapped until this is dropped.
pub struct Pages {
    address: u64,
    bytes: u64,
}

impl Pages {
    /// Maps at least `bytes`. They are shared, or a write after a fork could move a page away from
    /// the device that pinned it.
    pub fn new(bytes: u64) -> io::Result<Self> {
        Self::map(bytes, MapFlags::SHARED)
    }

    /// Like `new`, but a forked child gets a copy.
    pub fn private(bytes: u64) -> io::Result<Self> {
        Self::map(bytes, MapFlags::PRIVATE)
    }

    fn map(bytes: u64, flags: MapFlags) -> io::Result<Self> {
        let length = (bytes as usize).next_multiple_of(rustix::param::page_size());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no other mapping is touched.
        let start = unsafe { mmap_anonymous(null_mut(), length, access, flags) }?;
        Ok(Self {
            address: start.expose_provenance() as u64,
            bytes: length as u64,
        })
    }

    /// Their address and their length.
    pub fn extent(&self) -> (u64, u64) {
        (self.address, self.bytes)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `new` made this mapping, and only its owner knew the address.
        let _ = unsafe { munmap(self.address as *mut _, self.bytes as usize) };
    }
}
