//! What stands for the rest when a profile is measured, so that measuring costs the same in a job of
//! any size, and a communicator has a bounded number of profiles.

use std::collections::{BTreeMap, BTreeSet};

use crate::instance::Instance;
use crate::{Cluster, DataType, Operation, Rank, Reducer, Shape};

/// In a larger communicator only some hosts are measured, and only one root.
const MEASURED_RANKS: u32 = 32;
/// Channels beyond these are taken to repeat them.
pub(super) const MEASURED_CHANNELS: u32 = 8;
/// How many ranks stand for those of a host that have no special part.
const ORDINARY_RANKS: usize = 8;

/// Ranks, each with the number of ranks of its host that it stands for.
pub(super) type Sample = BTreeMap<Rank, f64>;

/// The ranks of hosts that represent all: both ends and the middle, where trees and cubes are
/// busiest, and then one host of each kind, slowest first, with any that it is attached to.
pub(super) fn sample(cluster: &Cluster) -> Sample {
    if cluster.size() <= MEASURED_RANKS {
        return cluster.ranks().map(|rank| (rank, 1.0)).collect();
    }
    let hosts = cluster.hosts();
    let mut kinds = BTreeMap::new();
    for (host, ranks) in hosts.iter().enumerate() {
        let members = ranks.iter().map(|&rank| cluster.member(rank));
        let ports = members.clone().flat_map(|member| &member.ports);
        let speeds = ports.filter(|port| !port.local).map(|port| port.speed);
        let devices = members.map(|member| (member.device.host_speed, member.ports.len()));
        let kind = (speeds.min(), ranks.len(), devices.min());
        kinds.entry(kind).or_insert(host);
    }
    let landmarks = [0, cluster.size() / 2, cluster.size() - 1];
    let mut chosen = BTreeSet::from(landmarks.map(|rank| cluster.placement(Rank(rank)).host));
    let merged = cluster.islands.merged();
    for host in kinds.into_values().take(4) {
        let carrier = merged.leader(merged.island_of(hosts[host][0]), 0);
        chosen.extend([host, cluster.placement(carrier).host]);
    }
    Sample::from_iter(
        chosen
            .into_iter()
            .flat_map(|host| of_host(cluster, &hosts[host])),
    )
}

/// The ranks that lead an island or end it in a ring, and some of the others.
fn of_host(cluster: &Cluster, ranks: &[Rank]) -> Sample {
    let islands = &cluster.islands;
    let is_special = |&rank: &Rank| {
        let island = islands.island_of(rank);
        let members = islands.members(island);
        members.last() == Some(&rank)
            || (0..MEASURED_CHANNELS).any(|channel| {
                islands.leader(island, channel) == rank
                    || members.get(channel as usize) == Some(&rank)
            })
    };
    let (special, ordinary): (Vec<_>, Vec<_>) = ranks.iter().copied().partition(is_special);
    let runs = ordinary.chunks(ordinary.len().div_ceil(ORDINARY_RANKS).max(1));
    let ordinary = runs.map(|run| (run[0], run.len() as f64));
    Sample::from_iter(special.into_iter().map(|rank| (rank, 1.0)).chain(ordinary))
}

impl Instance<'_> {
    /// The call that stands for all which cost as much as this one.
    pub(super) fn representative(&self) -> Self {
        let shape = self.shape;
        let reducer = |reducer| match reducer {
            Reducer::PreMulSum => reducer,
            Reducer::Average if shape.has_floats() => reducer,
            _ => Reducer::Sum,
        };
        let root = |root| match self.cluster.size() {
            ..=MEASURED_RANKS => root,
            _ => Rank(0),
        };
        let operation = match shape.operation {
            Operation::AllReduce(how) => Operation::AllReduce(reducer(how)),
            Operation::ReduceScatter(how) => Operation::ReduceScatter(reducer(how)),
            Operation::Reduce(how, at) => Operation::Reduce(reducer(how), root(at)),
            Operation::Broadcast(at) => Operation::Broadcast(root(at)),
            other => other,
        };
        let data_type = match shape.data_type {
            DataType::Bf16 => DataType::F16,
            DataType::F8E5M2 => DataType::F8E4M3,
            DataType::I8 => DataType::U8,
            DataType::I32 | DataType::U32 => DataType::F32,
            DataType::I64 | DataType::U64 => DataType::F64,
            other => other,
        };
        let shape = Shape {
            operation,
            data_type,
            ..shape
        };
        Self { shape, ..*self }
    }
}
