//! A line is four registers. Bytes are gathered and spread eight at a time, by tables of shuffles.

use std::arch::aarch64::*;

use super::operations::{Vector, unnamed};
use super::shuffles::SHUFFLES;
use crate::format::{Line, ONES};

/// Every aarch64 processor has it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon;

/// Byte `i` has only bit `i`.
const OWN_BIT: u64 = 0x8040_2010_0804_0201;

impl Vector for Neon {
    #[inline(always)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn equal(self, line: &Line, byte: u8) -> u64 {
        // SAFETY: the processor has NEON, and a line is as large as four registers.
        unsafe {
            let uint8x16x4_t(a, b, c, d) = vld1q_u8_x4(line.as_ptr());
            let own_bit = vreinterpretq_u8_u64(vdupq_n_u64(OWN_BIT));
            let bits = |bytes| vandq_u8(vceqq_u8(bytes, vdupq_n_u8(byte)), own_bit);
            // Three rounds of sums of neighbours make a byte of each eight.
            let fours = vpaddq_u8(vpaddq_u8(bits(a), bits(b)), vpaddq_u8(bits(c), bits(d)));
            vgetq_lane_u64::<0>(vreinterpretq_u64_u8(vpaddq_u8(fours, fours)))
        }
    }

    #[inline(always)]
    fn gather(self, line: &Line, mask: u64, out: &mut Line) {
        let starts = starts(mask);
        for (index, eight) in line.as_chunks::<8>().0.iter().enumerate() {
            let order = &SHUFFLES[0][usize::from(mask.to_le_bytes()[index])];
            // SAFETY: the processor has NEON. Each access takes eight bytes, and a start is at most 56.
            unsafe {
                let gathered = vtbl1_u8(vld1_u8(eight.as_ptr()), vld1_u8(order.as_ptr()));
                vst1_u8(out.as_mut_ptr().add(starts[index].into()), gathered);
            }
        }
    }

    #[inline(always)]
    fn restore<const BITS: usize>(
        self,
        masks: [u64; BITS],
        symbols: &[u8; 16],
        others: &Line,
        line: &mut Line,
    ) {
        let unnamed = unnamed(masks);
        let starts = starts(unnamed);
        for (index, quarter) in line.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            // SAFETY: the processor has NEON, and each array is as large as its register. An eighth
            // of the line has at most 56 bytes of `others` before its own.
            unsafe {
                let first = 2 * index as u8;
                let own_byte = vcombine_u8(vdup_n_u8(first), vdup_n_u8(first + 1));
                let own_bit = vreinterpretq_u8_u64(vdupq_n_u64(OWN_BIT));
                let mut codes = vdupq_n_u8(0);
                for mask in masks.into_iter().rev() {
                    let bytes = vqtbl1q_u8(vreinterpretq_u8_u64(vdupq_n_u64(mask)), own_byte);
                    let minus_one = vtstq_u8(bytes, own_bit);
                    codes = vsubq_u8(vaddq_u8(codes, codes), minus_one);
                }
                let named = vqtbl1q_u8(vld1q_u8(symbols.as_ptr()), codes);

                let spread = |eighth: usize| {
                    let order = &SHUFFLES[1][usize::from(unnamed.to_le_bytes()[eighth])];
                    let bytes = vld1_u8(others.as_ptr().add(starts[eighth].into()));
                    vtbl1_u8(bytes, vld1_u8(order.as_ptr()))
                };
                let spread = vcombine_u8(spread(2 * index), spread(2 * index + 1));
                vst1q_u8(quarter.as_mut_ptr(), vorrq_u8(named, spread));
            }
        }
    }
}

/// For each byte of a mask, how many bits are set before it.
#[inline(always)]
fn starts(mask: u64) -> [u8; 8] {
    // SAFETY: the processor has NEON.
    let counts = unsafe { vget_lane_u64::<0>(vreinterpret_u64_u8(vcnt_u8(vcreate_u8(mask)))) };
    (counts.wrapping_mul(ONES) << 8).to_le_bytes()
}
