//! The fixed tree in which a reduction's sources combine.

use super::accumulator::Combine;
use super::element::Element;

/// One to eight ranges of values.
pub trait Leaves<E: Element> {
    fn count(&self) -> usize;

    /// `L` values of one range, from `index`. They must lie in it.
    unsafe fn leaf<const L: usize>(&self, source: usize, index: usize) -> [E::Accumulator; L];
}

/// Combines `L` values from `index`, which must lie in every range. The tests of the count go the
/// same way for every line, and so cost less than the code of a loop for each count would.
#[inline(always)]
pub unsafe fn tree<E: Element, C: Combine, const L: usize>(
    leaves: &impl Leaves<E>,
    index: usize,
) -> [E::Accumulator; L] {
    // SAFETY: the values lie in every range, and the subtree has a leaf.
    let mut values = unsafe { four::<E, C, L>(leaves, 0, index) };
    if leaves.count() > 4 {
        // SAFETY: the values lie in every range, and the subtree has a leaf.
        values = combine::<E, C, L>(values, unsafe { four::<E, C, L>(leaves, 4, index) });
    }
    values
}

/// The subtree of up to four leaves from `first`.
#[inline(always)]
unsafe fn four<E: Element, C: Combine, const L: usize>(
    leaves: &impl Leaves<E>,
    first: usize,
    index: usize,
) -> [E::Accumulator; L] {
    // SAFETY: the values lie in every range, and the subtree has a leaf.
    let mut values = unsafe { two::<E, C, L>(leaves, first, index) };
    if leaves.count() > first + 2 {
        // SAFETY: the values lie in every range, and the subtree has a leaf.
        values = combine::<E, C, L>(values, unsafe { two::<E, C, L>(leaves, first + 2, index) });
    }
    values
}

/// The subtree of up to two leaves from `first`.
#[inline(always)]
unsafe fn two<E: Element, C: Combine, const L: usize>(
    leaves: &impl Leaves<E>,
    first: usize,
    index: usize,
) -> [E::Accumulator; L] {
    // SAFETY: the values lie in every range.
    let mut values = unsafe { leaves.leaf(first, index) };
    if leaves.count() > first + 1 {
        // SAFETY: the values lie in every range.
        values = combine::<E, C, L>(values, unsafe { leaves.leaf(first + 1, index) });
    }
    values
}

#[inline(always)]
fn combine<E: Element, C: Combine, const L: usize>(
    mut left: [E::Accumulator; L],
    right: [E::Accumulator; L],
) -> [E::Accumulator; L] {
    for i in 0..L {
        left[i] = C::combine(left[i], right[i]);
    }
    left
}
