//! Proves plans right by running them on symbols instead of numbers.
//!
//! [`Checker::check`] takes the plans of all ranks for one group of calls, and shows that:
//!
//! - they keep within their buffers, scratch memory, slots and the executors' limits;
//! - each end of a link belongs to one track, also across all groups checked before;
//! - they end, with links of one slot and of the real number, whether ranks run independent
//!   lanes, one stream, or some the one and some the other;
//! - in place and out of place, no two lanes race, and each element of each output is made of
//!   exactly the right inputs, scaled once and divided once, with equal bits on all ranks;
//! - in an average of floats, the weight of each source is the number of inputs in it;
//! - in reproducible mode that element is the fixed tree, rounded once;
//! - in a pipeline, the ranks of a vendor group give their library matching calls, which race with
//!   nothing on the links. The library is taken to compute what each call is defined to.
//!
//! A step waits only for its own links, so whether a group ends and what it computes do not depend
//! on the order in which ready lanes run. One run therefore stands for all.

mod bounds;
mod machine;
mod memory;
mod outputs;
mod pipeline;
mod progress;
mod terms;

use std::collections::{BTreeMap, HashMap};

use anyccl_plugin_api::abi::LINK_SLOTS;

use anyccl_planner::{LinkKey, Plan, Rank, Runner, Shape, Track};
use anyccl_topology::{Error, Topology};
use machine::Machine;

/// For each rank, its calls in order, each with its plan.
#[derive(Clone, Debug)]
pub struct Group(pub Vec<Vec<(Shape, Plan)>>);

/// What is wrong with a plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{kind:?} on {rank}: {detail}")]
pub struct Fault {
    /// The broken rule.
    pub kind: FaultKind,
    /// Where it shows.
    pub rank: Rank,
    /// How it shows.
    pub detail: String,
}

/// The rules that plans keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// A plan is malformed, or leaves its memory.
    Bounds,
    /// Two tracks use one end of a link.
    SharedLink,
    /// A lane waits for ever.
    Deadlock,
    /// The ends of a link disagree on its chunks.
    Mismatch,
    /// Two lanes touch the same memory, one writing, with no chunk between them.
    Race,
    /// A step reads what makes no sense, or an output is wrong.
    WrongData,
}

/// Checks the plans of one communicator, and remembers the links that they use.
#[derive(Debug)]
pub struct Checker<'a> {
    topology: &'a Topology,
    /// For each rank, the track of each end of a link, and whether that end sends.
    ends: Vec<BTreeMap<(LinkKey, bool), Track>>,
    /// For each rank, the most scratch memory that each track has needed.
    scratch: Vec<HashMap<Track, u64>>,
}

impl Group {
    /// Plans the calls that `shapes` gives for each rank.
    pub fn plan(topology: &Topology, shapes: impl Fn(Rank) -> Vec<Shape>) -> Result<Self, Error> {
        let calls = |rank| {
            let plan = |shape| Ok((shape, topology.plan(&shape, rank)?));
            shapes(rank).into_iter().map(plan).collect()
        };
        let calls: Result<_, _> = topology.ranks().map(calls).collect();
        calls.map(Self)
    }
}

impl<'a> Checker<'a> {
    /// A checker that has seen no plan.
    pub fn new(topology: &'a Topology) -> Self {
        let size = topology.size() as usize;
        Self {
            topology,
            ends: vec![BTreeMap::new(); size],
            scratch: vec![HashMap::new(); size],
        }
    }

    /// Checks everything. It takes every step of every round, so it suits small calls.
    pub fn check(&mut self, group: &Group) -> Result<(), Fault> {
        for rank in self.topology.ranks() {
            let Some(calls) = group.0.get(rank.index()) else {
                return Err(FaultKind::Bounds.on(rank, "the group leaves it out"));
            };
            for (shape, plan) in calls {
                self.check_bounds(shape, rank, plan)?;
            }
        }
        let plans = || group.0.iter().flatten().map(|(_, plan)| plan);
        if plans().any(|plan| plan.pipeline.is_some()) {
            return pipeline::check(self.topology, group);
        }
        let lanes = plans().map(|plan| plan.lanes.len()).sum();
        for in_place in [false, true] {
            let mut machine = Machine::new(self.topology, group, in_place, lanes)?;
            machine.run(group)?;
            machine.check_outputs(group)?;
        }
        progress::check(group)
    }

