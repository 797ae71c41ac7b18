use std::ops::Range;

use anyccl_plugin_api::abi::Arithmetic;

use crate::{DataType, Rank, Shape};

/// One rank's part of a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The name of the algorithm.
    pub algorithm: &'static str,
    /// The lanes, which advance independently and have distinct tracks.
    pub lanes: Vec<Lane>,
    /// What it has instead of lanes, if a vendor's library has a part in the call.
    pub pipeline: Option<Pipeline>,
}

/// Names a lane across calls. Lanes of a group with the same track run one after another.
///
/// In all the plans of a communicator, each end of a link belongs to one track.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Track {
    /// What the lane does in its algorithm.
    pub role: u8,
    /// Which of the lanes with that role it is.
    pub index: u64,
}

impl Track {
    /// The bits of a collective's `index` from this one up tell a rank's cross groups apart.
    pub const GROUP_SHIFT: u32 = 16;
}

/// Loops that run one after another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lane {
    /// Its name across calls.
    pub track: Track,
    /// Its place in the order of an executor that has only one stream; see [`Turn`](crate::Turn).
    pub phase: u8,
    /// The bytes of scratch memory that only this lane uses.
    pub scratch_bytes: u64,
    /// At least one.
    pub loops: Vec<Loop>,
}

/// Steps that run in order, once for each round.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loop {
    /// The number of its first round within the call; see [`Turn`](crate::Turn).
    pub first_round: u64,
    /// At least one.
    pub rounds: u64,
    /// At least one.
    pub steps: Vec<Step>,
}

/// Waits for slots, combines its sources in their order, and writes every destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// The elements in each round. At least one.
    pub count: u64,
    /// Its place in a round, never less than that of the step before; see [`Turn`](crate::Turn).
    pub stage: u32,
    /// Whether the result is divided by the number of ranks.
    pub divides: bool,
    /// An arithmetic and a divisor that replace the call's, once a plan has been rewritten.
    pub arithmetic: Option<(Arithmetic, u32)>,
    /// One to `MAX_OPERANDS`.
    pub sources: Vec<Operand>,
    /// One to `MAX_OPERANDS`.
    pub destinations: Vec<Operand>,
}

impl Step {
    /// A step at stage zero that only copies.
    pub(crate) fn copy(count: u64, from: Place, to: Place) -> Self {
        Self {
            count,
            stage: 0,
            divides: false,
            arithmetic: None,
            sources: vec![Operand::new(from, false)],
            destinations: vec![Operand::new(to, false)],
        }
    }

    /// How many inputs it averages by the weights of its sources. Zero for any other step.
    pub fn weight(&self) -> u32 {
        self.sources.iter().map(|source| source.weight).sum()
    }

    /// Its divisor among `size` ranks, or zero for none.
    pub fn divisor(&self, size: u32) -> u32 {
        match (self.arithmetic, self.weight()) {
            (Some((_, divisor)), _) => divisor,
            _ if self.divides => size,
            (None, 0) => 0,
            (None, weight) => weight.next_power_of_two(),
        }
    }

    /// The links that it uses, each with whether it sends on it.
    pub fn link_ends(&self) -> impl Iterator<Item = (LinkKey, bool)> {
        self.link_operands().map(|(end, _)| end)
    }

    /// The same, each with its operand.
    pub fn link_operands(&self) -> impl Iterator<Item = ((LinkKey, bool), &Operand)> {
        let sources = self.sources.iter().map(|operand| (operand, false));
        let all = sources.chain(self.destinations.iter().map(|operand| (operand, true)));
        all.filter_map(|(operand, sends)| Some(((operand.link()?, sends), operand)))
    }
}

/// A source or destination of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// Where it lies.
    pub place: Place,
    /// Whether it holds `f32` partials of a narrow float.
    pub wide: bool,
    /// Whether the source is multiplied by the call's scalar.
    pub scaled: bool,
    /// How many ranks' inputs the source holds, in a step that averages floats. Otherwise zero.
    pub weight: u32,
}

impl Operand {
    /// An operand with no scale and no weight.
    pub fn new(place: Place, wide: bool) -> Self {
        Self {
            place,
            wide,
            scaled: false,
            weight: 0,
        }
    }

    /// The size of each of its elements, in a call on `data_type`.
    pub fn element_bytes(&self, data_type: DataType) -> u64 {
        element_bytes(data_type, self.wide)
    }

