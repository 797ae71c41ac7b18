//! Checks of `reduce` with weighted sources.

use anyccl_conformance::reference::{Awkward, decode, encode, operand_type};
use anyccl_plugin_api::abi::{DataType, FEATURE_WEIGHTS, OPERAND_WEIGHT, OPERAND_WIDE};

use super::case::{Case, Operand, Runner};
use crate::plugin::require_feature;
use crate::rule::rules;

rules! { Reduce;
    13 Reductions(weighted_sources_match_the_reference) "With `FEATURE_WEIGHTS`, weighted sources give the reference's bits, be they equal, nearly equal, huge or tiny.";
}

const WEIGHTS: [&[u32]; 13] = [
    &[1, 1],
    &[1, 2],
    &[1, 6],
    &[4, 3],
    &[1 << 23, 999_999],
    &[1, 1, 1],
    &[0, 3, 5],
    &[1, 7, 3, 12],
    &[8, 8, 8, 8, 5],
    &[1; 6],
    &[2, 1, 3, 4, 5, 6, 7],
    &[1; 7],
    &[1; 8],
];

/// The kinds of element, and so the period of the sources, share no factor with any block size.
const KINDS: usize = 5;
const PERIOD: usize = 27 * KINDS;

fn weighted_sources_match_the_reference(runner: &mut Runner) {
    require_feature(FEATURE_WEIGHTS, "FEATURE_WEIGHTS");
    let floats = super::limits::data_types();
    let floats = floats.filter(|each| matches!(each.accumulator(), DataType::F32 | DataType::F64));
    for (data_type, weights) in floats.flat_map(|each| WEIGHTS.map(|weights| (each, weights))) {
        for variant in 0..4 {
            let awkward = &mut runner.awkward;
            let total: u32 = weights.iter().sum();
            let mut case = Case::new(data_type, weights.len());
            case.divisor = [total, total.next_power_of_two()][variant % 2];
            case.count = PERIOD + [0, 9000][awkward.below(2)];
            case.destinations = vec![Operand::default(); 1 + awkward.below(2)];
            for operand in case.operands().filter(|_| variant >= 2) {
                operand.flags = OPERAND_WIDE * awkward.below(2) as u32;
                operand.offset = awkward.below(16);
            }
            for (source, weight) in case.sources.iter_mut().zip(weights) {
                source.flags += weight * OPERAND_WEIGHT;
            }
            let inputs = inputs(&case, awkward);
            runner.check_on(&case, &inputs);
        }
    }
}

fn inputs(case: &Case, awkward: &mut Awkward) -> Vec<Vec<u64>> {
    let common = Vec::from_iter((0..PERIOD).map(|_| awkward.element(case.data_type)));
    let source = |source: &Operand| {
        let held = operand_type(case.data_type, source.flags);
        let weight = (source.flags / OPERAND_WEIGHT).max(1);
        let share = f64::from(weight) / f64::from(weight.next_power_of_two());
        let element = |(index, &common): (usize, &u64)| {
            let equal = encode(held, decode(case.data_type, common) * share);
            let sign = (awkward.below(2) as u64) << (8 * held.bytes() - 1);
            match index % KINDS {
                0 => equal,
                1 => equal ^ u64::from(awkward.below(4) == 0),
                2 => sign | (encode(held, f64::INFINITY) - 1 - awkward.below(20) as u64),
                3 => sign | awkward.below(8) as u64,
                _ => awkward.element(held),
            }
        };
        common.iter().enumerate().map(element).collect()
    };
    case.sources.iter().map(source).collect()
}