    /// Checks a group without pipelines, and gives the formula of each run of elements in its outputs.
    /// Two groups with the same formulas give the same bits.
    pub fn formulas(&mut self, group: &Group) -> Result<Vec<(String, u64)>, Fault> {
        self.check(group)?;
        let lanes = group.0.iter().flatten().map(|(_, plan)| plan.lanes.len());
        let mut machine = Machine::new(self.topology, group, false, lanes.sum())?;
        machine.run(group)?;
        let pieces = machine.check_outputs(group)?.into_iter();
        let formulas = pieces.map(|piece| (machine.terms.describe(piece.term), piece.count));
        Ok(formulas.collect())
    }

    /// Checks one plan's form, bounds and use of links, in a time that its rounds add nothing to.
    pub fn check_bounds(&mut self, shape: &Shape, rank: Rank, plan: &Plan) -> Result<(), Fault> {
        let buffers = bounds::buffer_bytes(shape, rank, self.topology.size());
        self.check_lanes(shape, rank, plan, buffers)?;
        let Some(pipeline) = &plan.pipeline else {
            return Ok(());
        };
        let groups = self.topology.vendor_groups();
        let groups = groups.filter(|_| plan.lanes.is_empty());
        let misplaced = "a pipeline needs vendor groups, and no lanes beside it";
        let groups = groups.ok_or_else(|| FaultKind::Bounds.on(rank, misplaced))?;
        for phase in &pipeline.phases {
            for (index, call) in phase.calls.iter().enumerate() {
                let (own, size) = match phase.runner {
                    Runner::Library => (groups.position(rank), groups.group(rank).len()),
                    Runner::Links(_) => (groups.index(rank), groups.all().len()),
                };
                let used = bounds::buffer_bytes(&call.shape, own, size as u32);
                bounds::check_subcall(pipeline, call, phase.segments.end - 1, used, buffers)
                    .map_err(|why| FaultKind::Bounds.on(rank, why))?;
                if let Some(plan) = phase.plans().get(index) {
                    self.check_lanes(&call.shape, rank, plan, used)?;
                }
            }
        }
        Ok(())
    }

    fn check_lanes(
        &mut self,
        shape: &Shape,
        rank: Rank,
        plan: &Plan,
        buffers: (u64, u64),
    ) -> Result<(), Fault> {
        bounds::check(self.topology, shape, rank, plan, buffers)
            .map_err(|why| FaultKind::Bounds.on(rank, why))?;
        for lane in &plan.lanes {
            let scratch = self.scratch[rank.index()].entry(lane.track).or_default();
            *scratch = lane.scratch_bytes.max(*scratch);
            let steps = lane.loops.iter().flat_map(|each| &each.steps);
            for end in steps.flat_map(anyccl_planner::Step::link_ends) {
                let owner = *self.ends[rank.index()].entry(end).or_insert(lane.track);
                if owner != lane.track {
                    let detail = format!("{:?} and {owner:?} both use {:?}", lane.track, end.0);
                    return Err(FaultKind::SharedLink.on(rank, detail));
                }
            }
        }
        Ok(())
    }

    /// The bytes of slots and scratch memory that `rank` needs for all the plans checked so far.
    pub fn memory(&self, rank: Rank) -> u64 {
        let slot = |(key, _): &(LinkKey, bool)| self.topology.slot_bytes(rank, key.peer, key.class);
        let slots: u64 = self.ends[rank.index()].keys().map(slot).sum();
        slots * LINK_SLOTS as u64 + self.scratch[rank.index()].values().sum::<u64>()
    }
}

impl FaultKind {
    fn on(self, rank: Rank, detail: impl Into<String>) -> Fault {
        Fault {
            kind: self,
            rank,
            detail: detail.into(),
        }
    }
}
