//! All plans, reduced to what takes time.

use std::ops::Range;

use anyccl_planner::hardware::{self, Resource, Time};
use anyccl_planner::{Cluster, DataType, LinkKey, Plan, Rank, RouteKind, Step, link_name};
use anyccl_plugin_api::abi::LINK_SLOTS;
use rustc_hash::FxHashMap;

/// All plans, in flat lists that refer to each other by index. A large run waits mostly for
/// memory, so the indices have 32 bits.
#[derive(Default)]
pub struct Model {
    pub(crate) lanes: Vec<LaneModel>,
    pub(crate) loops: Vec<LoopModel>,
    pub(crate) steps: Vec<StepModel>,
    pub(crate) ends: Vec<End>,
    pub(crate) charges: Vec<(Resource, f64)>,
    pub(crate) links: Vec<LinkModel>,
    /// More than the number of any resource in `charges`.
    pub(crate) resources: usize,
    numbers: FxHashMap<(Rank, LinkKey), u32>,
}

pub(crate) struct LaneModel {
    pub start: f64,
    pub loops: Range<u32>,
}

pub(crate) struct LoopModel {
    pub rounds: Range<u64>,
    pub steps: Range<u32>,
}

pub(crate) struct StepModel {
    pub work: Job,
    pub ends: Range<u32>,
}

/// A step's use of a link.
pub(crate) struct End {
    pub link: u32,
    pub sends: bool,
    /// It takes no time unless the step sends.
    pub transfer: Job,
}

/// Takes this long by itself, and no less than the resources need that it is charged to.
#[derive(Default)]
pub(crate) struct Job {
    pub seconds: f64,
    pub charges: Range<u32>,
}

#[derive(Clone, Copy)]
pub(crate) struct LinkModel {
    pub latency: f64,
    pub slots: u8,
    /// The lanes that receive and send.
    pub lanes: [u32; 2],
}

/// The items of a list that a range names.
pub(crate) fn slice<'a, T>(list: &'a [T], range: &Range<u32>) -> &'a [T] {
    &list[range.start as usize..range.end as usize]
}

/// The index that the next item of a list gets.
fn next<T>(list: &[T]) -> u32 {
    u32::try_from(list.len()).expect("no memory holds the plans of so many steps")
}

impl Model {
    /// The steps in all plans, each counted once.
    pub fn step_count(&self) -> usize {
        self.steps.len()
    }

    /// Adds the plan of one rank.
    pub fn add(&mut self, cluster: &Cluster, rank: Rank, plan: &Plan, data_type: DataType) {
        let setup = plan.lanes.len() as f64 * hardware::LANE_SETUP;
        let start = hardware::launch(cluster, rank) + setup;
        for lane in &plan.lanes {
            let first_loop = next(&self.loops);
            for each in &lane.loops {
                let first = next(&self.steps);
                for step in &each.steps {
                    self.add_step(cluster, rank, step, data_type);
                }
                self.loops.push(LoopModel {
                    rounds: each.first_round..each.first_round + each.rounds,
                    steps: first..next(&self.steps),
                });
            }
            let loops = first_loop..next(&self.loops);
            self.lanes.push(LaneModel { start, loops });
        }
    }

    fn add_step(&mut self, cluster: &Cluster, rank: Rank, step: &Step, data_type: DataType) {
        let work =
            self.job(|mut charge| hardware::work(cluster, rank, step, data_type, &mut charge));
        let first = next(&self.ends);
        for (end @ (_, sends), operand) in step.link_operands() {
            let (from, key) = link_name(rank, end);
            let link = self.link(cluster, from, key);
            self.links[link as usize].lanes[usize::from(sends)] = next(&self.lanes);
            let bytes = step.count * operand.element_bytes(data_type);
            let transfer = sends.then(|| {
                self.job(|mut charge| {
                    hardware::transfer(cluster, from, key.peer, key.channel, bytes, &mut charge)
                })
            });
            let transfer = transfer.unwrap_or_default();
            self.ends.push(End {
                link,
                sends,
                transfer,
            });
        }
        let ends = first..next(&self.ends);
        self.steps.push(StepModel { work, ends });
    }

    fn job(&mut self, cost: impl FnOnce(&mut dyn FnMut(Resource, Time)) -> Time) -> Job {
        let first = next(&self.charges);
        let own = cost(&mut |resource, time| {
            if time.total() > 0.0 {
                self.charges.push((resource, time.total()));
                self.resources = self.resources.max(resource.0 + 1);
            }
        });
        Job {
            seconds: own.total(),
            charges: first..next(&self.charges),
        }
    }

    fn link(&mut self, cluster: &Cluster, from: Rank, key: LinkKey) -> u32 {
        *self.numbers.entry((from, key)).or_insert_with(|| {
            // A pumped link has a ring at each end.
            let pumped = cluster.route(from, key.peer).kind == RouteKind::Pumped;
            self.links.push(LinkModel {
                latency: hardware::latency(cluster, from, key.peer, key.channel),
                slots: (LINK_SLOTS as u8) << u8::from(pumped),
                lanes: [0; 2],
            });
            next(&self.links) - 1
        })
    }
}
