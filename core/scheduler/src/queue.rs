//! What the scheduler keeps for one rank of a communicator.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_host::{LiveStream, OwnedEvent, Result};
use anyccl_planner::{Member, Plan, Rank, Shape, Topology, Track};
use anyccl_plugin_api::abi::{FEATURE_WEIGHTS, MemoryKind};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use crate::arrays::Arrays;
use crate::bind::BoundPlan;
use crate::device::Device;
use crate::label::Sequence;
use crate::link::{End, Link, Links, Progress, Wire};
use crate::memory::{Block, Obstacle};
use crate::part::PlanKey;
use crate::pool::Pool;
use crate::state::State;
use crate::streams::Streams;

/// Takes one rank's calls, and runs them in order.
pub struct Queue {
    /// The communicator's id, which is the same on all of its ranks, and then the rank. Threads
    /// lock queues and enqueue their work in this order.
    pub order: ([u8; 8], Rank),
    /// What the ranks agreed at start-up.
    pub topology: Arc<Topology>,
    /// Whether the rank still works.
    pub state: Arc<State>,
    /// Its link ends.
    pub links: Arc<Links>,
    /// Follows all of its work on the device.
    pub fence: Arc<OwnedEvent>,
    name: String,
    /// Whether the host has a core for each of its ranks, so that a rank may spin.
    pub(crate) has_own_core: bool,
    /// How many ranks of this process use its device.
    pub(crate) sharers: u32,
    /// It orders nothing.
    scratch_bytes: AtomicU64,
    resources: Mutex<Resources>,
    progress: Mutex<Progress>,
    /// The rank's device.
    pub device: Arc<Device>,
}

/// What a [`Queue`] needs to know of its communicator.
pub struct QueueOptions {
    /// As [`Queue::order`].
    pub order: ([u8; 8], Rank),
    /// The communicator's name in the log.
    pub name: String,
    /// How many progress threads the ranks of this host may have between them.
    pub progress_threads: u32,
    /// Whether the executors of all ranks can compare tags with open places.
    pub knows_places: bool,
}

/// The part of a queue that a submission has to itself.
pub struct Resources {
    /// Its streams.
    pub streams: Streams,
    pub(crate) sequence: Sequence,
    pub(crate) plans: FxHashMap<PlanKey, Arc<BoundPlan>>,
    pub(crate) pool: Pool,
    pub(crate) arrays: Arrays,
    /// Lanes of one track never run at once, so they share their scratch memory.
    scratch: HashMap<Track, Option<Arc<Block>>>,
    /// Nor do pipelines.
    pipeline_scratch: Option<Arc<Block>>,
}

impl Queue {
    /// A queue with no plans yet.
    pub fn new(
        device: Arc<Device>,
        topology: Arc<Topology>,
        links: Arc<Links>,
        options: QueueOptions,
    ) -> Result<Self> {
        let own = topology.member(options.order.1);
        let count_on_host = |counts: &dyn Fn(&Member) -> bool| {
            let members = topology.ranks().map(|rank| topology.member(rank));
            members.filter(|m| m.host == own.host && counts(m)).count() as u32
        };
        let on_host = count_on_host(&|_| true);
        let fence = Arc::new(device.context.event()?);
        let resources = Resources {
            streams: Streams::new(&device.context, fence.clone())?,
            sequence: Sequence::new(options.knows_places),
            plans: FxHashMap::default(),
            pool: Pool::default(),
            arrays: Arrays::default(),
            scratch: HashMap::new(),
            pipeline_scratch: None,
        };
        let state = links.state.clone();
        let has_local_peer = count_on_host(&|other| other.process == own.process) > 1;
        let blocker = move |is_busy| match (is_busy, state.has_failed()) {
            (true, true) => Some(Obstacle::Failure),
            (true, false) => Some(Obstacle::Work),
            (false, has_failed) => {
                (state.has_graphs() && (has_local_peer || has_failed)).then_some(Obstacle::Graph)
            }
        };
        (device.arena.reclaimer).add_fence(fence.clone(), Box::new(blocker));
        let progress = Progress::new(links.clone(), options.progress_threads / on_host);
        Ok(Self {
            order: options.order,
            name: options.name,
            has_own_core: on_host <= own.cores,
            sharers: count_on_host(&|m| m.process == own.process && m.device.id == own.device.id),
            scratch_bytes: AtomicU64::new(0),
            resources: Mutex::new(resources),
            progress: Mutex::new(progress),
            state: links.state.clone(),
            topology,
            links,
            fence,
            device,
        })
    }

