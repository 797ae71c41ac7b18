//! With VBMI2, as since Ice Lake and Zen 4, a line is one register and each operation an instruction.

use std::arch::x86_64::*;

use super::operations::{Vector, unnamed};
use crate::format::Line;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2")
            && is_x86_feature_detected!("popcnt");
        has_all.then_some(Self(()))
    }
}

impl Vector for Avx512 {
    #[inline(always)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512bw,avx512vl,avx512vbmi,avx512vbmi2,popcnt")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `detect` found these instructions.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn equal(self, line: &Line, byte: u8) -> u64 {
        // SAFETY: `detect` found the instructions, and a line is as large as the register.
        unsafe {
            let bytes = _mm512_loadu_si512(line.as_ptr().cast());
            _mm512_cmpeq_epi8_mask(bytes, _mm512_set1_epi8(byte as i8))
        }
    }

    #[inline(always)]
    fn gather(self, line: &Line, mask: u64, out: &mut Line) {
        // SAFETY: `detect` found the instructions, and a line is as large as the register.
        unsafe {
            let bytes = _mm512_loadu_si512(line.as_ptr().cast());
            // The form that stores by itself is very slow on Zen 4.
            let gathered = _mm512_mask_compress_epi8(bytes, mask, bytes);
            _mm512_storeu_si512(out.as_mut_ptr().cast(), gathered);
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
        // SAFETY: `detect` found the instructions, and each array is as large as its register.
        unsafe {
            let mut codes = _mm512_setzero_si512();
            for (bit, mask) in masks.into_iter().enumerate() {
                codes = _mm512_mask_add_epi8(codes, mask, codes, _mm512_set1_epi8(1 << bit));
            }
            let symbols = _mm512_broadcast_i32x4(_mm_loadu_si128(symbols.as_ptr().cast()));
            let named = _mm512_shuffle_epi8(symbols, codes);
            let others = _mm512_loadu_si512(others.as_ptr().cast());
            let all = _mm512_mask_expand_epi8(named, unnamed, others);
            _mm512_storeu_si512(line.as_mut_ptr().cast(), all);
        }
    }
}
