use crate::plan::element_bytes;
use crate::{Cluster, Shape};

/// Buffers are cut only at multiples of this many bytes, which keeps chunks as aligned as the
/// buffer is. Sizes of windows and chunks are counted in these units.
pub const UNIT_BYTES: u64 = 128;

/// An algorithm applied to one collective, which together fix the arithmetic.
#[derive(Clone, Copy)]
pub(crate) struct Instance<'a> {
    pub cluster: &'a Cluster,
    pub shape: Shape,
    /// The algorithm's number, which keeps its links and tracks apart from those of the others.
    pub index: usize,
    /// Whether partial results are sent and stored as `f32`.
    pub wide: bool,
    /// Whether each rank scales its input.
    pub scaled: bool,
    /// Whether an all-gather or a reduce-scatter takes the form with the fewest hops, in which
    /// groups split in four.
    pub quarters: bool,
    /// Whether a reduce-scatter takes the form with a tree for each block instead.
    pub by_block: bool,
    /// Rounds from this one on are left out, so that the simulator can sample a long call.
    pub round_limit: u64,
    /// Steps from this stage on are left out, so that the simulator can sample a long chain.
    pub stage_limit: u32,
}

/// Tells apart the algorithms, and the forms of each.
pub(crate) type Form = (usize, bool, bool);

impl Instance<'_> {
    pub fn form(&self) -> Form {
        (self.index, self.quarters, self.by_block)
    }

    /// The most bytes that one unit of the buffer takes in a slot.
    pub fn unit_in_slot(&self) -> u64 {
        let data_type = self.shape.data_type;
        UNIT_BYTES / data_type.bytes() * element_bytes(data_type, self.wide)
    }
}
