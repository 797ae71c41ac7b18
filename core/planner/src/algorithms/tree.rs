//! Double binary tree. Even channels use one tree and odd channels another, whose inner nodes are
//! the leaves of the first, so that two channels together load all ranks alike.
//!
//! On an irregular network there is one spanning tree instead, which follows the cables and enters
//! each site once.
//!
//! A reduce-scatter goes up a binary tree as an all-reduce does, and each block comes down only one
//! branch. An all-gather is its mirror image. Windows follow each other without a pause, which
//! makes these the fastest on long calls among many hosts.

use std::ops::Range;

use crate::algorithm::{Algorithm, Path, levels};
use crate::cluster::FEW_RANKS;
use crate::instance::Instance;
use crate::window::{Role, Window};
use crate::{Cluster, Operation, Rank};

// These two are each other's mirror images, so that all collectives share the links of the tree.
const UP: Role = Role(1);
const DOWN: Role = Role(2);
/// Takes a rank's own block, so that no other block waits for that.
const HOME: Role = Role(3);

/// More than any distance in a tree.
const MOST_DEPTH: u32 = 128;

pub struct Tree;

impl Algorithm for Tree {
    fn name(&self) -> &'static str {
        "tree"
    }

    fn prunes(&self, operation: Operation) -> bool {
        has_blocks(operation)
    }

    fn joins_blocks(&self, _: &Instance) -> bool {
        true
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
        let operation = instance.shape.operation;
        if !spanning_tree(cluster, operation).is_empty() {
            let depths = (cluster.ranks()).map(|rank| Node::of(cluster, rank, 0, operation).depth);
            let hops = depths.fold(1, u32::max) << u32::from(operation.root().is_none());
            return Path::chain(hops, 2 * hops);
        }
        let hops = match operation.root() {
            None => 2 * levels(size),
            Some(_) => (2 * levels(size) - 1).min(size - 1),
        };
        Path {
            crossings: hops.min(2 * levels(instance.cluster.islands.count()) + 2),
            ..Path::chain(hops, 2 * hops)
        }
    }

    fn describe(&self, w: &mut Window) {
        let node = Node::of(w.cluster, w.rank, w.channel, w.operation);
        w.enter(UP);
        if has_blocks(w.operation) {
            return w.mirror_for_all_gather(HOME, |w| reduce_scatter(w, &node));
        }
        let input = w.input();
        let output = w.output();
        let mut sources = vec![input];
        let mut destinations = vec![output];
        for (child, _, ranks) in node.children {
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

/// Block `b` comes down to node `b`, so that those of a subtree are consecutive and one step can
/// carry them. That node hands it to rank `b`, which is near unless the ranks are strewn over the
/// islands.
fn reduce_scatter(w: &mut Window, node: &Node) {
    let size = w.cluster.size();
    let mut sources = vec![w.input()];
    let mut parts = Vec::new();
    for &(child, number, ranks) in &node.children {
        sources.push(w.partial(child, UP).holding(ranks));
        parts.push((w.blocks(nodes_from(number, size)), w.result(child, DOWN)));
    }
    let output = w.own_output();
    let onward = match Rank(node.number) {
        owner if owner == w.rank => output,
        owner => w.result(owner, HOME),
    };
    parts.push((w.blocks(node.number..node.number + 1), onward));
    parts.retain(|(span, _)| span.count > 0);

    if let Some(parent) = node.parent {
        // The root turns the data round within its second lane.
        let link = w.partial(parent, if node.depth == 1 { DOWN } else { UP });
        w.step(MOST_DEPTH - node.depth, w.all, &sources, &[link]);
    }
    w.enter(DOWN);
    let arrive = |w: &mut Window, to| match node.parent {
        None => w.finish(0, w.all, &sources, &[to]),
        Some(parent) => {
            let span = w.blocks(nodes_from(node.number, size));
            w.step(node.depth, span, &[w.result(parent, DOWN)], &[to]);
        }
    };
    match parts[..] {
        [] => {}
        [(_, to)] => arrive(w, to),
        _ => {
            let results = w.results();
            arrive(w, results);
            for (span, to) in parts {
                w.step(node.depth, span, &[results], &[to]);
            }
        }
    }
    if node.holder != w.rank {
        let block = w.blocks(w.rank.0..w.rank.0 + 1);
        w.enter(HOME);
        w.step(0, block, &[w.result(node.holder, DOWN)], &[output]);
    }
}

fn has_blocks(operation: Operation) -> bool {
    matches!(
        operation,
        Operation::AllGather | Operation::ReduceScatter(_)
    )
}

/// The parents in the spanning tree that a call takes. It is empty if the call takes binary trees.
fn spanning_tree(cluster: &Cluster, operation: Operation) -> &[u32] {
    match has_blocks(operation) {
        true => &[],
        false => &cluster.islands.parents,
    }
}

/// A rank's place in one channel's tree, hung from the call's root. Every root uses the same edges.
struct Node {
    number: u32,
    parent: Option<Rank>,
    /// Each with its number, and how many ranks its subtree has.
    children: Vec<(Rank, u32, u32)>,
    depth: u32,
    /// The rank whose node has the number of this rank.
    holder: Rank,
}

impl Node {
    fn of(cluster: &Cluster, own: Rank, channel: u32, operation: Operation) -> Self {
        let islands = &cluster.islands;
        let size = cluster.size();
        let parents = spanning_tree(cluster, operation);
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
            true => nodes_from(top, size).len() as u32,
            false => (0..size).filter(|&n| ancestry(n).any(|n| n == top)).count() as u32,
        };

        let me = node(own);
        let mine: Vec<u32> = ancestry(me).collect();
        let roots: Vec<u32> = ancestry(operation.root().map_or(0, node)).collect();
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
            number: me,
            holder: rank(own.0),
            parent: parent.map(rank),
            children: neighbours
                .filter(|&(node, _)| Some(node) != parent)
                .map(|(node, ranks)| (rank(node), node, ranks))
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

/// The subtree of a node other than 0, in that tree.
fn nodes_from(node: u32, size: u32) -> Range<u32> {
    let bit = 1 << node.trailing_zeros();
    node + 1 - bit..size.min(node + bit)
}
