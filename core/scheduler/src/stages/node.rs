//! The user's memory that a part of a call reads and writes.

use std::ops::Range;

use anyccl_planner::{Operation, Rank};

use super::{Part, Planned, Within};

/// Ranges of device addresses, of which any may be empty.
#[derive(Clone, Default)]
pub(crate) struct Footprint {
    pub reads: [Range<u64>; 3],
    pub writes: Range<u64>,
}

impl Footprint {
    pub fn reads_from(&self, range: &Range<u64>) -> bool {
        self.reads.iter().any(|read| overlap(read, range))
    }

    /// Whether the result depends on which of the two comes first.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        overlap(&self.writes, &other.writes)
            || self.reads_from(&other.writes)
            || other.reads_from(&self.writes)
    }

    fn of(reads: Range<u64>, writes: Range<u64>) -> Self {
        let reads = [reads, 0..0, 0..0];
        Self { reads, writes }
    }
}

impl Part {
    #[inline]
    pub fn footprint(&self, rank: Rank, size: u32) -> Footprint {
        let span = |start: u64, bytes| start..start.saturating_add(bytes);
        match *self {
            Self::Planned(ref planned) => planned.footprint(rank, size),
            Self::Copy { to, from, .. } if to == from => Footprint::default(),
            Self::Copy { to, from, bytes } => Footprint::of(span(from, bytes), span(to, bytes)),
            Self::SendToSelf { from, bytes } => Footprint::of(span(from, bytes), 0..0),
            Self::ReceiveFromSelf { to, bytes } => Footprint::of(0..0, span(to, bytes)),
        }
    }
}

impl Planned {
    /// Its reads leave out what it writes, since a plan is right in place.
    #[inline]
    fn footprint(&self, rank: Rank, size: u32) -> Footprint {
        let shape = self.stated.shape;
        let (inputs, outputs) = match shape.operation {
            _ if shape.count == 0 || self.stated.within == Within::Barrier => {
                return Footprint::default();
            }
            Operation::Send(_) => (1, 0),
            Operation::Receive(_) => (0, 1),
            Operation::Reduce(_, root) if root != rank => (1, 0),
            Operation::Broadcast(root) if root != rank => (0, 1),
            Operation::Broadcast(_) if self.input == self.output => (1, 0),
            operation => operation.blocks(size),
        };
        let width = shape.data_type.bytes();
        let span = |start: u64, blocks| start..start + blocks * shape.count * width;
        let (input, writes) = (span(self.input, inputs), span(self.output, outputs));
        let (before, after) = match overlap(&input, &writes) {
            true => (input.start..writes.start, writes.end..input.end),
            false => (input, 0..0),
        };
        let scale = match self.scale_address {
            0 => 0..0,
            address => address..address.saturating_add(width),
        };
        let reads = [before, after, scale];
        Footprint { reads, writes }
    }
}

pub(crate) fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}
