//! The executor of host devices: one loop on the calling thread polls every lane of every rank.
//!
//! A large call is partitioned among the threads that its ranks may use. A thread also pumps the
//! links of its own lanes, so that a chunk stays in one core's cache from network to network.

use std::iter::once;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::OnceLock;

use anyccl_host::{Error, ErrorKind, LiveStream, Result};
use anyccl_planner::THREAD_BYTES;
use anyccl_process::Backoff;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::cursor::Cursor;
use crate::batch::{Prepared, announce};
use crate::bind::{Task, TaskLane};
use crate::client::Client;
use crate::link::{self, Poll, Pump};
use crate::loan::{Lender, may_lend};
use crate::part::Transfer;
use crate::queue::Queue;
use crate::submission::Submission;

/// Runs the calling thread's one submission to its end, and until the network has taken all that
/// it sent.
pub(super) fn run<C: Client>(submissions: &mut [Submission<'_, '_, C>]) -> Result<()> {
    let batches = &mut *submissions[0].batches;
    for batch in batches.iter_mut() {
        // Call order holds across streams, and the calling thread is one more.
        if batch.resources.streams.forget_last() {
            batch.comm.await_streams()?;
        }
    }
    (batches.iter_mut()).try_for_each(|batch| batch.announce_with_loans(None))?;
    let batches = &*batches;
    let mut lanes = SmallVec::<[_; 1]>::new();
    for batch in batches {
        lanes.push(batch.lanes());
        batch.copy_to_self(LiveStream::DEFAULT)?;
    }
    let tracks = batches.iter().zip(&lanes).flat_map(|(batch, lanes)| {
        let tracks = lanes.chunk_by(|a, b| a.track == b.track);
        tracks.map(move |track| (batch, track))
    });
    let threads = threads(batches);
    if threads > 1 {
        return Parallel::new(batches, tracks, threads).run();
    }
    let mut all = Partition::new();
    tracks.for_each(|(batch, track)| all.add(batch.comm, &batch.tasks, track));
    all.run_on_caller(batches.iter().map(|batch| batch.queue))
}

/// Runs a host device's small, repeated call on the calling thread, without a batch. Unless the
/// transfer's plan is cached and has one lane, it does nothing and gives `None`.
///
/// The transfer must not overlap itself. An error has failed the communicator.
#[inline]
pub fn run_small_call<C: Client>(comm: &C, transfer: &mut Transfer) -> Option<Result<()>> {
    let queue = comm.queue();
    if !queue.device.is_host || queue.topology.vendor_groups().is_some() {
        return None;
    }
    if may_lend(&transfer.shape) && comm.lender().has_registrations() {
        return None;
    }
    // Before the lock, which a forked child must not take.
    queue.state.status().ok()?;
    let resources = &mut *queue.lock();
    let bound = resources.plans.get(&transfer.key())?;
    if bound.lanes.len() != 1 || resources.streams.may_have_work() {
        return None;
    }
    let mut task = [Task::new(bound, transfer).ok()?];
    transfer.place = resources.sequence.advance(&transfer.label);
    task[0].signature = transfer.label.signature(transfer.place);
    comm.begin(once(&*transfer));
    let outcome = comm.admit().and_then(|()| {
        announce(&task[0], comm);
        let mut all = Partition::new();
        all.add(comm, &task, &task[0].bound.task_lanes);
        all.run_on_caller(once(queue))
            .map_err(|error| comm.fail(error))
    });
    comm.end();
    Some(outcome)
}

