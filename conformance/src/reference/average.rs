//! Weighted reductions, exactly as `abi::OPERAND_WEIGHT` defines them.

use anyccl_plugin_api::abi::{AVERAGE_HEADROOM, DataType, Operator};

use super::{combine, convert, decode, divide, encode, tree};

/// The average of these floats in reproducible mode, where each node of the fixed tree is one
/// weighted reduction of accumulators.
pub fn fixed_tree_average(data_type: DataType, inputs: &[u64]) -> u64 {
    let accumulator = data_type.accumulator();
    let size = inputs.len() as u32;
    let leaf = |&bits| (convert(data_type, accumulator, bits), 1);
    let (result, _) = tree(inputs.iter().map(leaf).collect(), |left, right| {
        let total: u32 = left.1 + right.1;
        let divisor = match total == size {
            true => size,
            false => total.next_power_of_two(),
        };
        (weighted(accumulator, &[left, right], divisor), total)
    });
    convert(accumulator, data_type, result)
}

/// Each source is an accumulator and its weight. `rounded` is the type in which partial results
/// are compared.
pub(super) fn weighted(rounded: DataType, sources: &[(u64, u32)], divisor: u32) -> u64 {
    let accumulator = rounded.accumulator();
    let times = |bits, factor| {
        let factor = encode(accumulator, factor);
        combine(accumulator, Operator::Product, bits, factor)
    };
    let up = |weight: u32| f64::from(weight.next_power_of_two());
    let first = sources[0].0;
    let expected = |weight: u32| {
        if weight.is_power_of_two() {
            return first;
        }
        let partial = times(first, f64::from(weight) / up(weight));
        convert(rounded, accumulator, convert(accumulator, rounded, partial))
    };
    if sources[1..]
        .iter()
        .all(|&(bits, weight)| bits == expected(weight))
    {
        let total: u32 = sources.iter().map(|&(_, weight)| weight).sum();
        return times(first, f64::from(total) / f64::from(divisor));
    }

    let sum = |headroom: f64| {
        let weighted = sources.iter().filter(|&&(_, weight)| weight != 0);
        let terms = weighted.map(|&(bits, weight)| times(bits, up(weight) / headroom));
        tree(terms.collect(), |a, b| {
            combine(accumulator, Operator::Sum, a, b)
        })
    };
    let headroom = match decode(accumulator, sum(1.0)).is_finite() {
        true => 1.0,
        false => AVERAGE_HEADROOM as f64,
    };
    times(divide(accumulator, sum(headroom), divisor), headroom)
}
