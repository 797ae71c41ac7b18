//! Picks the algorithm for a collective.

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock, PoisonError};

use super::budget::{LEAST, share_memory};
use super::measure::Profiles;
use super::shard_weights::shard_weights;
use super::tuning::{Budget, first_near_fastest, tune};
use crate::algorithm::Order;
use crate::algorithms::{ALGORITHMS, MOST_DIRECT_RANKS};
use crate::cluster::FEW_RANKS;
use crate::expand::Tuning;
use crate::instance::{Form, Instance};
use crate::{Cluster, LinkClass, Plan, Rank, Reducer, Selection, Shape, window};

/// Beyond these, simulating a call would take too long, or gain nothing.
const MOST_SIMULATED_RANKS: u32 = 16;
const MOST_SIMULATED_BYTES: u64 = 1 << 20;

/// The algorithm, channels and chunk size of a collective, from which each rank's plan follows.
#[derive(Clone, Copy)]
pub struct Choice<'a> {
    instance: Instance<'a>,
    tuning: Tuning,
}

/// An algorithm's name, and how it would best run a call or why it is ruled out.
pub type Candidate<'a> = (&'static str, Result<Choice<'a>, &'static str>);

impl Choice<'_> {
    /// The first of `choices` that is nearly as fast as the fastest.
    pub fn fastest(choices: Vec<Self>) -> Option<Self> {
        first_near_fastest(choices, Self::seconds)
    }

    /// Whether two algorithms give the same bits, with any shards, channels and chunks.
    pub fn gives_same_bits(&self, other: &Self) -> bool {
        let [one, other] = [&self.instance, &other.instance];
        let shape = one.shape;
        let rounds_once = !shape.data_type.is_narrow() || one.cluster.size() == 2;
        match [one, other].map(|each| each.order()) {
            [Order::Any, _] | [_, Order::Any] => false,
            _ if one.index == other.index => true,
            [Order::ByIslands, _] | [_, Order::ByIslands] => false,
            [Order::AtOnce, Order::AtOnce] => true,
            _ => rounds_once && shape.operation.reducer() == Some(Reducer::Sum),
        }
    }

    /// The name of the algorithm.
    pub fn algorithm(&self) -> &'static str {
        self.instance.algorithm().name()
    }

    /// How many channels run side by side.
    pub fn channels(&self) -> u32 {
        self.tuning.channels
    }

    /// The most bytes in a chunk.
    pub fn chunk_bytes(&self) -> u64 {
        self.tuning.chunk * self.instance.unit_in_slot()
    }

    /// Whether an all-gather or a reduce-scatter takes its algorithm's form with a radix of four.
    pub fn quarters(&self) -> bool {
        self.instance.quarters
    }

    /// The time by the cost model.
    pub fn seconds(&self) -> f64 {
        self.tuning.seconds
    }

    /// The part that `rank` plays.
    pub fn plan(&self, rank: Rank) -> Plan {
        self.instance.plan(self.tuning, rank)
    }

    /// The same, but its plans have no loop that starts after so many rounds. They serve to time the
    /// start of a long call.
    pub fn first_rounds(mut self, rounds: u64) -> Self {
        self.instance.round_limit = rounds;
        self
    }

    /// The same, but its plans end after so many stages. They compute nothing useful, and serve to
    /// time the start of a long chain.
    pub fn first_stages(mut self, stages: u32) -> Self {
        self.instance.stage_limit = stages;
        self
    }
}

/// A cluster and its cost model. What it caches changes no result.
#[derive(Debug)]
pub struct CostModel {
    cluster: Cluster,
    profiles: Profiles,
    budgets: OnceLock<Vec<Budget>>,
    /// The budgets of the model that this one revises.
    earlier: Vec<Budget>,
    corrections: Mutex<HashMap<(Form, Shape), f64>>,
}

impl CostModel {
    /// If it revises an `earlier` model of the same ranks, its links have the slots of that one.
    pub fn new(mut cluster: Cluster, earlier: Option<&Self>) -> Self {
        let budgets = (0..ALGORITHMS.len()).filter_map(|index| Some(earlier?.budget(index)));
        if cluster.size() <= MOST_DIRECT_RANKS {
            cluster.shard_weights = shard_weights(&cluster);
        }
        Self {
            cluster,
            profiles: Profiles::default(),
            budgets: OnceLock::new(),
            earlier: budgets.collect(),
            corrections: Mutex::default(),
        }
    }