    /// Its link, unless it lies in local memory.
    pub fn link(&self) -> Option<LinkKey> {
        match self.place {
            Place::Link(key) => Some(key),
            _ => None,
        }
    }
}

pub(crate) fn element_bytes(data_type: DataType, wide: bool) -> u64 {
    match wide {
        true => data_type.accumulator().bytes(),
        false => data_type.bytes(),
    }
}

/// Where an operand lies. A plan is right both in place and out of place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In the call's input.
    Input(Strided),
    /// In the call's output.
    Output(Strided),
    /// This many bytes into the lane's scratch memory, in every round.
    Scratch(u64),
    /// In the next slot of a link: from the peer for a source, to the peer for a destination.
    Link(LinkKey),
}

/// A position in a buffer that advances with each round of its loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strided {
    /// Bytes from the start of the buffer, in the loop's first round.
    pub offset: u64,
    /// Bytes that it advances by.
    pub stride: u64,
}

/// Names a link of a communicator, together with a direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkKey {
    /// The rank at the other end, which is never this one.
    pub peer: Rank,
    /// What the link is for.
    pub class: LinkClass,
    /// The channel that uses it; for a message, the stripe.
    pub channel: u16,
}

/// The link behind an end that `rank` has: its sender, and the sender's key for it.
pub fn link_name(rank: Rank, (key, sends): (LinkKey, bool)) -> (Rank, LinkKey) {
    if sends {
        (rank, key)
    } else {
        (key.peer, LinkKey { peer: rank, ..key })
    }
}

/// What a link is for. The class fixes the size of its slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkClass(pub u16);

/// Cuts a call into segments, and passes each through the phases.
///
/// In one round, the library's phases run one after another, and a phase on links runs beside them.
/// A round starts once the one before has ended. No phase needs a later one of its round, so the
/// two may also share a hardware queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pipeline {
    /// In the order in which they start within a round. Every rank has as many.
    pub phases: Vec<Phase>,
    /// The bytes that input and output advance by from one segment to the next.
    pub stride: u64,
    /// The scratch memory of one segment. Segments take two such blocks in turn.
    pub scratch_bytes: u64,
}

/// Calls that start as one group, once for each segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Phase {
    /// The segments that it serves.
    pub segments: Range<u64>,
    /// Segment `s` passes it in round `s + lag`.
    pub lag: u64,
    /// The calls, with their locations in segment zero.
    pub calls: Vec<Subcall>,
    /// Who runs them.
    pub runner: Runner,
}

/// Who runs the calls of a phase.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Runner {
    /// The library, among the ranks of a vendor group.
    Library,
    /// anyccl, among the ranks of a cross group, by one of these plans for each call.
    Links(Vec<Plan>),
}

/// A call within a phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subcall {
    /// What it does. A root or a peer is a position in the group that runs it.
    pub shape: Shape,
    /// What it reads.
    pub input: Location,
    /// What it writes.
    pub output: Location,
}

/// A buffer of a subcall, as an offset in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// This rank does not use that side of the subcall.
    Nowhere,
    /// In the whole call's input.
    Input(u64),
    /// In the whole call's output.
    Output(u64),
    /// In the pipeline's scratch memory.
    Scratch(u64),
}

impl Phase {
    /// The plan of each of its calls, or none if a library runs them.
    pub fn plans(&self) -> &[Plan] {
        match &self.runner {
            Runner::Library => &[],
            Runner::Links(plans) => plans,
        }
    }
}

impl Pipeline {
    /// How many rounds it takes.
    pub fn rounds(&self) -> u64 {
        let ends = self.phases.iter().map(|p| p.segments.end + p.lag);
        ends.max().unwrap_or(0)
    }

    /// The phases that run in `round`, each as its index and its segment.
    pub fn round(&self, round: u64) -> impl Iterator<Item = (usize, u64)> {
        let phases = self.phases.iter().enumerate();
        phases.filter_map(move |(index, phase)| {
            let segment = round.checked_sub(phase.lag)?;
            let is_served = phase.segments.contains(&segment);
            is_served.then_some((index, segment))
        })
    }

    /// Where a subcall's buffer lies in `segment`.
    pub fn locate(&self, at: Location, segment: u64) -> Location {
        match at {
            Location::Nowhere => at,
            Location::Input(at) => Location::Input(at + segment * self.stride),
            Location::Output(at) => Location::Output(at + segment * self.stride),
            Location::Scratch(at) => Location::Scratch(at + segment % 2 * self.scratch_bytes),
        }
    }
}
