//! Picks a plane's form from a few of its lines. A bad pick costs bytes, and never correctness.

use std::cmp::Reverse;
use std::iter::zip;

use crate::format::{LINE, Line};
use crate::planes;

const MOST_LINES: usize = 16;
/// Bytes are noise if two of them are equal less often than once in so many times.
const NOISE: u32 = 100;
/// A plane is left raw unless it gets shorter than this many bits a byte.
const WORTH_BITS: f32 = 7.5;
/// Exponents of one scale take less than this, so no other form is tried for them.
const TIGHT_BITS: f32 = 2.9;
/// Below its exponent, a rotated f16 or e5m2 has 3 bits of the byte, an e4m3 4, and an f64 5.
const MANTISSA_BITS: [u8; 3] = [3, 4, 5];
/// The most codes in a row, and the most bits of each.
const MOST_LEVELS: usize = 4;
const MOST_BITS: usize = 4;
const MOST_SYMBOLS: usize = MOST_LEVELS * ((1 << MOST_BITS) - 1);

/// A `Form`, with what it needs.
pub(crate) enum Choice {
    Raw,
    Halved,
    Runs(u8),
    Centered(Code),
    Stripped(u8, Code),
    Coded(Code),
}

/// A prefix code: each level has a few bits, for its own symbols or for "see the next level".
#[derive(Clone, Copy)]
pub(crate) struct Code {
    /// The most frequent first.
    pub symbols: [u8; MOST_SYMBOLS],
    /// Zero ends the list, and what is left stays raw.
    pub bits: [u8; MOST_LEVELS],
    /// The expected bits for a byte.
    cost: f32,
}

type Histogram = [u16; 256];

#[inline(always)]
pub(crate) fn choose(plane: &[Line], may_halve: bool) -> Choice {
    let count = MOST_LINES.min(plane.len().div_ceil(4));
    // Steps of the golden ratio fall in with no length of row.
    let place = |index: u32| (index.wrapping_mul(0x9e37_79b9) as usize * plane.len()) >> 32;
    let lines = || (1..=count as u32).map(|index| &plane[place(index)]);
    if let Some(line) = lines().find(|line| **line == [line[0]; LINE]) {
        return Choice::Runs(line[0]);
    }
    let (mut even, mut odd) = ([0; 256], [0; 256]);
    lines().for_each(|line| tally(line, &mut even, &mut odd));
    // The pairs of equal bytes, within the halves and across them.
    let total = (count * LINE) as u32;
    let within = product(&even, &even) + product(&odd, &odd) - total;
    let across = 2 * product(&even, &odd);
    if (within + across) * NOISE < total * total {
        return Choice::Raw;
    }
    if may_halve && 8 * across < 7 * within {
        return Choice::Halved;
    }
    let all = sum(even, &odd);
    let plain = Code::new(&all);
    let mut best = (plain.cost, Choice::Coded(plain));
    let mut consider = |cost: f32, choice| {
        if cost < best.0 {
            best = (cost, choice);
        }
    };
    consider(WORTH_BITS, Choice::Raw);
    if plain.cost > TIGHT_BITS {
        let (mut even, mut odd) = ([0; 256], [0; 256]);
        for line in lines() {
            tally(&planes::center(line).1, &mut even, &mut odd);
        }
        let code = Code::new(&sum(even, &odd));
        consider(code.cost + 8.0 / LINE as f32, Choice::Centered(code));
    }
    for bits in MANTISSA_BITS {
        if plain.cost > f32::from(bits + 2) {
            let mut high = [0; 256];
            zip(&mut high, all.chunks(1 << bits)).for_each(|(high, all)| *high = all.iter().sum());
            let code = Code::new(&high);
            consider(code.cost + f32::from(bits), Choice::Stripped(bits, code));
        }
    }
    best.1
}

#[inline(always)]
fn tally(line: &Line, even: &mut Histogram, odd: &mut Histogram) {
    for &[first, second] in line.as_chunks().0 {
        even[usize::from(first)] += 1;
        odd[usize::from(second)] += 1;
    }
}

#[inline(always)]
fn sum(mut one: Histogram, other: &Histogram) -> Histogram {
    zip(&mut one, other).for_each(|(one, other)| *one += other);
    one
}

#[inline(always)]
fn product(one: &Histogram, other: &Histogram) -> u32 {
    let terms = zip(one, other).map(|(&a, &b)| u32::from(a) * u32::from(b));
    terms.fold(0, u32::wrapping_add)
}

impl Code {
    /// The shortest one for these counts.
    fn new(counts: &Histogram) -> Self {
        let (mut seen, mut count) = ([0; 257], 0);
        for symbol in 0..=u8::MAX {
            seen[count] = symbol;
            count += usize::from(counts[usize::from(symbol)] > 0);
        }
        let seen = &mut seen[..count];
        seen.sort_unstable_by_key(|&symbol| (Reverse(counts[usize::from(symbol)]), symbol));
        // How many bytes are none of the first so many symbols.
        let mut left = [0; 257];
        for (index, &symbol) in seen.iter().enumerate().rev() {
            left[index] = left[index + 1] + u32::from(counts[usize::from(symbol)]);
        }
        let (cost, bits) = shortest(&left, 0);
        // The levels may have room for more symbols, and must not name one twice.
        let unseen = (0..=u8::MAX).map(|step| step.wrapping_add(seen[0]));
        let unseen = unseen.filter(|&symbol| counts[usize::from(symbol)] == 0);
        let mut symbols = [0; MOST_SYMBOLS];
        zip(&mut symbols, seen.iter().copied().chain(unseen)).for_each(|(to, from)| *to = from);
        Self {
            symbols,
            bits,
            cost: cost as f32 / left[0] as f32,
        }
    }
}

/// The fewest bits for the bytes that are left at a level, and the bits of the levels from there on.
fn shortest(left: &[u32], level: usize) -> (u32, [u8; MOST_LEVELS]) {
    let mut best = (8 * left[0], [0; MOST_LEVELS]);
    // The likeliest go first, so that most others are ruled out unseen.
    for bits in [2, 3, 1, 4].into_iter().filter(|_| level < MOST_LEVELS) {
        let (own, left) = (u32::from(bits) * left[0], &left[(1 << bits) - 1..]);
        // Every further byte takes a bit, and all but the likeliest another.
        if own + left[0] + left[1] >= best.0 {
            continue;
        }
        let (further, mut levels) = shortest(left, level + 1);
        if own + further < best.0 {
            levels[level] = bits;
            best = (own + further, levels);
        }
    }
    best
}
