//! Runs a reduction with the kernels: as a copy, in a single pass, or in stages over tiles that
//! stay in the first-level cache.

use std::mem::MaybeUninit;

use anyccl_plugin_api::abi::{
    DataType, MAX_OPERANDS, OPERAND_SCALED, OPERAND_UNCACHED, OPERAND_WEIGHT, OPERAND_WIDE,
    Operator, Reduction, Span,
};

use crate::float_mode::IeeeMode;
use crate::kernels::{Conversion, Kernels, SHORTEST_STREAMED, fence_streamed_stores, spent};
use crate::memory;

/// Fewer bytes than this are copied to one destination after another.
const SHORTEST_SPREAD: u64 = 1024;
const TILE_BYTES: u64 = 2048;

#[repr(align(64))]
struct Tile(#[expect(dead_code, reason = "used by address")] [u8; TILE_BYTES as usize]);

/// # Safety
///
/// The reduction must keep the rules of the ABI, and its addresses must be valid.
#[inline]
pub unsafe fn run(kernels: &Kernels, reduction: &Reduction) {
    // SAFETY: these are the reduction's own operands, each of which holds its `count` elements.
    unsafe {
        // With their counts known, the commonest shapes are told apart without a loop.
        match operands(reduction) {
            (from @ [_], to @ [_]) => choose(kernels, reduction, from, to),
            (from @ [_, _], to @ [_]) => choose(kernels, reduction, from, to),
            (from, to) => choose(kernels, reduction, from, to),
        }
    }
}

/// Runs the reduction, which has these operands, in the quickest way that suits them.
#[inline(always)]
unsafe fn choose(
    kernels: &Kernels,
    reduction: &Reduction,
    sources: &[Span],
    destinations: &[Span],
) {
    let data_type = reduction.arithmetic.data_type;
    let union = |spans: &[Span]| spans.iter().fold(0, |flags, span| flags | span.flags);
    let read = union(sources);
    let written = union(destinations);
    let scaled = read & OPERAND_SCALED != 0;
    let wide = data_type.is_narrow() && (read | written) & OPERAND_WIDE != 0;
    let divided = reduction.divisor != 0;
    let bytes = reduction.count * width(data_type, &sources[0]);
    let like_source = |span| width(data_type, span) == width(data_type, &sources[0]);
    let of_type = kernels.of(data_type);

    // SAFETY: each operand holds `count` elements, and each branch tests what its kernel requires.
    unsafe {
        if sources.len() == 1 && !scaled && !divided && destinations.iter().all(like_source) {
            copy(kernels, reduction, sources[0].address, destinations, bytes);
        } else {
            let _mode = IeeeMode::enter();
            let weighted = read >= OPERAND_WEIGHT;
            match (&of_type.folds, of_type.average) {
                (_, Some(average)) if weighted && !wide => average(reduction),
                (Some(folds), _) if !scaled && !wide && (!divided || of_type.fold_divides) => {
                    folds[reduction.arithmetic.operator as usize](reduction);
                }
                _ => in_stages(kernels, reduction),
            }
        }
    }
    if written & OPERAND_UNCACHED != 0 {
        fence_streamed_stores();
    }
}

/// Copies a range to every destination that is not the range itself.
#[inline(always)]
unsafe fn copy(kernels: &Kernels, reduction: &Reduction, from: u64, to: &[Span], bytes: u64) {
    let others = to.iter().filter(|span| span.address != from);
    if spent::is_worth_taking(&reduction.sources[..1], bytes) {
        if let [only] = to
            && only.flags & OPERAND_UNCACHED == 0
        {
            // SAFETY: both ranges hold `bytes`, and a spent source overlaps no other.
            return unsafe { spent::copy(only.address, &reduction.sources[0], bytes) };
        }
    } else if bytes < SHORTEST_SPREAD || others.clone().nth(1).is_none() {
        // SAFETY: each destination holds `bytes`, and one that is not the source does not overlap
        // it.
        return others.for_each(|span| unsafe { store(kernels, span, from, bytes) });
    }
    // The sum of a single source is a copy, and waits for the lines of all destinations at once.
    let mut spread = Reduction {
        count: bytes,
        destination_count: 0,
        ..*reduction
    };
    for span in others {
        spread.destinations[spread.destination_count as usize] = *span;
        spread.destination_count += 1;
    }
    let folds = kernels.of(DataType::U8).folds.expect("bytes have folds");
    // SAFETY: each operand of `spread` holds `bytes`, and any range can be read as bytes.
    unsafe { folds[Operator::Sum as usize](&spread) }
}

#[inline]
unsafe fn store(kernels: &Kernels, to: &Span, from: u64, bytes: u64) {
    // SAFETY: both ranges hold `bytes`, and they do not overlap.
    unsafe {
        if to.flags & OPERAND_UNCACHED != 0 && bytes >= SHORTEST_STREAMED {
            (kernels.stream)(&(to.address, from, bytes));
        } else {
            memory::copy(to.address, from, bytes);
        }
    }
}

/// Runs any reduction. Tile by tile, it makes accumulators of the sources that are not, folds
/// them, and converts the result for each destination.
#[inline(never)]
unsafe fn in_stages(kernels: &Kernels, reduction: &Reduction) {
    let data_type = reduction.arithmetic.data_type;
    let accumulator = data_type.accumulator();
    let of_type = kernels.of(data_type);
    let of_accumulator = kernels.of(accumulator);
    let folds = of_accumulator.folds.expect("every accumulator has folds");
    let is_element = |span: &Span| data_type.is_narrow() && span.flags & OPERAND_WIDE == 0;
    let kernels_for = |span: &Span| match is_element(span) {
        true => of_type,
        false => of_accumulator,
    };
    let (sources, destinations) = operands(reduction);
    // A weighted fold divides, and the others leave that to the conversion.
    let (combine, divisor) = match of_accumulator.average {
        Some(average) if sources[sources.len() - 1].flags >= OPERAND_WEIGHT => (average, 0),
        _ => (
            folds[reduction.arithmetic.operator as usize],
            reduction.divisor,
        ),
    };

    let mut storage = MaybeUninit::<[Tile; MAX_OPERANDS]>::uninit();
    let first_tile = storage.as_mut_ptr() as u64;
    let tile = |index: usize| first_tile + index as u64 * TILE_BYTES;
    // The result replaces the first source's tile, and the second is free by then.
    let (result, converted) = (tile(0), tile(1));
    // SAFETY: a `scale_address` that is not zero holds one element until the reduction has run.
    let scale = unsafe { scale(kernels, reduction) };
    let mut fold = Reduction {
        divisor: reduction.divisor - divisor,
        destination_count: 1,
        ..*reduction
    };
    fold.destinations[0] = Span {
        address: result,
        flags: 0,
    };

    let takes = spent::is_worth_taking(sources, reduction.count * data_type.bytes());
    let per_tile = TILE_BYTES / accumulator.bytes();
    for done in (0..reduction.count).step_by(per_tile as usize) {
        let count = per_tile.min(reduction.count - done);
        let part = |span: &Span| Span {
            address: span.address + done * width(data_type, span),
            flags: span.flags,
        };
        fold.count = count;
        for (index, source) in sources.iter().enumerate() {
            let scale = (source.flags & OPERAND_SCALED != 0).then_some(scale);
            let folded = &mut fold.sources[index];
            *folded = part(source);
            if is_element(source) || scale.is_some() {
                let mut conversion = Conversion::new(tile(index), folded.address, count);
                conversion.scale = scale;
                // SAFETY: the part lies in the source, and a tile holds `count` accumulators.
                unsafe { (kernels_for(source).widen)(&conversion) };
                let bytes = count * width(data_type, source);
                if takes {
                    // SAFETY: the part has just been read.
                    unsafe { spent::take(folded, 0, bytes) };
                }
                *folded = Span {
                    address: tile(index),
                    flags: source.flags / OPERAND_WEIGHT * OPERAND_WEIGHT,
                };
            }
        }
        // SAFETY: every operand holds `count` accumulators.
        unsafe { combine(&fold) };

        for destination in destinations {
            let to = part(destination);
            let streamed = to.flags & OPERAND_UNCACHED != 0;
            let target = if streamed { converted } else { to.address };
            let mut conversion = Conversion::new(target, result, count);
            conversion.divisor = divisor;
            // SAFETY: the part lies in the destination, and all sources of it have been read.
            unsafe {
                (kernels_for(destination).narrow)(&conversion);
                if streamed {
                    store(kernels, &to, converted, count * width(data_type, &to));
                }
            }
        }
    }
}

/// The scale, as an accumulator's bits.
unsafe fn scale(kernels: &Kernels, reduction: &Reduction) -> u64 {
    let arithmetic = &reduction.arithmetic;
    if arithmetic.scale_address == 0 {
        return arithmetic.scale;
    }
    let mut bits = [0; 8];
    let conversion = Conversion::new(bits.as_mut_ptr() as u64, arithmetic.scale_address, 1);
    // SAFETY: the address holds one element, and any accumulator fits in `bits`.
    unsafe { (kernels.of(arithmetic.data_type).widen)(&conversion) };
    u64::from_le_bytes(bits)
}

#[inline]
fn operands(reduction: &Reduction) -> (&[Span], &[Span]) {
    (
        &reduction.sources[..reduction.source_count as usize],
        &reduction.destinations[..reduction.destination_count as usize],
    )
}

/// The size of one of the operand's elements.
#[inline]
fn width(data_type: DataType, span: &Span) -> u64 {
    match span.flags & OPERAND_WIDE {
        0 => data_type.bytes(),
        _ => data_type.accumulator().bytes(),
    }
}
