//! Host memory that no GPU runtime owns.

use std::io;
use std::ptr::{NonNull, null_mut};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

const HUGE_PAGE: usize = 2 << 20;

/// Whole pages of zeros, which stay mapped until this is dropped.
pub struct Pages {
    mapping: usize,
    /// What the mapping has beyond `bytes`, so that they can start at a huge page.
    slack: usize,
    bytes: usize,
}

impl Pages {
    /// Maps at least `bytes` for a device to pin. No write after a fork moves one of the pages away
    /// from that device.
    pub fn new(bytes: u64) -> io::Result<Self> {
        // Huge pages are quicker to make and to pin, but Linux seldom has them for shared memory.
        if bytes >= HUGE_PAGE as u64 {
            let pages = Self::map(bytes, HUGE_PAGE, MapFlags::PRIVATE)?;
            let (start, bytes) = pages.extent();
            // SAFETY: the range is this mapping's, and neither advice changes what this process sees.
            let advise = |advice| unsafe { madvise(start as *mut _, bytes as usize, advice) };
            if advise(Advice::LinuxWipeOnFork).is_ok() && advise(Advice::LinuxHugepage).is_ok() {
                return Ok(pages);
            }
        }
        Self::map(bytes, 0, MapFlags::SHARED)
    }

    /// Maps at least `bytes`, of which a forked child gets a copy.
    pub fn private(bytes: u64) -> io::Result<Self> {
        Self::map(bytes, 0, MapFlags::PRIVATE)
    }

    fn map(bytes: u64, slack: usize, flags: MapFlags) -> io::Result<Self> {
        let bytes = (bytes as usize).next_multiple_of(rustix::param::page_size());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no other mapping is touched.
        let start = unsafe { mmap_anonymous(null_mut(), bytes + slack, access, flags) }?;
        Ok(Self {
            mapping: start.expose_provenance(),
            slack,
            bytes,
        })
    }

    /// Their address and their length.
    pub fn extent(&self) -> (u64, u64) {
        let start = self.mapping.next_multiple_of(self.slack.max(1));
        (start as u64, self.bytes as u64)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `map` made this mapping, and only its owner knew the address.
        let _ = unsafe { munmap(self.mapping as *mut _, self.bytes + self.slack) };
    }
}

/// Gives the whole pages within `memory` back to the system. They stay mapped, and may then read as
/// zeros.
///
/// # Safety
///
/// The caller must own the memory and have no use for its contents. No device may have pinned it.
pub unsafe fn discard(memory: NonNull<[u8]>) {
    let page = rustix::param::page_size();
    let start = memory.cast::<u8>().as_ptr();
    let skipped = start.addr().next_multiple_of(page) - start.addr();
    let bytes = memory.len().saturating_sub(skipped) / page * page;
    if bytes > 0 {
        // SAFETY: the range lies within `memory`. A refusal, as of locked pages, changes nothing.
        let _ = unsafe { madvise(start.add(skipped).cast(), bytes, Advice::LinuxDontNeed) };
    }
}

/// Keeps Linux from filling the gaps that [`discard`] leaves in `memory`, to make huge pages. It must
/// start at a page.
pub fn forbid_huge_pages(memory: NonNull<[u8]>) {
    // SAFETY: this advice changes no byte, and the kernel refuses a range that is not mapped.
    let _ = unsafe {
        madvise(
            memory.as_ptr().cast(),
            memory.len(),
            Advice::LinuxNoHugepage,
        )
    };
}
