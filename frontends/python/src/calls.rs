//! Runs a group of calls.

use anyccl::{Call, Collective, DataType, Error, Group, Op, Rank, Result, Stream};

use crate::handle::Handle;
use crate::{Outcome, report, signals};

/// One call, as `_native.py` packs it. The numbers are those of its enumerations.
#[repr(C)]
struct Packed {
    handle: *const Handle,
    /// Of an uneven all-to-all among `count` ranks: the starts and ends of its sends and receives.
    ranges: *const [u64; 2],
    input: u64,
    output: u64,
    count: u64,
    kind: u32,
    data_type: u32,
    op: u32,
    /// The root or the peer.
    rank: u32,
}

/// Returns when the calls are done.
const WAIT: u32 = 0;
/// Enqueues the calls unless that would wait for a peer. Any other mode enqueues them anyway.
const IF_CONNECTED: u32 = 2;
/// Stands for each communicator's own stream.
const OWN_STREAM: usize = usize::MAX;

/// Runs or enqueues the calls as one group. `started` is false if `IF_CONNECTED` held them back.
///
/// # Safety
///
/// There must be `len` calls, each with a live handle, and with buffers as `Call::raw` asks.
/// `stream` must be `OWN_STREAM`, or a live one of every call's device.
#[unsafe(no_mangle)]
unsafe extern "C" fn anyccl_py_run(
    calls: *const Packed,
    len: usize,
    stream: usize,
    mode: u32,
    started: &mut bool,
) -> Outcome {
    report(|| {
        // SAFETY: `_native.py` packs `len` calls into one `bytes`, which need not be aligned.
        let packed = (0..len).map(|index| unsafe { calls.add(index).read_unaligned() });
        let mut group = Group::new();
        for packed in packed.clone() {
            // SAFETY: `_native.py` holds the calls' handles and buffers meanwhile.
            unsafe {
                let (comm, call) = ((*packed.handle).comm()?, packed.call()?);
                match stream {
                    OWN_STREAM => group.add(&comm, call)?,
                    _ => group.add_on(&comm, call, Stream(stream))?,
                }
            }
        }
        // SAFETY: as above.
        let handles = packed.map(|packed| unsafe { &*packed.handle });
        signals::interruptible(handles, || {
            *started = mode != IF_CONNECTED || group.is_connected();
            match mode {
                _ if !*started || group.is_empty() => Ok(()),
                WAIT => group.run(),
                // SAFETY: the Python package keeps each buffer alive until the stream has passed
                // the call, and the stream is one of the communicator's device.
                _ => unsafe { group.enqueue() },
            }
        })
    })
}

impl Packed {
    /// # Safety
    ///
    /// As for `Call::raw`.
    unsafe fn call(&self) -> Result<Call<'static>> {
        const OPS: [Op; 5] = [Op::Sum, Op::Product, Op::Max, Op::Min, Op::Average];
        let unknown = || Error::argument("the package and its library are of different releases");
        let op = *OPS.get(self.op as usize).ok_or_else(unknown)?;
        let data_type = DataType::ALL.get(self.data_type as usize);
        let data_type = *data_type.ok_or_else(unknown)?;
        let rank = Rank(self.rank);
        let collective = match self.kind {
            0 => Collective::AllReduce(op),
            1 => Collective::Reduce(op, rank),
            2 => Collective::ReduceScatter(op),
            3 => Collective::AllGather,
            4 => Collective::Broadcast(rank),
            5 => Collective::Send(rank),
            6 => Collective::Receive(rank),
            7 => Collective::AllToAll,
            8 => Collective::Gather(rank),
            9 => Collective::Scatter(rank),
            10 => Collective::Barrier,
            11 => {
                let size = self.count as usize;
                // SAFETY: `Call.all_to_all_v` makes an array of that length, which outlives the
                // call.
                let ranges = unsafe { std::slice::from_raw_parts(self.ranges, 2 * size) };
                let mut ranges = ranges.iter().map(|&[start, end]| start..end);
                Collective::AllToAllV {
                    sends: ranges.by_ref().take(size).collect(),
                    receives: ranges.collect(),
                }
            }
            _ => return Err(unknown()),
        };
        // SAFETY: the addresses, count and type are those of buffers that this function demands
        // to be valid for the call.
        Ok(unsafe { Call::raw(collective, self.input, self.output, self.count, data_type) })
    }
}
