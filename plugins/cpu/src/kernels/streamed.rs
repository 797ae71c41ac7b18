//! Stores that pass the cache, and so spare memory the read of each line that they overwrite.

use super::array::{LINE_BYTES, read};
use super::kernel::{InstructionSet, Kernel};
use crate::memory;

/// Fewer bytes than this are not worth aligning, or streaming.
pub const SHORTEST_STREAMED: u64 = 1024;

/// Copies `(destination, source, bytes)`, at least a line. The caller fences.
pub struct StreamedCopy;

impl Kernel for StreamedCopy {
    type Job = (u64, u64, u64);

    #[inline(always)]
    unsafe fn run<S: InstructionSet>(&(destination, source, bytes): &Self::Job) {
        let line = LINE_BYTES as u64;
        let mut done = destination.wrapping_neg() % line;
        // SAFETY: the parts lie in both ranges, and the lines are aligned in the destination.
        unsafe {
            memory::copy(destination, source, done);
            while done + line <= bytes {
                S::stream(destination + done, read(source + done, 0));
                done += line;
            }
            memory::copy(destination + done, source + done, bytes - done);
        }
    }
}

/// Orders streamed stores before later ones, which on x86-64 a release store alone does not.
#[inline]
pub fn fence_streamed_stores() {
    // SAFETY: every x86-64 processor has SSE.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
