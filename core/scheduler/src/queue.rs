//! What the scheduler keeps for one rank of a communicator.

use std::sync::Arc;

use anyccl_host::{LiveStream, OwnedEvent, Result};
use anyccl_planner::{DataType, Member, Plan, Planner, Rank, Shape, Track};
use anyccl_plugin_api::abi::Relocation;
use parking_lot::{Mutex, MutexGuard};

use crate::arrays::Arrays;
use crate::bind::BoundPlan;
use crate::cache::Cache;
use crate::device::Device;
use crate::label::Sequence;
use crate::link::{End, EndKey, Links};
use crate::loan::may_lend;
use crate::memory::Block;
use crate::part::PlanKey;
use crate::scratch::{Scratch, User};
use crate::state::State;
use crate::streams::Streams;

/// Takes one rank's calls, and runs them in order.
pub struct Queue {
    /// The communicator's id, which is the same on all of its ranks, and then the rank. Threads
    /// lock queues and enqueue their work in this order.
    pub order: ([u8; 8], Rank),
    /// What the ranks agreed at start-up.
    pub topology: Arc<dyn Planner>,
    /// Whether the rank still works.
    pub state: Arc<State>,
    /// Its link ends.
    pub links: Arc<Links>,
    /// Follows all of its work on the device.
    pub fence: Arc<OwnedEvent>,
    name: String,
    rewrite: fn(Plan, DataType, u32) -> Plan,
    /// Whether the host has a core for each of its ranks, so that a rank may spin.
    pub(crate) has_own_core: bool,
    /// From 1, if the host has under 16 ranks for each core, to 16. Those who poll do so that much less often.
    pub crowding: u32,
    /// How many ranks of this process use its device.
    pub(crate) sharers: u32,
    /// Apart from `resources`, so that statistics need not wait for a submission. It is never held
    /// across anything that waits.
    scratch: Mutex<Scratch>,
    resources: Mutex<Resources>,
    /// The rank's device.
    pub device: Arc<Device>,
}

/// What a [`Queue`] needs to know of its communicator.
pub struct QueueOptions {
    /// As [`Queue::order`].
    pub order: ([u8; 8], Rank),
    /// The communicator's name in the log.
    pub name: String,
    /// Whether the executors of all ranks can compare tags with open places.
    pub knows_places: bool,
    /// Replaces the steps that the device cannot run, in a call on a type among so many ranks.
    pub rewrite: fn(Plan, DataType, u32) -> Plan,
}

/// The part of a queue that a submission has to itself.
pub struct Resources {
    /// Its streams.
    pub streams: Streams,
    pub(crate) sequence: Sequence,
    pub(crate) plans: Cache<Arc<BoundPlan>>,
    /// Whether each plan has a pipeline. A call that goes straight to a library is never bound.
    pipelined: Cache<bool>,
    pub(crate) arrays: Arrays,
    /// For the launch that is being captured.
    pub(crate) relocations: Vec<Relocation>,
}

/// Memory whose address a graph holds, and which a suspension replaces.
pub enum Target {
    /// A link's header and ring.
    End(Arc<End>),
    /// The scratch memory of a track.
    Scratch(Track, Arc<Block>),
}

