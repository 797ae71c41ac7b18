//! Runs the steps of one track on a host device.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use anyccl_plugin_api::abi::{Stream, tags_match};
use smallvec::SmallVec;

use super::bound::{Job, Step, Target, Use};
use super::work::{LaneOf, Work};
use crate::Result;
use crate::communicator::{Inner, mismatch};
use crate::link::{Direction, End, Pump};

/// From this size on, a chunk is sent from the caller's buffer instead of a copy.
const LENT_BYTES: u64 = 16 << 10;

/// How far a track has come.
pub(super) struct Cursor<'a> {
    comm: &'a Inner,
    jobs: &'a [Job],
    /// The lanes that are left; the first is running.
    lanes: &'a [LaneOf],
    loop_index: usize,
    round: u64,
    step: usize,
    /// At most one for each link. The track ends only once they are back.
    loans: SmallVec<[Loan<'a>; 2]>,
}

/// The chunks up to one that the network is reading from the caller's buffer.
struct Loan<'a> {
    pump: &'a Pump,
    position: u64,
    /// Whether the call may write there. The lane then goes on only with loans to the same link,
    /// which arrive after this one: any other step could write there, or lead another lane to.
    is_volatile: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(work: &'a Work<'_>, lanes: &'a [LaneOf]) -> Self {
        Self {
            comm: work.comm,
            jobs: &work.jobs,
            lanes,
            loop_index: 0,
            round: 0,
            step: 0,
            loans: SmallVec::new(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.lanes.is_empty() && self.loans.is_empty()
    }

    /// Disconnects the links that are still reading from the caller's buffers.
    pub fn recall_loans(&self) {
        self.loans.iter().for_each(|loan| loan.pump.stop());
    }

    /// Runs the next step, if it is ready. One at a time, so that data is used while it is cached.
    pub fn advance(&mut self) -> Result<bool> {
        // Acquires the network's last read of the buffer.
        self.loans
            .retain(|loan| loan.pump.end.control().freed.load(Acquire) <= loan.position);
        let Some(lane) = self.lanes.first() else {
            return Ok(false);
        };
        let job = &self.jobs[lane.job];
        let loops = &job.bound.steps[lane.lane];
        let step = &loops[self.loop_index][self.step];
        let follows =
            |loan: &Loan<'_>| borrower(job, step).is_some_and(|(pump, _)| ptr::eq(pump, loan.pump));
        let is_free = self
            .loans
            .iter()
            .all(|loan| !loan.is_volatile || follows(loan));
        if !is_free
            || !job.links(step).all(|(link, _)| is_ready(&link.end))
            || !self.run(job, step)?
        {
            return Ok(false);
        }

        self.step += 1;
        if self.step == loops[self.loop_index].len() {
            (self.step, self.round) = (0, self.round + 1);
        }
        if self.round == job.bound.plan.lanes[lane.lane].loops[self.loop_index].rounds {
            (self.round, self.loop_index) = (0, self.loop_index + 1);
        }
        if self.loop_index == loops.len() {
            (self.loop_index, self.lanes) = (0, &self.lanes[1..]);
        }
        Ok(true)
    }

    /// Says whether the step counts. One that read a spoiled link waits for the peer's news of why.
    fn run(&mut self, job: &'a Job, step: &'a Step) -> Result<bool> {
        let consumed = || {
            job.links(step)
                .filter(|(link, _)| link.end.direction == Direction::Consume)
        };
        let tag_of = |end: &End| end.slot(end.position()).tag.load(Relaxed);
        let wrong = consumed().find(|(link, tag)| !tags_match(tag_of(&link.end), *tag));
        if let Some((link, tag)) = wrong {
            return Err(mismatch(&self.comm.condition, &link.end, tag));
        }
        let reduction = job.reduction(step, self.round, End::position);
        if let Some((pump, is_volatile)) = borrower(job, step) {
            let position = pump.end.position();
            // Published with the slot.
            pump.end
                .slot(position)
                .lent
                .store(reduction.sources[0].address, Relaxed);
            match self.loans.iter_mut().find(|loan| ptr::eq(loan.pump, pump)) {
                Some(loan) => {
                    (loan.position, loan.is_volatile) = (position, loan.is_volatile || is_volatile)
                }
                None => self.loans.push(Loan {
                    pump,
                    position,
                    is_volatile,
                }),
            }
        } else {
            // SAFETY: the call keeps its buffers, and the slots are this rank's until it moves on.
            unsafe { self.comm.device.context().reduce(Stream(0), &reduction) }?;
        }
        if consumed().any(|(link, _)| link.end.is_spoiled()) {
            return Ok(false);
        }
        for (Use { end, .. }, tag) in job.links(step) {
            let position = end.position();
            match end.direction {
                Direction::Consume => end.free(position),
                Direction::Produce => {
                    end.publish(position, tag);
                    end.control().posted.store(position + 1, Relaxed);
                }
            }
        }
        Ok(true)
    }
}

fn is_ready(end: &End) -> bool {
    match end.direction {
        Direction::Produce => end.has_room(end.position()),
        Direction::Consume => end.is_published(end.position()) && !end.is_spoiled(),
    }
}

/// The pump that can send a step's source from where it lies, and whether the call may write there.
fn borrower<'a>(job: &'a Job, step: &Step) -> Option<(&'a Pump, bool)> {
    let [from, to] = &step.operands[..] else {
        return None;
    };
    match (from.target, to.target) {
        (Target::Input(_) | Target::Output(_), Target::Link(index)) if step.is_move => {
            let pump = job.bound.uses[index].pump.as_deref();
            let is_volatile = job.is_in_place || matches!(from.target, Target::Output(_));
            let pump = pump.filter(|pump| pump.takes_loans && to.bytes >= LENT_BYTES);
            pump.map(|pump| (pump, is_volatile))
        }
        _ => None,
    }
}
