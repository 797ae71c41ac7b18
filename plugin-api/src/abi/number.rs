use abi_stable::StableAbi;

/// The type of an element. The values are NCCL's.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, StableAbi)]
pub enum DataType {
    /// Signed 8-bit integer.
    I8 = 0,
    /// Unsigned 8-bit integer.
    U8 = 1,
    /// Signed 32-bit integer.
    I32 = 2,
    /// Unsigned 32-bit integer.
    U32 = 3,
    /// Signed 64-bit integer.
    I64 = 4,
    /// Unsigned 64-bit integer.
    U64 = 5,
    /// IEEE 754 binary16. A narrow float.
    F16 = 6,
    /// IEEE 754 binary32.
    F32 = 7,
    /// IEEE 754 binary64.
    F64 = 8,
    /// bfloat16. A narrow float.
    Bf16 = 9,
    /// OCP 8-bit float with 4 exponent bits and no infinity. A narrow float.
    F8E4M3 = 10,
    /// OCP 8-bit float with 5 exponent bits. A narrow float.
    F8E5M2 = 11,
}

impl DataType {
    /// Every type, indexed by its value.
    /// cbindgen:ignore
    pub const ALL: [Self; 12] = [
        Self::I8,
        Self::U8,
        Self::I32,
        Self::U32,
        Self::I64,
        Self::U64,
        Self::F16,
        Self::F32,
        Self::F64,
        Self::Bf16,
        Self::F8E4M3,
        Self::F8E5M2,
    ];

    /// The size of one element.
    #[inline]
    pub const fn bytes(self) -> u64 {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether this is a float of fewer than 32 bits.
    #[inline]
    pub const fn is_narrow(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F8E4M3 | Self::F8E5M2)
    }

    /// The type in which elements are combined.
    #[inline]
    pub const fn accumulator(self) -> Self {
        if self.is_narrow() { Self::F32 } else { self }
    }

    /// The name that users type and read.
    pub const fn name(self) -> &'static str {
        match self {
            Self::I8 => "i8",
            Self::U8 => "u8",
            Self::I32 => "i32",
            Self::U32 => "u32",
            Self::I64 => "i64",
            Self::U64 => "u64",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::Bf16 => "bf16",
            Self::F8E4M3 => "f8e4m3",
            Self::F8E5M2 => "f8e5m2",
        }
    }
}

/// How two values combine.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, StableAbi)]
pub enum Operator {
    /// Addition. Integers wrap.
    Sum = 0,
    /// Multiplication. Integers wrap.
    Product = 1,
    /// The larger. A NaN loses to a number, and +0 is larger than -0.
    Max = 2,
    /// The smaller. A NaN loses to a number, and -0 is smaller than +0.
    Min = 3,
}

/// The most sources, and the most destinations, of one reduction.
pub const MAX_OPERANDS: usize = 8;

/// The operand holds accumulators (`f32` for a narrow float) instead of elements.
pub const OPERAND_WIDE: u32 = 1;
/// The source is multiplied by the scale before it is combined.
pub const OPERAND_SCALED: u32 = 2;
/// A hint: the destination is part of a buffer that is too large to stay in the cache.
pub const OPERAND_UNCACHED: u32 = 4;
/// A hint: another core wrote the source and will write there again, and nobody needs it after this
/// reduction. The device may overwrite it. It overlaps no other operand.
pub const OPERAND_SPENT: u32 = 8;

/// The arithmetic of a reduction. Every device must give the same bits:
///
/// 1. Each source becomes the accumulator type (`f32` for a narrow float, else the data type), and
///    is multiplied by the scale if it is `OPERAND_SCALED`.
/// 2. The sources combine in a fixed tree: neighbours in pairs, level by level, with an odd last
///    one carried up. Five sources give `((a b) (c d)) e`.
/// 3. The result is divided by the divisor, if there is one, even if that is 1 or is beyond the
///    range of the data type. Integers truncate towards zero.
/// 4. It is stored in each destination, rounded to nearest even. A value beyond an 8-bit float's
///    range, infinity too, becomes its largest finite value. A NaN is stored with the sign bit
///    clear and every other bit set.
///
/// Each operation rounds once: no fused multiply-add, and no flush to zero. One source with no
/// scale, no divisor and the width of all its destinations is copied bit for bit instead.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct Arithmetic {
    /// The type of the elements.
    pub data_type: DataType,
    /// How they combine.
    pub operator: Operator,
    /// The scale: an accumulator's bits, in the low bytes.
    pub scale: u64,
    /// If not zero, the device address of an element of the data type. It is read when the
    /// reduction runs, and replaces `scale`.
    pub scale_address: u64,
}
