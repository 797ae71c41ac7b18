//! The data that algorithms and costs are computed from.

use std::collections::HashMap;
use std::hash::Hash;

use crate::graph::Wiring;
use crate::islands::Islands;
use crate::rules::Matches;
use crate::{DataType, DeviceModel, Graph, Member, Plan, Policy, Rank};

/// The weight of a call's first channel.
pub(crate) const FULL_WEIGHT: u64 = 1024;

/// The choices for up to so many ranks were fitted to real hardware. Among them the model takes every
/// hop for the slowest, and an algorithm that joins blocks serves a call only if no other may.
pub(crate) const FEW_RANKS: u32 = 8;

/// Gives the seconds that a call takes, from the plan of each rank, with the same bits on all ranks.
pub type Simulator = fn(&Cluster, DataType, &dyn Fn(Rank) -> Plan) -> f64;

/// The ranks of a communicator, what joins them, and the settings that shape its plans.
///
/// A method that takes a [`Rank`] panics if there is no such rank.
#[derive(Debug)]
pub struct Cluster {
    members: Vec<Member>,
    policy: Policy,
    placements: Vec<Placement>,
    pub(crate) wiring: Wiring,
    pub(crate) islands: Islands,
    /// The networks that channels take in turn, each with its speed.
    pub(crate) rails: Vec<(usize, u64)>,
    /// Each rank's share of a window, in an algorithm that gives every rank a shard.
    pub(crate) shard_weights: Vec<u64>,
    pub(crate) simulator: Option<Simulator>,
}

/// What runs a rank's plans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Executor {
    /// The calling thread runs all lanes, or shares them with helpers.
    Host,
    /// One kernel runs the lanes side by side.
    Fused,
    /// A stream runs all lanes in the order of [`stream_order`](crate::stream_order).
    Basic,
}

/// What a rank shares with others. Hosts, devices, ports and networks are each numbered from
/// zero, in order of first use.
#[derive(Debug)]
pub struct Placement {
    /// Its host.
    pub host: usize,
    /// How many ranks that host has.
    pub host_ranks: u32,
    /// Its device.
    pub device: usize,
    /// For each of its ports, the port itself.
    pub ports: Vec<usize>,
    /// For each of its ports, the transport and domain.
    pub networks: Vec<usize>,
    /// The rules that its host matches.
    pub(crate) rules: Matches,
    /// What runs its plans.
    pub executor: Executor,
    /// Whether it takes turns on its device with another process.
    pub takes_turns: bool,
}

impl Cluster {
    /// The caller fills in the islands, rails and shard weights, which depend on the routes.
    pub(crate) fn new(members: Vec<Member>, graph: Graph, policy: Policy) -> Self {
        let mut hosts = HashMap::new();
        Self {
            placements: placements(&members, &policy, &mut hosts),
            wiring: Wiring::new(graph, &hosts),
            rails: Vec::new(),
            islands: Islands::default(),
            shard_weights: Vec::new(),
            simulator: None,
            members,
            policy,
        }
    }

    /// Some of its ranks on a graph, as a cluster of their own.
    pub(crate) fn part(&self, ranks: impl Iterator<Item = Rank>, graph: Graph) -> Self {
        let members = ranks.map(|rank| self.member(rank).clone()).collect();
        let mut part = Self::new(members, graph, self.policy.clone());
        part.simulator = self.simulator;
        part
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// Every rank, in order.
    pub fn ranks(&self) -> impl Iterator<Item = Rank> + Clone + use<> {
        (0..self.size()).map(Rank)
    }

    /// What `rank` told the others.
    pub fn member(&self, rank: Rank) -> &Member {
        &self.members[rank.index()]
    }

    /// The settings that shape plans.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// What joins the hosts.
    pub fn graph(&self) -> &Graph {
        &self.wiring.graph
    }

    /// A channel's share of a call, in 1,024ths of the first one's.
    pub(crate) fn channel_weight(&self, channel: u32) -> u64 {
        match &self.rails[..] {
            [] => FULL_WEIGHT,
            rails => (rails[channel as usize % rails.len()].1 * FULL_WEIGHT).div_ceil(rails[0].1),
        }
    }

    /// The sum of the weights of the first so many channels.
    pub(crate) fn channel_weights(&self, channels: u32) -> u64 {
        (0..channels).map(|each| self.channel_weight(each)).sum()
    }

    /// What runs the plans of `rank`.
    pub fn executor(&self, rank: Rank) -> Executor {
        self.placement(rank).executor
    }

    /// The ranks of each host, by its number.
    pub fn hosts(&self) -> Vec<Vec<Rank>> {
        let host = |&rank: &Rank| self.placement(rank).host;
        let mut ranks = Vec::from_iter(self.ranks());
        ranks.sort_by_key(host);
        Vec::from_iter(ranks.chunk_by(|a, b| host(a) == host(b)).map(Vec::from))
    }

    /// The host, device and ports of `rank`, as numbers.
    pub fn placement(&self, rank: Rank) -> &Placement {
        &self.placements[rank.index()]
    }
}

fn placements<'a>(
    members: &'a [Member],
    policy: &Policy,
    hosts: &mut HashMap<&'a String, usize>,
) -> Vec<Placement> {
    let mut devices = HashMap::new();
    let mut ports = HashMap::new();
    let mut networks = HashMap::new();
    let mut on_device = vec![0; members.len()];
    let mut on_host = vec![0; members.len()];
    let mut rules = HashMap::new();
    let mut in_process = HashMap::new();
    let mut placements = Vec::with_capacity(members.len());
    for member in members {
        let host = number(hosts, &member.host);
        let DeviceModel { plugin, id, .. } = &member.device;
        let device = number(&mut devices, (host, plugin, id));
        on_host[host] += 1;
        on_device[device] += 1;
        *in_process.entry((device, member.process)).or_insert(0) += 1;
        let own = member.ports.iter();
        placements.push(Placement {
            host,
            host_ranks: 0,
            device,
            ports: (own.clone())
                .map(|port| number(&mut ports, (host, &port.transport, &port.name)))
                .collect(),
            networks: own
                .map(|port| number(&mut networks, (&port.transport, &port.domain)))
                .collect(),
            rules: *(rules.entry(host)).or_insert_with(|| Matches::of(&member.host, &policy.rules)),
            executor: Executor::Host,
            takes_turns: false,
        });
    }
    for (placement, member) in placements.iter_mut().zip(members) {
        placement.host_ranks = on_host[placement.host];
        if member.device.is_host {
            continue;
        }
        let threads = in_process[&(placement.device, member.process)];
        placement.takes_turns = member.device.time_sliced && on_device[placement.device] > threads;
        // Streams of one process can share a hardware queue, where one's wait holds up the other.
        placement.executor = match member.device.fused && (!placement.takes_turns || threads > 1) {
            true => Executor::Fused,
            false => Executor::Basic,
        };
    }
    placements
}

fn number<K: Hash + Eq>(known: &mut HashMap<K, usize>, key: K) -> usize {
    let next = known.len();
    *known.entry(key).or_insert(next)
}
