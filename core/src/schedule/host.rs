//! The executor of host devices: one loop on the calling thread turns every lane of every rank.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use anyccl_plugin_api::abi::Stream;
use smallvec::SmallVec;

use super::bound::{Job, Step, Target, Use};
use super::work::{LaneOf, Work};
use crate::Result;
use crate::backoff::Backoff;
use crate::communicator::{Inner, mismatch};
use crate::link::{self, Direction, End, Pump, Turn};

/// Runs the work to its end, and until the network has taken all that it sent.
pub(super) fn run(works: &mut [Work<'_>]) -> Result<()> {
    for work in works.iter_mut() {
        // Call order holds across streams, and the calling thread is one more.
        if work.station.last.take().is_some() {
            work.comm.finalize()?;
        }
    }
    let mut lanes = SmallVec::<[_; 1]>::new();
    let mut pumps = SmallVec::<[_; 4]>::new();
    for work in works.iter() {
        work.announce();
        let pumped = || work.uses().filter(|link| link.pump.is_some());
        let bytes: u64 = pumped().map(|link| link.bytes).sum();
        if bytes >= THREADED_BYTES && work.station.links.progress.has_spare_cores() {
            work.wake_pumps();
        } else {
            pumps.extend(
                pumped()
                    .flat_map(|link| &link.pump)
                    .map(|pump| (pump, work.comm)),
            );
        }
        lanes.push(work.lanes());
    }
    let mut cursors = SmallVec::<[_; 8]>::new();
    for (work, lanes) in works.iter().zip(&lanes) {
        let tracks = lanes.chunk_by(|a, b| a.track == b.track);
        cursors.extend(tracks.map(|lanes| Cursor::new(work, lanes)));
        // SAFETY: stream zero always exists.
        unsafe { work.copy_to_self(Stream(0)) }?;
    }

    let outcome = drive(works, &mut cursors, &pumps);
    if outcome.is_err() {
        // The caller's buffers are about to be the caller's again.
        cursors
            .iter()
            .flat_map(|cursor| &cursor.loans)
            .for_each(|loan| loan.pump.stop());
    }
    outcome
}

/// Below this, waking the progress threads costs more than they save.
const THREADED_BYTES: u64 = 256 << 10;
/// From this size on, a chunk is sent from the caller's buffer instead of a copy.
const LENT_BYTES: u64 = 16 << 10;

fn drive(
    works: &[Work<'_>],
    cursors: &mut [Cursor<'_>],
    pumps: &[(&Arc<Pump>, &Inner)],
) -> Result<()> {
    let mut backoff = match works.iter().all(|work| work.comm.has_own_core) && pumps.is_empty() {
        true => Backoff::spinning(),
        false => Backoff::default(),
    };
    loop {
        works
            .iter()
            .try_for_each(|work| work.comm.condition.status())?;
        let mut moved = false;
        for cursor in cursors.iter_mut() {
            moved |= cursor.advance()?;
        }
        for (pump, comm) in pumps {
            moved |= pump.turn(&comm.condition) == Turn::Moved;
        }
        let unsent = || {
            works
                .iter()
                .flat_map(Work::uses)
                .any(|link| link.end.has_unsent())
        };
        if cursors.iter().all(Cursor::is_done) && !unsent() {
            return Ok(());
        }
        match moved {
            true => backoff.reset(),
            false => backoff.pause_with(|time| link::sleep(pumps.iter().map(|p| p.0), time)),
        }
    }
}

/// How far a track has come.
struct Cursor<'a> {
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
    fn new(work: &'a Work<'_>, lanes: &'a [LaneOf]) -> Self {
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

    fn is_done(&self) -> bool {
        self.lanes.is_empty() && self.loans.is_empty()
    }

    /// Runs the next step, if it is ready. One at a time, so that data is used while it is cached.
    fn advance(&mut self) -> Result<bool> {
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
        if let Some((link, tag)) = consumed().find(|(link, tag)| tag_of(&link.end) != *tag) {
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
