//! Slow, obvious arithmetic, exactly as [`Arithmetic`] defines it. It shares no code with the
//! product. An element or an accumulator is its bits, in the low bytes of a `u64`.

mod average;
mod awkward;
pub mod fnuz;
mod format;

use anyccl_plugin_api::abi::{
    Arithmetic, DataType, OPERAND_SCALED, OPERAND_WEIGHT, OPERAND_WIDE, Operator,
};

pub use average::fixed_tree_average;
pub use awkward::Awkward;
use format::{Format, integer, wrap};

/// The value that the bits stand for. A 64-bit integer may be rounded.
pub fn decode(data_type: DataType, bits: u64) -> f64 {
    match Format::of(data_type) {
        Some(format) => format.decode(bits),
        None => integer(data_type, bits) as f64,
    }
}

/// The bits that a reduction stores for `value`. For an integer type it is truncated, and wraps.
pub fn encode(data_type: DataType, value: f64) -> u64 {
    match Format::of(data_type) {
        Some(format) => format.encode(value),
        None => wrap(data_type, value as i128),
    }
}

/// The bits in the fraction of a float type, and `None` for an integer type.
pub fn fraction_bits(data_type: DataType) -> Option<u32> {
    Format::of(data_type).map(|format| format.fraction_bits)
}

/// The type that an operand with these `OPERAND_*` flags holds.
pub fn operand_type(data_type: DataType, flags: u32) -> DataType {
    if flags & OPERAND_WIDE == 0 {
        data_type
    } else {
        data_type.accumulator()
    }
}

/// Reduces one element of any number of sources, each its bits and its `OPERAND_*` flags, into one
/// destination. A divisor of zero is none. The scale is `arithmetic.scale`: no address is read.
pub fn reduce(
    arithmetic: &Arithmetic,
    sources: &[(u64, u32)],
    divisor: u32,
    destination_flags: u32,
) -> u64 {
    reduce_to_all(arithmetic, sources, divisor, &[destination_flags])[0]
}

/// As [`reduce`], into several destinations, which decide together whether it is a bit copy.
pub fn reduce_to_all(
    arithmetic: &Arithmetic,
    sources: &[(u64, u32)],
    divisor: u32,
    destination_flags: &[u32],
) -> Vec<u64> {
    let held = |flags| operand_type(arithmetic.data_type, flags);
    if let [(bits, flags)] = *sources
        && flags & OPERAND_SCALED == 0
        && divisor == 0
        && destination_flags.iter().all(|&to| held(to) == held(flags))
    {
        return vec![bits; destination_flags.len()];
    }

    let accumulator = arithmetic.data_type.accumulator();
    let leaves = sources.iter().map(|&(bits, flags)| {
        let value = convert(held(flags), accumulator, bits);
        if flags & OPERAND_SCALED == 0 {
            return value;
        }
        combine(accumulator, Operator::Product, value, arithmetic.scale)
    });
    let weights = sources.iter().map(|&(_, flags)| flags / OPERAND_WEIGHT);
    let result = if weights.clone().any(|weight| weight != 0) {
        let flags = sources.iter().map(|(_, flags)| flags);
        let rounded = held(flags.chain(destination_flags).fold(0, |all, one| all | one));
        average::weighted(rounded, &Vec::from_iter(leaves.zip(weights)), divisor)
    } else {
        let join = |a, b| combine(accumulator, arithmetic.operator, a, b);
        divide(accumulator, tree(leaves.collect(), join), divisor)
    };
    let store = |&flags| convert(accumulator, held(flags), result);
    destination_flags.iter().map(store).collect()
}

fn tree<T: Copy>(mut level: Vec<T>, join: impl Fn(T, T) -> T) -> T {
    while level.len() > 1 {
        let pairs = level.chunks(2).map(|pair| match *pair {
            [a, b] => join(a, b),
            _ => pair[0],
        });
        level = pairs.collect();
    }
    level[0]
}

fn convert(from: DataType, to: DataType, bits: u64) -> u64 {
    match Format::of(from) {
        Some(format) => encode(to, format.decode(bits)),
        None => bits,
    }
}

