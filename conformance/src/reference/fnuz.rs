//! The 8-bit floats of `FLOAT8_FNUZ`, by a search of all their values.

use anyccl_plugin_api::abi::DataType;

const NAN: u64 = 0x80;

/// The value that the bits of an 8-bit float stand for.
pub fn decode(data_type: DataType, bits: u64) -> f64 {
    let (steps, bias) = match data_type {
        DataType::F8E4M3 => (8, 8),
        _ => (4, 16),
    };
    let exponent = bits % 128 / steps;
    let fraction = (bits % steps) as f64 / steps as f64;
    let magnitude = match exponent {
        0 => 2.0 * fraction,
        _ => (1.0 + fraction) * f64::from(1u32 << exponent),
    } / f64::from(1 << bias);
    match bits {
        NAN => f64::NAN,
        ..NAN => magnitude,
        _ => -magnitude,
    }
}

/// The bits that a reduction stores for `value`: the nearest, and of two the even ones.
pub fn encode(data_type: DataType, value: f64) -> u64 {
    if value.is_nan() {
        return NAN;
    }
    let magnitude = value.abs().min(decode(data_type, 0x7f));
    let distance = |bits| (decode(data_type, bits) - magnitude).abs();
    let nearer =
        |a: &u64, b: &u64| (distance(*a).total_cmp(&distance(*b))).then((a % 2).cmp(&(b % 2)));
    match (0..NAN).min_by(nearer).unwrap_or(0) {
        bits @ 1.. if value < 0.0 => bits | 0x80,
        bits => bits,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_extremes_are_those_that_amd_publishes() {
        for (data_type, one, largest, least) in [
            (DataType::F8E4M3, 0x40, 240.0, 1.0 / 1024.0),
            (DataType::F8E5M2, 0x40, 57344.0, 1.0 / 131_072.0),
        ] {
            let values = [one, 0x7f, 0x81].map(|bits| decode(data_type, bits));
            assert_eq!(values, [1.0, largest, -least]);
            let codes = [-0.0, -1e9, 1.5 * least].map(|value| encode(data_type, value));
            assert_eq!(codes, [0, 0xff, 2]);
        }
    }
}
