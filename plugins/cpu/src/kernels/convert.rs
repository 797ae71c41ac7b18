//! The stages before and after a fold of accumulators.

use std::marker::PhantomData;

use super::accumulator::Accumulator;
use super::array::{each, read, write};
use super::element::Element;
use super::kernel::{InstructionSet, Kernel};

/// The job of [`Convert`]. The ranges do not overlap.
#[derive(Clone, Copy)]
pub struct Conversion {
    pub destination: u64,
    pub source: u64,
    pub count: u64,
    /// An accumulator's bits, for `Widen`.
    pub scale: Option<u64>,
    /// Zero for none, for `Narrow`.
    pub divisor: u32,
}

/// Applies a [`Step`] to a range, `L` elements at a time while it can.
pub struct Convert<T, const L: usize>(PhantomData<T>);

/// Makes accumulators of elements, and scales them.
pub struct Widen<E>(PhantomData<E>);

/// Divides accumulators, and makes elements of them.
pub struct Narrow<E>(PhantomData<E>);

impl Conversion {
    /// With no scale and no divisor.
    pub fn new(destination: u64, source: u64, count: u64) -> Self {
        Self {
            destination,
            source,
            count,
            scale: None,
            divisor: 0,
        }
    }
}

trait Step {
    /// Converts `L` elements from `index`, which must lie in both ranges.
    unsafe fn apply<const L: usize>(job: &Conversion, index: usize);
}

impl<T: Step, const L: usize> Kernel for Convert<T, L> {
    type Job = Conversion;

    #[inline(always)]
    unsafe fn run<S: InstructionSet>(job: &Conversion) {
        let count = job.count as usize;
        // SAFETY: every element is below the count.
        unsafe {
            for line in 0..count / L {
                T::apply::<L>(job, line * L);
            }
            for index in count - count % L..count {
                T::apply::<1>(job, index);
            }
        }
    }
}

impl<E: Element> Step for Widen<E> {
    #[inline(always)]
    unsafe fn apply<const L: usize>(job: &Conversion, index: usize) {
        // SAFETY: the `L` elements from `index` lie in the source.
        let mut values = E::widen::<L>(unsafe { read(job.source, index) });
        if let Some(scale) = job.scale.map(E::Accumulator::from_low_bytes) {
            values = each(values, |value| value.times(scale));
        }
        // SAFETY: the `L` elements from `index` lie in the destination.
        unsafe { write(job.destination, index, values) }
    }
}

impl<E: Element> Step for Narrow<E> {
    #[inline(always)]
    unsafe fn apply<const L: usize>(job: &Conversion, index: usize) {
        // SAFETY: the `L` elements from `index` lie in the source.
        let mut values: [E::Accumulator; L] = unsafe { read(job.source, index) };
        if job.divisor != 0 {
            values = each(values, |value| value.over(job.divisor));
        }
        // SAFETY: the `L` elements from `index` lie in the destination.
        unsafe { write(job.destination, index, E::narrow(values)) }
    }
}
