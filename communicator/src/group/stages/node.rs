//! A part of a group, with the user's memory that it reads and writes.

use std::ops::Range;

use anyccl_host::DeviceSlice;
use anyccl_planner::Operation;
use anyccl_scheduler::{Batch, Origin, Part, overlap};

use crate::communicator::Handle;

/// A part, with the indices of its batch and its call.
pub(super) struct Node {
    pub part: Part,
    pub batch: usize,
    pub call: usize,
    pub uses: Footprint,
}

/// Ranges of device addresses, of which any may be empty.
#[derive(Default)]
pub(super) struct Footprint {
    pub reads: [Range<u64>; 3],
    pub writes: DeviceSlice,
}

impl Node {
    pub fn new(part: Part, batch: usize, call: usize) -> Self {
        let uses = Footprint::of(&part);
        Self {
            part,
            batch,
            call,
            uses,
        }
    }

    pub fn is_lone_message(&self) -> bool {
        matches!(self.part, Part::Transfer(transfer) if transfer.label.is_lone_message())
    }
}

impl Footprint {
    pub fn of(part: &Part) -> Self {
        let none = DeviceSlice::default();
        let (input, writes, scale) = match *part {
            Part::Copy(to, from) if to == from => return Self::default(),
            Part::Copy(to, from) => (from, to, none),
            Part::SendToSelf(from) => (from, none, none),
            Part::ReceiveFromSelf(to) => (none, to, none),
            Part::Transfer(ref it) => match it.shape.operation {
                _ if it.label.shape.count == 0 => return Self::default(),
                Operation::Broadcast(_) if it.input == it.output => (it.input, none, none),
                _ => (it.input, it.output, it.scale_on_device),
            },
        };
        let [input, output, scale] = [input, writes, scale].map(DeviceSlice::range);
        // A plan is right in place, so its reads leave out what it writes.
        let reads = match matches!(part, Part::Transfer(_)) && overlap(&input, &output) {
            true => [input.start..output.start, output.end..input.end, scale],
            false => [input, 0..0, scale],
        };
        Self { reads, writes }
    }

    /// Whether it writes what `other` reads or writes.
    pub fn overwrites(&self, other: &Self) -> bool {
        let writes = self.writes.range();
        overlap(&writes, &other.writes.range()) || other.reads.iter().any(|r| overlap(r, &writes))
    }
}

/// Whether a part is a collective with a plan of its own, and not one made of messages.
pub(super) fn is_planned_collective(part: &Part) -> bool {
    matches!(part, Part::Transfer(transfer) if !transfer.is_message())
}

/// Whether a later collective must go in a later stage than this part, whatever their buffers.
/// A vendor's library would run the collective first, so every rank cuts in case one must.
pub(super) fn ends_stage(batch: &Batch<Handle>, part: &Part) -> bool {
    let groups = batch.comm.queue.topology.vendor_groups();
    let (Some(groups), Part::Transfer(transfer)) = (groups, part) else {
        return false;
    };
    match transfer.label.origin {
        Origin::Gather(_) | Origin::Scatter(_) => true,
        // Another vendor's ranks may make theirs of sends and receives, and so cut nothing.
        Origin::AllToAll => groups.are_one(),
        Origin::Itself | Origin::Barrier | Origin::Exchange => false,
    }
}
