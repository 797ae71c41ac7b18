//! Keeps a communicator's calls in order across streams and graphs.

use std::sync::Arc;
use std::thread::ThreadId;

use anyccl_host::{DeviceContext, LiveStream, OwnedEvent, OwnedStream, Result};

/// A queue's own streams, and where its last work went.
pub struct Streams {
    /// Dropping one waits for its work, so the queue leaves them to the allocator.
    pub(crate) owned: Vec<OwnedStream>,
    /// Recorded after the last submission.
    fence: Arc<OwnedEvent>,
    /// Stands in for `fence` between the calls of one capture.
    captured: OwnedEvent,
    /// Joins streams within a submission.
    joint: OwnedEvent,
    /// Where the last submission went, unless it is known to be done.
    last: Option<Last>,
    /// Whether a graph has captured any call.
    pub(crate) was_captured: bool,
    context: Arc<DeviceContext>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Last {
    /// With the thread, since one handle may mean each thread's own stream.
    Stream(LiveStream, ThreadId),
    Capture(u64),
}

impl Streams {
    pub(crate) fn new(context: &Arc<DeviceContext>, fence: Arc<OwnedEvent>) -> Result<Self> {
        Ok(Self {
            owned: Vec::new(),
            fence,
            captured: context.event()?,
            joint: context.event()?,
            last: None,
            was_captured: false,
            context: context.clone(),
        })
    }

    /// One of the queue's own streams, which is made on first use.
    pub fn own(&mut self, index: usize) -> Result<LiveStream> {
        while self.owned.len() <= index {
            self.owned.push(self.context.stream()?);
        }
        // SAFETY: the stream lives as long as the queue, which every batch that names it keeps.
        Ok(unsafe { LiveStream::new(self.owned[index].raw()) })
    }

    /// Makes `stream`, which is in `capture`, follow the queue's earlier work.
    pub(crate) fn follow(&mut self, stream: LiveStream, capture: Option<u64>) -> Result<()> {
        let here = capture.map_or_else(|| Last::on(stream), Last::Capture);
        match capture {
            Some(_) if self.last == Some(here) => self.captured.wait_in(stream)?,
            Some(_) => self.fence.wait_on_replay(stream)?,
            None if !self.was_captured && self.last.is_none_or(|last| last == here) => {}
            None => self.fence.wait_in(stream)?,
        }
        self.last = Some(here);
        Ok(())
    }

    /// Makes the end of `stream`, which is in `capture`, the end of the queue's work.
    pub(crate) fn mark(&self, stream: LiveStream, capture: Option<u64>) -> Result<()> {
        if capture.is_none() {
            return self.fence.record(stream);
        }
        self.fence.record_on_replay(stream)?;
        self.mark_in_capture(stream)
    }

    /// Has later calls of the same capture follow what is now in `stream`.
    pub(crate) fn mark_in_capture(&self, stream: LiveStream) -> Result<()> {
        self.captured.record(stream)
    }

    /// Makes all later work in each of `after` follow what is now in each of `before`.
    pub(crate) fn join(&self, before: &[LiveStream], after: &[LiveStream]) -> Result<()> {
        for &earlier in before.iter().filter(|_| !after.is_empty()) {
            self.joint.record(earlier)?;
            (after.iter()).try_for_each(|&later| self.joint.wait_in(later))?;
        }
        Ok(())
    }

    /// Waits for the queue's own streams and for `others`, when a device error keeps the fence
    /// from telling whether their work has ended. A stream that fails this runs nothing any more.
    pub fn drain(&self, others: impl Iterator<Item = LiveStream>) {
        (self.owned.iter()).for_each(|stream| _ = stream.synchronize());
        others.for_each(|stream| _ = self.context.synchronize(stream));
    }

    /// Whether this thread put the queue's last work on `stream`.
    pub(crate) fn was_last(&self, stream: LiveStream) -> bool {
        self.last == Some(Last::on(stream))
    }

    #[inline]
    pub(crate) fn may_have_work(&self) -> bool {
        self.last.is_some()
    }

    /// Returns whether any stream may have work, for a caller that will wait for that.
    #[inline]
    pub(crate) fn forget_last(&mut self) -> bool {
        self.last.take().is_some()
    }
}

impl Last {
    fn on(stream: LiveStream) -> Self {
        thread_local!(static THREAD: ThreadId = std::thread::current().id());
        Self::Stream(stream, THREAD.with(|&id| id))
    }
}
