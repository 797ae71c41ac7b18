use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyccl_plugin_api::abi::Stream;
use smallvec::SmallVec;

use super::handover;
use super::launch::{self, HostCalls};
use super::stages::{self, Added};
use super::work::{self, Batch, Batches, Noted, Work};
use crate::{Call, Communicator, Error, Result, call};

/// Calls that start together and advance independently, on any communicators and devices.
///
/// Ranks that send to each other must group their sends and receives, and a thread that drives
/// several ranks must group their calls. Where buffers overlap, the result is that of the calls in
/// the order in which they were added. Dropping a group runs nothing.
#[derive(Default)]
#[must_use = "a group does nothing until it is run"]
pub struct Group<'a> {
    /// In the order of their communicators.
    batches: Batches,
    /// In the order in which they were added.
    calls: SmallVec<[Added; 1]>,
    /// Whether its parts need checking for overlap.
    may_overlap: bool,
    buffers: PhantomData<Call<'a>>,
}

/// The calls of [`Group::overlap`], while they run.
pub struct Pending<'a> {
    batches: &'a [Batch],
}

impl<'a> Group<'a> {
    /// A group with no calls.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether there is nothing to run.
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Checks a call and adds it. After an error the group is as it was.
    pub fn add(&mut self, comm: &Communicator, call: Call<'a>) -> Result<()> {
        self.add_to(comm, &call, None)
    }

    /// Like [`add`](Self::add), for a call that follows the earlier work in `stream`, and that its
    /// later work follows.
    ///
    /// # Safety
    ///
    /// `stream` must be a stream of the communicator's device, and live until the group is gone.
    pub unsafe fn add_on(
        &mut self,
        comm: &Communicator,
        call: Call<'a>,
        stream: Stream,
    ) -> Result<()> {
        self.add_to(comm, &call, Some(stream))
    }

    /// Runs the calls, and returns when they are done.
    pub fn run(mut self) -> Result<()> {
        // SAFETY: the buffers stay borrowed until the wait below has ended.
        let started = unsafe { self.start(HostCalls::RunNow, true) };
        started.and(Pending::of(&self).finish())
    }

    /// Starts the calls without blocking, runs `meanwhile`, and then waits for them.
    ///
    /// Only the first call that needs a new link waits, for the peer to make its own. The scope is
    /// what makes this safe: the buffers stay borrowed until the calls are done.
    pub fn overlap<T>(mut self, meanwhile: impl FnOnce(&Pending<'_>) -> T) -> Result<T> {
        // SAFETY: `pending` waits for the calls, even when it is dropped by an error or a panic.
        let started = unsafe { self.start(HostCalls::InBackground, true) };
        let pending = Pending::of(&self);
        started?;
        let value = meanwhile(&pending);
        pending.finish().map(|()| value)
    }

    /// Enqueues the calls on their streams, which may be capturing a graph, and returns. Calls of a
    /// host device on stream zero run to their end first.
    ///
    /// An enqueued call that fails holds its stream, and reports through [`Communicator::check`].
    ///
    /// # Safety
    ///
    /// The buffers must stay valid, and be used only in stream order, until the calls have run.
    pub unsafe fn enqueue(mut self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.start(HostCalls::RunNow, false) }
    }

    /// Whether all the links that the calls need exist, so that starting them waits for no peer.
    pub fn is_connected(&self) -> bool {
        let own = handover::own_share(&self.batches);
        // A vendor's library connects when it likes.
        own.is_none() && Work::lock(&self.batches).iter().all(Work::is_connected)
    }

    /// Makes the links that the calls need. It waits for the peers to start their matching calls.
    pub fn connect(&self) -> Result<()> {
        let own = handover::own_share(&self.batches);
        let outcome = work::prepare(&mut Work::lock(own.as_ref().unwrap_or(&self.batches)));
        outcome.map_err(|error| self.explain(error))
    }

    /// How long the cost model expects the calls to take.
    pub fn estimate(&self) -> Duration {
        let batches = self.batches.iter().map(|batch| {
            let comm = &batch.comm;
            // Collectives follow each other, and so do the messages of one direction.
            let mut times = [Duration::ZERO; 3];
            for planned in batch.planned() {
                let kind = match planned.shape.operation {
                    anyccl_planner::Operation::Send(_) => 1,
                    anyccl_planner::Operation::Receive(_) => 2,
                    _ => 0,
                };
                times[kind] += comm.topology().estimate(&planned.shape, comm.rank());
            }
            times[0] + times[1].max(times[2])
        });
        batches.max().unwrap_or_default()
    }

