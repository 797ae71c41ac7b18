//! The calling thread's open group.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use anyccl::nonblocking::AsyncGroup;
use anyccl::{Error, Result};

use crate::config::{Simulation, Versioned};
use crate::status::Code;

pub fn start() {
    OPEN.with_borrow_mut(|open| open.get_or_insert_default().depth += 1);
}

pub fn end() -> Result<Code> {
    close()?.map_or(Ok(Code::SUCCESS), |group| group.launch().map(Code::from))
}

pub fn simulate_end(simulation: &Versioned<Simulation>) -> Result<()> {
    let Some(group) = close()? else {
        return simulation.check();
    };
    simulation.write(&Simulation {
        microseconds: group.estimate()?.as_secs_f32() * 1e6,
        ..Simulation::default()
    })
}

/// Adds work to the open group, or launches it at once if there is none. Work that is refused
/// fails its whole group, since launching the rest would leave peers waiting.
#[inline]
pub fn submit(add: impl FnOnce(&mut AsyncGroup) -> Result<()>) -> Result<Code> {
    submit_knowing(|group, _| add(group))
}

/// Like `submit`, and tells `add` whether the work is launched alone.
#[inline]
pub fn submit_knowing(add: impl FnOnce(&mut AsyncGroup, bool) -> Result<()>) -> Result<Code> {
    let alone = OPEN.with_borrow_mut(|open| match &mut **open {
        Some(Open { group, .. }) => add(group, false)
            .inspect_err(|error| group.refuse(error))
            .map(|()| None),
        None => Ok(Some(add)),
    })?;
    let Some(add) = alone else {
        return Ok(Code::SUCCESS);
    };
    let mut group = AsyncGroup::default();
    if let Err(error) = add(&mut group, true) {
        group.refuse(&error);
    }
    group.launch().map(Code::from)
}

#[derive(Default)]
struct Open {
    depth: usize,
    group: AsyncGroup,
}

thread_local! {
    // Without a destructor it stays usable in exit handlers, where programs destroy communicators.
    static OPEN: RefCell<ManuallyDrop<Option<Open>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

/// Leaves one level of nesting, and gives the group if that was the last.
fn close() -> Result<Option<AsyncGroup>> {
    OPEN.with_borrow_mut(|open| {
        let Some(Open { depth, .. }) = &mut **open else {
            return Err(Error::usage("this thread has no group open"));
        };
        *depth -= 1;
        Ok(open.take_if(|open| open.depth == 0).map(|open| open.group))
    })
}
