//! One reduction, run on a device and compared with the reference in every byte, those around the
//! operands included. Only a spent source may hold anything.

use std::array::from_fn;
use std::fmt;

use anyccl_plugin_api::Device;
use anyccl_plugin_api::abi::{
    Arithmetic, DataType, OPERAND_SCALED, OPERAND_SPENT, OPERAND_UNCACHED, OPERAND_WEIGHT,
    OPERAND_WIDE, Operator, Reduction, Span,
};

use super::PluginFile;
use super::rig::{DEFAULT, Rig};
use crate::compare::{first_difference, list};
use anyccl_conformance::reference::{self, Awkward, operand_type};

const ARENA_BYTES: usize = 16 << 20;
/// Operands lie at least this far apart, and their offsets count from a multiple of it.
const GAP: usize = 128;
const FILLER: u8 = 0xa5;
/// Random sources repeat after this many elements, which keeps the reference quick. It is prime,
/// so that no block size hides a misplaced element.
const PERIOD: usize = 257;

#[derive(Clone, Debug)]
pub(super) struct Case {
    pub data_type: DataType,
    pub operator: Operator,
    pub count: usize,
    pub scale: Scale,
    pub divisor: u32,
    pub sources: Vec<Operand>,
    pub destinations: Vec<Operand>,
    /// Pairs of a destination and the source that it replaces, with that source's flags and offset.
    pub in_place: Vec<(usize, usize)>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Operand {
    pub flags: u32,
    /// Bytes past an aligned address.
    pub offset: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Scale {
    Accumulator(u64),
    ElementInMemory(u64),
}

pub(crate) struct Runner<'a> {
    pub awkward: Awkward,
    device: &'a PluginFile,
    rig: Rig<'a>,
    arena: u64,
    arena_bytes: usize,
}

impl Case {
    /// A sum of aligned sources into one destination. Its length needs whole vectors and a remainder.
    pub fn new(data_type: DataType, sources: usize) -> Self {
        Self {
            data_type,
            operator: Operator::Sum,
            count: 83,
            scale: Scale::Accumulator(0),
            divisor: 0,
            sources: vec![Operand::default(); sources],
            destinations: vec![Operand::default()],
            in_place: Vec::new(),
        }
    }

    pub fn operands(&mut self) -> impl Iterator<Item = &mut Operand> {
        self.sources.iter_mut().chain(&mut self.destinations)
    }

    fn width(&self, operand: &Operand) -> usize {
        operand_type(self.data_type, operand.flags).bytes() as usize
    }

    /// What each destination should hold.
    fn expected(&self, inputs: &[Vec<u64>]) -> Vec<Vec<u64>> {
        let data_type = self.data_type;
        let accumulator = self.data_type.accumulator();
        let scale = match self.scale {
            Scale::ElementInMemory(bits) if data_type.is_narrow() => {
                reference::encode(accumulator, reference::decode(data_type, bits))
            }
            Scale::Accumulator(bits) | Scale::ElementInMemory(bits) => bits,
        };
        let arithmetic = self.arithmetic(scale, 0);
        let flags: Vec<_> = self.destinations.iter().map(|to| to.flags).collect();
        let mut outputs = vec![Vec::new(); flags.len()];
        for index in 0..inputs[0].len() {
            let sources = inputs.iter().zip(&self.sources);
            let sources: Vec<_> = sources
                .map(|(all, from)| (all[index], from.flags))
                .collect();
            let results = reference::reduce_to_all(&arithmetic, &sources, self.divisor, &flags);
            for (output, result) in outputs.iter_mut().zip(results) {
                output.push(result);
            }
        }
        outputs
    }

    fn reduction(&self, arithmetic: Arithmetic, from: &[Span], to: &[Span]) -> Reduction {
        let padded = |spans: &[Span]| from_fn(|at| spans.get(at).copied().unwrap_or_default());
        Reduction {
            arithmetic,
            count: self.count as u64,
            divisor: self.divisor,
            source_count: from.len() as u32,
            destination_count: to.len() as u32,
            sources: padded(from),
            destinations: padded(to),
        }
    }

    fn arithmetic(&self, scale: u64, scale_address: u64) -> Arithmetic {
        Arithmetic {
            data_type: self.data_type,
            operator: self.operator,
            scale,
            scale_address,
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operator = ["sum", "product", "maximum", "minimum"][self.operator as usize];
        write!(
            f,
            "a {operator} of {} {}",
            self.count,
            self.data_type.name()
        )?;
        if (self.sources.iter()).any(|source| source.flags & OPERAND_SCALED != 0) {
            match self.scale {
                Scale::Accumulator(bits) => write!(f, ", with the scale {bits:#x}")?,
                Scale::ElementInMemory(bits) => write!(f, ", with the scale {bits:#x} in memory")?,
            }
        }
        if self.divisor != 0 {
            write!(f, ", divided by {}", self.divisor)?;
        }
        write!(f, "\nsources: {}", list(&self.sources))?;
        write!(f, "\ndestinations: {}", list(&self.destinations))?;
        let mut in_place = self.in_place.iter();
        in_place.try_for_each(|(to, from)| write!(f, "\ndestination {to} is source {from}"))
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "offset {}", self.offset)?;
        let names = [
            (OPERAND_WIDE, "wide"),
            (OPERAND_SCALED, "scaled"),
            (OPERAND_UNCACHED, "uncached"),
            (OPERAND_SPENT, "spent"),
        ];
        for (_, name) in names.iter().filter(|(flag, _)| self.flags & flag != 0) {
            write!(f, " {name}")?;
        }
        match self.flags / OPERAND_WEIGHT {
            0 => Ok(()),
            weight => write!(f, " weight {weight}"),
        }
    }
}

impl<'a> Runner<'a> {
    pub fn new(device: &'a PluginFile) -> Self {
        Self::with_arena(device, ARENA_BYTES)
    }

