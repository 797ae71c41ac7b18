//! The calls that make and end communicators.

use std::ffi::c_int;
use std::sync::Arc;

use anyccl::nonblocking::{AsyncComm, AsyncGroup};
use anyccl::{Device, Error, Rank, Result, UniqueId};

use crate::argument::{self, Id, In, Out};
use crate::config::{CommConfig, Versioned};
use crate::handle::Handle;
use crate::status::Code;
use crate::{device, group, runtime};

pub type Config = Versioned<CommConfig>;

pub fn unique_id(out: &Out<Id>) -> Result<()> {
    out.check("uniqueId")?;
    out.set("uniqueId", Id(runtime()?.unique_id()?.to_bytes()))
}

pub fn init_rank(
    out: &Out<Handle>,
    size: c_int,
    ids: impl FnOnce() -> Result<Vec<Id>>,
    rank: c_int,
    config: &Config,
) -> Result<Code> {
    group::submit(|group| {
        out.set("comm", Handle::NULL)?;
        let size = argument::positive("nranks", size)?;
        let rank = argument::rank("rank", rank)?;
        if rank.0 >= size {
            let text = format!("rank must be below nranks ({size}), but is {}", rank.0);
            return Err(Error::argument(text));
        }
        let blocking = (runtime()?.settings().blocking.or(config.blocking()?)).unwrap_or(true);
        let ids = ids()?.into_iter().map(|id| UniqueId::from_bytes(&id.0));
        let ids = ids.collect::<Result<_>>()?;
        // The current device belongs to this thread, and the join may run on another.
        let device = device::current()?;
        let comm = AsyncComm::new(blocking).named(config.name()?);
        group.join_scalable(&comm, runtime()?, device, ids, rank, size);
        out.set("comm", Handle::new(comm))
    })
}

/// The ids of a scalable init.
pub fn listed_ids(count: c_int, ids: In<Id>) -> Result<Vec<Id>> {
    let count = argument::positive("nId", count)?;
    // SAFETY: the array has `count` ids.
    unsafe { ids.read("commIds", count as usize) }
}

pub fn init_all(out: &Out<Handle>, count: c_int, ordinals: In<c_int>) -> Result<Code> {
    group::submit(|group| {
        out.check("comm")?;
        let size = argument::positive("ndev", count)?;
        let devices = listed_devices(size, ordinals)?;
        let id = runtime()?.local_id()?;
        for (rank, device) in (0..size).zip(devices) {
            let comm = AsyncComm::new(true);
            group.join(&comm, runtime()?, device, id, Rank(rank), size);
            // SAFETY: the array has a place for each rank.
            unsafe { out.at(rank as usize) }.set("comm", Handle::new(comm))?;
        }
        Ok(())
    })
}

pub fn finalize(handle: Handle) -> Result<Code> {
    end(handle, AsyncGroup::finalize)
}

pub fn destroy(handle: Handle) -> Result<Code> {
    end(handle, |group, comm| {
        group.destroy(comm);
        Ok(())
    })
}

pub fn abort(handle: Handle) -> Result<Code> {
    end(handle, |group, comm| {
        group.abort(comm);
        Ok(())
    })
}

/// As with `free`, ending NULL does nothing: a split hands it to ranks without a color.
fn end(
    handle: Handle,
    add: impl FnOnce(&mut AsyncGroup, &Arc<AsyncComm>) -> Result<()>,
) -> Result<Code> {
    if handle == Handle::NULL {
        return Ok(Code::SUCCESS);
    }
    group::submit(|group| match &handle.find()?.comm {
        // A forked child's exit handlers must not end its parent's communicators.
        comm if comm.is_inherited() => Ok(()),
        comm => add(group, comm),
    })
}

fn listed_devices(count: u32, ordinals: In<c_int>) -> Result<Vec<Device>> {
    let runtime = runtime()?;
    let plugin = runtime.device_plugin()?;
    let chosen = runtime.settings().chosen_device().and_then(|each| each.1);
    let open = |ordinal| match chosen.filter(|&chosen| chosen != ordinal) {
        Some(chosen) => Err(Error::argument(format_args!(
            "ANYCCL_DEVICE is {plugin}:{chosen}, but this call needs {plugin}:{ordinal}"
        ))),
        None => device::open(&plugin, ordinal),
    };
    if !ordinals.is_null() {
        // SAFETY: the list has an entry for each rank.
        let ordinals = unsafe { ordinals.read("devlist", count as usize) }?;
        let open = |ordinal| open(argument::natural("a device in devlist", ordinal)?);
        return ordinals.into_iter().map(open).collect();
    }
    let first = open(0)?;
    if first.is_host() {
        return Ok(vec![first; count as usize]);
    }
    (0..count).map(open).collect()
}

pub fn suspend(handle: Handle, flags: c_int) -> Result<Code> {
    const MEMORY: c_int = 1;
    group::submit(|group| {
        let comm = &handle.find()?.comm;
        // As in NCCL, other flags mean nothing.
        match flags & MEMORY {
            0 => Ok(()),
            _ => group.suspend(comm),
        }
    })
}

pub fn resume(handle: Handle) -> Result<Code> {
    group::submit(|group| group.resume(&handle.find()?.comm))
}
