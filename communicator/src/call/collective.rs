//! What a call asks for.

use std::ops::Range;

use anyccl_host::{DeviceSlice, Element, Error, Float8, Result};
use anyccl_planner::{DataType, Rank, Reducer};

/// What a call does. A block is `count` elements; with `n` ranks, buffers hold one or `n` blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Collective {
    /// Every rank gets the reduction of all inputs.
    AllReduce(Op),
    /// This root gets the reduction of all inputs. The other ranks' outputs are not used.
    Reduce(Op, Rank),
    /// Inputs have `n` blocks, and rank `r` gets the reduction of all the blocks `r`.
    ReduceScatter(Op),
    /// Outputs have `n` blocks, of which block `r` is the input of rank `r`.
    AllGather,
    /// Every rank gets this root's input. The other ranks' inputs are not used.
    Broadcast(Rank),
    /// The input goes to this rank.
    Send(Rank),
    /// The output comes from this rank.
    Receive(Rank),
    /// Both buffers have `n` blocks. Block `r` of the input goes to rank `r`, and block `r` of the
    /// output comes from it.
    AllToAll,
    /// An all-to-all with a range of elements for each rank, instead of blocks.
    AllToAllV {
        /// What goes to each rank, within the input.
        sends: Vec<Range<u64>>,
        /// What comes from each rank, within the output.
        receives: Vec<Range<u64>>,
    },
    /// This root's output has `n` blocks, of which block `r` is the input of rank `r`.
    Gather(Rank),
    /// This root's input has `n` blocks, of which rank `r` gets block `r`.
    Scatter(Rank),
    /// No rank finishes it before all have started it. It has no buffers.
    Barrier,
}

/// What a reduction computes. Integers wrap, and the minimum and maximum pass over NaNs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The largest.
    Max,
    /// The smallest.
    Min,
    /// The sum divided by the number of ranks. Equal floats give exactly their value, whatever its
    /// size. Integers wrap, and then truncate.
    Average,
    /// The sum of each rank's input times that rank's own scalar.
    PreMulSum(Scalar),
}

/// The factor of [`Op::PreMulSum`], which has the type of the call's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scalar(Factor);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Factor {
    Bits(u64, Option<DataType>),
    OnDevice(u64),
}

impl Collective {
    /// How many blocks the input and the output have on `rank`, of `size` ranks.
    pub(super) fn blocks(&self, rank: Rank, size: u32) -> (u64, u64) {
        let n = u64::from(size);
        let on = |root, blocks| if root == rank { blocks } else { 0 };
        match *self {
            Self::AllReduce(_) => (1, 1),
            Self::Reduce(_, root) => (1, on(root, 1)),
            Self::ReduceScatter(_) => (n, 1),
            Self::AllGather => (1, n),
            Self::Broadcast(root) => (on(root, 1), 1),
            Self::Send(_) => (1, 0),
            Self::Receive(_) => (0, 1),
            Self::AllToAll | Self::AllToAllV { .. } => (n, n),
            Self::Gather(root) => (1, on(root, n)),
            Self::Scatter(root) => (on(root, n), 1),
            Self::Barrier => (0, 0),
        }
    }

    /// Its root or its peer.
    pub(super) fn named_rank(&self) -> Option<Rank> {
        match *self {
            Self::Reduce(_, root) | Self::Broadcast(root) => Some(root),
            Self::Gather(root) | Self::Scatter(root) => Some(root),
            Self::Send(peer) | Self::Receive(peer) => Some(peer),
            _ => None,
        }
    }
}

impl Op {
    pub(super) fn reducer(self) -> Reducer {
        match self {
            Self::Sum => Reducer::Sum,
            Self::Product => Reducer::Product,
            Self::Max => Reducer::Max,
            Self::Min => Reducer::Min,
            Self::Average => Reducer::Average,
            Self::PreMulSum(_) => Reducer::PreMulSum,
        }
    }
}

impl Scalar {
    /// This value.
    pub fn of<T: Element>(value: T) -> Self {
        let mut bits = [0; 8];
        bits[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self(Factor::Bits(u64::from_le_bytes(bits), Some(T::DATA_TYPE)))
    }

    /// The element whose bits are the low bytes of `bits`.
    pub fn bits(bits: u64) -> Self {
        Self(Factor::Bits(bits, None))
    }

    /// The element at a device address, as it is when the call runs.
    ///
    /// # Safety
    ///
    /// The address must stay valid until every call that uses the scalar has run.
    pub unsafe fn on_device(address: u64) -> Self {
        Self(Factor::OnDevice(address))
    }

    /// The bits of its accumulator, or where it lies, for a call on elements of `data_type`.
    pub(super) fn resolve(self, data_type: DataType, float8: Float8) -> Result<(u64, DeviceSlice)> {
        match self.0 {
            Factor::Bits(_, Some(own)) if own != data_type => Err(Error::argument(format_args!(
                "the scalar is {}, but the elements are {}",
                own.name(),
                data_type.name()
            ))),
            Factor::Bits(bits, _) => {
                let bits = anyccl_host::widen(data_type, bits, float8);
                Ok((bits, DeviceSlice::default()))
            }
            Factor::OnDevice(0) => Err(Error::argument("the scalar's address is null")),
            // SAFETY: `on_device` is unsafe, and asks for an element that outlasts the call.
            Factor::OnDevice(at) => Ok((0, unsafe { DeviceSlice::new(at, data_type.bytes()) })),
        }
    }
}
