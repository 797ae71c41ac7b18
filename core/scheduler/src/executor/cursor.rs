//! Runs the steps of one track on a host device.

use std::ptr;

use anyccl_host::{LiveStream, Result};
use anyccl_plugin_api::abi::Reduction;

use crate::bind::{Base, BoundStep, Task, TaskLane};
use crate::client::Client;
use crate::link::{End, Pump};

/// From this size on, a chunk is sent from the caller's buffer instead of a copy.
const ZERO_COPY_BYTES: u64 = 16 << 10;

/// How far a track has come.
pub(super) struct Cursor<'a, C> {
    comm: &'a C,
    tasks: &'a [Task],
    /// The lanes that are left; the first is running.
    lanes: &'a [TaskLane],
    loop_index: usize,
    round: u64,
    step: usize,
    /// At most one for each link. The track ends only once they are complete.
    sends: Vec<ZeroCopySend<'a>>,
}

/// The chunks, up to `position`, that the network is reading from the caller's buffer.
struct ZeroCopySend<'a> {
    pump: &'a dyn Pump,
    position: u64,
    /// Whether the call may write to that buffer. The lane then goes on only with such sends on the
    /// same link, which arrive after this one: any other step could write there, or lead another
    /// lane to.
    is_volatile: bool,
}

impl<'a, C: Client> Cursor<'a, C> {
    #[inline]
    pub fn new(comm: &'a C, tasks: &'a [Task], lanes: &'a [TaskLane]) -> Self {
        Self {
            comm,
            tasks,
            lanes,
            loop_index: 0,
            round: 0,
            step: 0,
            sends: Vec::new(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.lanes.is_empty() && self.sends.is_empty()
    }

    /// Disconnects the links that are still reading from the caller's buffers.
    pub fn cancel_sends(&self) {
        self.sends.iter().for_each(|send| send.pump.stop());
    }

    /// Runs the next step if it is ready, and returns whether it did. It runs only one, so that
    /// data is used while it is cached.
    #[inline(always)]
    pub fn advance(&mut self) -> Result<bool> {
        if !self.sends.is_empty() {
            (self.sends).retain(|send| !send.pump.end().is_freed(send.position));
        }
        let Some(lane) = self.lanes.first() else {
            return Ok(false);
        };
        let task = &self.tasks[lane.task];
        let loops = &task.bound.lanes[lane.lane].loops;
        let step = &loops[self.loop_index][self.step];
        let allows_step = |send: &ZeroCopySend<'_>| {
            !send.is_volatile
                || zero_copy(task, step).is_some_and(|s| ptr::addr_eq(s.pump, send.pump))
        };
        if !self.sends.iter().all(allows_step)
            || !task.ends(step).all(|(end, _)| end.is_ready())
            || !self.run(task, step)?
        {
            return Ok(false);
        }

        self.step += 1;
        if self.step == loops[self.loop_index].len() {
            self.step = 0;
            self.round += 1;
        }
        if self.round == task.bound.plan.lanes[lane.lane].loops[self.loop_index].rounds {
            self.round = 0;
            self.loop_index += 1;
        }
        if self.loop_index == loops.len() {
            self.loop_index = 0;
            self.lanes = &self.lanes[1..];
        }
        Ok(true)
    }

    /// Returns false if a link was poisoned while the step read it. Nothing is then passed on, and
    /// the lane waits until the peer's failure arrives, which says why.
    fn run(&mut self, task: &'a Task, step: &'a BoundStep) -> Result<bool> {
        let sources = || task.ends_of(&step.operands[..step.source_count]);
        if let Some((end, tag)) = sources().find(|&(end, tag)| !end.next_matches(tag)) {
            return Err(self.comm.mismatch(end, tag));
        }
        let mut reduction = task.reduction(step);
        task.set_spans(&mut reduction, step, self.round, End::position);
        if let Some(send) = zero_copy(task, step) {
            self.send_from(send, reduction.sources[0].address);
        } else if task.loans.is_none() || self.lend(task, step, &mut reduction) {
            let context = &self.comm.queue().device.context;
            // SAFETY: `Task::new` has checked that every operand lies in valid memory, and the
            // slots are this rank's until it advances below.
            unsafe { context.reduce(LiveStream::DEFAULT, &reduction) }?;
        }
        if sources().any(|(end, _)| end.is_poisoned()) {
            return Ok(false);
        }
        task.ends(step).for_each(|(end, tag)| end.advance(tag));
        Ok(true)
    }

    /// Takes the step's lent chunks out of its reduction. Returns whether any of that is left.
    fn lend(&mut self, task: &'a Task, step: &'a BoundStep, reduction: &mut Reduction) -> bool {
        let mut written = 0;
        for (place, operand) in step.operands.iter().enumerate() {
            let lent = task.lent(step, place);
            let lent = lent.map(|lent| lent.address + self.round * lent.stride);
            let Some(index) = place.checked_sub(step.source_count) else {
                let source = &mut reduction.sources[place].address;
                *source = lent.unwrap_or(*source);
                continue;
            };
            let destination = reduction.destinations[index];
            let pump = task.link(operand).and_then(|link| link.pump.as_deref());
            if let Some((address, pump)) = lent.zip(pump) {
                self.send_from(ZeroCopySend::next(pump, false), address);
            } else if !step.keeps_bits() || destination.address != reduction.sources[0].address {
                reduction.destinations[written] = destination;
                written += 1;
            }
        }
        reduction.destination_count = written as u32;
        written > 0
    }

    fn send_from(&mut self, send: ZeroCopySend<'a>, address: u64) {
        send.pump.end().send_from(address);
        match self
            .sends
            .iter_mut()
            .find(|s| ptr::addr_eq(s.pump, send.pump))
        {
            Some(earlier) => {
                earlier.position = send.position;
                earlier.is_volatile |= send.is_volatile;
            }
            None => self.sends.push(send),
        }
    }
}

impl<'a> ZeroCopySend<'a> {
    fn next(pump: &'a dyn Pump, is_volatile: bool) -> Self {
        Self {
            pump,
            position: pump.end().position(),
            is_volatile,
        }
    }
}

/// The step as a send from a buffer that is not registered, if it can be one.
#[inline]
fn zero_copy<'a>(task: &'a Task, step: &BoundStep) -> Option<ZeroCopySend<'a>> {
    let [from, to] = &step.operands[..] else {
        return None;
    };
    if !step.is_copy || from.base == Base::Other || to.bytes < ZERO_COPY_BYTES {
        return None;
    }
    let pump = task.link(to)?.pump.as_deref()?;
    let is_volatile = task.is_in_place || from.base == Base::Output;
    (pump.sends_zero_copy() && task.lent(step, 1).is_none())
        .then(|| ZeroCopySend::next(pump, is_volatile))
}
