//! Groups of calls: the way from the public API into the scheduler.

mod accesses;
mod calls;
mod stages;

use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(crate) use accesses::Accesses;
use anyccl_host::{Error, LiveStream, Result};
use anyccl_plugin_api::abi::Stream;
use anyccl_process::Backoff;
use anyccl_scheduler::{self as scheduler, Batch, Batches, HostCalls};
use smallvec::SmallVec;
use stages::CallParts;

use crate::call::{Call, mark_exchange};
use crate::communicator::{Communicator, Handle, Hold};

/// Calls that start together and advance independently, on any communicators and devices.
///
/// Ranks that send to each other must group their sends and receives, and a thread that drives
/// several ranks must group their calls. Where buffers overlap, the result is that of the calls in
/// the order in which they were added. Dropping a group runs nothing.
#[derive(Default)]
#[must_use = "a group does nothing until it is run"]
pub struct Group<'a> {
    /// In the order of their communicators.
    batches: Batches<Handle>,
    /// In the order in which they were added.
    calls: SmallVec<[CallParts; 1]>,
    /// Whether its parts need checking for overlap.
    may_overlap: bool,
    buffers: PhantomData<Call<'a>>,
}

/// The calls of [`Group::overlap`], while they run.
pub struct Pending<'a> {
    batches: &'a [Batch<Handle>],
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
        // SAFETY: only this group's batch for that device keeps it, and the stream outlives the group.
        self.add_to(comm, &call, Some(unsafe { LiveStream::new(stream) }))
    }

    /// Runs the calls, and returns when they are done.
    pub fn run(mut self) -> Result<()> {
        let started = self.start(HostCalls::RunNow, true);
        let batches = &self.batches;
        started.and(Pending { batches }.finish())
    }

    /// Starts the calls without blocking, runs `meanwhile`, and then waits for them.
    ///
    /// Only the first call that needs a new link waits, for the peer to make its own. The scope is
    /// what makes this safe: the buffers stay borrowed until the calls are done.
    pub fn overlap<T>(mut self, meanwhile: impl FnOnce(&Pending<'_>) -> T) -> Result<T> {
        let started = self.start(HostCalls::InBackground, true);
        // It waits for the calls, even when it is dropped by an error or a panic.
        let pending = Pending {
            batches: &self.batches,
        };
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
        self.start(HostCalls::RunNow, false)
    }

    /// Whether all the links that the calls need exist, so that starting them waits for no peer.
    pub fn is_connected(&self) -> bool {
        self.batches.iter().all(|batch| {
            let Some(surveyor) = &batch.comm.surveyor else {
                return scheduler::is_connected(batch);
            };
            let mut batch = batch.clone();
            surveyor.preview(&mut batch.parts) && scheduler::is_connected(&batch)
        })
    }

    /// Makes the links that the calls need. It waits for the peers to start their matching calls.
    pub fn connect(&self) -> Result<()> {
        let mut batches = self.batches.clone();
        let connect = |batches: &mut Batches<Handle>| scheduler::connect(batches, false);
        admitted(&mut batches, false, connect).map_err(|error| self.explain(error))
    }

    /// How long the cost model expects the calls to take.
    pub fn estimate(&self) -> Duration {
        let batches = self.batches.iter().map(|batch| {
            let queue = &batch.comm.queue;
            // Collectives follow each other, and so do the messages of one direction.
            let mut times = [Duration::ZERO; 3];
            for transfer in batch.transfers() {
                let kind = match transfer.shape.operation {
                    anyccl_planner::Operation::Send(_) => 1,
                    anyccl_planner::Operation::Receive(_) => 2,
                    _ => 0,
                };
                times[kind] += batch.comm.topology.estimate(&transfer.shape, queue.rank());
            }
            times[0] + times[1].max(times[2])
        });
        batches.max().unwrap_or_default()
    }

    fn add_to(
        &mut self,
        comm: &Communicator,
        call: &Call<'a>,
        stream: Option<LiveStream>,
    ) -> Result<()> {
        let condition = &comm.0.condition;
        (condition.status()).map_err(|error| condition.explain(error))?;
        let queue = comm.0.queue.order;
        let found = (self.batches).binary_search_by_key(&queue, |batch| batch.comm.queue.order);
        let index = found.unwrap_or_else(|index| {
            self.batches.insert(index, Batch::new(&comm.0));
            index
        });
        // The parts are written where they stay, since moving them is much of a small call's time.
        let batch = &mut self.batches[index];
        let before = batch.parts.len();
        let may_overlap = call.split(&comm.0, &mut batch.parts);
        let count = batch.parts.len() - before;
        if count > 0 {
            if !batch.streams.contains(&stream) {
                batch.streams.push(stream);
            }
            self.may_overlap |= may_overlap == Ok(true) || !self.calls.is_empty();
            self.calls.push(CallParts { queue, count });
        } else if before == 0 {
            self.batches.remove(index);
        }
        may_overlap.map_err(|error| error.within(condition.describe(comm.rank())))?;
        tracing::info!(target: "COLL", "{comm:?}: {call:x?} on {:x?}", stream.map(LiveStream::raw));
        Ok(())
    }

    /// The buffers must stay valid until the calls have run. With `waits`, a [`Pending`] must
    /// follow, which sees to that and returns their failure.
    fn start(&mut self, calls: HostCalls, waits: bool) -> Result<()> {
        // A host's default stream is the calling thread.
        let is_blocking = |batch: &Batch<Handle>| {
            let is_caller = |&stream: &Option<_>| HostCalls::RunNow.is_caller(stream);
            batch.comm.device.is_host() && batch.streams.iter().any(is_caller)
        };
        for batch in &mut self.batches {
            if batch.parts.len() > 1 {
                mark_exchange(&mut batch.parts, batch.comm.queue.topology.size());
            }
            let hold = &batch.comm.condition.hold;
            if waits || is_blocking(batch) {
                hold.waiters.fetch_add(1, Relaxed);
            }
            let stream = batch.streams[0].filter(|_| !is_blocking(batch));
            (hold.stream).store(stream.map_or(Hold::NO_STREAM, |s| s.raw().0), Relaxed);
        }
        let outcome = admitted(&mut self.batches, true, |batches| {
            if !(self.may_overlap && stages::are_needed(batches)) {
                return scheduler::submit(batches, calls);
            }
            // A peer whose buffers are apart makes all the links before it runs any call.
            if !batches.iter().all(scheduler::is_connected) {
                scheduler::connect(batches, true)?;
            }
            stages::run(batches, &self.calls, calls)
        });
        for batch in self.batches.iter().filter(|b| !waits && is_blocking(b)) {
            batch.comm.condition.hold.waiters.fetch_sub(1, Relaxed);
        }
        outcome.map_err(|error| self.explain(error))
    }

    #[cold]
    fn explain(&self, error: Error) -> Error {
        let explain = |error, batch: &Batch<Handle>| batch.comm.condition.explain(error);
        self.batches.iter().fold(error, explain)
    }
}