    /// The rank whose calls it takes.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.order.1
    }

    /// Waits until no other thread is submitting, and keeps them from it.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Resources> {
        self.resources.lock()
    }

    /// Like [`lock`](Self::lock), but gives `None` while a thread is submitting.
    pub fn try_lock(&self) -> Option<MutexGuard<'_, Resources>> {
        self.resources.try_lock()
    }

    /// Whether a thread is submitting.
    pub fn is_locked(&self) -> bool {
        self.resources.is_locked()
    }

    /// Takes a new end, and the connection to pump it through if it crosses a network.
    pub fn add_link(&self, end: End, wire: Option<Wire>) -> Result<()> {
        let end = Arc::new(end);
        let pump = wire.map(|wire| self.progress.lock().add(end.clone(), wire));
        let pump = pump.transpose()?;
        self.links.add(Link { end, pump });
        Ok(())
    }

    /// The memory that its links and scratch hold.
    pub fn memory_bytes(&self) -> u64 {
        let links: u64 = self.links.ends().iter().map(|end| end.memory_bytes()).sum();
        links + self.scratch_bytes.load(Relaxed)
    }

    /// Replaces `scratch` by a larger block, unless it has `bytes`.
    fn grow_scratch(&self, scratch: &mut Option<Arc<Block>>, bytes: u64) -> Result<()> {
        if scratch.as_ref().map_or(0, |block| block.allocation.bytes) < bytes {
            // Doubling bounds what the smaller blocks, which plans and graphs keep, add up to.
            let bytes = bytes.max(64 << 10).next_power_of_two();
            let block = self.device.arena.alloc(MemoryKind::Device, bytes)?;
            self.scratch_bytes.fetch_add(bytes, Relaxed);
            *scratch = Some(Arc::new(block));
        }
        Ok(())
    }

    /// Has the graph that captures `stream` keep `value`, and all else that its replays use.
    pub(crate) fn retain(
        &self,
        stream: LiveStream,
        uses_links: bool,
        value: impl Send + 'static,
    ) -> Result<()> {
        // The arena holds the fence for as long as anyone else does, so dropping this calls no device.
        let kept = (self.state.add_graph(uses_links), value, self.fence.clone());
        self.device.context.retain(stream, kept)
    }

    /// Whether a vendor's library has a part in the plan of `key`. If so, this gets the pipeline's
    /// scratch memory, while retired memory can still be freed to make room.
    pub(crate) fn has_pipeline(&self, resources: &mut Resources, key: PlanKey) -> Result<bool> {
        if self.topology.vendor_groups().is_none() {
            return Ok(false);
        }
        if let Some(bound) = resources.plans.get(&key) {
            return Ok(bound.plan.pipeline.is_some());
        }
        let plan = self.topology.plan_among(&key.0, self.rank(), key.1)?;
        let bytes = plan.pipeline.as_ref().map_or(0, |p| 2 * p.scratch_bytes);
        self.grow_scratch(&mut resources.pipeline_scratch, bytes)?;
        Ok(plan.pipeline.is_some())
    }

    /// Caches a plan whose links have been made.
    pub(crate) fn bind(&self, resources: &mut Resources, key: PlanKey, plan: Plan) -> Result<()> {
        tracing::info!(
            target: "TUNING",
            "communicator {}: {:?} runs as {} on {} lanes",
            self.name, key.0, plan.algorithm, plan.lanes.len(),
        );
        let bound = self.bound(resources, key.0, plan)?;
        resources.plans.insert(key, bound);
        Ok(())
    }

    fn bound(&self, resources: &mut Resources, shape: Shape, plan: Plan) -> Result<Arc<BoundPlan>> {
        let size = self.topology.size();
        let plan = match self.device.context.has_feature(FEATURE_WEIGHTS) {
            true => plan,
            false => plan.without_weights(shape.data_type, size),
        };
        let mut scratch = Vec::new();
        for lane in &plan.lanes {
            let block = resources.scratch.entry(lane.track).or_default();
            self.grow_scratch(block, lane.scratch_bytes)?;
            scratch.push(block.clone().filter(|_| lane.scratch_bytes > 0));
        }
        let mut bound = BoundPlan::new(shape, plan, size, &self.links, scratch);
        if let Some(pipeline) = &bound.plan.pipeline {
            for phase in &pipeline.phases {
                let subplans = phase.calls.iter().zip(phase.plans());
                let subplans =
                    subplans.map(|(call, plan)| self.bound(resources, call.shape, plan.clone()));
                bound.subplans.push(subplans.collect::<Result<_>>()?);
            }
            self.grow_scratch(&mut resources.pipeline_scratch, 2 * pipeline.scratch_bytes)?;
            bound.pipeline_scratch = resources.pipeline_scratch.clone();
        }
        Ok(Arc::new(bound))
    }
}

impl Drop for Queue {
    /// Leaves to the arena what the last work may still use.
    fn drop(&mut self) {
        let streams = std::mem::take(&mut self.resources.get_mut().streams.owned);
        let remains = Box::new((self.links.clone(), streams));
        (self.device.arena.reclaimer).end_fence(&self.fence, remains);
    }
}
