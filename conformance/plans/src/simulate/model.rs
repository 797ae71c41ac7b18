use std::collections::HashMap;
use std::ops::Range;

use anyccl_plugin_api::abi::LINK_SLOTS;

use anyccl_planner::model::{self as hardware, Resource, Time};
use anyccl_planner::{DataType, LinkKey, Plan, Rank, RouteKind, Step, Topology};

use crate::check::link_name;

/// All plans, reduced to what takes time, in flat lists that refer to each other by index.
#[derive(Default)]
pub struct Model {
    pub lanes: Vec<LaneModel>,
    pub steps: Vec<StepModel>,
    pub ends: Vec<End>,
    pub charges: Vec<(Resource, f64)>,
    pub links: Vec<LinkModel>,
    numbers: HashMap<(Rank, LinkKey), usize>,
}

pub struct LaneModel {
    pub start: f64,
    pub loops: Vec<(u64, Range<usize>)>,
}

pub struct StepModel {
    pub work: Job,
    pub ends: Range<usize>,
}

/// A step's use of a link: it sends if there is a transfer.
pub struct End {
    pub link: usize,
    pub transfer: Option<Job>,
}

/// Takes this long by itself, and no less than the resources need that it is charged to.
pub struct Job {
    pub seconds: f64,
    pub charges: Range<usize>,
}

pub struct LinkModel {
    pub latency: f64,
    pub slots: usize,
    /// The lanes that receive and send.
    pub lanes: [usize; 2],
}

impl Model {
    pub fn add(&mut self, topology: &Topology, rank: Rank, plan: &Plan, data_type: DataType) {
        let setup = plan.lanes.len() as f64 * hardware::LANE_SETUP;
        for lane in &plan.lanes {
            let mut loops = Vec::new();
            for each in &lane.loops {
                let first = self.steps.len();
                for step in &each.steps {
                    self.add_step(topology, rank, step, data_type);
                }
                loops.push((each.rounds, first..self.steps.len()));
            }
            let start = hardware::launch(topology, rank) + setup;
            self.lanes.push(LaneModel { start, loops });
        }
    }

    fn add_step(&mut self, topology: &Topology, rank: Rank, step: &Step, data_type: DataType) {
        let work =
            self.job(|mut charge| hardware::work(topology, rank, step, data_type, &mut charge));
        let first = self.ends.len();
        for (end @ (_, sends), operand) in step.link_operands() {
            let (from, key) = link_name(rank, end);
            let link = self.link(topology, from, key);
            self.links[link].lanes[usize::from(sends)] = self.lanes.len();
            let bytes = step.count * operand.element_bytes(data_type);
            let transfer = sends.then(|| {
                self.job(|mut charge| {
                    hardware::transfer(topology, from, key.peer, bytes, &mut charge)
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

    fn link(&mut self, topology: &Topology, from: Rank, key: LinkKey) -> usize {
        *self.numbers.entry((from, key)).or_insert_with(|| {
            // A pumped link has a ring at each end.
            let pumped = topology.route(from, key.peer).kind == RouteKind::Pumped;
            self.links.push(LinkModel {
                latency: hardware::latency(topology, from, key.peer),
                slots: LINK_SLOTS << usize::from(pumped),
                lanes: [0; 2],
            });
            self.links.len() - 1
        })
    }
}
