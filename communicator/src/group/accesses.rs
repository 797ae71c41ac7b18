//! The way of one-sided calls from the public API to their streams.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_host::LiveStream;
use anyccl_plugin_api::abi::FLAG_RELEASED;
use anyccl_process::Backoff;
use anyccl_scheduler::{Batch, Client, HostCalls, enqueue_in_order};

use super::Pending;
use crate::communicator::{Communicator, Hold, Wait, Window};
use crate::one_sided::{Access, Counter, Mover, Put};
use crate::{Element, Error, Memory, Rank, Result, Stream};

/// One-sided calls that start together, in the order in which they were added.
#[derive(Default)]
pub(crate) struct Accesses(Vec<(Communicator, Arc<Access>, Option<LiveStream>)>);

impl Communicator {
    /// Puts `data` into `peer`'s part of `window`, `offset` bytes from its start, and signals `peer`.
    /// It returns once `data` may be reused, whatever `peer` is doing.
    pub fn put<M: Memory + ?Sized>(
        &self,
        data: &M,
        peer: Rank,
        window: &Window,
        offset: u64,
    ) -> Result<()> {
        let extent = data.extent();
        if !extent
            .device
            .map_or(self.device().is_host(), |own| own == self.device())
        {
            return Err(Error::argument("the data is not on this rank's device"));
        }
        if !window.belongs_to(self) {
            return Err(Error::argument("the window is another communicator's"));
        }
        let put = Put {
            source: extent.address,
            bytes: extent.len * M::Element::DATA_TYPE.bytes(),
            window: window.id(),
            offset,
        };
        self.run_access(Access::Signal(peer, Counter::default(), Some(put)))
    }

    /// Signals `peer`, after all earlier puts to it.
    pub fn signal(&self, peer: Rank) -> Result<()> {
        self.run_access(Access::Signal(peer, Counter::default(), None))
    }

    /// Waits for so many more signals from each of these ranks. The windows then hold all that those
    /// ranks put before.
    pub fn wait_signals(&self, counts: &[(Rank, u32)]) -> Result<()> {
        let each = counts
            .iter()
            .map(|&(peer, count)| (peer, Counter::default(), count));
        self.run_access(Access::Wait(each.collect()))
    }

    /// Enqueues a one-sided call on `stream`, which may be capturing a graph. On a host device's
    /// stream zero, it runs to its end. The first call for a peer, or for its window, waits for an
    /// answer from that peer's process.
    ///
    /// # Safety
    ///
    /// `stream` must be a stream of this rank's device. A put's source must stay valid, and be used
    /// only in stream order, until the call has run.
    pub unsafe fn enqueue_access(&self, access: Access, stream: Stream) -> Result<()> {
        let mut one = Accesses::default();
        // SAFETY: the stream and the source last until the call has run.
        unsafe { one.add(self, access, Some(stream)) }?;
        one.launch()
    }

    fn run_access(&self, access: Access) -> Result<()> {
        let mut one = Accesses::default();
        // SAFETY: a put's source stays borrowed, and `Pending` waits until it is no longer used.
        unsafe { one.add(self, access, None) }?;
        let batches = [Batch::new(&self.0)];
        self.0.condition.hold.waiters.fetch_add(1, Relaxed);
        let pending = Pending { batches: &batches };
        one.launch().and(pending.finish())
    }
}

impl Accesses {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Checks as much of a call as can be without waiting, and adds it.
    ///
    /// # Safety
    ///
    /// As for [`Communicator::enqueue_access`].
    pub unsafe fn add(
        &mut self,
        comm: &Communicator,
        access: Access,
        stream: Option<Stream>,
    ) -> Result<()> {
        let condition = &comm.0.condition;
        (condition.status()).map_err(|error| condition.explain(error))?;
        comm.check_one_sided()?;
        if let Access::Signal(.., Some(Put { source, bytes, .. })) = access
            && (source.checked_add(bytes).is_none() || source == 0 && bytes > 0)
        {
            return Err(Error::argument(format_args!(
                "there are no {bytes} bytes at {source:#x}"
            )));
        }
        comm.0.one_sided.engine.lock().check(&access)?;
        tracing::info!(target: "COLL", "{comm:?}: {access:x?} on {stream:x?}");
        // SAFETY: the stream lasts until the call has run, which is after it is launched.
        let stream = stream.map(|stream| unsafe { LiveStream::new(stream) });
        self.0.push((comm.clone(), Arc::new(access), stream));
        Ok(())
    }

