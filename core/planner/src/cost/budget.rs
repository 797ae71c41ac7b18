//! Shares a rank's memory among the algorithms. Links live as long as the communicator, so each
//! algorithm has one slot size and one limit on its channels, for calls of all sizes.

use super::limits;
use super::measure::Profiles;
use super::tuning::{Budget, first_near_fastest, tune};
use crate::algorithm::suits;
use crate::algorithms::{ALGORITHMS, MOST_DIRECT_RANKS};
use crate::cluster::FEW_RANKS;
use crate::instance::{Instance, UNIT_BYTES};
use crate::{Cluster, DataType, Operation, Reducer, Shape};

pub(super) const LEAST: Budget = Budget {
    channels: 1,
    slot_bytes: limits::SMALLEST_SLOT,
};

/// The budget of each of `ALGORITHMS`. The one that is fastest at a large all-reduce gets most.
/// Each keeps the slots of its `earlier` budget, if there is one.
pub(super) fn share_memory(
    cluster: &Cluster,
    profiles: &Profiles,
    earlier: &[Budget],
) -> Vec<Budget> {
    let large = Shape {
        operation: Operation::AllReduce(Reducer::Sum),
        data_type: DataType::F32,
        count: limits::LARGE_MESSAGE / 4,
    };
    let growth = u64::from(cluster.size()).div_ceil(limits::RANKS_AT_BASE_MEMORY);
    let growth = growth.min(limits::MOST_MEMORY_GROWTH);
    let modest = growth * limits::OTHER_MEMORY / (ALGORITHMS.len() as u64 - 1);
    let mut budgets = vec![LEAST; ALGORITHMS.len()];
    let mut contenders = Vec::new();
    for (index, algorithm) in ALGORITHMS.iter().enumerate() {
        if algorithm.is_direct() && cluster.size() > MOST_DIRECT_RANKS {
            continue;
        }
        let instance = Instance::new(cluster, large, index);
        let fit = |memory| fit(&instance, profiles, memory, earlier.get(index));
        budgets[index] = fit(modest).0;
        if instance.why_excluded().is_none() {
            let (budget, seconds) = fit(growth * limits::LARGE_MESSAGE_MEMORY);
            let is_partial = cluster.size() > FEW_RANKS && !suits(*algorithm, Operation::AllGather);
            let handicap = if is_partial { limits::HANDICAP } else { 1.0 };
            contenders.push((index, budget, seconds * handicap));
        }
    }
    if let Some((index, budget, _)) = first_near_fastest(contenders, |&(.., seconds)| seconds) {
        budgets[index] = budget;
    }
    budgets
}

/// The best use of `memory` for a call, and the time that it then takes.
fn fit(
    instance: &Instance,
    profiles: &Profiles,
    memory: u64,
    earlier: Option<&Budget>,
) -> (Budget, f64) {
    let cluster = instance.cluster;
    let constraints = instance.cluster.constraints();
    let profile = profiles.of(instance);
    let mut largest = limits::largest_chunk(cluster, cluster.ranks(), cluster.size());
    if instance.algorithm().is_for_latency() {
        largest /= limits::LATENCY_SLOT_DIVISOR;
    }
    let neighbours = cluster.ranks().zip(cluster.ranks().skip(1));
    let annex = neighbours.map(|(a, b)| limits::annex_share(cluster, a, b));
    largest -= annex.max().unwrap_or(0);
    let fitting = |channels| (memory / profile.slots(channels).max(1)).min(largest);
    let attempt = |channels: u32| {
        let given = earlier
            .map(|budget| budget.slot_bytes)
            .or(constraints.chunk_bytes);
        let wanted = given.unwrap_or(fitting(channels));
        let budget = Budget {
            channels,
            slot_bytes: wanted.max(limits::SMALLEST_SLOT) / UNIT_BYTES * UNIT_BYTES,
        };
        (budget, tune(instance, &profile, budget).seconds)
    };
    if let Some(channels) = constraints.lanes {
        return attempt(channels);
    }
    let affordable = limits::channels(cluster).filter(|&channels| match earlier {
        // A second channel may double the speed, by a second path.
        Some(old) => channels <= old.channels.max(2) || fitting(channels) >= old.slot_bytes,
        None => fitting(channels) >= limits::SMALLEST_SHARED_SLOT,
    });
    first_near_fastest(affordable.map(attempt).collect(), |(_, seconds)| *seconds)
        .unwrap_or_else(|| attempt(1))
}
