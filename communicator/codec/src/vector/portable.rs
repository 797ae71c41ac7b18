//! For any processor. It works on eight bytes at a time in ordinary registers, where that helps.

use super::operations::{Vector, unnamed};
use crate::format::{Line, ONES};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

impl Vector for Portable {
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn equal(self, line: &Line, byte: u8) -> u64 {
        let flags = line.map(|each| u8::from(each == byte));
        // The product moves the low bit of each byte into the top byte.
        let pack =
            |&eight| (u64::from_le_bytes(eight).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
        let eights = flags.as_chunks().0;
        u64::from_le_bytes(std::array::from_fn(|index| pack(&eights[index])))
    }

    #[inline(always)]
    fn gather(self, line: &Line, mask: u64, out: &mut Line) {
        for (out, index) in out.iter_mut().zip(set_bits(mask)) {
            *out = line[index];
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
        // Gives each bit of a byte a byte of its own.
        let spread = |bits: u64| {
            let own = ((bits & 0xff) * ONES) & 0x8040_2010_0804_0201;
            (own + 0x7f * ONES) >> 7 & ONES
        };
        for (index, eight) in line.as_chunks_mut().0.iter_mut().enumerate() {
            let bits = masks.iter().rev().map(|mask| spread(mask >> (8 * index)));
            let codes = bits.fold(0, |codes, bit| codes << 1 | bit).to_le_bytes();
            *eight = codes.map(|code| symbols[usize::from(code & 15)]);
        }
        for (&other, index) in others.iter().zip(set_bits(unnamed)) {
            line[index] = other;
        }
    }
}

#[inline(always)]
fn set_bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let index = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(index)
    })
}