    fn add_to(
        &mut self,
        comm: &Communicator,
        call: &Call<'a>,
        stream: Option<Stream>,
    ) -> Result<()> {
        let inner = &comm.0;
        (inner.condition.status()).map_err(|error| inner.condition.explain(error))?;
        let found = (self.batches).binary_search_by_key(&inner.order, |batch| batch.comm.0.order);
        let index = found.unwrap_or_else(|index| {
            self.batches.insert(index, Batch::empty(comm));
            index
        });
        // The parts are written where they stay, since moving them is much of a small call's time.
        let batch = &mut self.batches[index];
        let before = batch.parts.len();
        let may_overlap = call.split(comm, &mut batch.parts);
        let parts = batch.parts.len() - before;
        if parts > 0 {
            if !batch.streams.contains(&stream) {
                batch.streams.push(stream);
            }
            self.may_overlap |= may_overlap == Ok(true) || !self.calls.is_empty();
            self.calls.push(Added {
                comm: inner.order,
                parts,
            });
        } else if before == 0 {
            self.batches.remove(index);
        }
        may_overlap.map_err(|error| error.within(inner.condition.describe(comm.rank())))?;
        tracing::info!(target: "COLL", "{comm:?}: {call:x?} on {stream:x?}");
        Ok(())
    }

    /// `waits` says that the caller will wait for the calls, and return their failure.
    ///
    /// # Safety
    ///
    /// The buffers must stay valid until the calls have run.
    unsafe fn start(&mut self, calls: HostCalls, waits: bool) -> Result<()> {
        for batch in &mut self.batches {
            let Batch {
                comm,
                parts,
                streams,
            } = batch;
            if parts.len() > 1 {
                call::mark_exchange(parts, comm.size());
            }
            // A host's stream zero is the calling thread.
            let is_caller = |stream: &Option<_>| stream.is_none_or(|stream| stream == Stream(0));
            let waits = waits || comm.0.device.is_host() && streams.iter().any(is_caller);
            comm.0.condition.hold.is_awaited.store(waits, Relaxed);
        }
        // SAFETY: `add_on` was promised live streams, and the caller keeps the buffers.
        let start = |batches: &mut [Batch]| unsafe {
            match batches.iter().any(|b| b.comm.0.island.get().is_some()) {
                true => handover::start(batches, calls),
                false => launch::start(batches, calls),
            }
        };
        let outcome = match self.may_overlap && stages::are_needed(&self.batches) {
            true => {
                // A peer whose buffers are apart makes all the links before it runs any call.
                if !self.is_connected() {
                    self.connect_to_start()?;
                }
                // SAFETY: `add_on` was promised live streams.
                unsafe { stages::run(&self.batches, &self.calls, calls, start) }
            }
            false => start(&mut self.batches),
        };
        outcome.map_err(|error| self.explain(error))
    }

    /// The calls are in the journals meanwhile, so that peers with other calls are found. That is
    /// right only because they come next.
    fn connect_to_start(&self) -> Result<()> {
        let own = handover::own_share(&self.batches);
        let mut works = Work::lock(own.as_ref().unwrap_or(&self.batches));
        let mut noted = Noted::default();
        (self.batches.iter()).for_each(|batch| _ = noted.add(&batch.comm.0, batch));
        let outcome = work::prepare(&mut works);
        noted.retract();
        outcome.map_err(|error| self.explain(error))
    }

    #[cold]
    fn explain(&self, error: Error) -> Error {
        let explain = |error, batch: &Batch| batch.comm.0.condition.explain(error);
        self.batches.iter().fold(error, explain)
    }
}

impl<'a> Pending<'a> {
    /// Whether the calls have ended or failed. It never blocks.
    pub fn is_done(&self) -> bool {
        let comms = || self.batches.iter().map(|batch| &batch.comm.0);
        comms().all(|comm| comm.is_quiet()) || comms().any(|comm| comm.condition.has_failed())
    }

    fn of(group: &'a Group<'_>) -> Self {
        let batches = &group.batches;
        (batches.iter()).for_each(|b| b.comm.0.condition.hold.has_waiter.store(true, Relaxed));
        Self { batches }
    }

    fn finish(self) -> Result<()> {
        self.batches
            .iter()
            .try_for_each(|batch| batch.comm.finalize())
    }
}

impl Drop for Pending<'_> {
    /// The buffers are about to be the caller's again, so a failure must not hold the streams.
    fn drop(&mut self) {
        let mut backoff = crate::backoff::Backoff::default();
        for Batch { comm, streams, .. } in self.batches {
            loop {
                let reached = comm.0.fence.is_reached();
                if reached == Ok(true) {
                    break;
                }
                let failure = reached.err().map(|error| comm.0.condition.fail(error));
                // One communicator's work may be held up behind another's.
                (self.batches.iter()).for_each(|batch| batch.comm.0.condition.release());
                if failure.is_some() {
                    let (station, streams) = (comm.0.station.lock(), streams.iter().flatten());
                    // SAFETY: `add_on` was promised streams that live as long as the group.
                    unsafe { station.drain(&comm.0.device, streams.copied()) };
                    break;
                }
                backoff.pause();
            }
        }
        (self.batches.iter())
            .for_each(|b| b.comm.0.condition.hold.has_waiter.store(false, Relaxed));
    }
}
