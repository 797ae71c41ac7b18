//! One device's part of a group, and the stream operations around any executor's work.

use std::sync::atomic::Ordering::Relaxed;

use anyccl_host::{Error, LiveStream, Result};
use anyccl_planner::Executor;
use smallvec::SmallVec;

use crate::batch::Prepared;
use crate::bind::BoundPlan;
use crate::client::{Client, fail_all};
use crate::device::Device;
use crate::queue::Target;

/// The batches that one executor runs together: those of one device, or all that run on the
/// calling thread. The latter have no streams.
pub(crate) struct Submission<'a, 'b, C: Client> {
    pub batches: &'b mut [Prepared<'a, C>],
    pub device: &'a Device,
    pub executor: Executor,
    /// The callers' streams. The work goes on the first, after all that is in the others, and the
    /// others then wait for it.
    pub streams: SmallVec<[LiveStream; 2]>,
    /// The queues' own streams that the executor has forked from the first.
    pub side_streams: Vec<LiveStream>,
    /// The graph capture that the streams are in.
    pub capture: Option<u64>,
    /// Held while a stream may be getting its first work.
    pub turn: Option<C::Turn<'a>>,
}

impl<'a, 'b, C: Client> Submission<'a, 'b, C> {
    /// A submission for the calling thread.
    #[inline]
    pub fn new(batches: &'b mut [Prepared<'a, C>]) -> Self {
        Self {
            device: &batches[0].queue.device,
            batches,
            executor: Executor::Host,
            streams: SmallVec::new(),
            side_streams: Vec::new(),
            capture: None,
            turn: None,
        }
    }

    /// Finds the streams and their capture. Nothing is enqueued yet.
    pub fn find_streams(&mut self) -> Result<()> {
        for batch in self.batches.iter_mut() {
            for stream in batch.streams.iter() {
                let stream = stream.map_or_else(|| batch.resources.streams.own(0), Ok)?;
                if !self.streams.contains(&stream) {
                    self.streams.push(stream);
                }
            }
        }
        if self.device.is_host {
            // A host's default stream is the calling thread, which can only wait.
            (self.streams).sort_by_key(|&stream| stream == LiveStream::DEFAULT);
        }
        self.capture = self.device.capture(&self.streams)?;
        Ok(())
    }

    /// Whether this may be a stream's first work, while another rank's thread gives its own the same.
    pub fn needs_turn(&self) -> bool {
        // A new stream may have an old one's handle, so only unfinished work shows that it is old.
        let is_old = |batch: &Prepared<'_, C>| {
            self.streams.len() == 1
                && (self.executor == Executor::Fused || !batch.strands().contains(&1))
                && batch.resources.streams.was_last(self.streams[0])
                && batch.uses().any(|used| used.link.end.is_busy())
        };
        let mut batches = self.batches.iter();
        !self.device.is_host && batches.any(|batch| batch.queue.sharers > 1 && !is_old(batch))
    }

    /// Enqueues all that comes before the executor's work.
    pub fn open(&mut self) -> Result<()> {
        let stream = self.streams[0];
        self.follow_earlier_work()?;
        for batch in self.batches.iter_mut() {
            batch.copy_to_self(stream)?;
            match self.capture {
                Some(_) => give_to_graph(batch, stream)?,
                None if self.executor == Executor::Fused && !self.device.is_host => {
                    batch.announce_with_loans(Some(stream))?
                }
                None => batch.announce(),
            }
        }
        Ok(())
    }

    /// Makes the first stream follow the others, and the earlier work of the queues.
    pub fn follow_earlier_work(&mut self) -> Result<()> {
        let stream = self.streams[0];
        self.join(&self.streams[1..], &[stream])?;
        let mut batches = self.batches.iter_mut();
        batches.try_for_each(|batch| batch.resources.streams.follow(stream, self.capture))
    }

    /// Enqueues all that comes after the executor's work.
    pub fn close(&mut self) -> Result<()> {
        let stream = self.streams[0];
        let mark = |batch: &Prepared<'_, C>| batch.resources.streams.mark(stream, self.capture);
        let closed = (self.join(&self.side_streams, &[stream]))
            .and_then(|()| self.batches.iter().try_for_each(mark))
            .and_then(|()| self.join(&[stream], &self.streams[1..]));
        self.turn = None;
        closed.map_err(|error| self.abandon(error))
    }

    /// Makes all later work in each of `after` follow what is now in each of `before`.
    pub fn join(&self, before: &[LiveStream], after: &[LiveStream]) -> Result<()> {
        self.batches[0].resources.streams.join(before, after)
    }

    pub fn comms(&self) -> impl Iterator<Item = &C> {
        self.batches.iter().map(|batch| batch.comm)
    }

    /// Waits for the work itself, after a device error has kept the fences from following it.
    #[cold]
    fn abandon(&self, error: Error) -> Error {
        let error = fail_all(self.comms(), error);
        self.comms().for_each(C::release);
        for batch in self.batches.iter().filter(|_| self.capture.is_none()) {
            batch.resources.streams.drain(self.streams.iter().copied());
        }
        error
    }
}

/// Has the graph that captures `stream` keep all that its replays use.
fn give_to_graph<C: Client>(batch: &mut Prepared<'_, C>, stream: LiveStream) -> Result<()> {
    batch.note_capture();
    // Waking the pumps' threads publishes it.
    (batch.uses()).for_each(|used| used.link.end.captured.store(true, Relaxed));
    (batch.uses().flat_map(|used| &used.link.pump)).for_each(|pump| pump.claim_ring());
    let plans = Vec::from_iter(batch.tasks.iter().map(|task| task.bound.clone()));
    if !batch.queue.device.context.relocates() {
        return batch.queue.retain(stream, true, plans);
    }
    let (relocations, table) = (batch.comm).forward(plans.iter().flat_map(|plan| targets(plan)))?;
    batch.resources.relocations = relocations;
    batch.queue.retain(stream, true, table)
}

/// The links and the scratch memory of a plan.
fn targets(bound: &BoundPlan) -> impl Iterator<Item = Target> {
    let ends = (bound.uses.iter()).map(|used| Target::End(used.link.end.clone()));
    let lanes = bound.plan.lanes.iter().zip(&bound.lanes);
    ends.chain(
        lanes.filter_map(|(lane, own)| Some(Target::Scratch(lane.track, own.scratch.clone()?))),
    )
}