// An f64 has more than twice the digits of an f32, so rounding a sum, product or quotient first to
// one and then to the other gives what rounding once would.
fn combine(accumulator: DataType, operator: Operator, a: u64, b: u64) -> u64 {
    let Some(format) = Format::of(accumulator) else {
        let a = integer(accumulator, a);
        let b = integer(accumulator, b);
        let result = match operator {
            Operator::Sum => a + b,
            Operator::Product => a.wrapping_mul(b),
            Operator::Max => a.max(b),
            Operator::Min => a.min(b),
        };
        return wrap(accumulator, result);
    };
    let a = format.decode(a);
    let b = format.decode(b);
    format.encode(match operator {
        Operator::Sum => a + b,
        Operator::Product => a * b,
        _ if a.is_nan() => b,
        _ if b.is_nan() => a,
        Operator::Max => std::cmp::max_by(a, b, f64::total_cmp),
        Operator::Min => std::cmp::min_by(a, b, f64::total_cmp),
    })
}

fn divide(accumulator: DataType, bits: u64, divisor: u32) -> u64 {
    if divisor == 0 {
        return bits;
    }
    let Some(format) = Format::of(accumulator) else {
        let quotient = integer(accumulator, bits) / i128::from(divisor);
        return wrap(accumulator, quotient);
    };
    let divisor = format.decode(format.encode(f64::from(divisor)));
    format.encode(format.decode(bits) / divisor)
}

#[cfg(test)]
mod tests {
    use DataType::*;

    use super::*;

    fn run(data_type: DataType, operator: Operator, values: &[f64], divisor: u32) -> f64 {
        let arithmetic = Arithmetic {
            data_type,
            operator,
            scale: 0,
            scale_address: 0,
        };
        let sources: Vec<_> = values.iter().map(|&v| (encode(data_type, v), 0)).collect();
        decode(data_type, reduce(&arithmetic, &sources, divisor, 0))
    }

    #[test]
    fn f32_and_f64_agree_with_the_hardware() {
        let mut awkward = Awkward::new(1);
        for _ in 0..50_000 {
            let bits = awkward.element(F64);
            let value = f64::from_bits(bits);
            if value.is_nan() {
                assert!(decode(F64, bits).is_nan());
                continue;
            }
            assert_eq!(decode(F64, bits).to_bits(), bits);
            assert_eq!(encode(F64, value), bits);
            let single = value as f32;
            assert_eq!(encode(F32, value), u64::from(single.to_bits()));
            assert_eq!(decode(F32, single.to_bits().into()), f64::from(single));
        }
    }

    #[test]
    fn narrow_floats_have_their_published_limits() {
        for (data_type, largest_bits, largest, smallest, overflow) in [
            (F16, 0x7bff, 65504.0, -24, 0x7c00),
            (Bf16, 0x7f7f, 255.0 * 2f64.powi(120), -133, 0x7f80),
            (F8E4M3, 0x7e, 448.0, -9, 0x7e),
            (F8E5M2, 0x7b, 57344.0, -16, 0x7b),
        ] {
            assert_eq!(decode(data_type, largest_bits), largest);
            assert_eq!(decode(data_type, 1), 2f64.powi(smallest));
            assert_eq!(encode(data_type, largest * 1.2), overflow);
            assert_eq!(encode(data_type, f64::INFINITY), overflow);
            assert_eq!(encode(data_type, 2f64.powi(smallest) * 0.5), 0);
            assert_eq!(encode(data_type, 2f64.powi(smallest) * 1.5), 2);
        }
        assert_eq!(encode(F16, -f64::NAN), 0x7fff);
        assert!(decode(F8E4M3, 0xff).is_nan());
        assert_eq!(decode(F8E5M2, 0xfc), f64::NEG_INFINITY);
    }

    #[test]
    fn sources_combine_in_pairs() {
        let big = 2f64.powi(24);
        // From left to right, each 1 would be rounded away.
        let sum = run(F32, Operator::Sum, &[big, 1.0, 1.0, 1.0, -big], 0);
        assert_eq!(sum, 2.0);
    }

    #[test]
    fn nan_loses_and_zeros_are_ordered() {
        assert_eq!(run(F16, Operator::Min, &[f64::NAN, 3.0], 0), 3.0);
        assert!(run(F32, Operator::Max, &[-0.0, 0.0, -0.0], 0).is_sign_positive());
        assert!(run(F32, Operator::Min, &[0.0, -0.0, 0.0], 0).is_sign_negative());
    }

    #[test]
    fn an_integer_average_wraps_then_truncates() {
        assert_eq!(run(I8, Operator::Sum, &[127.0, 2.0], 2), -63.0);
        assert_eq!(run(U8, Operator::Sum, &[200.0, 50.0], 258), 0.0);
    }
}
