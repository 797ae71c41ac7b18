//! The kernels, and their arguments as kernel/*.h lay them out.

use std::ffi::CStr;

use anyccl_plugin_api::abi::{
    DataType, Flag, MAX_OPERANDS, OPERAND_SCALED, OPERAND_WIDE, Reduction, Span,
};
use anyccl_plugin_api::{Error, Result};
use bytemuck::{Pod, Zeroable};

/// A kernel's place among those of [`BASE`] and then [`DOUBLES`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kernel {
    StoreFlags,
    Integers,
    Floats,
    Doubles,
}

pub struct Module {
    pub spirv: &'static [u8],
    pub kernels: &'static [&'static CStr],
}

pub const BASE: Module = Module {
    spirv: include_bytes!("../kernel/base.spv"),
    kernels: &[c"store_flags", c"reduce_integers", c"reduce_floats"],
};
pub const DOUBLES: Module = Module {
    spirv: include_bytes!("../kernel/doubles.spv"),
    kernels: &[c"reduce_doubles"],
};

pub const FLAGS_A_LAUNCH: usize = 16;
/// The runtime may number work-items with an `int`.
const ELEMENTS_A_LAUNCH: u64 = 1 << 30;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Flags {
    count: u64,
    pairs: [[u64; 2]; FLAGS_A_LAUNCH],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Arguments {
    pub count: u64,
    scale: u64,
    scale_address: u64,
    operation: u32,
    divisor: u32,
    source_count: u32,
    destination_count: u32,
    bytes: u32,
    is_signed: u32,
    fraction_bits: u32,
    /// The bits of the largest finite value.
    largest: u32,
    sources: [Operand; MAX_OPERANDS],
    destinations: [Operand; MAX_OPERANDS],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Operand {
    address: u64,
    flags: u32,
    bytes: u32,
}

impl Kernel {
    pub fn reducing(data_type: DataType) -> Self {
        match data_type.accumulator() {
            DataType::F32 => Self::Floats,
            DataType::F64 => Self::Doubles,
            _ => Self::Integers,
        }
    }
}

impl Flags {
    pub fn new(flags: &[Flag]) -> Self {
        let mut this = Self::zeroed();
        this.count = flags.len() as u64;
        for (pair, flag) in this.pairs[..flags.len()].iter_mut().zip(flags) {
            *pair = [flag.address, flag.value];
        }
        this
    }
}

impl Arguments {
    pub fn new(reduction: &Reduction) -> Result<Self> {
        let counts = [reduction.source_count, reduction.destination_count];
        if counts.contains(&0) || counts.iter().any(|&count| count as usize > MAX_OPERANDS) {
            return Err(Error::invalid(format!(
                "a reduction has {} sources and {} destinations, but needs 1 to {MAX_OPERANDS} \
                 of each",
                counts[0], counts[1]
            )));
        }
        let data_type = reduction.arithmetic.data_type;
        let (fraction_bits, largest) = match data_type {
            DataType::F16 => (10, 0x7bff),
            DataType::Bf16 => (7, 0x7f7f),
            DataType::F8E4M3 => (3, 0x7e),
            DataType::F8E5M2 => (2, 0x7b),
            _ => (0, 0),
        };
        let operand = |span: Span| Operand {
            address: span.address,
            flags: span.flags,
            bytes: match span.flags & OPERAND_WIDE {
                0 => data_type.bytes() as u32,
                _ => data_type.accumulator().bytes() as u32,
            },
        };
        let mut this = Self {
            count: reduction.count,
            scale: reduction.arithmetic.scale,
            scale_address: reduction.arithmetic.scale_address,
            operation: reduction.arithmetic.operator as u32,
            divisor: reduction.divisor,
            source_count: counts[0],
            destination_count: counts[1],
            bytes: data_type.bytes() as u32,
            is_signed: matches!(data_type, DataType::I8 | DataType::I32 | DataType::I64).into(),
            fraction_bits,
            largest,
            sources: reduction.sources.map(operand),
            destinations: reduction.destinations.map(operand),
        };
        this.sources[counts[0] as usize..].fill(Operand::zeroed());
        this.destinations[counts[1] as usize..].fill(Operand::zeroed());
        Ok(this)
    }

    /// If the source is to be copied bit for bit: the destination, source and size of each copy.
    pub fn copies(&self) -> Option<impl Iterator<Item = [u64; 3]>> {
        let source = self.sources[0];
        let destinations = &self.destinations[..self.destination_count as usize];
        let is_copy = self.source_count == 1
            && self.divisor == 0
            && source.flags & OPERAND_SCALED == 0
            && destinations.iter().all(|to| to.bytes == source.bytes);
        let others = (destinations.iter()).filter(move |to| to.address != source.address);
        let bytes = self.count * u64::from(source.bytes);
        is_copy.then(|| others.map(move |to| [to.address, source.address, bytes]))
    }

    /// The same work, in parts that one launch can do.
    pub fn launches(self) -> impl Iterator<Item = Self> {
        let starts = (0..self.count).step_by(ELEMENTS_A_LAUNCH as usize);
        starts.map(move |start| {
            let mut part = self;
            part.count = (self.count - start).min(ELEMENTS_A_LAUNCH);
            for operand in part.sources.iter_mut().chain(&mut part.destinations) {
                operand.address += start * u64::from(operand.bytes);
            }
            part
        })
    }
}
