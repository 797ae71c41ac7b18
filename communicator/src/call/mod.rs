//! Calls as users state them.

mod check;
mod collective;
mod memory;
mod split;

use anyccl_host::Element;
use anyccl_planner::{DataType, Rank};
pub use collective::{Collective, Op, Scalar};
pub use memory::{Extent, Memory, MemoryMut};
pub(crate) use split::mark_exchange;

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
        addresses: [u64; 2],
        count: u64,
    },
    Apart {
        input: Option<Extent<'a>>,
        output: Option<Extent<'a>>,
    },
    InPlace(Extent<'a>),
}

impl<'a> Call<'a> {
    /// A collective from `input` to `output`. A buffer that this rank does not use may be empty.
    pub fn new<I, O>(collective: Collective, input: &'a I, output: &'a mut O) -> Self
    where
        I: Memory + ?Sized,
        O: MemoryMut<Element = I::Element> + ?Sized,
    {
        let input = Some(input.extent());
        let output = Some(output.extent_mut());
        Self::of(
            collective,
            I::Element::DATA_TYPE,
            Buffers::Apart { input, output },
        )
    }

    /// A collective within one buffer. Where one side has `n` blocks and the other one, the single
    /// block is this rank's own among the `n`. An all-to-all in place takes scratch memory of
    /// the size of what it receives.
    pub fn in_place<M: MemoryMut + ?Sized>(collective: Collective, data: &'a mut M) -> Self {
        Self::of(
            collective,
            M::Element::DATA_TYPE,
            Buffers::InPlace(data.extent_mut()),
        )
    }

    /// Sends `data` to `peer`.
    pub fn send<M: Memory + ?Sized>(data: &'a M, peer: Rank) -> Self {
        let input = Some(data.extent());
        let output = None;
        Self::of(
            Collective::Send(peer),
            M::Element::DATA_TYPE,
            Buffers::Apart { input, output },
        )
    }

    /// Fills `data` with a message from `peer`.
    pub fn receive<M: MemoryMut + ?Sized>(data: &'a mut M, peer: Rank) -> Self {
        Self::in_place(Collective::Receive(peer), data)
    }

    /// A barrier.
    pub fn barrier() -> Self {
        let [input, output] = [None; 2];
        Self::of(
            Collective::Barrier,
            u8::DATA_TYPE,
            Buffers::Apart { input, output },
        )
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
        let addresses = [input, output];
        Self::of(collective, data_type, Buffers::Raw { addresses, count })
    }

    /// Narrows this call's algorithms to a list such as `ring,tree` or `^one-shot`, which every rank
    /// must give. If none can serve it, the call is refused if they are `required`, and otherwise
    /// chooses freely. Calls that travel as sends and receives ignore it.
    pub fn with_algorithms(self, list: &str, required: bool) -> Self {
        let algorithms = Some((list.to_owned(), required));
        Self { algorithms, ..self }
    }

    fn of(collective: Collective, data_type: DataType, buffers: Buffers<'a>) -> Self {
        Self {
            collective,
            data_type,
            algorithms: None,
            buffers,
        }
    }
}
