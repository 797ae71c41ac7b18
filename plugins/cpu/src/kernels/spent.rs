//! Takes the cache lines of a spent source from the core that wrote them, where that pays.
//!
//! A line that has only been read stays in the caches of both cores. On AMD's Zen 4, the writer's
//! next store to such a line is slow, most of all between dies. A prefetch for writing does not
//! cure that, but a store does.

use std::sync::LazyLock;

use anyccl_plugin_api::abi::{OPERAND_SPENT, Span};

use super::array::LINE_BYTES;
use crate::memory;

/// Fewer bytes than this gain nothing.
const SHORTEST_TAKEN: u64 = 1024;
/// A part of a copy that is still in the first-level cache when it is done.
const PART_BYTES: u64 = 8 << 10;

/// Whether to take the lines of those sources, each of so many bytes, that are spent.
#[inline(always)]
pub fn is_worth_taking(sources: &[Span], bytes: u64) -> bool {
    // A virtual machine takes microseconds to answer.
    static IS_AMD: LazyLock<bool> = LazyLock::new(is_amd);
    bytes >= SHORTEST_TAKEN && sources.iter().any(is_spent) && *IS_AMD
}

/// Overwrites a byte in each line of a part of a source, if that is spent.
///
/// # Safety
///
/// The part must lie in the source, and have been read.
#[inline(always)]
pub unsafe fn take(source: &Span, offset: u64, bytes: u64) {
    if is_spent(source) {
        for line in 0..bytes.div_ceil(LINE_BYTES as u64) {
            let address = source.address + offset + line * LINE_BYTES as u64;
            // SAFETY: the byte lies in the source and has been read, and a spent source may be
            // overwritten.
            unsafe { (address as *mut u8).write_volatile(0) };
        }
    }
}

/// Copies a source and takes its lines. In parts, since `memcpy` beats a loop that does both.
///
/// # Safety
///
/// The ranges must be valid, and not overlap.
pub unsafe fn copy(destination: u64, source: &Span, bytes: u64) {
    for done in (0..bytes).step_by(PART_BYTES as usize) {
        let part = PART_BYTES.min(bytes - done);
        // SAFETY: the part lies in both ranges.
        unsafe {
            memory::copy(destination + done, source.address + done, part);
            take(source, done, part);
        }
    }
}

#[inline(always)]
fn is_spent(source: &Span) -> bool {
    source.flags & OPERAND_SPENT != 0
}

#[cfg(target_arch = "x86_64")]
fn is_amd() -> bool {
    let leaf = std::arch::x86_64::__cpuid(0);
    let vendor = [leaf.ebx, leaf.edx, leaf.ecx].map(u32::to_le_bytes);
    vendor.as_flattened() == b"AuthenticAMD"
}

#[cfg(not(target_arch = "x86_64"))]
fn is_amd() -> bool {
    false
}
