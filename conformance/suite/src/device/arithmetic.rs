//! Checks of `reduce`. Each also proves that nothing but destinations and spent sources is written.

use anyccl_plugin_api::abi::{
    DataType, MAX_OPERANDS, OPERAND_SCALED, OPERAND_SPENT, OPERAND_UNCACHED, OPERAND_WIDE, Operator,
};

use super::case::{Case, Operand, Runner, Scale};
use super::limits::data_types;
use crate::rule::rules;
use anyccl_conformance::reference::{Awkward, decode, encode};

rules! { Reduce;
    1 Reductions(every_type_operator_and_source_count_matches_the_reference) "Every type, operator and number of sources gives the reference's bits.";
    2 Reductions(wide_operands_match_the_reference) "Any operand may hold accumulators, which changes nothing unless the type is narrow.";
    3 Reductions(scaled_sources_match_the_reference) "Any source may be scaled, by a value or by an element in memory, with a rounding of its own.";
    4 Reductions(divisors_match_the_reference) "The result is truly divided, even by a divisor that the type cannot hold.";
    5 Reductions(every_pair_of_special_values_matches_the_reference) "Zeros, subnormals, extremes, infinities and NaNs meet each other in both orders.";
    6 Reductions(every_narrow_value_widens_exactly) "Every bit pattern of every narrow float becomes the right `f32`.";
    7 Reductions(narrowing_rounds_to_nearest_even) "Every narrow value, every midpoint between two, and the midpoint's neighbours round correctly.";
    8 Reductions(bit_copies_keep_nan_payloads) "One plain source is copied untouched, unless some destination has another width.";
    9 Reductions(any_length_and_alignment_stays_in_bounds) "Operands may start at any byte, together or each on its own, and have any length.";
    10 Reductions(long_reductions_reach_every_element) "Reductions that take many blocks or tiles are right to the end, cached or not.";
    11 Reductions(a_destination_may_be_a_source) "A source may be overwritten by the result, whichever destination that is.";
    12 Reductions(every_destination_gets_the_result) "Up to eight destinations get the result, each in its own width.";
}

const OPERATORS: [Operator; 4] = [
    Operator::Sum,
    Operator::Product,
    Operator::Max,
    Operator::Min,
];

fn every_type_operator_and_source_count_matches_the_reference(runner: &mut Runner) {
    every_shape().for_each(|case| runner.check(&case));
}

fn wide_operands_match_the_reference(runner: &mut Runner) {
    for mut case in every_shape() {
        for _ in 0..if case.data_type.is_narrow() { 3 } else { 1 } {
            for operand in case.operands() {
                operand.flags = sometimes(&mut runner.awkward, OPERAND_WIDE);
            }
            runner.check(&case);
        }
    }
}

fn scaled_sources_match_the_reference(runner: &mut Runner) {
    for mut case in every_shape() {
        let awkward = &mut runner.awkward;
        let scales = [
            Scale::Accumulator(awkward.element(case.data_type.accumulator())),
            Scale::ElementInMemory(awkward.element(case.data_type)),
        ];
        for scale in scales {
            case.scale = scale;
            for source in &mut case.sources {
                source.flags = sometimes(&mut runner.awkward, OPERAND_SCALED);
            }
            let scaled = runner.awkward.below(case.sources.len());
            case.sources[scaled].flags = OPERAND_SCALED;
            runner.check(&case);
        }
    }
}

fn divisors_match_the_reference(runner: &mut Runner) {
    for mut case in every_shape() {
        case.divisor = 2 + runner.awkward.below(7) as u32;
        runner.check(&case);
    }
    for mut case in every_sum([1, 2]) {
        for divisor in [
            1,
            3,
            128,
            255,
            258,
            65_537,
            (1 << 24) + 1,
            1 << 31,
            u32::MAX,
        ] {
            case.divisor = divisor;
            runner.check(&case);
        }
    }
}

fn every_pair_of_special_values_matches_the_reference(runner: &mut Runner) {
    for mut case in every_shape().filter(|case| case.sources.len() == 2) {
        let sign = 1 << (8 * case.data_type.bytes() - 1);
        let [half, one, top] = [0.5, 1.0, f64::INFINITY].map(|value| encode(case.data_type, value));
        // Just above a float's infinity lies a signalling NaN.
        let magnitudes = [0, 1, 3, half, one, top - 1, top, top.wrapping_add(1), !0];
        let both_signs = |bits| [bits & (sign - 1), bits & (sign - 1) | sign];
        let values: Vec<u64> = magnitudes.into_iter().flat_map(both_signs).collect();
        case.count = values.len() * values.len();
        let left = (0..case.count).map(|index| values[index / values.len()]);
        runner.check_on(&case, &[left.collect(), values.repeat(values.len())]);
    }
}

fn every_narrow_value_widens_exactly(runner: &mut Runner) {
    for mut case in every_sum([1]).filter(|case| case.data_type.is_narrow()) {
        case.count = 1 << (8 * case.data_type.bytes());
        case.destinations[0].flags = OPERAND_WIDE;
        runner.check_on(&case, &[(0..case.count as u64).collect()]);
    }
}

