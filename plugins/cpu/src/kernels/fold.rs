//! The usual reduction, in a single pass.

use std::marker::PhantomData;
use std::ops::Range;

use anyccl_plugin_api::abi::{OPERAND_UNCACHED, Reduction, Span};

use super::accumulator::{Accumulator, Combine};
use super::array::{LINE_BYTES, each, read, write};
use super::element::Element;
use super::kernel::{InstructionSet, Kernel};
use super::spent;
use super::streamed::SHORTEST_STREAMED;
use super::tree::{Leaves, tree};

/// How far ahead a destination's lines are claimed. A slot's are in the cache of its last reader.
const CLAIM_BYTES: usize = 512;

/// Reduces operands that all hold elements of `E`, `L` to a line, with no scale. The caller fences
/// streamed stores.
pub struct Fold<E, F, const L: usize>(PhantomData<(E, F)>);

/// What a fold makes of its sources.
pub trait Formula<E: Element> {
    fn of(reduction: &Reduction) -> Self;

    /// The results of `L` elements from `index`, which must lie in every source.
    unsafe fn values<const L: usize>(&self, sources: &[Span], index: usize) -> [E::Accumulator; L];
}

/// An operator. It applies the divisor only if the accumulator `DIVIDES_IN_VECTORS`.
pub struct Plain<C> {
    divisor: u32,
    operator: PhantomData<C>,
}

impl<E: Element, F: Formula<E>, const L: usize> Kernel for Fold<E, F, L> {
    type Job = Reduction;

    #[inline(always)]
    unsafe fn run<S: InstructionSet>(reduction: &Reduction) {
        let sources = &reduction.sources[..reduction.source_count as usize];
        let destinations = &reduction.destinations[..reduction.destination_count as usize];
        let bytes = reduction.count * size_of::<E::Bits>() as u64;
        let takes = spent::is_worth_taking(sources, bytes);
        let formula = &F::of(reduction);
        let pass = |sources, destinations| Pass::<E, F> {
            sources,
            destinations,
            formula,
            takes,
            types: PhantomData,
        };
        let count = reduction.count as usize;
        // SAFETY: every operand of a reduction holds `count` elements, and the processor has `S`.
        unsafe {
            // Known counts give the commonest shapes loops of their own, with no tests of them.
            match (sources, destinations) {
                ([_, _], [_]) => pass(&sources[..2], &destinations[..1]).run::<S, L>(count),
                ([_, _], [_, _]) => pass(&sources[..2], &destinations[..2]).run::<S, L>(count),
                _ => pass(sources, destinations).run::<S, L>(count),
            }
        }
    }
}

/// A reduction's operands. The methods ask that the elements they are given lie in all of them.
struct Pass<'a, E, F> {
    sources: &'a [Span],
    destinations: &'a [Span],
    formula: &'a F,
    /// Whether it takes the lines of spent sources.
    takes: bool,
    types: PhantomData<E>,
}

impl<E: Element, F: Formula<E>> Pass<'_, E, F> {
    const WIDTH: usize = size_of::<E::Bits>();

    #[inline(always)]
    unsafe fn run<S: InstructionSet, const L: usize>(&self, count: usize) {
        let (head, streamed) = self.alignment(count);
        let lines = head..count - (count - head) % L;
        let edges = head + (count - lines.end);
        // SAFETY: the lines and the edges together are `0..count`, and `streamed` is aligned from
        // `head`.
        unsafe {
            match self.sources.len() {
                _ if !E::LOOP_PER_SOURCE_COUNT => self.lines::<S, L>(&lines, streamed),
                1 => self.first(1).lines::<S, L>(&lines, streamed),
                2 => self.first(2).lines::<S, L>(&lines, streamed),
                3 => self.first(3).lines::<S, L>(&lines, streamed),
                4 => self.first(4).lines::<S, L>(&lines, streamed),
                5 => self.first(5).lines::<S, L>(&lines, streamed),
                6 => self.first(6).lines::<S, L>(&lines, streamed),
                7 => self.first(7).lines::<S, L>(&lines, streamed),
                _ => self.first(8).lines::<S, L>(&lines, streamed),
            }
            for edge in 0..edges {
                let index = edge + if edge < head { 0 } else { lines.len() };
                let element = self.result::<1>(index);
                for span in self.destinations {
                    write(span.address, index, element);
                }
            }
        }
    }

    /// The element at which whole lines start, and the address of the destination to stream to, or
    /// zero. There is at most one, since streaming to several in turn is slower than not at all.
    #[inline(always)]
    fn alignment(&self, count: usize) -> (usize, u64) {
        if ((count * Self::WIDTH) as u64) < SHORTEST_STREAMED {
            return (0, 0);
        }
        let streamed = self.destinations.iter().find(|span| {
            span.flags & OPERAND_UNCACHED != 0 && span.address.is_multiple_of(Self::WIDTH as u64)
        });
        let aligned = streamed.unwrap_or(&self.destinations[0]).address;
        let head = aligned.wrapping_neg() as usize % LINE_BYTES / Self::WIDTH;
        (head, streamed.map_or(0, |span| span.address))
    }

    /// The pass over only so many sources.
    #[inline(always)]
    fn first(&self, sources: usize) -> Self {
        let sources = &self.sources[..sources];
        Self { sources, ..*self }
    }

    #[inline(always)]
    unsafe fn lines<S: InstructionSet, const L: usize>(&self, lines: &Range<usize>, streamed: u64) {
        let mut index = lines.start;
        while index < lines.end {
            // What lies beyond the end may be another core's.
            let ahead = (index * Self::WIDTH + CLAIM_BYTES).min((lines.end - 1) * Self::WIDTH);
            // SAFETY: the line from `index` lies in every operand, has been read before it is
            // taken, and is aligned in the streamed destination.
            unsafe {
                let line = self.result::<L>(index);
                if self.takes {
                    for source in self.sources {
                        spent::take(source, (index * Self::WIDTH) as u64, LINE_BYTES as u64);
                    }
                }
                for span in self.destinations {
                    if span.address == streamed {
                        let address = streamed + (index * Self::WIDTH) as u64;
                        S::stream(address, bytemuck::cast(line));
                    } else {
                        S::claim(span.address + ahead as u64);
                        write(span.address, index, line);
                    }
                }
            }
            index += L;
        }
    }

    #[inline(always)]
    unsafe fn result<const L: usize>(&self, index: usize) -> [E::Bits; L] {
        // SAFETY: the `L` elements from `index` lie in every source.
        E::narrow(unsafe { self.formula.values(self.sources, index) })
    }
}

impl<E: Element, C: Combine> Formula<E> for Plain<C> {
    #[inline(always)]
    fn of(reduction: &Reduction) -> Self {
        Self {
            divisor: reduction.divisor,
            operator: PhantomData,
        }
    }

    #[inline(always)]
    unsafe fn values<const L: usize>(&self, sources: &[Span], index: usize) -> [E::Accumulator; L] {
        // SAFETY: the `L` elements from `index` lie in every source, which is all that the tree
        // reads.
        let mut values = unsafe { tree::<E, C, L>(&sources, index) };
        if E::Accumulator::DIVIDES_IN_VECTORS && self.divisor != 0 {
            values = each(values, |value| value.over(self.divisor));
        }
        values
    }
}

impl<E: Element> Leaves<E> for &[Span] {
    #[inline(always)]
    fn count(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    unsafe fn leaf<const L: usize>(&self, source: usize, index: usize) -> [E::Accumulator; L] {
        // SAFETY: the `L` elements from `index` lie in this source.
        E::widen(unsafe { read(self[source].address, index) })
    }
}
