//! The pieces that a call is split into.

use std::ops::Range;

use anyccl_host::DeviceSlice;
use anyccl_planner::{DataType, Operation, Selection, Shape};
use smallvec::SmallVec;

use crate::label::Label;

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

/// Whether two ranges share an element.
#[inline]
pub fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}
