//! Calls as users state them.

mod memory;

use anyccl_host::{Element, Error, Result};
use anyccl_planner::{DataType, Rank};
use anyccl_scheduler::{Collective, Request};
pub use memory::{Extent, Memory, MemoryMut};

use crate::device::Device;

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

impl<'a> Call<'a> {
    /// A collective from `input` to `output`. A buffer that this rank does not use may be empty.
    pub fn new<I, O>(collective: Collective, input: &'a I, output: &'a mut O) -> Self
    where
        I: Memory + ?Sized,
        O: MemoryMut<Element = I::Element> + ?Sized,
    {
        let input = Some(input.extent());
        let output = Some(output.extent_mut());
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
        let input = Some(data.extent());
        let output = None;
        Self::typed::<M::Element>(Collective::Send(peer), Buffers::Apart { input, output })
    }

    /// Fills `data` with a message from `peer`.
    pub fn receive<M: MemoryMut + ?Sized>(data: &'a mut M, peer: Rank) -> Self {
        Self::in_place(Collective::Receive(peer), data)
    }

    /// A barrier.
    pub fn barrier() -> Self {
        let [input, output] = [None; 2];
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

    /// Whether it computes with 8-bit floats.
    pub(crate) fn reduces_float8(&self) -> bool {
        matches!(self.data_type, DataType::F8E4M3 | DataType::F8E5M2)
            && self.collective.op().is_some()
    }

    /// Checks the call for `rank` among `size` ranks. It must have run before its borrows end.
    #[inline]
    pub(crate) fn request(&self, device: &Device, rank: Rank, size: u32) -> Result<Request<'_>> {
        let width = self.data_type.bytes();
        let (inputs, outputs) = self.collective.blocks(rank, size);
        let (addresses, count) = match self.buffers {
            Buffers::Raw {
                input,
                output,
                count,
            } => ([input, output], count),
            Buffers::Apart { input, output } => {
                let mut sides = [(input, inputs), (output, outputs)].into_iter();
                let count = sides.find_map(|(side, blocks)| side?.len.checked_div(blocks));
                let address = |side: Option<Extent>| side.map_or(0, |extent| extent.address);
                ([input, output].map(address), count.unwrap_or(0))
            }
            Buffers::InPlace(data) => {
                let blocks = inputs.max(outputs).max(1);
                let count = data.len / blocks;
                let address = |side| match side == 1 && blocks > 1 {
                    true => data.address + u64::from(rank.0) * count * width,
                    false => data.address,
                };
                ([inputs, outputs].map(address), count)
            }
        };
        // SAFETY: `raw` asks this of its addresses. Other buffers are borrowed, and the request is
        // returned only if they are large enough and on the device.
        let mut request = unsafe {
            Request::new(
                &self.collective,
                self.data_type,
                addresses,
                count,
                rank,
                size,
            )
        }?;
        request.algorithms = self.algorithms.as_ref();

        let is_exact = !matches!(self.collective, Collective::AllToAllV { .. });
        let check = |name, extent: Option<Extent>, bytes: u64| {
            let len = extent.map_or(0, |extent| extent.len);
            if len * width < bytes || is_exact && len * width > bytes {
                return Err(Error::argument(format_args!(
                    "the {name} has {len} elements, but this call among {size} ranks needs {}",
                    bytes / width
                )));
            }
            let home = extent.and_then(|extent| extent.device);
            let is_on_host = device.is_host() && home.is_none_or(Device::is_host);
            if bytes > 0 && home != Some(device) && !is_on_host {
                return Err(Error::argument(format_args!(
                    "the {name} is not in the memory of {device}; use Device::alloc"
                )));
            }
            Ok(())
        };
        let [read, written] = [request.input.bytes(), request.output.bytes()];
        match self.buffers {
            Buffers::Raw { .. } => {}
            Buffers::InPlace(data) => check("buffer", Some(data), read.max(written))?,
            Buffers::Apart { input, output } => {
                check("input", input.filter(|_| inputs > 0), read)?;
                check("output", output.filter(|_| outputs > 0), written)?;
            }
        }
        Ok(request)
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
