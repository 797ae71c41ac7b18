//! The calls that communicate.

use std::ffi::c_int;
use std::ops::Range;

use anyccl::{Call, Collective, Communicator, DataType, Device, Error, Op, Result, Stream};

use crate::argument::{self, Address, In};
use crate::config::{CallConfig, Versioned};
use crate::group;
use crate::handle::{Entry, Handle};
use crate::runtime::host_addresses;
use crate::status::Code;

pub type Config = Versioned<CallConfig>;

/// The arguments that all of these calls have, in NCCL's order: the input, the output, the count,
/// the data type, the communicator and the stream.
pub struct Request(
    pub Address,
    pub Address,
    pub usize,
    pub c_int,
    pub Handle,
    pub Stream,
);

/// One direction of an all-to-all with a count and an offset for each peer.
pub struct Blocks {
    pub counts: In<usize>,
    pub offsets: In<usize>,
}

impl Request {
    #[inline]
    pub fn all_reduce(self, op: c_int, config: &Config) -> Result<Code> {
        self.reduction(op, config, |op| Ok(Collective::AllReduce(op)))
    }

    pub fn reduce_scatter(self, op: c_int, config: &Config) -> Result<Code> {
        self.reduction(op, config, |op| Ok(Collective::ReduceScatter(op)))
    }

    pub fn reduce(self, op: c_int, root: c_int, config: &Config) -> Result<Code> {
        self.reduction(op, config, |op| {
            Ok(Collective::Reduce(op, argument::rank("root", root)?))
        })
    }

    /// A collective in which all ranks do the same, and nothing is reduced.
    pub fn exchange(self, collective: Collective, config: &Config) -> Result<Code> {
        self.submit(config, |_, _, _| Ok(collective))
    }

    /// A call that names a root or a peer, and reduces nothing.
    pub fn with_rank(
        self,
        collective: fn(anyccl::Rank) -> Collective,
        rank: c_int,
        config: &Config,
    ) -> Result<Code> {
        self.submit(config, |_, _, _| {
            argument::rank("the root or peer", rank).map(collective)
        })
    }

    pub fn all_to_all_v(self, sends: Blocks, receives: Blocks) -> Result<Code> {
        self.submit(&Config::NULL, |_, core, _| {
            Ok(Collective::AllToAllV {
                sends: sends.ranges(core)?,
                receives: receives.ranges(core)?,
            })
        })
    }

    #[inline]
    fn reduction(
        self,
        op: c_int,
        config: &Config,
        collective: impl FnOnce(Op) -> Result<Collective>,
    ) -> Result<Code> {
        self.submit(config, |entry, _, data_type| {
            collective(entry.operators.resolve(op, data_type)?)
        })
    }

    #[inline]
    fn submit(
        self,
        config: &Config,
        collective: impl FnOnce(&Entry, &Communicator, DataType) -> Result<Collective>,
    ) -> Result<Code> {
        let Self(input, output, count, data_type, handle, stream) = self;
        group::submit_knowing(|group, is_alone| {
            let entry = handle.find()?;
            let core = entry.comm.ready()?;
            let config = config.read()?.unwrap_or_default();
            let (device, event) = (core.device(), config.launch_event());
            refuse_host_stream(device, stream != Stream(0) || event.is_some())?;
            let data_type = argument::data_type(data_type)?;
            let collective = collective(&entry, &core, data_type)?;
            // PyTorch takes `ncclInProgress` from this one call for an error.
            let must_end = is_alone && collective == Collective::AllToAll && !device.is_host();
            if must_end || stream == PER_THREAD_STREAM {
                group.block();
            }
            let (input, output, count) = (input as u64, output as u64, count as u64);
            if device.is_host() {
                let addresses = host_addresses()?;
                addresses.check("the input", input)?;
                addresses.check("the output", output)?;
            }
            // SAFETY: NCCL's callers keep their buffers, streams and events valid until the call has run.
            unsafe {
                let call = Call::raw(collective, input, output, count, data_type);
                let call = config.narrow(call);
                match is_alone && entry.comm.is_blocking() && event.is_none() {
                    true => core.enqueue(call, stream),
                    false => group.call(&entry.comm, &core, call, stream),
                }?;
                // Before the launch, as NCCL does where CUDA cannot tell when a launch is complete.
                event.map_or(Ok(()), |event| device.record(event, stream))
            }
        })
    }
}

/// CUDA's and HIP's name for the calling thread's own stream, which no other thread can use.
pub const PER_THREAD_STREAM: Stream = Stream(2);

#[inline]
pub fn refuse_host_stream(device: &Device, is_given: bool) -> Result<()> {
    match device.is_host() && is_given {
        true => Err(Error::argument(
            "this rank is on the CPU, and takes no stream or event; for a GPU rank, use the GPU \
             before making the communicator, or set ANYCCL_DEVICE",
        )),
        false => Ok(()),
    }
}

impl Blocks {
    fn ranges(&self, core: &Communicator) -> Result<Vec<Range<u64>>> {
        // SAFETY: each array has an entry for each rank.
        let read = |array: In<usize>, name| unsafe { array.read(name, core.size() as usize) };
        let counts = read(self.counts, "an array of counts")?;
        let offsets = read(self.offsets, "an array of displacements")?;
        let range = |(offset, count): (usize, usize)| match offset.checked_add(count) {
            Some(end) => Ok(offset as u64..end as u64),
            None => Err(Error::argument("a displacement and its count overflow")),
        };
        offsets.into_iter().zip(counts).map(range).collect()
    }
}
