//! What the bits of each type mean.

use anyccl_plugin_api::abi::DataType;

/// A binary float: a sign, an exponent and a fraction, from the top bit down.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub fraction_bits: u32,
    /// The bits of the largest finite value. Above them come infinity, if any, and then NaNs.
    pub largest: u64,
    exponent_bits: u32,
    has_infinity: bool,
    saturates: bool,
}

impl Format {
    /// The format of a float type, and `None` for an integer type.
    pub fn of(data_type: DataType) -> Option<Self> {
        let (exponent_bits, fraction_bits, largest) = match data_type {
            DataType::F64 => (11, 52, 0x7fef_ffff_ffff_ffff),
            DataType::F32 => (8, 23, 0x7f7f_ffff),
            DataType::F16 => (5, 10, 0x7bff),
            DataType::Bf16 => (8, 7, 0x7f7f),
            DataType::F8E4M3 => (4, 3, 0x7e),
            DataType::F8E5M2 => (5, 2, 0x7b),
            _ => return None,
        };
        Some(Self {
            fraction_bits,
            largest,
            exponent_bits,
            has_infinity: data_type != DataType::F8E4M3,
            saturates: data_type.bytes() == 1,
        })
    }

    pub fn sign(self) -> u64 {
        1 << (self.exponent_bits + self.fraction_bits)
    }

    pub fn decode(self, bits: u64) -> f64 {
        let unsigned = bits & (self.sign() - 1);
        let magnitude = if unsigned <= self.largest {
            let (significand, exponent) = self.split(unsigned);
            significand as f64 * power_of_two(exponent)
        } else if unsigned == self.largest + 1 && self.has_infinity {
            f64::INFINITY
        } else {
            f64::NAN
        };
        let negative = bits & self.sign() != 0;
        if negative { -magnitude } else { magnitude }
    }

    pub fn encode(self, value: f64) -> u64 {
        if value.is_nan() {
            return self.sign() - 1;
        }
        let overflow = self.largest + u64::from(!self.saturates);
        let magnitude = if value.is_infinite() {
            overflow
        } else {
            self.round(value.abs()).min(overflow)
        };
        magnitude | (self.sign() * u64::from(value.is_sign_negative()))
    }

    /// The power of two that the lowest bit of a subnormal is worth.
    fn least_exponent(self) -> i32 {
        let bias = (1 << (self.exponent_bits - 1)) - 1;
        1 - bias - self.fraction_bits as i32
    }

    /// A finite magnitude as a whole number, and the power of two that multiplies it.
    fn split(self, unsigned: u64) -> (u64, i32) {
        let hidden = 1 << self.fraction_bits;
        let field = (unsigned / hidden) as i32;
        let fraction = unsigned % hidden;
        match field {
            0 => (fraction, self.least_exponent()),
            _ => (hidden + fraction, self.least_exponent() + field - 1),
        }
    }

    /// The bits nearest to a finite magnitude, were the exponent field without limit.
    fn round(self, magnitude: f64) -> u64 {
        let leading = (magnitude.to_bits() >> 52) as i32 - 1023;
        let exponent = (leading - self.fraction_bits as i32).max(self.least_exponent());
        let significand = (magnitude / power_of_two(exponent)).round_ties_even() as u64;
        // The significand's hidden bit adds one to the exponent field, and a carry out of it two.
        (((exponent - self.least_exponent()) as u64) << self.fraction_bits) + significand
    }
}

/// The value of an integer's bits.
pub(super) fn integer(data_type: DataType, bits: u64) -> i128 {
    let modulus = 1 << (8 * data_type.bytes());
    let value = i128::from(bits) % modulus;
    let signed = matches!(data_type, DataType::I8 | DataType::I32 | DataType::I64);
    if signed && value >= modulus / 2 {
        value - modulus
    } else {
        value
    }
}

/// The low bits of `value` that the type holds.
pub(super) fn wrap(data_type: DataType, value: i128) -> u64 {
    value as u64 & (u64::MAX >> (64 - 8 * data_type.bytes()))
}

/// Exact from -1074 to 1023, which `powi` does not promise.
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(match exponent {
        ..-1022 => 1 << (exponent + 1074),
        _ => ((exponent + 1023) as u64) << 52,
    })
}
