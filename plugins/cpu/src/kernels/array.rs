//! Arrays the size of a cache line, and their loads and stores.

pub const LINE_BYTES: usize = 64;
const PREFETCH_BYTES: usize = 1024;

/// `array.map(function)`, in a form that is sure to be inlined.
#[inline(always)]
pub fn each<A: Copy, B: bytemuck::Pod, const L: usize>(
    array: [A; L],
    function: impl Fn(A) -> B,
) -> [B; L] {
    let mut result = [B::zeroed(); L];
    for index in 0..L {
        result[index] = function(array[index]);
    }
    result
}

/// Reads `L` values, from value `index` of a valid range of any alignment.
#[inline(always)]
pub unsafe fn read<T, const L: usize>(address: u64, index: usize) -> [T; L] {
    let start = (address as *const T).wrapping_add(index);
    // The processor's own prefetching stops at each page boundary. This also keeps the compiler
    // from vectorising across lines, with scatters, where it should do so within each.
    #[cfg(target_arch = "x86_64")]
    if L > 1 {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.cast::<i8>().wrapping_add(PREFETCH_BYTES)) };
    }
    #[cfg(target_arch = "aarch64")]
    if L > 1 {
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::asm!(
                "prfm pldl1keep, [{line}, #{ahead}]",
                line = in(reg) start.addr(),
                ahead = const PREFETCH_BYTES,
                options(nomem, nostack, preserves_flags),
            );
        }
    }
    // SAFETY: the `L` values lie in the range, and the read needs no alignment.
    unsafe { start.cast::<[T; L]>().read_unaligned() }
}

/// Writes `L` values, from value `index` of a valid range of any alignment.
#[inline(always)]
pub unsafe fn write<T, const L: usize>(address: u64, index: usize, values: [T; L]) {
    let start = (address as *mut T).wrapping_add(index);
    // SAFETY: the `L` values lie in a writable range, and the write needs no alignment.
    unsafe { start.cast::<[T; L]>().write_unaligned(values) }
}