impl Queue {
    /// A queue with no plans yet.
    pub fn new(
        device: Arc<Device>,
        topology: Arc<dyn Planner>,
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
            plans: Cache::default(),
            pipelined: Cache::default(),
            arrays: Arrays::default(),
            relocations: Vec::new(),
        };
        Ok(Self {
            order: options.order,
            name: options.name,
            rewrite: options.rewrite,
            has_own_core: on_host <= own.cores,
            crowding: (on_host / own.cores.max(1) / 8).clamp(1, 16),
            sharers: count_on_host(&|m| m.process == own.process && m.device.id == own.device.id),
            scratch: Mutex::default(),
            resources: Mutex::new(resources),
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

    /// The memory that its links and scratch hold.
    pub fn memory_bytes(&self) -> u64 {
        let links: u64 = self.links.ends().iter().map(|end| end.memory_bytes()).sum();
        links + self.scratch.lock().bytes(false)
    }

    /// The part of that which graphs keep through a suspension.
    pub fn persistent_bytes(&self) -> u64 {
        self.scratch.lock().bytes(true)
    }

    /// Whether a graph uses links that cannot move, so that the queue must not suspend.
    pub fn has_fixed_links(&self) -> bool {
        self.state.has_link_graphs() && !self.device.context.relocates()
    }

    /// Gives up its plans, scratch memory and links, which must have no work. Returns the names of
    /// the ends, and what keeps them connected until it is dropped.
    pub fn suspend(&self, resources: &mut Resources) -> (Vec<EndKey>, impl Sized + use<>) {
        self.state.set_suspended(true);
        (resources.plans, resources.pipelined) = Default::default();
        self.scratch.lock().clear();
        let links = self.links.remove_all();
        (links.keys().copied().collect(), links)
    }

    /// Takes calls again after `suspend`.
    pub fn resume(&self, _locked: &mut Resources) {
        self.state.set_suspended(false);
    }

    /// A track's scratch memory, which it makes at least `bytes` large. `None` if that is zero.
    pub fn scratch(&self, track: Track, bytes: u64) -> Result<Option<Arc<Block>>> {
        self.reserve(User::Track(track), bytes)
    }

    /// Scratch memory of at least `bytes`, unless that is zero.
    fn reserve(&self, user: User, bytes: u64) -> Result<Option<Arc<Block>>> {
        let largest = self.scratch.lock().get(user);
        if bytes <= largest.as_ref().map_or(0, |block| block.allocation.bytes) {
            return Ok(largest.filter(|_| bytes > 0));
        }
        // Doubling bounds what the smaller blocks add up to.
        let bytes = bytes.max(64 << 10).next_power_of_two();
        let block = Arc::new(self.device.allocator.alloc_scratch(bytes)?);
        self.scratch.lock().insert(user, &block);
        Ok(Some(block))
    }

    /// Has the graph that captures `stream` keep a pipeline's scratch memory. That cannot move,
    /// since a vendor's library is given its address.
    pub(crate) fn retain_pipeline(&self, stream: LiveStream, plan: &BoundPlan) -> Result<()> {
        let scratch = plan.pipeline_scratch.clone();
        scratch
            .iter()
            .for_each(|block| self.scratch.lock().fix(block));
        self.retain(stream, false, scratch)
    }

    /// Has the graph that captures `stream` keep `value`, and all else that its replays use.
    pub(crate) fn retain(
        &self,
        stream: LiveStream,
        uses_links: bool,
        value: impl Send + 'static,
    ) -> Result<()> {
        // The allocator holds the fence as long as anyone does, so dropping this calls no device.
        let kept = (self.state.add_graph(uses_links), value, self.fence.clone());
        self.device.context.retain(stream, kept)
    }

    /// Whether a vendor's library has a part in the plan of `key`.
    ///
    /// The first time, it also reserves the pipeline's scratch memory, while retired memory can
    /// still be freed to make room.
    pub(crate) fn plan_pipeline(&self, resources: &mut Resources, key: PlanKey) -> Result<bool> {
        if self.topology.vendor_groups().is_none() {
            return Ok(false);
        }
        if let Some(has_pipeline) = resources.pipelined.get(&key) {
            return Ok(has_pipeline);
        }
        self.state.check_awake()?;
        let plan = self.topology.plan_call(&key.0, self.rank(), key.1)?;
        let bytes = plan.pipeline.as_ref().map_or(0, |p| 2 * p.scratch_bytes);
        self.reserve(User::Pipelines, bytes)?;
        resources.pipelined.evict();
        resources.pipelined.insert(key, plan.pipeline.is_some());
        Ok(plan.pipeline.is_some())
    }

    /// Caches a plan whose links have been made.
    pub(crate) fn bind(&self, resources: &mut Resources, key: PlanKey, plan: Plan) -> Result<()> {
        tracing::info!(
            target: "TUNING",
            "communicator {}: {:?} runs as {} on {} lanes",
            self.name, key.0, plan.algorithm, plan.lanes.len(),
        );
        let bound = self.bound(key.0, plan)?;
        resources.plans.insert(key, bound);
        Ok(())
    }

    fn bound(&self, shape: Shape, plan: Plan) -> Result<Arc<BoundPlan>> {
        let size = self.topology.size();
        let plan = (self.rewrite)(plan, shape.data_type, size);
        let scratch = plan.lanes.iter();
        let scratch = scratch.map(|lane| self.scratch(lane.track, lane.scratch_bytes));
        let scratch = scratch.collect::<Result<_>>()?;
        let borrows = may_lend(&shape) && self.device.context.takes_loans();
        let mut bound = BoundPlan::new(shape, plan, size, &self.links, scratch, borrows);
        if let Some(pipeline) = &bound.plan.pipeline {
            for phase in &pipeline.phases {
                let subplans = phase.calls.iter().zip(phase.plans());
                let subplans = subplans.map(|(call, plan)| self.bound(call.shape, plan.clone()));
                bound.subplans.push(subplans.collect::<Result<_>>()?);
            }
            bound.pipeline_scratch = self.reserve(User::Pipelines, 2 * pipeline.scratch_bytes)?;
        }
        Ok(Arc::new(bound))
    }
}

impl Drop for Queue {
    /// Leaves to the allocator what the last work may still use.
    fn drop(&mut self) {
        let streams = std::mem::take(&mut self.resources.get_mut().streams.owned);
        let remains = Box::new((self.links.clone(), streams));
        self.device.allocator.end_fence(&self.fence, remains);
    }
}
