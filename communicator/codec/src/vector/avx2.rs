//! A line is two registers. Bytes are gathered and spread eight at a time, by tables of shuffles,
//! since `pext` and `pdep` are very slow before Zen 3.

use std::arch::x86_64::*;

use super::operations::{Vector, unnamed};
use super::shuffles::SHUFFLES;
use crate::format::Line;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt");
        has_all.then_some(Self(()))
    }
}

impl Vector for Avx2 {
    #[inline(always)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,popcnt")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `detect` found these instructions.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn equal(self, line: &Line, byte: u8) -> u64 {
        let mut mask = 0;
        for half in line.as_chunks::<32>().0.iter().rev() {
            // SAFETY: `detect` found the instructions, and half a line is as large as the register.
            let equal = unsafe {
                let bytes = _mm256_loadu_si256(half.as_ptr().cast());
                _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(byte as i8)))
            };
            mask = mask << 32 | u64::from(equal as u32);
        }
        mask
    }

    #[inline(always)]
    fn gather(self, line: &Line, mask: u64, out: &mut Line) {
        let mut count = 0;
        for (eight, mask) in line.as_chunks::<8>().0.iter().zip(mask.to_le_bytes()) {
            // SAFETY: `detect` found the instructions. Each access takes eight bytes, and the earlier
            // turns have counted at most 56.
            unsafe {
                let order = _mm_loadl_epi64(SHUFFLES[0][usize::from(mask)].as_ptr().cast());
                let gathered = _mm_shuffle_epi8(_mm_loadl_epi64(eight.as_ptr().cast()), order);
                _mm_storel_epi64(out.as_mut_ptr().add(count).cast(), gathered);
            }
            count += mask.count_ones() as usize;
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
        const ONES: i64 = crate::format::ONES as i64;
        for (index, half) in line.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            // SAFETY: `detect` found the instructions, and each array is as large as its register. An
            // eighth of the line has at most 56 bytes of `others` before its own.
            unsafe {
                let own_byte = _mm256_setr_epi64x(0, ONES, 2 * ONES, 3 * ONES);
                let own_bit = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
                let mut codes = _mm256_setzero_si256();
                for mask in masks.into_iter().rev() {
                    let mask = _mm256_set1_epi32((mask >> (32 * index)) as i32);
                    let bits = _mm256_and_si256(_mm256_shuffle_epi8(mask, own_byte), own_bit);
                    let minus_one = _mm256_cmpeq_epi8(bits, own_bit);
                    codes = _mm256_sub_epi8(_mm256_add_epi8(codes, codes), minus_one);
                }
                let symbols = _mm256_broadcastsi128_si256(_mm_loadu_si128(symbols.as_ptr().cast()));
                let named = _mm256_shuffle_epi8(symbols, codes);

                let (mut bytes, mut order) = ([0; 4], [0; 4]);
                for quarter in 0..4 {
                    let start = 32 * index + 8 * quarter;
                    let before = (unnamed & ((1 << start) - 1)).count_ones() as usize;
                    bytes[quarter] = others.as_ptr().add(before).cast::<i64>().read_unaligned();
                    let mask = usize::from((unnamed >> start) as u8);
                    order[quarter] = i64::from_le_bytes(SHUFFLES[1][mask]);
                }
                let bytes = _mm256_setr_epi64x(bytes[0], bytes[1], bytes[2], bytes[3]);
                let order = _mm256_setr_epi64x(order[0], order[1], order[2], order[3]);
                let order = _mm256_or_si256(order, _mm256_setr_epi64x(0, 8 * ONES, 0, 8 * ONES));
                let all = _mm256_or_si256(named, _mm256_shuffle_epi8(bytes, order));
                _mm256_storeu_si256(half.as_mut_ptr().cast(), all);
            }
        }
    }
}