/// Does something with batches once the surveys of their networks let them pass. Unless that
/// `submits` them, they do not count.
#[inline]
fn admitted(
    batches: &mut Batches<Handle>,
    submits: bool,
    action: impl FnOnce(&mut Batches<Handle>) -> Result<()>,
) -> Result<()> {
    if batches.iter().all(|batch| batch.comm.surveyor.is_none()) {
        return action(batches);
    }
    let mut tickets = SmallVec::<[_; 1]>::new();
    let outcome = batches.iter_mut().try_for_each(|batch| {
        if let Some(surveyor) = &batch.comm.surveyor {
            tickets.push(surveyor.admit(&mut batch.parts)?);
        }
        Ok(())
    });
    let outcome = outcome.and_then(|()| action(batches));
    let surveyors = batches
        .iter()
        .filter_map(|batch| batch.comm.surveyor.as_ref());
    for (surveyor, ticket) in surveyors.zip(tickets) {
        surveyor.settle(ticket, submits && outcome.is_ok());
    }
    outcome
}

impl Pending<'_> {
    /// Whether the calls have ended or failed. It never blocks.
    pub fn is_done(&self) -> bool {
        let comms = || self.batches.iter().map(|batch| &batch.comm);
        comms().all(|comm| comm.is_quiet()) || comms().any(|comm| comm.condition.has_failed())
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
        let mut backoff = Backoff::default();
        for Batch { comm, streams, .. } in self.batches {
            loop {
                let reached = comm.queue.fence.is_reached();
                if reached == Ok(true) {
                    break;
                }
                let failure = reached.err().map(|error| comm.condition.fail(error));
                // One communicator's work may be held up behind another's.
                (self.batches.iter()).for_each(|batch| batch.comm.condition.release());
                if failure.is_some() {
                    let streams = streams.iter().flatten().copied();
                    comm.queue.lock().streams.drain(streams);
                    break;
                }
                backoff.pause();
            }
        }
        for batch in self.batches {
            batch.comm.condition.hold.waiters.fetch_sub(1, Relaxed);
        }
    }
}