    /// A runner for cases whose operands take up to that many bytes.
    pub fn with_arena(device: &'a PluginFile, arena_bytes: usize) -> Self {
        let rig = Rig::new(device);
        Self {
            awkward: Awkward::new(7),
            device,
            arena: rig.memory(arena_bytes),
            arena_bytes,
            rig,
        }
    }

    /// Checks the case on awkward values.
    pub(super) fn check(&mut self, case: &Case) {
        let inputs = case.sources.iter().map(|source| {
            let held = operand_type(case.data_type, source.flags);
            let indices = 0..case.count.min(PERIOD);
            indices.map(|_| self.awkward.element(held)).collect()
        });
        let inputs: Vec<_> = inputs.collect();
        self.check_on(case, &inputs);
    }

    /// Checks the case on the given elements of each source, repeated to the case's length.
    pub(super) fn check_on(&self, case: &Case, inputs: &[Vec<u64>]) {
        let mut end = GAP;
        let mut place = |operand: &Operand| {
            let start = end + operand.offset;
            end = (start + case.count * case.width(operand) + GAP).next_multiple_of(GAP);
            (start, *operand)
        };
        let sources: Vec<_> = case.sources.iter().map(&mut place).collect();
        let mut destinations: Vec<_> = case.destinations.iter().map(&mut place).collect();
        assert!(end <= self.arena_bytes, "the check is too large: {case}");
        let mut case = case.clone();
        for &(destination, source) in &case.in_place {
            destinations[destination] = sources[source];
            case.destinations[destination] = case.sources[source];
        }

        let mut image = vec![FILLER; end];
        fill(&mut image, &case, &sources, inputs);
        let arithmetic = match case.scale {
            Scale::Accumulator(bits) => case.arithmetic(bits, 0),
            Scale::ElementInMemory(bits) => {
                let width = case.data_type.bytes() as usize;
                image[width..][..width].copy_from_slice(&bits.to_le_bytes()[..width]);
                case.arithmetic(0, self.arena + width as u64)
            }
        };
        let spans = |placed: &[(usize, Operand)]| {
            let span = |&(start, Operand { flags, .. })| {
                let address = self.arena + start as u64;
                Span { address, flags }
            };
            placed.iter().map(span).collect::<Vec<_>>()
        };
        let from = spans(&sources);
        let to = spans(&destinations);
        let reduction = case.reduction(arithmetic, &from, &to);

        self.rig.upload(self.arena, &image);
        // SAFETY: every operand lies in the arena.
        let reduced = unsafe { self.device.reduce(DEFAULT, &reduction) };
        reduced.unwrap_or_else(|error| panic!("reduce failed: {error}\nin {case}"));
        let actual = self.rig.download(self.arena, end);

        fill(&mut image, &case, &destinations, &case.expected(inputs));
        for (start, source) in &sources {
            if source.flags & OPERAND_SPENT != 0 {
                let spent = *start..start + case.count * case.width(source);
                image[spent.clone()].copy_from_slice(&actual[spent]);
            }
        }
        if actual != image {
            let difference = explain(&case, &destinations, inputs, &actual, &image);
            panic!("{difference}\nin {case}");
        }
    }
}

/// A sum of `u64` elements at plain addresses.
pub(super) fn sum(count: usize, sources: &[u64], destination: u64) -> Reduction {
    let plain = |&address: &u64| Span { address, flags: 0 };
    let sources = Vec::from_iter(sources.iter().map(plain));
    let mut case = Case::new(DataType::U64, 0);
    case.count = count;
    case.reduction(case.arithmetic(0, 0), &sources, &[plain(&destination)])
}

fn fill(image: &mut [u8], case: &Case, placed: &[(usize, Operand)], elements: &[Vec<u64>]) {
    for ((start, operand), elements) in placed.iter().zip(elements) {
        let width = case.width(operand);
        let mut period = Vec::new();
        for bits in elements {
            period.extend_from_slice(&bits.to_le_bytes()[..width]);
        }
        // Long blocks are quick to copy, even in a build that is not optimised.
        let period = period.repeat((case.count / elements.len()).clamp(1, 256));
        for chunk in image[*start..][..case.count * width].chunks_mut(period.len()) {
            chunk.copy_from_slice(&period[..chunk.len()]);
        }
    }
}

/// Says where two images first differ.
fn explain(
    case: &Case,
    destinations: &[(usize, Operand)],
    inputs: &[Vec<u64>],
    actual: &[u8],
    expected: &[u8],
) -> String {
    let byte = first_difference(actual, expected).unwrap_or_default();
    for (number, &(start, operand)) in destinations.iter().enumerate() {
        let width = case.width(&operand);
        if !(start..start + case.count * width).contains(&byte) {
            continue;
        }
        let index = (byte - start) / width;
        let element = |image: &[u8]| {
            let bytes = image[start + index * width..][..width].iter().rev();
            bytes.fold(0, |bits, &byte| bits << 8 | u64::from(byte))
        };
        let source = |all: &Vec<u64>| format!("{:#x}", all[index % all.len()]);
        let sources = list(inputs.iter().map(source));
        return format!(
            "element {index} of destination {number} is {:#x}, not {:#x}, from {sources}",
            element(actual),
            element(expected),
        );
    }
    let ranges = list(destinations.iter().map(|(start, operand)| {
        format!(
            "{start} to {}",
            start + case.count * case.width(operand) - 1
        )
    }));
    let (found, kept) = (actual[byte], expected[byte]);
    format!("byte {byte} is {found:#x}, not {kept:#x}, outside the destinations at bytes {ranges}")
}
