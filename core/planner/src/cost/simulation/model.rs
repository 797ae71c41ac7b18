use std::collections::HashMap;
use std::ops::Range;

use anyccl_plugin_api::abi::LINK_SLOTS;

use crate::cost::hardware::{self, Resource, Time};
use crate::{Cluster, DataType, LinkKey, Plan, Rank, RouteKind, Step, link_name};

/// All plans, reduced to what takes time, in flat lists that refer to each other by index.
#[derive(Default)]
pub struct Model {
    pub(super) lanes: Vec<LaneModel>,
    pub(super) steps: Vec<StepModel>,
    pub(super) ends: Vec<End>,
    pub(super) charges: Vec<(Resource, f64)>,
    pub(super) links: Vec<LinkModel>,
    numbers: HashMap<(Rank, LinkKey), usize>,
}

pub(super) struct LaneModel {
    pub start: f64,
    /// The rounds and the steps of each.
    pub loops: Vec<(Range<u64>, Range<usize>)>,
}

pub(super) struct StepModel {
    pub work: Job,
    pub ends: Range<usize>,
}

/// A step's use of a link: it sends if there is a transfer.
pub(super) struct End {
    pub link: usize,
    pub transfer: Option<Job>,
}

/// Takes this long by itself, and no less than the resources need that it is charged to.
pub(super) struct Job {
    pub seconds: f64,
    pub charges: Range<usize>,
}

pub(super) struct LinkModel {
    pub latency: f64,
    pub slots: usize,
    /// The lanes that receive and send.
    pub lanes: [usize; 2],
}

impl Model {
    /// The steps in all plans, each counted once.
    pub fn step_count(&self) -> usize {
        self.steps.len()
    }

    /// Adds the plan of one rank.
    pub fn add(&mut self, cluster: &Cluster, rank: Rank, plan: &Plan, data_type: DataType) {
        let setup = plan.lanes.len() as f64 * hardware::LANE_SETUP;
        for lane in &plan.lanes {
            let mut loops = Vec::new();
            for each in &lane.loops {
                let first = self.steps.len();
                for step in &each.steps {
                    self.add_step(cluster, rank, step, data_type);
                }
                let rounds = each.first_round..each.first_round + each.rounds;
                loops.push((rounds, first..self.steps.len()));
            }
            let start = hardware::launch(cluster, rank) + setup;
            self.lanes.push(LaneModel { start, loops });
        }
    }

    fn add_step(&mut self, cluster: &Cluster, rank: Rank, step: &Step, data_type: DataType) {
        let work =
            self.job(|mut charge| hardware::work(cluster, rank, step, data_type, &mut charge));
        let first = self.ends.len();
        for (end @ (_, sends), operand) in step.link_operands() {
            let (from, key) = link_name(rank, end);
            let link = self.link(cluster, from, key);
            self.links[link].lanes[usize::from(sends)] = self.lanes.len();
            let bytes = step.count * operand.element_bytes(data_type);
            let transfer = sends.then(|| {
                self.job(|mut charge| {
                    hardware::transfer(cluster, from, key.peer, key.channel, bytes, &mut charge)
                })
            });
            self.ends.push(End { link, transfer });
        }
        let ends = first..self.ends.len();
        self.steps.push(StepModel { work, ends });
    }

    fn job(&mut self, cost: impl FnOnce(&mut dyn FnMut(Resource, Time)) -> Time) -> Job {
        let first = self.charges.len();
        let own = cost(&mut |resource, time| {
            if time.total() > 0.0 {
                self.charges.push((resource, time.total()));
            }
        });
        Job {
            seconds: own.total(),
            charges: first..self.charges.len(),
        }
    }

    fn link(&mut self, cluster: &Cluster, from: Rank, key: LinkKey) -> usize {
        *self.numbers.entry((from, key)).or_insert_with(|| {
            // A pumped link has a ring at each end.
            let pumped = cluster.route(from, key.peer).kind == RouteKind::Pumped;
            self.links.push(LinkModel {
                latency: hardware::latency(cluster, from, key.peer, key.channel),
                slots: LINK_SLOTS << usize::from(pumped),
                lanes: [0; 2],
            });
            self.links.len() - 1
        })
    }
}
