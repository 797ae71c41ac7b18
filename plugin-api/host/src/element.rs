use anyccl_plugin_api::abi::DataType;
use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// A Rust type that collectives can carry.
///
/// # Safety
///
/// Its size must be that of `DATA_TYPE`.
pub unsafe trait Element: Pod + Send + Sync {
    /// The type that it stands for.
    const DATA_TYPE: DataType;
}

/// The bits of an OCP 8-bit float with four exponent bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct F8E4M3(pub u8);

/// The bits of an OCP 8-bit float with five exponent bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct F8E5M2(pub u8);

/// What the bits of the two 8-bit floats mean to a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Float8 {
    /// The formats of the Open Compute Project.
    Ocp,
    /// The formats with no infinity and no negative zero.
    Fnuz,
}

macro_rules! elements {
    ($($type:ty => $name:ident),*) => {$(
        const _: () = assert!(size_of::<$type>() as u64 == DataType::$name.bytes());
        // SAFETY: the size is asserted above.
        unsafe impl Element for $type {
            const DATA_TYPE: DataType = DataType::$name;
        }
    )*};
}
elements!(
    i8 => I8, u8 => U8, i32 => I32, u32 => U32, i64 => I64, u64 => U64, f16 => F16, f32 => F32,
    f64 => F64, bf16 => Bf16, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2
);

/// The bits of the accumulator that equals the element in the low bytes of `bits`.
pub fn widen(data_type: DataType, bits: u64, float8: Float8) -> u64 {
    let value = match data_type {
        DataType::F8E4M3 if float8 == Float8::Fnuz => from_fnuz(bits as u8, 3, 8),
        DataType::F8E5M2 if float8 == Float8::Fnuz => from_fnuz(bits as u8, 2, 16),
        DataType::F16 => f16::from_bits(bits as u16).to_f32(),
        DataType::Bf16 => bf16::from_bits(bits as u16).to_f32(),
        DataType::F8E5M2 => f16::from_bits((bits as u16) << 8).to_f32(),
        DataType::F8E4M3 if bits & 0x7f == 0x7f => f32::NAN,
        DataType::F8E4M3 => {
            // The same fields as a half, whose exponent's bias is 8 more.
            let fields = (bits & 0x80) << 8 | (bits & 0x7f) << 7;
            f16::from_bits(fields as u16).to_f32() * 256.0
        }
        _ => return bits & u64::MAX >> (64 - 8 * data_type.bytes()),
    };
    value.to_bits().into()
}

fn from_fnuz(bits: u8, fraction_bits: u32, bias: u32) -> f32 {
    if bits == 0x80 {
        return f32::NAN;
    }
    let hidden = 1 << fraction_bits;
    let units = match (u64::from(bits & 0x7f) / hidden, u64::from(bits) % hidden) {
        (0, fraction) => fraction,
        (exponent, fraction) => (hidden + fraction) << (exponent - 1),
    };
    let magnitude = units as f32 / (hidden << (bias - 1)) as f32;
    if bits > 0x80 { -magnitude } else { magnitude }
}

#[cfg(test)]
mod tests {
    use anyccl_conformance::reference::{decode, fnuz};

    use super::*;

    #[test]
    fn widening_keeps_the_value_of_every_fnuz_float() {
        for data_type in [DataType::F8E4M3, DataType::F8E5M2] {
            for bits in 0..256 {
                let expected = (fnuz::decode(data_type, bits) as f32).to_bits();
                assert_eq!(widen(data_type, bits, Float8::Fnuz), u64::from(expected));
            }
        }
    }

    #[test]
    fn widening_keeps_the_value_of_every_narrow_float() {
        for data_type in DataType::ALL.into_iter().filter(|t| t.is_narrow()) {
            for bits in 0..1 << (8 * data_type.bytes()) {
                let wide = f64::from(f32::from_bits(widen(data_type, bits, Float8::Ocp) as u32));
                let expected = decode(data_type, bits);
                let same = wide.to_bits() == expected.to_bits();
                assert!(same || wide.is_nan() && expected.is_nan(), "{bits:#x}");
            }
        }
    }
}
