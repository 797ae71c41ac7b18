//! The calls that make a communicator from another, and the revoke that may come first.

use std::ffi::c_int;
use std::sync::Arc;

use anyccl::nonblocking::AsyncComm;
use anyccl::{Error, Result, UniqueId};

use crate::argument::{self, Id, In, Out};
use crate::handle::Handle;
use crate::life::{self, Config};
use crate::status::Code;
use crate::{group, runtime};

pub fn split(
    parent: Handle,
    color: c_int,
    key: c_int,
    out: &Out<Handle>,
    config: &Config,
) -> Result<Code> {
    const NO_COLOR: c_int = -1;
    group::submit(|group| {
        out.set("newcomm", Handle::NULL)?;
        let parent = &parent.find()?.comm;
        let child = child_of(parent, config)?;
        // Like NCCL, take any other negative number as a color.
        let colored = (color != NO_COLOR).then_some((color.cast_unsigned(), &child));
        group.split(parent, colored, key)?;
        match colored {
            Some(_) => out.set("newcomm", Handle::new(child)),
            None => Ok(()),
        }
    })
}

pub fn revoke(handle: Handle, flags: c_int) -> Result<Code> {
    if handle == Handle::NULL {
        return Ok(Code::SUCCESS);
    }
    group::submit(|group| {
        if flags != 0 {
            return Err(Error::argument(format!(
                "revokeFlags must be 0, not {flags}"
            )));
        }
        group.revoke(&handle.find()?.comm)
    })
}

pub fn shrink(
    parent: Handle,
    (list, count): (In<c_int>, c_int),
    out: &Out<Handle>,
    config: &Config,
    flags: c_int,
) -> Result<Code> {
    const ABORT: c_int = 1;
    group::submit(|group| {
        out.set("newcomm", Handle::NULL)?;
        let parent = &parent.find()?.comm;
        if flags & !ABORT != 0 {
            return Err(Error::argument(format!(
                "shrinkFlags must be 0 or 1, not {flags}"
            )));
        }
        let excluded = match argument::natural("excludeRanksCount", count)? {
            0 => Vec::new(),
            // SAFETY: the list has that many entries.
            count => unsafe { list.read("excludeRanksList", count as usize) }?,
        };
        let excluded = excluded
            .into_iter()
            .map(|rank| argument::rank("an excluded rank", rank));
        let excluded = excluded.collect::<Result<Vec<_>>>()?;
        let child = child_of(parent, config)?;
        group.shrink(parent, &child, excluded, flags == ABORT)?;
        out.set("newcomm", Handle::new(child))
    })
}

pub fn id_for_growth(handle: Handle, out: &Out<Id>) -> Result<()> {
    out.check("uniqueId")?;
    let id = handle.find()?.comm.ready()?.id_for_growth()?;
    out.set("uniqueId", Id(id.to_bytes()))
}

pub fn grow(
    parent: Handle,
    (size, rank): (c_int, c_int),
    id: In<Id>,
    out: &Out<Handle>,
    config: &Config,
) -> Result<Code> {
    // SAFETY: it is null, or one id.
    let read = || unsafe { id.read("uniqueId", 1) };
    if parent == Handle::NULL {
        return life::init_rank(out, size, read, rank, config);
    }
    group::submit(|group| {
        out.set("newcomm", Handle::NULL)?;
        let parent = &parent.find()?.comm;
        let size = argument::positive("nRanks", size)?;
        if rank != -1 {
            let text = format!(
                "a rank that has a communicator keeps its number, so rank must be -1, not {rank}"
            );
            return Err(Error::argument(text));
        }
        let id = (!id.is_null())
            .then(|| UniqueId::from_bytes(&read()?[0].0))
            .transpose()?;
        let child = child_of(parent, config)?;
        group.grow(parent, &child, size, id)?;
        out.set("newcomm", Handle::new(child))
    })
}

fn child_of(parent: &AsyncComm, config: &Config) -> Result<Arc<AsyncComm>> {
    let blocking = runtime()?.settings().blocking.or(config.blocking()?);
    Ok(AsyncComm::new(blocking.unwrap_or(parent.is_blocking())).named(config.name()?))
}
