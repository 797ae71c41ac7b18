//! What a communicator keeps from call to call.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use anyccl_host::{OwnedEvent, OwnedStream};
use anyccl_planner::{Lane, Plan, Track};
use anyccl_plugin_api::abi::{FEATURE_WEIGHTS, MemoryKind, Stream};
use rustc_hash::FxHashMap;

use super::bound::Bound;
use super::crew::Crew;
use super::fused::Arrays;
use crate::call::PlanKey;
use crate::communicator::Inner;
use crate::device::Block;
use crate::link::Links;
use crate::{Device, Result};

pub(crate) struct Station {
    pub(super) plans: FxHashMap<PlanKey, Arc<Bound>>,
    pub links: Links,
    pub(super) crew: Crew,
    pub(super) arrays: Arrays,
    /// Recorded after the last submission.
    pub fence: Arc<OwnedEvent>,
    /// Stands in for `fence` between the calls of one capture.
    pub(super) captured: OwnedEvent,
    /// Joins streams within a submission.
    joint: OwnedEvent,
    /// Where the last submission went, unless it is known to be done.
    pub(super) last: Option<Last>,
    /// Whether a graph has captured any call.
    pub(super) was_captured: bool,
    scratch: HashMap<Track, Arc<Block>>,
    /// The scratch memory of groups whose buffers overlap.
    pub(super) detours: Option<Arc<Block>>,
    /// That of the last capture with such a group, whose graph owns it.
    pub(super) captured_detours: Option<(u64, Weak<Block>)>,
    streams: Vec<OwnedStream>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Last {
    /// With the thread, since one handle may mean each thread's own stream.
    Stream(Stream, ThreadId),
    Capture(u64),
}

impl Last {
    pub fn on(stream: Stream) -> Self {
        thread_local!(static THREAD: ThreadId = std::thread::current().id());
        Self::Stream(stream, THREAD.with(|&id| id))
    }
}

/// Messages of ever new sizes must not grow the cache without bound.
pub(super) const MOST_PLANS: usize = 4096;

impl Station {
    pub fn new(device: &Device, links: Links) -> Result<Self> {
        Ok(Self {
            plans: FxHashMap::default(),
            links,
            crew: Crew::default(),
            arrays: Arrays::default(),
            fence: device.arena().fence()?,
            captured: device.context().event()?,
            joint: device.context().event()?,
            last: None,
            was_captured: false,
            scratch: HashMap::new(),
            detours: None,
            captured_detours: None,
            streams: Vec::new(),
        })
    }

    /// Gives up the communicator's own streams, whose drop would wait for their work.
    pub fn take_streams(&mut self) -> Vec<OwnedStream> {
        std::mem::take(&mut self.streams)
    }

    /// Waits for the communicator's own streams and for `others`, which are live, when the fence
    /// cannot tell whether their work has ended.
    pub(super) unsafe fn drain(&self, device: &Device, others: impl Iterator<Item = Stream>) {
        for stream in self.streams.iter().map(OwnedStream::raw).chain(others) {
            // SAFETY: the stream is live. One that cannot be waited for runs nothing any more.
            let _ = unsafe { device.context().synchronize(stream) };
        }
    }

    /// One of the communicator's own streams.
    pub(super) fn stream(&mut self, device: &Device, index: usize) -> Result<Stream> {
        while self.streams.len() <= index {
            self.streams.push(device.stream()?);
        }
        Ok(self.streams[index].raw())
    }

    /// Makes `stream`, which is live and in that capture, follow the communicator's earlier work.
    pub(super) unsafe fn follow(&mut self, stream: Stream, capture: Option<u64>) -> Result<()> {
        let here = capture.map_or_else(|| Last::on(stream), Last::Capture);
        // SAFETY: the caller's promise.
        unsafe {
            match capture {
                Some(_) if self.last == Some(here) => self.captured.hold(stream)?,
                Some(_) => self.fence.hold_on_replay(stream)?,
                None if !self.was_captured && self.last.is_none_or(|last| last == here) => {}
                None => self.fence.hold(stream)?,
            }
        }
        self.last = Some(here);
        Ok(())
    }

    /// Makes the end of `stream`, which is live and in that capture, the end of that work.
    pub(super) unsafe fn mark(&self, stream: Stream, capture: Option<u64>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if capture.is_none() {
                return self.fence.record(stream);
            }
            self.fence.record_on_replay(stream)?;
            self.captured.record(stream)
        }
    }

    /// Makes all later work in each of `after` follow what is now in each of `before`. All are live.
    pub(super) unsafe fn join(&self, before: &[Stream], after: &[Stream]) -> Result<()> {
        for &earlier in before.iter().filter(|_| !after.is_empty()) {
            // SAFETY: the caller's promise.
            unsafe {
                self.joint.record(earlier)?;
                after.iter().try_for_each(|&later| self.joint.hold(later))?;
            }
        }
        Ok(())
    }

    pub(super) fn trim(&mut self) {
        if self.plans.len() >= MOST_PLANS {
            self.plans.clear();
        }
    }

    /// Caches a plan whose links have been made.
    pub(super) fn bind(&mut self, comm: &Inner, key: PlanKey, plan: Plan) -> Result<()> {
        let (shape, _) = key;
        let plan = match comm.device.context().has_feature(FEATURE_WEIGHTS) {
            true => plan,
            false => plan.without_weights(shape.data_type, comm.topology.size()),
        };
        let scratch = plan.lanes.iter().map(|lane| self.scratch(comm, lane));
        let scratch = scratch.collect::<Result<_>>()?;
        tracing::info!(
            target: "TUNING",
            "communicator {comm}: {shape:?} runs as {} on {} lanes", plan.algorithm, plan.lanes.len(),
        );
        let bound = Bound::new(shape, plan, comm.topology.size(), &self.links, scratch);
        self.plans.insert(key, Arc::new(bound));
        Ok(())
    }

    /// Lanes of one track never run at once, so they share their scratch memory.
    fn scratch(&mut self, comm: &Inner, lane: &Lane) -> Result<Option<Arc<Block>>> {
        if lane.scratch_bytes == 0 {
            return Ok(None);
        }
        let held = self
            .scratch
            .get(&lane.track)
            .map_or(0, |block| block.allocation.bytes);
        if held < lane.scratch_bytes {
            // Doubling bounds what the smaller blocks, which cached plans keep, add up to.
            let bytes = lane.scratch_bytes.max(64 << 10).next_power_of_two();
            let block = comm.device.arena().alloc(MemoryKind::Device, bytes)?;
            comm.traffic.scratch.fetch_add(bytes, Relaxed);
            self.scratch.insert(lane.track, Arc::new(block));
        }
        Ok(self.scratch.get(&lane.track).cloned())
    }
}
