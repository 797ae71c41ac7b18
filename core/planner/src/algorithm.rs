//! What an algorithm must provide. It describes one window of the buffer, and its traffic, memory,
//! channels and chunk size follow from that description.

use crate::cluster::FEW_RANKS;
use crate::instance::Instance;
use crate::window::Window;
use crate::{Cluster, Operation, Rank};

pub(crate) trait Algorithm {
    fn name(&self) -> &'static str;

    /// Whether it has a form of this collective. It must have one of all-reduce.
    fn serves(&self, _: Operation) -> bool {
        true
    }

    /// Whether its form of this collective is its all-reduce, without the chunks that no rank needs.
    /// That has the same path and links, but about half the busy lanes.
    fn prunes(&self, _: Operation) -> bool {
        false
    }

    /// Whether its all-gather and reduce-scatter cut the larger buffer as one, so that a step can
    /// span many blocks. Otherwise a window has the same part of every block.
    fn joins_blocks(&self, _: &Instance) -> bool {
        false
    }

    /// Whether it has a second form of these two, which is [`Instance::quarters`].
    fn can_quarter(&self) -> bool {
        false
    }

    /// Whether a window has a stage for each hop, and they all cost the same.
    fn is_chain(&self, _: Operation) -> bool {
        false
    }

    /// Whether every rank has links to every other.
    fn is_direct(&self) -> bool {
        false
    }

    /// Whether it is meant for small messages, and so gets small slots.
    fn is_for_latency(&self) -> bool {
        false
    }

    /// Whether a rank only sends its input and receives results, so that no window waits for it
    /// once its links are full.
    fn works_ahead(&self, _: &Cluster, _: Rank) -> bool {
        false
    }

    /// Two ranks have only one way to combine their inputs, which is the fixed tree.
    fn order(&self, cluster: &Cluster) -> Order {
        match cluster.size() {
            2 => Order::FixedTree,
            _ => Order::Any,
        }
    }

    /// How many channels it takes until the load on the ranks repeats.
    fn period(&self, _: &Cluster) -> u32 {
        1
    }

    /// The most units in a window such that no step has more than `chunk`.
    fn window(&self, _: &Instance, chunk: u64) -> u64 {
        chunk
    }

    /// The path in a call that is cut into so many windows, in all channels together.
    fn path(&self, instance: &Instance, windows: u64) -> Path;

    /// Writes the steps of `window.rank`.
    fn describe(&self, window: &mut Window);
}

/// The order in which an algorithm combines inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    /// One rank gets all inputs and combines them by the fixed tree.
    AtOnce,
    /// Partial results travel, and follow the fixed tree.
    FixedTree,
    /// Partial results travel, in an order that depends on the islands.
    ByIslands,
    /// Partial results travel, in an order that depends on the channels or the chunks too.
    Any,
}

/// The longest chain of chunks in a window, of which each waits for the one before.
#[derive(Clone, Copy)]
pub(crate) struct Path {
    /// Its length.
    pub hops: u32,
    /// The steps that it passes.
    pub steps: u32,
    /// How many of the hops may go from one island to another.
    pub crossings: u32,
    /// The sizes of its chunks together, in windows.
    pub volume: f64,
    /// How many windows of one channel can be on the way at once.
    pub in_flight: u32,
    /// What the ranks whose blocks are in a window move beyond the average rank, as a multiple.
    pub crowding: f64,
    /// The share of its steps that a window keeps, against one that has all blocks.
    pub density: f64,
}

impl Path {
    /// A chain in which every hop carries a whole window, and may leave its island.
    pub fn chain(hops: u32, in_flight: u32) -> Self {
        Self {
            hops,
            steps: hops + 1,
            crossings: hops,
            volume: hops.into(),
            in_flight,
            crowding: 0.0,
            density: 1.0,
        }
    }

    /// The same, if each hop is a level of a tree over the ranks, whose lowest stay in an island.
    pub fn over_ranks(self, cluster: &Cluster) -> Self {
        let all = levels(cluster.size());
        let crossings = match cluster.islands.aligned && cluster.size() > FEW_RANKS {
            true => (self.hops * levels(cluster.islands.count())).div_ceil(all),
            false => self.hops,
        };
        Self { crossings, ..self }
    }
}

/// Whether an algorithm has a form of a collective that is meant for calls of any length.
pub(crate) fn suits(algorithm: &dyn Algorithm, operation: Operation) -> bool {
    algorithm.serves(operation) && !algorithm.prunes(operation)
}

/// How many of `size` ranks are in the subtree of the fixed tree that has `rank`, at `level`.
pub(crate) fn subtree(rank: u32, level: u32, size: u32) -> u32 {
    (size - (rank >> level << level)).min(1 << level)
}

/// The depth of a binary tree with `leaves`.
pub(crate) fn levels(leaves: u32) -> u32 {
    leaves.next_power_of_two().ilog2()
}
