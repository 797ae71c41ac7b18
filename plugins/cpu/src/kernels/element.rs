//! How elements become accumulators and back. No conversion branches, so that all vectorise.

use bytemuck::Pod;

use super::accumulator::Accumulator;
use super::array::each;

/// A format in memory. `L` is one, or the number of elements in a line.
pub trait Element {
    type Bits: Pod;
    type Accumulator: Accumulator;

    /// Whether a fold needs a loop for each number of sources, because the compiler would not keep
    /// these accumulators in vectors across a test of that number.
    const LOOP_PER_SOURCE_COUNT: bool = false;

    fn widen<const L: usize>(elements: [Self::Bits; L]) -> [Self::Accumulator; L];
    fn narrow<const L: usize>(values: [Self::Accumulator; L]) -> [Self::Bits; L];
}

impl<A: Accumulator> Element for A {
    type Bits = A;
    type Accumulator = A;

    #[inline(always)]
    fn widen<const L: usize>(elements: [A; L]) -> [A; L] {
        elements
    }

    #[inline(always)]
    fn narrow<const L: usize>(values: [A; L]) -> [A; L] {
        each(values, A::canonical)
    }
}

pub struct Bf16;

impl Element for Bf16 {
    type Bits = u16;
    type Accumulator = f32;

    #[inline(always)]
    fn widen<const L: usize>(elements: [u16; L]) -> [f32; L] {
        each(elements, |bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline(always)]
    fn narrow<const L: usize>(values: [f32; L]) -> [u16; L] {
        each(values, |value| (round_to_high_half(value) >> 16) as u16)
    }
}

/// `Bf16` with a line's even elements first and its odd ones after, which takes a shift or a mask
/// and no shuffle. It serves where the accumulators never reach memory.
pub struct Bf16Pairs;

const HIGH_HALF: u32 = 0xffff_0000;

impl Element for Bf16Pairs {
    type Bits = u16;
    type Accumulator = f32;

    const LOOP_PER_SOURCE_COUNT: bool = true;

    #[inline(always)]
    fn widen<const L: usize>(elements: [u16; L]) -> [f32; L] {
        if L == 1 {
            return Bf16::widen(elements);
        }
        let pairs: [u32; 16] = bytemuck::cast(elements);
        let mut values = [0.0; L];
        for i in 0..L / 2 {
            values[i] = f32::from_bits(pairs[i] << 16);
            values[L / 2 + i] = f32::from_bits(pairs[i] & HIGH_HALF);
        }
        values
    }

    #[inline(always)]
    fn narrow<const L: usize>(values: [f32; L]) -> [u16; L] {
        if L == 1 {
            return Bf16::narrow(values);
        }
        let mut pairs = [0; 16];
        for i in 0..L / 2 {
            let even = round_to_high_half(values[i]) >> 16;
            let odd = round_to_high_half(values[L / 2 + i]) & HIGH_HALF;
            pairs[i] = even | odd;
        }
        bytemuck::cast(pairs)
    }
}

macro_rules! small_floats {
    ($($name:ident: $bits:ty = $format:expr;)*) => {$(
        pub struct $name;

        impl Element for $name {
            type Bits = $bits;
            type Accumulator = f32;

            #[inline(always)]
            fn widen<const L: usize>(elements: [$bits; L]) -> [f32; L] {
                each(elements, #[inline(always)] |bits| $format.widen(bits.into()))
            }

            #[inline(always)]
            fn narrow<const L: usize>(values: [f32; L]) -> [$bits; L] {
                each(values, #[inline(always)] |value| $format.narrow(value) as $bits)
            }
        }
    )*};
}
small_floats! {
    F16: u16 = SmallFloat { exponent: 5, fraction: 10, largest: 0x7bff, overflow: 0x7c00 };
    F8E4M3: u8 = SmallFloat { exponent: 4, fraction: 3, largest: 0x7e, overflow: 0x7e };
    F8E5M2: u8 = SmallFloat { exponent: 5, fraction: 2, largest: 0x7b, overflow: 0x7b };
}

/// A float with a shorter exponent than `f32`'s. The arithmetic is on `i32`, because SSE and AVX2
/// compare and convert only signed integers.
#[derive(Clone, Copy)]
struct SmallFloat {
    /// The widths of the fields.
    exponent: i32,
    fraction: i32,
    /// The bits of the largest finite value.
    largest: i32,
    /// The bits that anything larger is stored as.
    overflow: i32,
}

const F32_FRACTION: i32 = 23;
const F32_INFINITY: i32 = 0xff << F32_FRACTION;

impl SmallFloat {
    #[inline(always)]
    fn widen(self, bits: i32) -> f32 {
        let magnitude = bits & self.nan();
        let shifted = magnitude << self.dropped_bits();
        let least = float(self.rebias() + ((1 - self.fraction) << F32_FRACTION));
        let subnormal = integer(magnitude as f32 * least);
        let mut wide = shifted + self.rebias();
        wide = if magnitude < 1 << self.fraction {
            subnormal
        } else {
            wide
        };
        // The fraction tells infinity from NaN, in either format.
        wide = if magnitude > self.largest {
            shifted | F32_INFINITY
        } else {
            wide
        };
        float(wide | (bits ^ magnitude) << self.sign_distance())
    }

    #[inline(always)]
    fn narrow(self, value: f32) -> i32 {
        let magnitude = integer(value.abs());
        let dropped = self.dropped_bits();
        let nudge = (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
        let normal = magnitude.wrapping_add(nudge - self.rebias()) >> dropped;
        // The last bit of this power of two is worth the least subnormal, so adding it rounds.
        let anchor = self.rebias() + ((1 + dropped) << F32_FRACTION);
        let subnormal = integer(value.abs() + float(anchor)).wrapping_sub(anchor);
        let is_subnormal = magnitude < self.rebias() + (1 << F32_FRACTION);
        let rounded = if is_subnormal { subnormal } else { normal };
        let sign = (integer(value) >> self.sign_distance()) & (self.nan() + 1);
        let number = rounded.min(self.overflow) | sign;
        if value.is_nan() { self.nan() } else { number }
    }

    /// Every bit but the sign.
    #[inline(always)]
    fn nan(self) -> i32 {
        (1 << (self.exponent + self.fraction)) - 1
    }

    #[inline(always)]
    fn dropped_bits(self) -> i32 {
        F32_FRACTION - self.fraction
    }

    #[inline(always)]
    fn sign_distance(self) -> i32 {
        31 - self.exponent - self.fraction
    }

    /// The difference between the formats' biases, in the place of `f32`'s exponent.
    #[inline(always)]
    fn rebias(self) -> i32 {
        (128 - (1 << (self.exponent - 1))) << F32_FRACTION
    }
}

/// Bits whose high half is the nearest `bf16`.
#[inline(always)]
fn round_to_high_half(value: f32) -> u32 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    if value.is_nan() {
        u32::MAX >> 1
    } else {
        rounded
    }
}

#[inline(always)]
fn float(bits: i32) -> f32 {
    f32::from_bits(bits.cast_unsigned())
}

#[inline(always)]
fn integer(value: f32) -> i32 {
    value.to_bits().cast_signed()
}
