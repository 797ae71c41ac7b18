//! The data that algorithms and costs are computed from.

use std::fmt::Debug;
use std::sync::Arc;

use crate::{DataType, Islands, Member, Plan, Rank};

/// The weight of a call's first channel.
pub(crate) const FULL_WEIGHT: u64 = 1024;

/// The choices for up to so many ranks were fitted to real hardware. Among them the model takes every
/// hop for the slowest, and an algorithm that joins blocks serves a call only if no other may.
pub const FEW_RANKS: u32 = 8;

/// Gives the seconds that a call takes, from the plan of each rank, with the same bits on all ranks.
pub type Simulator = fn(&Cluster, DataType, &dyn Fn(Rank) -> Plan) -> f64;

/// The ranks of a communicator, what joins them, and the settings that shape its plans.
///
/// A method that takes a [`Rank`] panics if there is no such rank.
#[derive(Debug)]
pub struct Cluster {
    members: Vec<Member>,
    placements: Vec<Placement>,
    constraints: Constraints,
    pub(crate) routes: Arc<dyn Routes>,
    /// How the ranks are grouped.
    pub islands: Islands,
    /// The networks that channels take in turn, each with its speed.
    pub rails: Vec<(usize, u64)>,
    /// Whether two hosts may have several paths, which channels then share.
    pub has_several_networks: bool,
    /// What corrects the cost model for short calls, if the network is irregular.
    pub simulator: Option<Simulator>,
    /// Each rank's share of a window, in an algorithm that gives every rank a shard.
    pub(crate) shard_weights: Vec<u64>,
}

/// What joins each pair of different ranks of a cluster. There are too many pairs for a table.
pub trait Routes: Debug + Send + Sync {
    /// The places of their ports in the lists of `a` and of `b`.
    fn ports(&self, cluster: &Cluster, a: Rank, b: Rank) -> (usize, usize);

    /// What a channel of a collective crosses, if more is known of that than its ports.
    fn wires(&self, cluster: &Cluster, from: Rank, to: Rank, channel: u16) -> Option<WirePath>;
}

/// The way from one host to another.
#[derive(Debug)]
pub struct WirePath {
    /// The number and the speed of each direction of a wire that it takes. The last bit of a number
    /// is the direction.
    pub wires: Vec<(usize, u64)>,
    /// Nanoseconds that a small message takes.
    pub latency_ns: u64,
}

/// What the settings fix of every plan.
#[derive(Clone, Copy, Debug)]
pub struct Constraints {
    /// Reduce by one fixed tree over rank numbers.
    pub reproducible: bool,
    /// The algorithms for broadcast, reduce, all-gather, reduce-scatter and all-reduce.
    pub algorithms: [AlgorithmList; 5],
    /// The number of channels, instead of the cost model's choice.
    pub lanes: Option<u32>,
    /// The most bytes in a chunk, instead of the cost model's choice.
    pub chunk_bytes: Option<u64>,
}

/// Some of the algorithms.
#[derive(Clone, Copy, Debug)]
pub struct AlgorithmList {
    /// One bit for each of [`algorithm_names`](crate::algorithm_names).
    pub algorithms: u32,
    /// Whether it holds even for an operation that none of its algorithms suits.
    pub strict: bool,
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
    /// Whether its host has several ports, which its messages get enough lanes to use.
    pub is_multihomed: bool,
    /// What runs its plans.
    pub executor: Executor,
    /// Whether it takes turns on its device with another process.
    pub takes_turns: bool,
}

impl Cluster {
    /// The caller fills in the public fields, which depend on the routes.
    pub fn new(
        members: Vec<Member>,
        placements: Vec<Placement>,
        constraints: Constraints,
        routes: Arc<dyn Routes>,
    ) -> Self {
        Self {
            members,
            placements,
            constraints,
            routes,
            islands: Islands::default(),
            rails: Vec::new(),
            has_several_networks: false,
            simulator: None,
            shard_weights: Vec::new(),
        }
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

    /// What the settings fix of its plans.
    pub fn constraints(&self) -> &Constraints {
        &self.constraints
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
