//! Double binary tree. Even channels use one tree and odd channels another, whose inner nodes are
//! the leaves of the first, so that two channels together load all ranks alike.
//!
//! On an irregular network there is one spanning tree instead, which follows the cables and enters
//! each site once.

use crate::algorithm::{Algorithm, Path, levels};
use crate::cluster::FEW_RANKS;
use crate::instance::Instance;
use crate::window::{Role, Window};
use crate::{Cluster, Operation, Rank};

const UP: Role = Role(0);
const DOWN: Role = Role(1);

/// More than any distance in a tree.
const MOST_DEPTH: u32 = 128;

pub struct Tree;

impl Algorithm for Tree {
    fn name(&self) -> &'static str {
        "tree"
    }

    fn serves(&self, operation: Operation) -> bool {
        !matches!(
            operation,
            Operation::AllGather | Operation::ReduceScatter(_)
        )
    }

    fn period(&self, cluster: &Cluster) -> u32 {
        // Each further pair of channels rotates the islands.
        match cluster.size() {
            ..=FEW_RANKS => 2,
            size => 2 * (size - cluster.islands.count() + 1),
        }
    }

    fn path(&self, instance: &Instance, _: u64) -> Path {
        let cluster = instance.cluster;
        let size = cluster.size();
        if !cluster.islands.parents.is_empty() {
            let root = instance.shape.operation.root();
            let depths = cluster
                .ranks()
                .map(|rank| Node::of(cluster, rank, 0, root).depth);
            let hops = depths.fold(1, u32::max) << u32::from(root.is_none());
            return Path::chain(hops, 2 * hops);
        }
        let hops = match instance.shape.operation {
            Operation::AllReduce(_) => 2 * levels(size),
            _ => (2 * levels(size) - 1).min(size - 1),
        };
        Path {
            crossings: hops.min(2 * levels(instance.cluster.islands.count()) + 2),
            ..Path::chain(hops, 2 * hops)
        }
    }

    fn describe(&self, w: &mut Window) {
        let node = Node::of(w.cluster, w.rank, w.channel, w.operation.root());
        let input = w.input();
        let output = w.output();
        let mut sources = vec![input];
        let mut destinations = vec![output];
        for (child, ranks) in node.children {
            sources.push(w.partial(child, UP).holding(ranks));
            destinations.push(w.result(child, DOWN));
        }
        let (reduces, broadcasts) = match w.operation {
            Operation::AllReduce(_) => (true, true),
            Operation::Reduce(..) => (true, false),
            _ => (false, true),
        };
        match node.parent {
            None if reduces && broadcasts => w.finish(MOST_DEPTH, w.all, &sources, &destinations),
            None if reduces => w.finish(MOST_DEPTH, w.all, &sources, &[output]),
            None => w.step(MOST_DEPTH, w.all, &[input], &destinations),
            Some(parent) => {
                if reduces {
                    let link = w.partial(parent, UP);
                    w.step(MOST_DEPTH - node.depth, w.all, &sources, &[link]);
                }
                if broadcasts {
                    // The root turns the data round within its first lane.
                    let link = w.result(parent, if node.depth == 1 { UP } else { DOWN });
                    w.enter(DOWN);
                    w.step(node.depth, w.all, &[link], &destinations);
                }
            }
        }
    }
}

/// A rank's place in one channel's tree, hung from the call's root. Every root uses the same edges.
struct Node {
    parent: Option<Rank>,
    /// Each with the number of ranks in its subtree.
    children: Vec<(Rank, u32)>,
    depth: u32,
}

impl Node {
    fn of(cluster: &Cluster, own: Rank, channel: u32, root: Option<Rank>) -> Self {
        let islands = &cluster.islands;
        let size = cluster.size();
        let parents = &islands.parents;
        // Odd nodes are leaves, so the second tree is the first moved along by one.
        let (rotation, shift) = match parents.is_empty() {
            true => (channel / 2, channel % 2),
            false => (channel, 0),
        };
        let node = |rank| (islands.position(rank, rotation) + size - shift) % size;
        let rank = |node: u32| islands.at((node + shift) % size, rotation);
        let above = |node: u32| match parents.get(node as usize) {
            Some(&parent) => (node > 0).then_some(parent),
            None => above(node, size),
        };
        let ancestry = |node| std::iter::successors(Some(node), move |&node| above(node));
        let subtree = |top: u32| match parents.is_empty() {
            true => subtree(top, size),
            false => (0..size).filter(|&n| ancestry(n).any(|n| n == top)).count() as u32,
        };

        let me = node(own);
        let mine: Vec<u32> = ancestry(me).collect();
        let roots: Vec<u32> = ancestry(root.map_or(0, node)).collect();
        let common = mine.iter().filter(|node| roots.contains(node)).count();
        let parent = match roots.iter().position(|&node| node == me) {
            Some(place) => place.checked_sub(1).map(|place| roots[place]),
            None => above(me),
        };
        let steps = (0..levels(size)).map(|k| 1 << k);
        let near = steps
            .flat_map(|step| [me.checked_sub(step), Some(me + step)])
            .flatten();
        let near = near
            .filter(|_| parents.is_empty())
            .chain(0..parents.len() as u32);
        let below = near.filter(|&node| node < size && above(node) == Some(me));
        let below = below.map(|node| (node, subtree(node)));
        let neighbours = below.chain(above(me).map(|node| (node, size - subtree(me))));
        Self {
            parent: parent.map(rank),
            children: neighbours
                .filter(|&(node, _)| Some(node) != parent)
                .map(|(node, ranks)| (rank(node), ranks))
                .collect(),
            depth: (mine.len() + roots.len() - 2 * common) as u32,
        }
    }
}

/// The parent in the in-order tree on `0..size`, where a node's height is its number of trailing
/// zero bits. Node 0 is the root, with one child.
fn above(node: u32, size: u32) -> Option<u32> {
    let bit = 1u32.checked_shl(node.trailing_zeros())?;
    let parent = (node ^ bit) | (bit << 1);
    Some(if parent < size { parent } else { node ^ bit })
}

/// The size of the subtree of a node other than 0, in that tree.
fn subtree(node: u32, size: u32) -> u32 {
    let bit = 1 << node.trailing_zeros();
    bit - 1 + bit.min(size - node)
}