    /// Whether launching them waits for no peer's answer.
    pub fn is_connected(&self) -> bool {
        let mut all = self.0.iter();
        all.all(|(comm, access, _)| comm.0.one_sided.engine.lock().check(access) == Ok(None))
    }

    /// Starts them, unless one is wrong. Those that belong on the calling thread run to their end.
    pub fn launch(self) -> Result<()> {
        let explain = |comm: &Communicator, error| comm.0.condition.explain(error);
        for (comm, access, _) in &self.0 {
            prepare(comm, access).map_err(|error| explain(comm, error))?;
        }
        let mut blocking = Vec::new();
        let mut outcome: Result<()> = self.0.iter().try_for_each(|(comm, access, stream)| {
            let started = start(comm, access, *stream).map_err(|error| explain(comm, error))?;
            blocking.extend(started.map(|(mover, ticket)| (comm, mover, ticket)));
            Ok(())
        });
        for (comm, mover, ticket) in blocking {
            // What it waits for may be a call of this group that has failed.
            if let Err(error) = &outcome {
                comm.0.fail(error.clone());
            }
            let mut backoff = Backoff::default();
            let ended = loop {
                match comm.0.one_sided.advance() {
                    Err(error) => break Err(explain(comm, error)),
                    // A call that was released has failed, which the next advance reports.
                    Ok(_) if (ticket..FLAG_RELEASED).contains(&mover.done()) => break Ok(()),
                    Ok(true) => backoff.reset(),
                    Ok(false) => backoff.pause(),
                }
            };
            outcome = outcome.and(ended);
        }
        outcome
    }
}

/// Waits until the peer has answered what must be known of a call.
fn prepare(comm: &Communicator, access: &Access) -> Result<()> {
    let service = &comm.0.one_sided;
    comm.0.queue.state.check_awake()?;
    let (mut wait, mut backoff) = (Wait::new(&comm.0.condition), Backoff::default());
    loop {
        let Some(peer) = service.engine.lock().check(access)? else {
            return Ok(());
        };
        service.advance()?;
        wait.check([peer], "to register a window")?;
        backoff.pause();
    }
}

/// Returns what the calling thread must wait for, if the call is on no stream.
fn start(
    comm: &Communicator,
    access: &Arc<Access>,
    stream: Option<LiveStream>,
) -> Result<Option<(Mover, u64)>> {
    let (queue, service, condition) = (&comm.0.queue, &comm.0.one_sided, &comm.0.condition);
    let known = service.engine.lock().mover.clone();
    let mover = known.map_or_else(|| Mover::new(&comm.0.device), Ok)?;
    let mover = service.engine.lock().mover.get_or_insert(mover).clone();
    // SAFETY: `Accesses::add` was promised the source.
    let add = |is_captured| unsafe { service.engine.lock().add(access, is_captured) };
    service.start()?;
    condition.recorder.calls.allow_hidden_calls();
    let hold = &condition.hold;
    if queue.device.is_host && HostCalls::RunNow.is_caller(stream) {
        let _in_order = queue.lock();
        comm.0.admit()?;
        hold.waiters.fetch_add(1, Relaxed);
        let streams = comm.0.await_streams();
        hold.waiters.fetch_sub(1, Relaxed);
        let ticket = streams.map(|()| add(false))?;
        mover.start_now(ticket);
        return Ok(Some((mover, ticket)));
    }
    hold.has_one_sided.store(true, Relaxed);
    (hold.stream).store(stream.map_or(Hold::NO_STREAM, |s| s.raw().0), Relaxed);
    let mut batch = Batch::new(&comm.0);
    batch.streams.push(stream);
    enqueue_in_order(&mut batch, |stream, is_captured| {
        mover.enqueue(queue, stream, add(is_captured))?;
        Ok((mover, access.clone()))
    })?;
    Ok(None)
}