    /// What it is a model of.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The size of each slot of an algorithm's links of `class`.
    pub fn slot_bytes(&self, class: LinkClass) -> u64 {
        self.budget(window::algorithm_of(class)).slot_bytes
    }

    /// The candidates that are not ruled out.
    pub fn usable(&self, shape: &Shape, selection: Selection) -> Vec<Choice<'_>> {
        let candidates = self.candidates(shape, selection).into_iter();
        candidates.filter_map(|(_, choice)| choice.ok()).collect()
    }

    /// Weighs each algorithm of `selection` for a collective.
    pub fn candidates(&self, shape: &Shape, selection: Selection) -> Vec<Candidate<'_>> {
        // A single rank has only one way to run a call.
        let indices = (0..ALGORITHMS.len()).filter(|&index| match self.cluster.size() {
            1 => index == 0,
            _ => selection.has(index),
        });
        let instances = indices.map(|index| Instance::new(&self.cluster, *shape, index));
        let is_usual = |each: Instance| !each.joins_blocks() && each.why_excluded().is_none();
        let keeps_blocks = self.cluster.size() <= FEW_RANKS && instances.clone().any(is_usual);
        // A tree's many hops each wait for a core if ranks outnumber those, which the model omits.
        let is_one_host = self.cluster.placement(Rank(0)).host_ranks == self.cluster.size();
        let is_whole = |each: Instance| !each.is_pruned() && each.why_excluded().is_none();
        let keeps_whole = is_one_host && instances.clone().any(is_whole);
        let tune = |each| match Instance::why_excluded(&each) {
            Some(reason) => Err(reason),
            None if keeps_blocks && each.joins_blocks() => Err("meant for more than 8 ranks"),
            None if keeps_whole && each.is_pruned() => Err("meant for several hosts"),
            None => Ok(self.fastest_form(each)),
        };
        Vec::from_iter(
            instances
                .clone()
                .map(|each| (each.algorithm().name(), tune(each))),
        )
    }

    /// The budget of `ALGORITHMS[algorithm]`.
    fn budget(&self, algorithm: usize) -> Budget {
        let share = || share_memory(&self.cluster, &self.profiles, &self.earlier);
        let budgets = self.budgets.get_or_init(share);
        budgets.get(algorithm).copied().unwrap_or(LEAST)
    }

    fn fastest_form<'a>(&self, instance: Instance<'a>) -> Choice<'a> {
        let tune = |instance| {
            let mut tuning = self.tuning(&instance);
            tuning.seconds *= self.correction(instance);
            Choice { instance, tuning }
        };
        let quartered = Instance {
            quarters: true,
            ..instance
        };
        let by_block = Instance {
            by_block: true,
            ..instance
        };
        let can_quarter = instance.algorithm().can_quarter() && quartered.why_excluded().is_none();
        // Its steps grow with the ranks.
        let can_split = !by_block.joins_blocks() && self.cluster.size() <= MOST_DIRECT_RANKS;
        let forms = [(quartered, can_quarter), (by_block, can_split)].into_iter();
        let forms = forms.filter(|&(_, exists)| exists && instance.joins_blocks());
        forms.fold(tune(instance), |best, (form, _)| {
            std::cmp::min_by(best, tune(form), |a, b| a.seconds().total_cmp(&b.seconds()))
        })
    }

    fn tuning(&self, instance: &Instance) -> Tuning {
        tune(
            instance,
            &self.profiles.of(instance),
            self.budget(instance.index),
        )
    }

    /// A profile takes every hop for the slowest, which on a graph can be wrong by half. So short
    /// calls are simulated, once for each power of two. This is that time over the profile's.
    fn correction(&self, instance: Instance) -> f64 {
        let mut instance = instance.representative();
        let cluster = &self.cluster;
        let bytes = instance.span().count * instance.shape.data_type.bytes();
        let is_small = cluster.size() <= MOST_SIMULATED_RANKS && bytes <= MOST_SIMULATED_BYTES;
        let Some(simulate) = cluster.simulator.filter(|_| is_small) else {
            return 1.0;
        };
        instance.shape.count = instance.shape.count.next_power_of_two();
        let mut known = self
            .corrections
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        *known
            .entry((instance.form(), instance.shape))
            .or_insert_with(|| {
                let tuning = self.tuning(&instance);
                let plan = |rank| instance.plan(tuning, rank);
                simulate(cluster, instance.shape.data_type, &plan) / tuning.seconds
            })
    }
}
