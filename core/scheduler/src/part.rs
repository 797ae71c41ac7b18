//! The pieces that a call is split into.

use std::ops::Range;

use anyccl_host::DeviceSlice;
use anyccl_planner::{DataType, Operation, Selection, Shape};
use smallvec::SmallVec;

use super::label::{Label, Origin};

/// A piece of a call.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    /// It involves peers.
    Transfer(Transfer),
    /// A copy within the rank, as destination and source.
    Copy(DeviceSlice, DeviceSlice),
    /// A message to the rank itself, which becomes a copy once it is paired with its receive.
    SendToSelf(DeviceSlice),
    /// The receive of such a message.
    ReceiveFromSelf(DeviceSlice),
}

/// Most calls have one part.
pub type Parts = SmallVec<[Part; 1]>;

/// A part that has a plan: a collective that the planner knows, or one message.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// What runs. A barrier or an empty call moves one byte of the communicator's own.
    pub shape: Shape,
    /// What the user asked for.
    pub label: Label,
    /// Its place in the communicator's sequence, once it has been recorded.
    pub place: u16,
    /// Whether its input and output overlap without being in place.
    pub overlaps_itself: bool,
    /// The algorithms that it may use.
    pub selection: Selection,
    /// What it reads. Empty if this rank has no input.
    pub input: DeviceSlice,
    /// What it writes. Empty if this rank has no output.
    pub output: DeviceSlice,
    /// The bits of the scalar, as in `abi::Arithmetic`.
    pub scale: u64,
    /// Where the scalar lies instead, unless this is empty.
    pub scale_on_device: DeviceSlice,
}

/// All of a transfer that its plan depends on.
pub(crate) type PlanKey = (Shape, Selection);

impl Transfer {
    /// A whole call, with no scalar.
    #[inline]
    pub fn new(
        operation: Operation,
        data_type: DataType,
        count: u64,
        input: DeviceSlice,
        output: DeviceSlice,
    ) -> Self {
        let shape = Shape {
            operation,
            data_type,
            count,
        };
        Self {
            shape,
            label: Label::whole(shape),
            place: 0,
            overlaps_itself: false,
            selection: Selection::default(),
            input,
            output,
            scale: 0,
            scale_on_device: DeviceSlice::default(),
        }
    }

    /// Whether it is a send or a receive.
    pub fn is_message(&self) -> bool {
        self.shape.operation.peer().is_some()
    }

    #[inline]
    pub(crate) fn key(&self) -> PlanKey {
        (self.shape, self.selection)
    }
}

#[inline]
pub(crate) fn transfers(parts: &[Part]) -> impl Iterator<Item = &Transfer> {
    parts.iter().filter_map(|part| match part {
        Part::Transfer(transfer) => Some(transfer),
        _ => None,
    })
}

/// Lets a group's sends and receives stand for all-to-alls, if it has as many of each for every
/// peer. No other message can then be taken for a part of a collective.
pub fn mark_exchange(parts: &mut [Part], size: u32) {
    let messages = parts.iter_mut().filter_map(|part| match part {
        Part::Transfer(transfer) if transfer.label.is_lone_message() => Some(&mut transfer.label),
        _ => None,
    });
    let messages = SmallVec::<[_; 16]>::from_iter(messages);
    let directions = 2 * (size as usize - 1);
    if messages.is_empty() || messages.len() % directions != 0 {
        return;
    }
    let mut counts = SmallVec::<[_; 16]>::from_elem([0; 2], size as usize);
    for message in &messages {
        match message.shape.operation {
            Operation::Send(peer) => counts[peer.index()][0] += 1,
            Operation::Receive(peer) => counts[peer.index()][1] += 1,
            _ => {}
        }
    }
    let share = messages.len() / directions;
    if counts.as_flattened().iter().all(|&count| count <= share) {
        (messages.into_iter()).for_each(|message| message.origin = Origin::Exchange);
    }
}

#[inline]
pub(crate) fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}
