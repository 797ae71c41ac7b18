//! The calls that make a communicator from another, and the revoke that may come first.

use std::ffi::c_int;
use std::sync::Arc;

use anyccl::{Cancel, Communicator, Result, UniqueId};

use crate::argument::{self, Id, In, Out};
use crate::batch::{Batch, Task};
use crate::comm::{Comm, Handle};
use crate::group;
use crate::life::{self, Config};
use crate::status::{Code, invalid_argument};

pub fn split(
    parent: Handle,
    color: c_int,
    key: c_int,
    out: &Out<Handle>,
    config: &Config,
) -> Result<Code> {
    const NO_COLOR: c_int = -1;
    group::submit(|batch| {
        out.set("newcomm", Handle::NULL)?;
        let comm = parent.find()?;
        let core = if comm.is_revoked() {
            comm.remains()
        } else {
            comm.ready()
        }?;
        // Like NCCL, take any other negative number as a color.
        let color = (color != NO_COLOR).then_some(color.cast_unsigned());
        let child = child_of(&comm, config, color.is_some())?;
        add(batch, comm, child, out, move |cancel| {
            core.split(color, key, cancel)
        })
    })
}

pub fn revoke(handle: Handle, flags: c_int) -> Result<Code> {
    if handle == Handle::NULL {
        return Ok(Code::SUCCESS);
    }
    group::submit(|batch| {
        if flags != 0 {
            return Err(invalid_argument(format!(
                "revokeFlags must be 0, not {flags}"
            )));
        }
        let comm = handle.find()?;
        let core = comm.revoke()?;
        let run = Box::new(move |cancel: &Cancel| core.quiesce(cancel));
        batch.add_task(Task {
            comm,
            makes: None,
            run,
        });
        Ok(())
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
    group::submit(|batch| {
        out.set("newcomm", Handle::NULL)?;
        let comm = parent.find()?;
        let mut core = comm.remains()?;
        if flags & !ABORT != 0 {
            return Err(invalid_argument(format!(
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
        // Before the abort, so that a mistake costs nothing.
        core.check_exclusion(&excluded)?;
        let child = child_of(&comm, config, true)?;
        if flags == ABORT {
            core = comm.revoke()?;
        }
        add(batch, comm, child, out, move |cancel| {
            // The caller is about to reuse the buffers of the calls that were ended.
            let made = core.shrink(&excluded, cancel)?;
            if flags == ABORT {
                core.quiesce(cancel)?;
            }
            Ok(Some(made))
        })
    })
}

pub fn id_for_growth(handle: Handle, out: &Out<Id>) -> Result<()> {
    out.check("uniqueId")?;
    out.set(
        "uniqueId",
        Id(handle.find()?.ready()?.id_for_growth()?.to_bytes()),
    )
}

pub fn grow(
    parent: Handle,
    (size, rank): (c_int, c_int),
    id: In<Id>,
    out: &Out<Handle>,
    config: &Config,
) -> Result<Code> {
    // SAFETY: it is null, or one id.
    let read = || Ok(unsafe { id.read("uniqueId", 1) }?[0]);
    if parent == Handle::NULL {
        return life::init_rank(out, size, read, rank, config);
    }
    group::submit(|batch| {
        out.set("newcomm", Handle::NULL)?;
        let comm = parent.find()?;
        let (core, size) = (comm.ready()?, argument::positive("nRanks", size)?);
        if rank != -1 {
            let text = format!(
                "a rank that has a communicator keeps its number, so rank must be -1, not {rank}"
            );
            return Err(invalid_argument(text));
        }
        let id = (!id.is_null())
            .then(|| UniqueId::from_bytes(&read()?.0))
            .transpose()?;
        let child = child_of(&comm, config, true)?;
        add(batch, comm, child, out, move |cancel| {
            core.grow(size, id.as_ref(), cancel).map(Some)
        })
    })
}

fn child_of(parent: &Comm, config: &Config, is_wanted: bool) -> Result<Option<Arc<Comm>>> {
    let blocking = config.blocking()?.unwrap_or(parent.blocking);
    Ok(is_wanted.then(|| Comm::register(blocking)))
}

/// Adds the task in which `comm` makes its `child`.
fn add(
    batch: &mut Batch,
    comm: Arc<Comm>,
    child: Option<Arc<Comm>>,
    out: &Out<Handle>,
    make: impl FnOnce(&Cancel) -> Result<Option<Communicator>> + Send + 'static,
) -> Result<()> {
    let handle = child.as_ref().map_or(Handle::NULL, |child| child.handle);
    batch.add_task(Task {
        comm,
        makes: child.clone(),
        run: Box::new(move |cancel| match (make(cancel)?, child) {
            (Some(core), Some(child)) => child.settle(core),
            _ => Ok(()),
        }),
    });
    out.set("newcomm", handle)
}
