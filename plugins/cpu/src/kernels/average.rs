//! A weighted reduction, as `abi::OPERAND_WEIGHT` defines it.

use std::ops::{Div, Mul};

use anyccl_plugin_api::abi::{AVERAGE_HEADROOM, MAX_OPERANDS, OPERAND_WEIGHT, Reduction, Span};

use super::accumulator::{Accumulator, Sum};
use super::array::{each, read};
use super::element::Element;
use super::fold::Formula;
use super::tree::{Leaves, tree};

/// An accumulator that can be averaged by weights.
pub trait Float: Accumulator + Mul<Output = Self> + Div<Output = Self> {
    fn of(number: u64) -> Self;
    fn is_finite(self) -> bool;
    fn has_bits_of(self, other: Self) -> bool;
}

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Float for $type {
            #[inline(always)]
            fn of(number: u64) -> Self {
                number as Self
            }

            #[inline(always)]
            fn is_finite(self) -> bool {
                self.abs() < Self::INFINITY
            }

            #[inline(always)]
            fn has_bits_of(self, other: Self) -> bool {
                self.to_bits() == other.to_bits()
            }
        }
    )*};
}
floats!(f32, f64);

/// The factors that follow from a reduction's weights.
pub struct Average<A> {
    /// For each source, what makes a sum of it.
    factors: [A; MAX_OPERANDS],
    /// For each source, what it is in units of the input if all inputs are equal, unless that is 1.
    shares: [Option<A>; MAX_OPERANDS],
    /// The same for the result.
    share: A,
    divisor: A,
    /// If multiplying by it gives the same bits as dividing, which is slower.
    reciprocal: Option<A>,
    first_has_weight: bool,
}

/// The sums that the sources stand for, times a scale.
struct Sums<'a, A> {
    sources: &'a [Span],
    factors: &'a [A],
    scale: Option<A>,
}

impl<E: Element<Accumulator: Float>> Formula<E> for Average<E::Accumulator> {
    #[inline(always)]
    fn of(reduction: &Reduction) -> Self {
        let float = |number: u32| E::Accumulator::of(number.into());
        let mut factors = [float(1); MAX_OPERANDS];
        let mut shares = [None; MAX_OPERANDS];
        let mut total = 0;
        for index in 0..reduction.source_count as usize {
            let weight = reduction.sources[index].flags / OPERAND_WEIGHT;
            factors[index] = float(weight.next_power_of_two());
            shares[index] = (!weight.is_power_of_two()).then(|| float(weight) / factors[index]);
            total += weight;
        }
        let divisor = float(reduction.divisor);
        Self {
            factors,
            shares,
            share: float(total) / divisor,
            divisor,
            reciprocal: (reduction.divisor.is_power_of_two()).then(|| float(1) / divisor),
            first_has_weight: reduction.sources[0].flags >= OPERAND_WEIGHT,
        }
    }

    #[inline(always)]
    unsafe fn values<const L: usize>(&self, sources: &[Span], index: usize) -> [E::Accumulator; L] {
        let skipped = usize::from(sources.len() == 3 && !self.first_has_weight);
        let sums = |scale| Sums {
            sources: &sources[skipped..],
            factors: &self.factors[skipped..],
            scale,
        };
        // SAFETY: the elements lie in every source, as the caller has checked.
        let sum = unsafe { tree::<E, Sum, L>(&sums(None), index) };
        let mut values = match self.reciprocal {
            Some(reciprocal) => each(sum, |sum| sum * reciprocal),
            None => each(sum, |sum| sum / self.divisor),
        };
        // SAFETY: these are the elements that were just read.
        let (first, second) = unsafe {
            (
                read(sources[0].address, index),
                read(sources[1].address, index),
            )
        };
        let first = E::widen::<L>(first);
        let second = E::widen::<L>(second);
        let expected = self.expected::<E, L>(first, 1);
        // Most lines have neither an overflow nor equal inputs, and need no more.
        let mut is_special = false;
        for i in 0..L {
            is_special |= !sum[i].is_finite() | second[i].has_bits_of(expected[i]);
        }
        if !is_special {
            return values;
        }

        if !sum.iter().fold(true, |all, sum| all & sum.is_finite()) {
            let headroom = E::Accumulator::of(AVERAGE_HEADROOM);
            let scale = E::Accumulator::of(1) / headroom;
            // SAFETY: these are the elements that were just read.
            let small = unsafe { tree::<E, Sum, L>(&sums(Some(scale)), index) };
            for i in 0..L {
                let large = small[i] / self.divisor * headroom;
                values[i] = if sum[i].is_finite() { values[i] } else { large };
            }
        }
        let mut equal = each(first, |first| first * self.share);
        for (other, source) in sources.iter().enumerate().skip(1) {
            // SAFETY: these are the elements that were just read.
            let found = E::widen::<L>(unsafe { read(source.address, index) });
            let expected = self.expected::<E, L>(first, other);
            for i in 0..L {
                let is_same = found[i].has_bits_of(expected[i]);
                equal[i] = if is_same { equal[i] } else { values[i] };
            }
        }
        equal
    }
}

impl<A: Float> Average<A> {
    /// What a source holds where all inputs are equal to `first`.
    #[inline(always)]
    fn expected<E: Element<Accumulator = A>, const L: usize>(
        &self,
        first: [A; L],
        source: usize,
    ) -> [A; L] {
        match self.shares[source] {
            Some(share) => E::widen(E::narrow(each(first, |first| first * share))),
            None => first,
        }
    }
}

impl<E: Element<Accumulator: Float>> Leaves<E> for Sums<'_, E::Accumulator> {
    #[inline(always)]
    fn count(&self) -> usize {
        self.sources.len()
    }

    #[inline(always)]
    unsafe fn leaf<const L: usize>(&self, source: usize, index: usize) -> [E::Accumulator; L] {
        let factor = self.factors[source];
        let factor = self.scale.map_or(factor, |scale| factor * scale);
        // SAFETY: the elements lie in every source, as the caller has checked.
        let values = E::widen(unsafe { read(self.sources[source].address, index) });
        each(values, |value| value * factor)
    }
}