/// How many threads the batches may use, and are worth.
fn threads<C: Client>(batches: &[Prepared<'_, C>]) -> usize {
    let queues = batches.iter().map(|batch| batch.queue);
    let allowed = queues.map(|queue| queue.topology.member(queue.rank()).device.lanes);
    let allowed: u32 = allowed.sum();
    if allowed as usize == batches.len() {
        return 1;
    }
    let uses = batches.iter().flat_map(Prepared::uses);
    let bytes: u64 = uses.map(|used| used.bytes).sum();
    (bytes / THREAD_BYTES).min(allowed.into()) as usize
}

/// The tracks and pumps that one thread polls.
struct Partition<'a, C> {
    cursors: SmallVec<[Cursor<'a, C>; 3]>,
    /// Not a `SmallVec`, which is slower to find empty, as it is for the shortest calls.
    pumps: Vec<&'a dyn Pump>,
}

impl<'a, C: Client> Partition<'a, C> {
    fn new() -> Self {
        Self {
            cursors: SmallVec::new(),
            pumps: Vec::new(),
        }
    }

    #[inline]
    fn add(&mut self, comm: &'a C, tasks: &'a [Task], track: &'a [TaskLane]) {
        self.cursors.push(Cursor::new(comm, tasks, track));
        let first = self.pumps.len();
        for lane in track {
            for pump in &tasks[lane.task].bound.lanes[lane.lane].pumps {
                if !self.pumps[first..]
                    .iter()
                    .any(|&p| ptr::addr_eq(p, &**pump))
                {
                    self.pumps.push(&**pump);
                }
            }
        }
    }

    /// Runs a call that has no other partition.
    #[inline]
    fn run_on_caller(&mut self, queues: impl Iterator<Item = &'a Queue> + Clone) -> Result<()> {
        let outcome = self.run(queues, || Ok(Poll::Idle));
        outcome.inspect_err(|_| self.cancel_sends())
    }

    /// Polls it, and `others` whenever it has to wait, until both are idle or a queue fails.
    #[inline]
    fn run(
        &mut self,
        queues: impl Iterator<Item = &'a Queue> + Clone,
        mut others: impl FnMut() -> Result<Poll>,
    ) -> Result<()> {
        let spins = queues.clone().all(|queue| queue.has_own_core) && self.pumps.is_empty();
        let mut backoff = match spins {
            true => Backoff::spinning(),
            false => Backoff::crowded(queues.clone().next().map_or(1, |queue| queue.crowding)),
        };
        loop {
            (queues.clone()).try_for_each(|queue| queue.state.status())?;
            let poll = match self.poll()? {
                Poll::Moved => Poll::Moved,
                own => own.max(others()?),
            };
            let pumps = self.pumps.iter().copied();
            match poll {
                Poll::Idle => return Ok(()),
                Poll::Waiting => backoff.pause_with(|time| link::sleep(pumps, time)),
                Poll::Moved => backoff.reset(),
            }
        }
    }

    /// It is idle once it is done.
    #[inline(always)]
    fn poll(&mut self) -> Result<Poll> {
        let mut moved = false;
        for cursor in &mut self.cursors {
            moved |= cursor.advance()?;
        }
        for pump in &self.pumps {
            moved |= pump.poll() == Poll::Moved;
        }
        let is_done = self.cursors.iter().all(Cursor::is_done)
            && !self.pumps.iter().any(|pump| pump.end().has_unsent());
        Ok(match moved {
            _ if is_done => Poll::Idle,
            true => Poll::Moved,
            false => Poll::Waiting,
        })
    }

    /// Must follow a failure, since the caller is about to get its buffers back.
    fn cancel_sends(&self) {
        self.cursors.iter().for_each(Cursor::cancel_sends);
    }
}

/// A call on several threads. A helper keeps its partition locked until that is done, and the
/// caller polls those that are not locked, so a helper that is late or missing holds nothing up.
struct Parallel<'a, 'b, C: Client> {
    batches: &'a [Prepared<'b, C>],
    partitions: Vec<Mutex<Partition<'a, C>>>,
    failure: OnceLock<Error>,
}

impl<'a, 'b, C: Client> Parallel<'a, 'b, C> {
    /// The roles of one copy of an algorithm share a thread, since they share data.
    fn new(
        batches: &'a [Prepared<'b, C>],
        tracks: impl Iterator<Item = (&'a Prepared<'b, C>, &'a [TaskLane])>,
        threads: usize,
    ) -> Self {
        let mut partitions = Vec::from_iter((0..threads).map(|_| Partition::new()));
        let mut messages = 0..;
        for (batch, track) in tracks {
            let number = match batch.tasks[track[0].task].bound.shape.operation.peer() {
                Some(_) => messages.next().unwrap_or(0),
                None => {
                    let (index, shift) = (track[0].track.index, anyccl_planner::Track::GROUP_SHIFT);
                    (index % (1 << shift) + (index >> shift)) as usize
                }
            };
            partitions[number % threads].add(batch.comm, &batch.tasks, track);
        }
        partitions.retain(|partition| !partition.cursors.is_empty());
        Self {
            batches,
            partitions: partitions.into_iter().map(Mutex::new).collect(),
            failure: OnceLock::new(),
        }
    }

    fn run(self) -> Result<()> {
        let comm = self.batches[0].comm;
        comm.run_in_parallel(self.partitions.len(), &|index| self.run_partition(index));
        let cancel = |_: &Error| (self.partitions.iter()).for_each(|p| p.lock().cancel_sends());
        self.status().inspect_err(cancel)
    }

    /// The first partition is the caller's.
    fn run_partition(&self, index: usize) {
        let others = match index {
            0 => &self.partitions[1..],
            _ => &[],
        };
        let others = || {
            self.status()?;
            others.iter().try_fold(Poll::Idle, |most, other| {
                let poll = (other.try_lock()).map(|mut other| self.guarded(|| other.poll()));
                Ok(most.max(poll.unwrap_or(Ok(Poll::Waiting))?))
            })
        };
        let mut partition = self.partitions[index].lock();
        // `run` reports the failure.
        let queues = self.batches.iter().map(|batch| batch.queue);
        let _ = self.guarded(|| partition.run(queues, others));
    }

    /// Works on a partition that the caller has locked. A failure is known before that is unlocked,
    /// so a step that broke off is never run again.
    fn guarded<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.status()?;
        let panicked = || Error::new(ErrorKind::Internal, "a thread of a call panicked");
        let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(panicked()));
        outcome.map_err(|error| self.failure.get_or_init(|| error).clone())
    }

    fn status(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}
