//! Picks the algorithm for a collective.

use std::sync::OnceLock;
use std::time::Duration;

use super::budget::{LEAST, share_memory};
use super::hardware::duration;
use super::measure::Profiles;
use super::shard_weights::shard_weights;
use super::tuning::{Budget, first_near_fastest, tune};
use crate::algorithms::{ALGORITHMS, MOST_DIRECT_RANKS};
use crate::allowed::Allowed;
use crate::expand::Tuning;
use crate::instance::Instance;
use crate::{Cluster, Error, LinkClass, Member, Plan, Policy, Rank, Selection, Shape};
use crate::{grouping, window};

/// Why a collective gets its plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Explanation {
    /// The name of the chosen algorithm.
    pub choice: &'static str,
    /// Every algorithm, the chosen one too.
    pub candidates: Vec<Candidate>,
}

/// What the cost model makes of one algorithm.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// Its name.
    pub algorithm: &'static str,
    /// How it would run, or why it is ruled out.
    pub prediction: Result<Prediction, &'static str>,
}

/// How an algorithm would best run a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prediction {
    /// How many channels run side by side.
    pub channels: u32,
    /// The most bytes in a chunk.
    pub chunk_bytes: u64,
    /// The time by the cost model.
    pub time: Duration,
}

/// The algorithm, channels and chunk size of a collective, from which each rank's plan follows.
#[derive(Clone, Copy)]
pub struct Choice<'a> {
    instance: Instance<'a>,
    tuning: Tuning,
}

impl Choice<'_> {
    /// The call.
    pub fn shape(&self) -> Shape {
        self.instance.shape
    }

    /// The part that `rank` plays.
    pub fn plan(&self, rank: Rank) -> Plan {
        self.instance.plan(self.tuning, rank)
    }

    /// The same, but its plans end after so many stages. They compute nothing useful, and serve to
    /// time the start of a long chain.
    pub fn first_stages(mut self, stages: u32) -> Self {
        self.instance.stage_limit = stages;
        self
    }

    pub(crate) fn seconds(&self) -> f64 {
        self.tuning.seconds
    }
}

/// The cost model of one cluster. What it caches changes no result.
#[derive(Debug)]
pub(crate) struct CostModel {
    allowed: Allowed,
    profiles: Profiles,
    budgets: OnceLock<Vec<Budget>>,
}

impl CostModel {
    /// Checks that every pair of ranks has a transport, and derives what the algorithms need.
    pub fn with_cluster(members: Vec<Member>, policy: Policy) -> Result<(Cluster, Self), Error> {
        let model = Self {
            allowed: Allowed::parse(&policy.algorithms)?,
            profiles: Profiles::default(),
            budgets: OnceLock::new(),
        };
        let mut cluster = Cluster::new(members, policy);
        cluster.check_routes()?;
        cluster.islands = grouping::find_islands(&cluster);
        if cluster.size() <= MOST_DIRECT_RANKS {
            cluster.shard_weights = shard_weights(&cluster);
        }
        Ok((cluster, model))
    }

    /// The size of each slot of an algorithm's links of `class`.
    pub fn slot_bytes(&self, cluster: &Cluster, class: LinkClass) -> u64 {
        self.budget(cluster, window::algorithm_of(class)).slot_bytes
    }

    /// The fastest way to run a collective.
    pub fn choose<'a>(
        &self,
        cluster: &'a Cluster,
        shape: &Shape,
        selection: Selection,
    ) -> Result<Choice<'a>, Error> {
        let mut usable = Vec::new();
        let mut excluded = Vec::new();
        for instance in instances(cluster, *shape) {
            if cluster.size() == 1 || selection.has(instance.index) {
                match self.tune(&instance) {
                    Ok(tuning) => usable.push(Choice { instance, tuning }),
                    Err(reason) => excluded.push([instance.algorithm().name(), reason]),
                }
            }
        }
        first_near_fastest(usable, Choice::seconds).ok_or_else(|| Error::NoAlgorithm {
            operation: shape.operation.name(),
            reasons: Vec::from_iter(excluded.iter().map(|each| each.join(": "))).join("; "),
        })
    }

    pub fn explain(&self, cluster: &Cluster, shape: &Shape) -> Result<Explanation, Error> {
        let candidate = |instance: Instance| Candidate {
            algorithm: instance.algorithm().name(),
            prediction: self.tune(&instance).map(|tuning| Prediction {
                channels: tuning.channels,
                chunk_bytes: tuning.chunk * instance.unit_in_slot(),
                time: duration(tuning.seconds),
            }),
        };
        let choice = self.choose(cluster, shape, Selection::default())?;
        Ok(Explanation {
            choice: choice.instance.algorithm().name(),
            candidates: instances(cluster, *shape).map(candidate).collect(),
        })
    }

    /// The budget of `ALGORITHMS[algorithm]`.
    fn budget(&self, cluster: &Cluster, algorithm: usize) -> Budget {
        let share = || share_memory(cluster, &self.allowed, &self.profiles);
        let budgets = self.budgets.get_or_init(share);
        budgets.get(algorithm).copied().unwrap_or(LEAST)
    }

    /// How one algorithm would best run a call, or why it may not.
    fn tune(&self, instance: &Instance) -> Result<Tuning, &'static str> {
        if let Some(reason) = self.allowed.why_excluded(instance) {
            return Err(reason);
        }
        let budget = self.budget(instance.cluster, instance.index);
        Ok(tune(instance, &self.profiles.of(instance), budget))
    }
}

fn instances(cluster: &Cluster, shape: Shape) -> impl Iterator<Item = Instance<'_>> {
    // A single rank has only one way to run a call.
    let count = match cluster.size() {
        1 => 1,
        _ => ALGORITHMS.len(),
    };
    (0..count).map(move |index| Instance::new(cluster, shape, index))
}
