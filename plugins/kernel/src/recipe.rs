//! Decides on the host all that the threads of a reduction have in common.

use anyccl_plugin_api::abi::{
    Arithmetic, DataType, MAX_OPERANDS, OPERAND_SCALED, OPERAND_WEIGHT, OPERAND_WIDE, Operator,
    Reduction,
};
use anyccl_plugin_api::{Error, Result};

use crate::Grid;
use crate::layout::{FNUZ, Method, Recipe, ReduceArguments, WEIGHTED};

const VECTOR_BYTES: u8 = 16;
const REDUCE_THREADS: u32 = 256;

impl ReduceArguments {
    /// The arguments for a reduction, or `None` if it would change nothing.
    pub fn new(reduction: &Reduction) -> Result<Option<Self>> {
        let (sources, destinations) =
            operand_counts(reduction.source_count, reduction.destination_count)?;
        let spans = reduction.sources[..sources].iter();
        let spans = spans.chain(&reduction.destinations[..destinations]);
        let mut recipe = Recipe::new(
            &reduction.arithmetic,
            reduction.count,
            reduction.divisor,
            sources,
            spans.clone().map(|span| span.flags),
        );
        let mut addresses = [0; 2 * MAX_OPERANDS];
        let mut used = 0;
        for span in spans {
            if used > 0 && recipe.method == Method::Copy && span.address == addresses[0] {
                recipe.destinations -= 1;
            } else {
                addresses[used] = span.address;
                used += 1;
            }
        }
        let flags = reduction.sources.map(|span| span.flags);
        Ok(recipe.has_effect().then_some(Self {
            recipe,
            addresses,
            flags,
        }))
    }

    /// The arguments for a copy.
    pub fn copy(destination: u64, source: u64, bytes: u64) -> Self {
        let mut addresses = [0; 2 * MAX_OPERANDS];
        addresses[..2].copy_from_slice(&[source, destination]);
        let recipe = Recipe::copy(bytes, 1);
        Self {
            recipe,
            addresses,
            flags: [0; MAX_OPERANDS],
        }
    }

    /// A grid that gives each thread one tile, if the device has room for that.
    pub fn grid(&self, multiprocessors: u32) -> Grid {
        let blocks = self.recipe.tiles().div_ceil(REDUCE_THREADS.into());
        Grid {
            blocks: blocks.clamp(1, u64::from(2 * multiprocessors)) as u32,
            threads: REDUCE_THREADS,
        }
    }
}

impl Recipe {
    /// `flags` has those of the sources, then those of the destinations.
    pub(crate) fn new(
        arithmetic: &Arithmetic,
        count: u64,
        divisor: u32,
        sources: usize,
        flags: impl Iterator<Item = u32>,
    ) -> Self {
        let data_type = arithmetic.data_type;
        let mut wide = 0u16;
        let mut scaled = 0u8;
        let mut operands = 0;
        let mut operation = arithmetic.operator as u8;
        for flags in flags {
            if flags >= OPERAND_WEIGHT {
                operation = WEIGHTED;
            }
            wide |= u16::from(flags & OPERAND_WIDE != 0 && data_type.is_narrow()) << operands;
            if operands < sources {
                scaled |= u8::from(flags & OPERAND_SCALED != 0) << operands;
            }
            operands += 1;
        }
        let destinations = (operands - sources) as u8;
        let one_width = wide == 0 || wide.count_ones() as usize == operands;
        if sources == 1 && scaled == 0 && divisor == 0 && one_width {
            let element_bytes = if wide == 0 { data_type.bytes() } else { 4 };
            return Self::copy(count * element_bytes, destinations);
        }

        let (method, unit) = match data_type {
            DataType::I8 | DataType::U8 | DataType::I32 | DataType::U32 => (Method::Integer32, 4),
            DataType::I64 | DataType::U64 => (Method::Integer64, 2),
            DataType::F64 => (Method::Float64, 2),
            DataType::F16 if wide == 0 => (Method::Halves, 8),
            DataType::Bf16 if wide == 0 => (Method::BrainHalves, 8),
            _ => (Method::Float32, 4),
        };
        let scale = match data_type {
            DataType::I8 | DataType::U8 => arithmetic.scale << 24,
            _ => arithmetic.scale,
        };
        Self {
            count,
            scale,
            scale_address: if scaled == 0 {
                0
            } else {
                arithmetic.scale_address
            },
            divisor,
            wide,
            scaled,
            data_type: data_type as u8,
            operation,
            method,
            element_bytes: data_type.bytes() as u8,
            unit,
            sources: sources as u8,
            destinations,
            loans: 0,
            has_lent: 0,
        }
    }

    /// Has its 8-bit floats, if any, read and written as `FLOAT8_FNUZ`.
    pub fn use_fnuz(&mut self) {
        if self.data_type >= DataType::F8E4M3 as u8 {
            self.data_type += FNUZ;
        }
    }

    pub(crate) fn has_effect(&self) -> bool {
        self.count > 0 && self.destinations + self.loans > 0
    }

    /// How many threads it can keep busy.
    pub(crate) fn tiles(&self) -> u64 {
        let rows = MAX_OPERANDS as u64 / u64::from(self.sources.next_power_of_two().max(2));
        self.count.div_ceil(rows * u64::from(self.unit))
    }

    pub(crate) fn operand_bytes(&self, operand: usize) -> u64 {
        match self.wide >> operand & 1 {
            1 => self.count * 4,
            _ => self.count * u64::from(self.element_bytes),
        }
    }

    fn copy(bytes: u64, destinations: u8) -> Self {
        Self {
            count: bytes,
            scale: 0,
            scale_address: 0,
            divisor: 0,
            wide: 0,
            scaled: 0,
            data_type: DataType::U8 as u8,
            operation: Operator::Sum as u8,
            method: Method::Copy,
            element_bytes: 1,
            unit: VECTOR_BYTES,
            sources: 1,
            destinations,
            loans: 0,
            has_lent: 0,
        }
    }
}

pub(crate) fn operand_counts(sources: u32, destinations: u32) -> Result<(usize, usize)> {
    let counts = (sources as usize, destinations as usize);
    let allowed = 1..=MAX_OPERANDS;
    if allowed.contains(&counts.0) && allowed.contains(&counts.1) {
        return Ok(counts);
    }
    Err(Error::invalid(format!(
        "a reduction has {sources} sources and {destinations} destinations, \
         but needs 1 to {MAX_OPERANDS} of each"
    )))
}
