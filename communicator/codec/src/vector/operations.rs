//! The few operations on a line that a compiler does not vectorize.

use crate::format::Line;

/// Bit `i` of a mask stands for byte `i` of a line. A value of the type proves that the processor has
/// its instructions.
pub(crate) trait Vector: Copy {
    /// Runs `work`, which must be inlined, compiled for these instructions.
    fn run<T>(self, work: impl FnOnce() -> T) -> T;

    /// The bytes that equal `byte`.
    fn equal(self, line: &Line, byte: u8) -> u64;

    /// Puts the bytes in `mask` at the front of `out`. The rest of it is then anything.
    fn gather(self, line: &Line, mask: u64, out: &mut Line);

    /// The inverse of `codes` and `gather`. `others` starts with the bytes whose code is zero.
    /// The first symbol must be zero.
    fn restore<const BITS: usize>(
        self,
        masks: [u64; BITS],
        symbols: &[u8; 16],
        others: &Line,
        line: &mut Line,
    );

    /// A mask for each bit of the bytes' places among the symbols from 1 on, which must all differ.
    #[inline(always)]
    fn codes<const BITS: usize>(self, line: &Line, symbols: &[u8; 16]) -> [u64; BITS] {
        let mut masks = [0; BITS];
        for (code, &symbol) in symbols.iter().enumerate().take(1 << BITS).skip(1) {
            let equal = self.equal(line, symbol);
            for (bit, mask) in masks.iter_mut().enumerate() {
                *mask |= equal * (code as u64 >> bit & 1);
            }
        }
        masks
    }
}

/// The mask of the bytes whose code is zero, which the next plane holds.
#[inline(always)]
pub(crate) fn unnamed<const BITS: usize>(masks: [u64; BITS]) -> u64 {
    !masks.iter().fold(0, |all, mask| all | mask)
}

/// Puts each of a level's symbols at its code.
pub(crate) fn by_code(symbols: &[u8]) -> [u8; 16] {
    let mut table = [0; 16];
    table[1..=symbols.len()].copy_from_slice(symbols);
    table
}
