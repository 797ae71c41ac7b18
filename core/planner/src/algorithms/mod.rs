//! The algorithms. Each describes one window of the buffer for two or more ranks; its traffic,
//! memory, lanes and chunk size follow from that description.

mod binomial;
mod butterfly;
mod halving_doubling;
mod hierarchical;
mod one_shot;
mod ring;
mod tree;
mod two_shot;

use crate::call::Call;
use crate::window::{ROLES, Window};
use crate::{Operation, Topology};

/// Every algorithm. Of two that are equally fast, the earlier is chosen.
pub(crate) const ALGORITHMS: &[&dyn Algorithm] = &[
    &two_shot::TwoShot,
    &one_shot::OneShot,
    &ring::Ring,
    &halving_doubling::HalvingDoubling,
    &tree::Tree,
    &hierarchical::Hierarchical,
    &butterfly::Butterfly,
];

// The last link class belongs to messages.
const _: () = assert!(ALGORITHMS.len() * ROLES * ROLES <= u8::MAX as usize);

/// The most ranks for an algorithm that links every pair.
pub(crate) const MOST_DIRECT_RANKS: u32 = 64;

/// The names that `NCCL_ALGO` takes, besides NCCL's own.
pub fn algorithm_names() -> Vec<&'static str> {
    ALGORITHMS
        .iter()
        .map(|algorithm| algorithm.name())
        .collect()
}

pub(crate) trait Algorithm {
    fn name(&self) -> &'static str;

    /// Whether it has a form of this collective. It must have one of all-reduce.
    fn serves(&self, _: Operation) -> bool {
        true
    }

    /// Whether every rank has links to every other.
    fn is_direct(&self) -> bool {
        false
    }

    /// Whether it is meant for small messages, and so gets small slots.
    fn is_for_latency(&self) -> bool {
        false
    }

    fn sums(&self, topology: &Topology) -> Sums;

    /// How many copies it takes until the load on the ranks repeats.
    fn period(&self, _: &Topology) -> u32 {
        1
    }

    /// The most units in a window such that no step has more than `chunk`.
    fn window(&self, _: &Call, chunk: u64) -> u64 {
        chunk
    }

    fn path(&self, call: &Call) -> Path;

    /// Writes the steps of `window.rank`.
    fn describe(&self, window: &mut Window);
}

/// The order in which an algorithm combines inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sums {
    /// One rank gets all inputs and combines them by the fixed tree.
    AtOnce,
    /// Partial results travel, and follow the fixed tree.
    FixedTree,
    /// Partial results travel, in an order that depends on the call or the topology.
    AnyOrder,
}

/// The longest chain of chunks in a window, of which each waits for the one before.
pub(crate) struct Path {
    /// Its length.
    pub hops: u32,
    /// How many of the hops may go from one island to another.
    pub crossings: u32,
    /// The sizes of its chunks together, in windows.
    pub volume: f64,
    /// How many windows of one copy can be on the way at once.
    pub in_flight: u32,
}

/// How many of `size` ranks are in the subtree of the fixed tree that has `rank`, at `level`.
fn subtree(rank: u32, level: u32, size: u32) -> u32 {
    (size - (rank >> level << level)).min(1 << level)
}

/// The depth of a binary tree with `leaves`.
fn levels(leaves: u32) -> u32 {
    leaves.next_power_of_two().ilog2()
}
