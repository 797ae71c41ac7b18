//! Puts, signals and waits.

use std::ffi::{c_int, c_uint};

use anyccl::{Access, Counter, Error, Put, Result, Stream};

use crate::argument::{self, Address, In};
use crate::collective::{PER_THREAD_STREAM, refuse_host_stream};
use crate::handle::Handle;
use crate::runtime::host_addresses;
use crate::status::Code;
use crate::{group, memory};

/// `ncclWaitSignalDesc_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Awaited {
    count: c_int,
    peer: c_int,
    index: c_int,
    context: c_int,
}

/// The source, its count and data type, the window and the offset.
pub struct Data(pub Address, pub usize, pub c_int, pub Address, pub usize);

pub fn signal(
    data: Option<Data>,
    [peer, index, context]: [c_int; 3],
    flags: c_uint,
    comm: Handle,
    stream: Stream,
) -> Result<Code> {
    submit(comm, stream, |is_host| {
        if flags != 0 {
            return Err(Error::argument(format!("flags is {flags}, and must be 0")));
        }
        let put = data.map(|Data(source, count, data_type, window, offset)| {
            let bytes = (count as u64).checked_mul(argument::data_type(data_type)?.bytes());
            if is_host {
                host_addresses()?.check("localbuff", source as u64)?;
            }
            Ok::<_, Error>(Put {
                source: source as u64,
                bytes: bytes.ok_or_else(|| Error::argument("count is too large"))?,
                window: memory::window(comm, window)?.0,
                offset: offset as u64,
            })
        });
        let peer = argument::rank("peer", peer)?;
        Ok(Access::Signal(
            peer,
            counter(context, index)?,
            put.transpose()?,
        ))
    })
}

pub fn wait(count: c_int, all: In<Awaited>, comm: Handle, stream: Stream) -> Result<Code> {
    submit(comm, stream, |_| {
        let count = argument::positive("nDesc", count)?;
        // SAFETY: `nccl.h` promises that many.
        let all = unsafe { all.read("signalDescs", count as usize) }?.into_iter();
        let all = all.map(|each| {
            let peer = argument::rank("peer", each.peer)?;
            let count = argument::positive("opCnt", each.count)?;
            Ok((peer, counter(each.context, each.index)?, count))
        });
        all.collect::<Result<_>>().map(Access::Wait)
    })
}

fn counter(context: c_int, index: c_int) -> Result<Counter> {
    Ok(Counter {
        context: argument::natural("ctx", context)?,
        index: argument::natural("sigIdx", index)?,
    })
}

/// `access` is told whether the rank is on the CPU.
fn submit(
    comm: Handle,
    stream: Stream,
    access: impl FnOnce(bool) -> Result<Access>,
) -> Result<Code> {
    group::submit(|group| {
        let entry = comm.find()?;
        let core = entry.comm.ready()?;
        core.check_one_sided()?;
        refuse_host_stream(core.device(), stream != Stream(0))?;
        if stream == PER_THREAD_STREAM {
            group.block();
        }
        let access = access(core.device().is_host())?;
        // SAFETY: NCCL's callers keep their buffers and streams valid until the call has run.
        unsafe { group.access(&entry.comm, &core, access, stream) }
    })
}