fn narrowing_rounds_to_nearest_even(runner: &mut Runner) {
    for mut case in every_sum([1]).filter(|case| case.data_type.is_narrow()) {
        let data_type = case.data_type;
        let mut values = vec![1, 0x7f7f_ffff, 0x7f80_0000, 0x7f80_0001, 0x7fff_ffff];
        let finite = (0..).map(|bits| decode(data_type, bits));
        let mut finite = finite.take_while(|value| value.is_finite()).peekable();
        let mut step = 0.0;
        while let Some(value) = finite.next() {
            step = finite.peek().map_or(step, |next| next - value);
            let tie = encode(DataType::F32, value + step / 2.0);
            values.extend([encode(DataType::F32, value), tie - 1, tie, tie + 1]);
        }
        let both_signs = values.iter().flat_map(|&bits| [bits, bits | 1 << 31]);
        case.count = 2 * values.len();
        case.sources[0].flags = OPERAND_WIDE;
        runner.check_on(&case, &[both_signs.collect()]);
    }
}

fn bit_copies_keep_nan_payloads(runner: &mut Runner) {
    for mut case in every_shape().filter(|case| case.sources.len() == 1) {
        case.count = 257;
        case.destinations.push(Operand::default());
        for wide in [0b000, 0b111, 0b100, 0b011] {
            for (index, operand) in case.operands().enumerate() {
                operand.flags = OPERAND_WIDE * (wide >> index & 1);
            }
            runner.check(&case);
        }
    }
}

fn any_length_and_alignment_stays_in_bounds(runner: &mut Runner) {
    for mut case in every_sum([1, 2, 3]) {
        let width = case.data_type.bytes() as usize;
        for count in [
            1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 65, 129, 1031,
        ] {
            case.count = count;
            let shared = width * runner.awkward.below(16);
            for unit in [0, width, 1] {
                for operand in case.operands() {
                    operand.offset = shared + unit * runner.awkward.below(16);
                }
                case.sources[0].flags = sometimes(&mut runner.awkward, OPERAND_SPENT);
                case.destinations[0].flags = sometimes(&mut runner.awkward, OPERAND_UNCACHED);
                runner.check(&case);
            }
        }
    }
}

fn long_reductions_reach_every_element(runner: &mut Runner) {
    for mut case in every_sum([1, 2, 5]) {
        let width = case.data_type.bytes() as usize;
        case.count = 300_000 / width + runner.awkward.below(64);
        let uncached = OPERAND_UNCACHED;
        for (flags, offset) in [(0, 0), (uncached, 0), (uncached, width), (uncached, 3)] {
            case.destinations[0] = Operand { flags, offset };
            runner.check(&case);
        }
    }
}

fn a_destination_may_be_a_source(runner: &mut Runner) {
    for case in every_sum(1..=MAX_OPERANDS) {
        for (destinations, mixed) in [(1, false), (3, false), (1, true), (3, true)] {
            let awkward = &mut runner.awkward;
            let mut case = varied(case.clone(), destinations, mixed, awkward);
            let source = awkward.below(case.sources.len());
            case.sources[source].flags &= !OPERAND_SPENT;
            case.in_place = vec![(awkward.below(destinations), source)];
            runner.check(&case);
        }
    }
}

fn every_destination_gets_the_result(runner: &mut Runner) {
    for case in every_sum([1, 2, 7]) {
        for destinations in [2, 3, MAX_OPERANDS] {
            for mixed in [false, true] {
                let case = varied(case.clone(), destinations, mixed, &mut runner.awkward);
                runner.check(&case);
            }
        }
    }
}

fn every_shape() -> impl Iterator<Item = Case> {
    every_sum(1..=MAX_OPERANDS).flat_map(|case| {
        OPERATORS.map(|operator| Case {
            operator,
            ..case.clone()
        })
    })
}

pub(super) fn every_sum(sources: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Case> {
    let sum = |sources| data_types().map(move |data_type| Case::new(data_type, sources));
    sources.into_iter().flat_map(sum)
}

/// The case with a random length and offsets. If `mixed`, it also uses every feature at random.
pub(super) fn varied(
    mut case: Case,
    destinations: usize,
    mixed: bool,
    awkward: &mut Awkward,
) -> Case {
    case.count = 1 + [awkward.below(100), awkward.below(20_000)][awkward.below(2)];
    case.destinations = vec![Operand::default(); destinations];
    let unit = [0, case.data_type.bytes() as usize, 1][awkward.below(3)];
    for operand in case.operands() {
        operand.offset = unit * awkward.below(16);
        operand.flags = sometimes(awkward, OPERAND_UNCACHED);
    }
    for source in &mut case.sources {
        source.flags |= sometimes(awkward, OPERAND_SPENT);
    }
    if mixed {
        case.operator = OPERATORS[awkward.below(OPERATORS.len())];
        case.divisor = sometimes(awkward, 3);
        case.scale = Scale::Accumulator(awkward.element(case.data_type.accumulator()));
        for operand in case.operands() {
            operand.flags |= sometimes(awkward, OPERAND_WIDE);
        }
        for source in &mut case.sources {
            source.flags |= sometimes(awkward, OPERAND_SCALED);
        }
    }
    case
}

fn sometimes(awkward: &mut Awkward, value: u32) -> u32 {
    value * awkward.below(2) as u32
}
