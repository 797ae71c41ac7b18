//! Ways to take a plane apart, each with its inverse. The compiler turns these loops into the vector
//! instructions of their caller, so all are inlined.

use std::iter::zip;

use crate::format::{LINE, Line, ONES};

/// Separates the low and the high bytes of the 16-bit words, each first rotated left by `ROTATION`.
#[inline(always)]
pub(crate) fn halve<const ROTATION: u32>(plane: &[Line], low: &mut [Line], high: &mut [Line]) {
    let words = plane.as_flattened().as_chunks().0;
    let halves = zip(low.as_flattened_mut(), high.as_flattened_mut());
    for (&word, (low, high)) in zip(words, halves) {
        [*low, *high] = u16::from_le_bytes(word).rotate_left(ROTATION).to_le_bytes();
    }
}

#[inline(always)]
pub(crate) fn join<const ROTATION: u32>(low: &[Line], high: &[Line], plane: &mut [Line]) {
    let words = plane.as_flattened_mut().as_chunks_mut().0;
    for (word, (&low, &high)) in zip(words, zip(low.as_flattened(), high.as_flattened())) {
        let rotated = u16::from(low) | u16::from(high) << 8;
        *word = rotated.rotate_right(ROTATION).to_le_bytes();
    }
}

/// The line's rounded mean, and the differences from it.
#[inline(always)]
pub(crate) fn center(line: &Line) -> (u8, Line) {
    let sum: u32 = line.iter().map(|&byte| u32::from(byte)).sum();
    let mean = ((sum + LINE as u32 / 2) / LINE as u32) as u8;
    (mean, add(line, mean.wrapping_neg()))
}

#[inline(always)]
pub(crate) fn add(line: &Line, amount: u8) -> Line {
    let mut sums = *line;
    for byte in &mut sums {
        *byte = byte.wrapping_add(amount);
    }
    sums
}

/// How many lines the low `bits` of a plane take: one for each bit of each eight lines.
pub(crate) fn stripped_lines(lines: usize, bits: u8) -> usize {
    lines.div_ceil(8) * usize::from(bits)
}

/// Moves the low `bits` of each byte to `low`, and the others to `high`.
#[inline(always)]
pub(crate) fn strip(plane: &[Line], bits: u8, low: &mut [Line], high: &mut [Line]) {
    for (eight, packed) in zip(plane.chunks(8), low.chunks_mut(bits.into())) {
        for (bit, packed) in packed.iter_mut().enumerate() {
            let mut words = [0; LINE / 8];
            for (place, line) in eight.iter().enumerate() {
                for (word, &bytes) in zip(&mut words, line.as_chunks().0) {
                    *word |= (u64::from_le_bytes(bytes) >> bit & ONES) << place;
                }
            }
            packed.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        }
    }
    for (high, byte) in zip(high.as_flattened_mut(), plane.as_flattened()) {
        *high = byte >> bits;
    }
}

#[inline(always)]
pub(crate) fn unstrip(low: &[Line], high: &[Line], bits: u8, plane: &mut [Line]) {
    for (index, (line, high)) in zip(plane, high).enumerate() {
        let mut bytes = *high;
        for packed in low[index / 8 * usize::from(bits)..][..bits.into()]
            .iter()
            .rev()
        {
            for (byte, packed) in zip(&mut bytes, packed) {
                *byte = *byte << 1 | u8::from(packed & 1 << (index % 8) != 0);
            }
        }
        *line = bytes;
    }
}
