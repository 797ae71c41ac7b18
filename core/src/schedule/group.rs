use std::marker::PhantomData;
use std::time::Duration;

use anyccl_plugin_api::abi::Stream;
use smallvec::SmallVec;

use super::handover;
use super::launch::{self, HostCalls};
use super::work::{self, Batch, Batches, Work};
use crate::{Call, Communicator, Result};

/// Calls that start together and advance independently, on any communicators and devices.
///
/// Ranks that send to each other must group their sends and receives, and a thread that drives
/// several ranks must group their calls. One call of a group must not read what another writes.
/// Dropping a group runs nothing.
#[derive(Default)]
#[must_use = "a group does nothing until it is run"]
pub struct Group<'a> {
    /// In the order of their communicators.
    batches: Batches,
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
    pub fn run(self) -> Result<()> {
        // SAFETY: the buffers stay borrowed until the wait below has ended.
        let started = unsafe { self.start(HostCalls::RunNow) };
        started.and(Pending::of(&self).finish())
    }

    /// Starts the calls without blocking, runs `meanwhile`, and then waits for them.
    ///
    /// Only the first call that needs a new link waits, for the peer to make its own. The scope is
    /// what makes this safe: the buffers stay borrowed until the calls are done.
    pub fn overlap<T>(self, meanwhile: impl FnOnce(&Pending<'_>) -> T) -> Result<T> {
        let pending = Pending::of(&self);
        // SAFETY: `pending` waits for the calls, even when it is dropped by an error or a panic.
        unsafe { self.start(HostCalls::InBackground) }?;
        let value = meanwhile(&pending);
        pending.finish().map(|()| value)
    }

    /// Enqueues the calls on their streams, which may be capturing a graph, and returns. Calls of a
    /// host device on stream zero run to their end first.
    ///
    /// An enqueued call reports a failure through [`Communicator::check`].
    ///
    /// # Safety
    ///
    /// The buffers must stay valid, and be used only in stream order, until the calls have run.
    pub unsafe fn enqueue(self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.start(HostCalls::RunNow) }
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
        work::prepare(&mut Work::lock(own.as_ref().unwrap_or(&self.batches)))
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
        inner.condition.status()?;
        let mut parts = SmallVec::new();
        call.split(comm, &mut parts)
            .map_err(|error| error.within(inner.condition.describe(comm.rank())))?;
        tracing::info!(target: "COLL", "{comm:?}: {call:x?} on {stream:x?}");
        if parts.is_empty() {
            return Ok(());
        }
        match self
            .batches
            .binary_search_by_key(&inner.order, |batch| batch.comm.0.order)
        {
            Ok(index) => {
                let batch = &mut self.batches[index];
                batch.parts.append(&mut parts);
                if !batch.streams.contains(&stream) {
                    batch.streams.push(stream);
                }
            }
            Err(index) => {
                let (comm, streams) = (comm.clone(), smallvec::smallvec![stream]);
                self.batches.insert(
                    index,
                    Batch {
                        comm,
                        parts,
                        streams,
                    },
                );
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The buffers must stay valid until the calls have run.
    unsafe fn start(&self, calls: HostCalls) -> Result<()> {
        // SAFETY: `add_on` was promised live streams.
        let outcome = unsafe {
            match self.batches.iter().any(|b| b.comm.0.island.get().is_some()) {
                true => handover::start(&self.batches, calls),
                false => launch::start(&self.batches, calls),
            }
        };
        let explain = |error, batch: &Batch| batch.comm.0.condition.explain(error);
        outcome.map_err(|error| self.batches.iter().fold(error, explain))
    }
}

impl<'a> Pending<'a> {
    /// Whether the calls have ended, with or without success. It never blocks.
    pub fn is_done(&self) -> bool {
        self.batches.iter().all(|batch| batch.comm.0.is_quiet())
    }

    fn of(group: &'a Group<'_>) -> Self {
        let batches = &group.batches;
        Self { batches }
    }

    fn finish(self) -> Result<()> {
        self.batches
            .iter()
            .try_for_each(|batch| batch.comm.finalize())
    }
}

impl Drop for Pending<'_> {
    /// After a failure the streams are released, but may still touch the buffers for a moment.
    fn drop(&mut self) {
        let mut backoff = crate::backoff::Backoff::default();
        while !self.is_done() {
            backoff.pause();
        }
    }
}
