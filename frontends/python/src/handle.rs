//! A communicator's life cycle. Its handle exists before it joins and after it closes, so that
//! any thread can abort it at any time.

use std::slice;

use anyccl::{Cancel, Communicator, Error, ErrorKind, Rank, Result, Settings, UniqueId};
use parking_lot::Mutex;

use crate::{IdBytes, Outcome, Text, limit, report, runtime, signals, write_text};

#[derive(Default)]
pub struct Handle {
    cancel: Cancel,
    /// Never held across anything that waits.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    comm: Option<Communicator>,
    aborted: bool,
}

/// What Python may know of a communicator.
#[repr(C)]
struct Facts {
    rank: u32,
    size: u32,
    ordinal: u32,
    is_host: bool,
    plugin: [u8; 64],
}

impl Handle {
    pub fn comm(&self) -> Result<Communicator> {
        let closed = || Error::new(ErrorKind::InvalidUsage, "the communicator is closed");
        self.state.lock().comm.clone().ok_or_else(closed)
    }

    fn store(&self, comm: Communicator) {
        let aborted = {
            let mut state = self.state.lock();
            state.comm = Some(comm.clone());
            state.aborted
        };
        if aborted {
            comm.abort();
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn anyccl_py_new() -> Box<Handle> {
    Box::default()
}

#[unsafe(no_mangle)]
extern "C" fn anyccl_py_free(handle: Box<Handle>) -> Outcome {
    report(|| {
        drop(handle);
        Ok(())
    })
}

/// Joins on a plugin's device, or without a plugin on the default one.
///
/// # Safety
///
/// `names` must be null or a number for each rank, and `context` null or a live one of the device's
/// runtime.
#[unsafe(no_mangle)]
unsafe extern "C" fn anyccl_py_join(
    handle: &Handle,
    plugin: Text,
    ordinal: u32,
    id: &IdBytes,
    rank: u32,
    size: u32,
    names: *const u32,
    timeout: f64,
    context: *mut std::ffi::c_void,
) -> Outcome {
    // SAFETY: `_native.py` passes an array of `size` numbers, which outlives the call.
    let names = (!names.is_null()).then(|| unsafe { slice::from_raw_parts(names, size as usize) });
    report(|| {
        let runtime = runtime(timeout)?;
        let id = UniqueId::from_bytes(id)?;
        let (plugin, ordinal) = match &*plugin.read() {
            "" => runtime.default_choice()?,
            plugin => (plugin.to_owned(), ordinal),
        };
        let device = match context.is_null() {
            true => runtime.device(&plugin, ordinal)?,
            // SAFETY: the program has vouched for its context.
            false => unsafe { runtime.device_in(&plugin, ordinal, context) }?,
        };
        let rank = Rank(rank);
        let cancel = &handle.cancel;
        let joined = match names {
            Some(names) => Communicator::join_named(&runtime, &device, &id, rank, names, cancel),
            None => Communicator::join_cancellable(&runtime, &device, &id, rank, size, cancel),
        };
        joined.map(|comm| handle.store(comm))
    })
}

/// Gives `child` this rank's part of a split, unless the color is negative.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_split(handle: &Handle, child: &Handle, color: i64, key: i32) -> Outcome {
    report(|| {
        let color = u32::try_from(color).ok();
        if let Some(comm) = handle.comm()?.split(color, key, &handle.cancel)? {
            child.store(comm);
        }
        Ok(())
    })
}

/// Gives `child` this rank's part of a communicator without some ranks.
///
/// # Safety
///
/// `excluded` must point to `len` ranks.
#[unsafe(no_mangle)]
unsafe extern "C" fn anyccl_py_shrink(
    handle: &Handle,
    child: &Handle,
    excluded: *const u32,
    len: usize,
) -> Outcome {
    // SAFETY: `_native.py` passes an array of `len` numbers, which outlives the call.
    let excluded = (0..len).map(|index| Rank(unsafe { excluded.add(index).read() }));
    let excluded: Vec<_> = excluded.collect();
    report(|| {
        let comm = handle.comm()?;
        comm.shrink(&excluded, &handle.cancel)
            .map(|comm| child.store(comm))
    })
}

#[unsafe(no_mangle)]
extern "C" fn anyccl_py_is_lost(handle: &Handle, rank: u32, is_lost: &mut bool) -> Outcome {
    report(|| {
        *is_lost = handle.comm()?.lost_ranks().contains(&Rank(rank));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn anyccl_py_revoke(handle: &Handle) -> Outcome {
    report(|| handle.comm().map(|comm| comm.revoke()))
}

#[unsafe(no_mangle)]
extern "C" fn anyccl_py_facts(handle: &Handle, facts: &mut Facts) -> Outcome {
    report(|| {
        let comm = handle.comm()?;
        let device = comm.device();
        facts.rank = comm.rank().0;
        facts.size = comm.size();
        facts.ordinal = device.ordinal();
        facts.is_host = device.is_host();
        write_text(device.plugin(), &mut facts.plugin);
        Ok(())
    })
}

/// Sets the timeout in seconds of the calls from now on, which is a group's or one call's own.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_set_timeout(handle: &Handle, timeout: f64, is_groups: bool) -> Outcome {
    let origin = match is_groups {
        true => "the group's timeout",
        false => "the call's timeout",
    };
    report(|| {
        let settings = limit(Settings::load()?, timeout, origin);
        handle.comm().map(|comm| comm.set_timeout(&settings))
    })
}

#[unsafe(no_mangle)]
extern "C" fn anyccl_py_check(handle: &Handle) -> Outcome {
    report(|| handle.comm()?.check())
}

#[unsafe(no_mangle)]
extern "C" fn anyccl_py_check_present(handle: &Handle, rank: u32) -> Outcome {
    report(|| handle.comm()?.check_present(Rank(rank)))
}

/// Fails every rank, unless the communicator is closed.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_fail(handle: &Handle, reason: Text) -> Outcome {
    report(|| {
        if let Ok(comm) = handle.comm() {
            comm.fail(reason.read());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn anyccl_py_abort(handle: &Handle) -> Outcome {
    report(|| {
        handle.cancel.cancel();
        handle.state.lock().aborted = true;
        handle.comm().iter().for_each(Communicator::abort);
        Ok(())
    })
}

/// Lets enqueued work finish, and leaves the communicator. It fails if data was lost and no call
/// has said so.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_close(handle: &Handle) -> Outcome {
    report(|| {
        // Until this ends, another thread can still abort.
        let closed = handle.comm().map_or(Ok(()), |comm| {
            if signals::is_interrupting(handle) {
                // The blocked call will find that, and is then the last to hold the communicator.
                comm.abort();
                return Ok(());
            }
            signals::interruptible([handle], || comm.close())
        });
        let comm = handle.state.lock().comm.take();
        drop(comm);
        closed
    })
}
