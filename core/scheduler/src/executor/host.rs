//! The executor of host devices: one loop on the calling thread turns every lane of every rank.
//!
//! A large call is dealt out in *shifts* to the threads that its ranks may use. A thread also pumps
//! the links of its own lanes, so that a chunk stays in one core's cache from network to network.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use anyccl_planner::THREAD_BYTES;
use anyccl_plugin_api::abi::Stream;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::cursor::Cursor;
use super::work::{LaneOf, Work};
use crate::backoff::Backoff;
use crate::communicator::Condition;
use crate::link::{self, Pump, Turn};
use crate::{Error, ErrorKind, Result};

/// Runs the work to its end, and until the network has taken all that it sent.
pub(super) fn run(works: &mut [Work<'_>]) -> Result<()> {
    for work in works.iter_mut() {
        // Call order holds across streams, and the calling thread is one more.
        if work.station.last.take().is_some() {
            work.comm.finalize()?;
        }
    }
    let (works, mut lanes) = (&*works, SmallVec::<[_; 1]>::new());
    for work in works {
        work.announce();
        lanes.push(work.lanes());
        // SAFETY: stream zero always exists.
        unsafe { work.copy_to_self(Stream(0)) }?;
    }
    let tracks = works.iter().zip(&lanes).flat_map(|(work, lanes)| {
        let tracks = lanes.chunk_by(|a, b| a.track == b.track);
        tracks.map(move |track| (work, track))
    });
    let threads = threads(works);
    if threads > 1 {
        return Shifts::deal(works, tracks, threads).run();
    }
    let mut shift = Shift::default();
    tracks.for_each(|(work, track)| shift.add(work, track));
    let outcome = shift.attend(works, || Ok(Turn::Idle));
    outcome.inspect_err(|_| shift.recall_loans())
}

/// How many threads the works may use, and are worth.
fn threads(works: &[Work<'_>]) -> usize {
    let allowed = works.iter().map(|work| work.comm.threads).sum::<u32>();
    if allowed as usize == works.len() {
        return 1;
    }
    let uses = works.iter().flat_map(Work::uses);
    let bytes: u64 = uses.map(|link| link.bytes).sum();
    (bytes / THREAD_BYTES).min(allowed.into()) as usize
}

/// What one thread turns.
#[derive(Default)]
struct Shift<'a> {
    cursors: SmallVec<[Cursor<'a>; 3]>,
    pumps: Vec<(&'a Arc<Pump>, &'a Condition)>,
}

impl<'a> Shift<'a> {
    fn add(&mut self, work: &'a Work<'_>, track: &'a [LaneOf]) {
        self.cursors.push(Cursor::new(work, track));
        let first = self.pumps.len();
        for lane in track {
            for pump in &work.jobs[lane.job].bound.pumps[lane.lane] {
                if !self.pumps[first..].iter().any(|p| Arc::ptr_eq(p.0, pump)) {
                    self.pumps.push((pump, &work.comm.condition));
                }
            }
        }
    }

    /// Turns it, and whenever it has to wait `others`, until both are idle.
    fn attend(
        &mut self,
        works: &[Work<'_>],
        mut others: impl FnMut() -> Result<Turn>,
    ) -> Result<()> {
        let spins = works.iter().all(|work| work.comm.has_own_core) && self.pumps.is_empty();
        let mut backoff = match spins {
            true => Backoff::spinning(),
            false => Backoff::default(),
        };
        loop {
            works
                .iter()
                .try_for_each(|work| work.comm.condition.status())?;
            let turn = match self.turn()? {
                Turn::Moved => Turn::Moved,
                own => own.max(others()?),
            };
            let pumps = self.pumps.iter().map(|(pump, _)| *pump);
            match turn {
                Turn::Idle => return Ok(()),
                Turn::Waiting => backoff.pause_with(|time| link::sleep(pumps, time)),
                Turn::Moved => backoff.reset(),
            }
        }
    }

    /// It is idle once it is done.
    fn turn(&mut self) -> Result<Turn> {
        let mut moved = false;
        for cursor in &mut self.cursors {
            moved |= cursor.advance()?;
        }
        for (pump, condition) in &self.pumps {
            moved |= pump.turn(condition) == Turn::Moved;
        }
        let is_done = self.cursors.iter().all(Cursor::is_done)
            && !self.pumps.iter().any(|(pump, _)| pump.end.has_unsent());
        Ok(match moved {
            _ if is_done => Turn::Idle,
            true => Turn::Moved,
            false => Turn::Waiting,
        })
    }

    /// After a failure, since the caller's buffers are about to be the caller's again.
    fn recall_loans(&self) {
        self.cursors.iter().for_each(Cursor::recall_loans);
    }
}

/// A call on several threads. A helper keeps its shift locked until that is done, and the caller
/// turns those that are not locked, so a helper that is late or missing holds nothing up.
struct Shifts<'a, 'b> {
    works: &'a [Work<'b>],
    shifts: Vec<Mutex<Shift<'a>>>,
    failure: OnceLock<Error>,
}

impl<'a, 'b> Shifts<'a, 'b> {
    /// The roles of one copy of an algorithm share a thread, since they share data.
    fn deal(
        works: &'a [Work<'b>],
        tracks: impl Iterator<Item = (&'a Work<'b>, &'a [LaneOf])>,
        threads: usize,
    ) -> Self {
        let mut shifts: Vec<Shift<'_>> = (0..threads).map(|_| Shift::default()).collect();
        let mut messages = 0..;
        for (work, track) in tracks {
            let number = match work.jobs[track[0].job].bound.shape.operation.peer() {
                Some(_) => messages.next().unwrap_or(0),
                None => track[0].track.index as usize,
            };
            shifts[number % threads].add(work, track);
        }
        shifts.retain(|shift| !shift.cursors.is_empty());
        Self {
            works,
            shifts: shifts.into_iter().map(Mutex::new).collect(),
            failure: OnceLock::new(),
        }
    }

    fn run(mut self) -> Result<()> {
        let crew = &self.works[0].station.crew;
        crew.run(self.shifts.len(), &|index| self.attend(index));
        let Some(error) = self.failure.take() else {
            return Ok(());
        };
        for shift in &mut self.shifts {
            shift.get_mut().recall_loans();
        }
        Err(error)
    }

    /// The first shift is the caller's.
    fn attend(&self, index: usize) {
        let others = if index == 0 { &self.shifts[1..] } else { &[] };
        let others = || {
            self.status()?;
            others.iter().try_fold(Turn::Idle, |most, other| {
                let turn = other
                    .try_lock()
                    .map(|mut other| self.guarded(|| other.turn()));
                Ok(most.max(turn.unwrap_or(Ok(Turn::Waiting))?))
            })
        };
        let mut shift = self.shifts[index].lock();
        // `run` reports the failure.
        let _ = self.guarded(|| shift.attend(self.works, others));
    }

    /// Works on a shift that the caller has locked. A failure is known before that is unlocked, so
    /// a step that broke off is never run again.
    fn guarded<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.status()?;
        let panicked = |_| {
            Err(Error::new(
                ErrorKind::Internal,
                "a thread of a call panicked",
            ))
        };
        let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked);
        outcome.map_err(|error| self.failure.get_or_init(|| error).clone())
    }

    fn status(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}
