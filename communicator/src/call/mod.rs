//! Calls as users state them.

mod footprint;
mod memory;
mod parts;
mod signature;
mod validate;

use std::ops::Range;

use anyccl_planner::{DataType, Rank};
pub(crate) use footprint::{Footprint, overlap};
pub use memory::{Extent, Memory, MemoryMut};
pub(crate) use parts::{Part, PlanKey, Planned, mark_exchange};
pub(crate) use signature::{Knowledge, Sequence, Stated, Within, opened_by_capture};

use crate::Element;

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

/// A collective with its buffers, which it borrows. Run it with [`Communicator::run`] or in a
/// [`Group`].
///
/// [`Communicator::run`]: crate::Communicator::run
/// [`Group`]: crate::Group
#[derive(Debug)]
pub struct Call<'a> {
    collective: Collective,
    data_type: DataType,
    buffers: Buffers<'a>,
    /// A list of algorithms, and whether it is required.
    algorithms: Option<(String, bool)>,
}

#[derive(Debug)]
enum Buffers<'a> {
    Raw {
        input: u64,
        output: u64,
        count: u64,
    },
    Apart {
        input: Option<Extent<'a>>,
        output: Option<Extent<'a>>,
    },
    InPlace(Extent<'a>),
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
}

impl<'a> Call<'a> {
    /// A collective from `input` to `output`. A buffer that this rank does not use may be empty.
    pub fn new<I, O>(collective: Collective, input: &'a I, output: &'a mut O) -> Self
    where
        I: Memory + ?Sized,
        O: MemoryMut<Element = I::Element> + ?Sized,
    {
        let (input, output) = (Some(input.extent()), Some(output.extent_mut()));
        Self::typed::<I::Element>(collective, Buffers::Apart { input, output })
    }

    /// A collective within one buffer. Where one side has `n` blocks and the other one, the single
    /// block is this rank's own among the `n`. An all-to-all in place takes scratch memory of
    /// the size of what it receives.
    pub fn in_place<M: MemoryMut + ?Sized>(collective: Collective, data: &'a mut M) -> Self {
        Self::typed::<M::Element>(collective, Buffers::InPlace(data.extent_mut()))
    }

    /// Sends `data` to `peer`.
    pub fn send<M: Memory + ?Sized>(data: &'a M, peer: Rank) -> Self {
        let (input, output) = (Some(data.extent()), None);
        Self::typed::<M::Element>(Collective::Send(peer), Buffers::Apart { input, output })
    }

    /// Fills `data` with a message from `peer`.
    pub fn receive<M: MemoryMut + ?Sized>(data: &'a mut M, peer: Rank) -> Self {
        Self::in_place(Collective::Receive(peer), data)
    }

    /// A barrier.
    pub fn barrier() -> Self {
        let (input, output) = (None, None);
        Self::typed::<u8>(Collective::Barrier, Buffers::Apart { input, output })
    }

    /// A collective on device addresses, with blocks of `count` elements, as NCCL takes it. An
    /// address that this rank does not use may be zero.
    ///
    /// # Safety
    ///
    /// Both buffers must be reachable from the communicator's device and large enough, and must be
    /// left alone until the call has run.
    pub unsafe fn raw(
        collective: Collective,
        input: u64,
        output: u64,
        count: u64,
        data_type: DataType,
    ) -> Self {
        Self {
            collective,
            data_type,
            algorithms: None,
            buffers: Buffers::Raw {
                input,
                output,
                count,
            },
        }
    }

    /// Narrows this call's algorithms to a list such as `ring,tree` or `^one-shot`, which every rank
    /// must give. If none can serve it, the call is refused if they are `required`, and otherwise
    /// chooses freely. Calls that travel as sends and receives ignore it.
    pub fn with_algorithms(self, list: &str, required: bool) -> Self {
        let algorithms = Some((list.to_owned(), required));
        Self { algorithms, ..self }
    }

    fn typed<T: Element>(collective: Collective, buffers: Buffers<'a>) -> Self {
        Self {
            collective,
            data_type: T::DATA_TYPE,
            algorithms: None,
            buffers,
        }
    }
}
