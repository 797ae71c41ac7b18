//! Double binary tree. Even copies use one tree and odd copies another, whose inner nodes are the
//! leaves of the first, so that two copies together load all ranks alike.

use super::{Algorithm, Path, Sums, levels};
use crate::call::Call;
use crate::window::{Role, Spot, Window};
use crate::{Operation, Rank, Topology};

const UP: Role = Role(0);
const DOWN: Role = Role(1);

/// More than any distance in a tree.
const FAR: u32 = 64;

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

    fn sums(&self, topology: &Topology) -> Sums {
        if topology.size() == 2 {
            Sums::FixedTree
        } else {
            Sums::AnyOrder
        }
    }

    fn period(&self, _: &Topology) -> u32 {
        2
    }

    fn path(&self, call: &Call) -> Path {
        let size = call.topology.size();
        let hops = match call.shape.operation {
            Operation::AllReduce(_) => 2 * levels(size),
            _ => (2 * levels(size) - 1).min(size - 1),
        };
        Path {
            hops,
            crossings: hops.min(2 * levels(call.topology.islands.count()) + 2),
            volume: hops.into(),
            in_flight: 2 * hops,
        }
    }

    fn describe(&self, w: &mut Window) {
        let node = Node::of(w);
        let (input, output) = (w.input(), w.output());
        let from_below = node
            .children
            .iter()
            .map(|&(child, ranks)| w.partial(child, UP).holding(ranks));
        let sources: Vec<Spot> = [input].into_iter().chain(from_below).collect();
        let to_below = node
            .children
            .iter()
            .map(|&(child, _)| w.result(child, DOWN));
        let destinations: Vec<Spot> = [output].into_iter().chain(to_below).collect();
        let (rises, falls) = match w.operation {
            Operation::AllReduce(_) => (true, true),
            Operation::Reduce(..) => (true, false),
            _ => (false, true),
        };
        match node.parent {
            None if rises && falls => w.finish(FAR, w.all, &sources, &destinations),
            None if rises => w.finish(FAR, w.all, &sources, &[output]),
            None => w.step(FAR, w.all, &[input], &destinations),
            Some(parent) => {
                if rises {
                    w.step(FAR - node.depth, w.all, &sources, &[w.partial(parent, UP)]);
                }
                if falls {
                    // The root turns the data round within its first lane.
                    let link = w.result(parent, if node.depth == 1 { UP } else { DOWN });
                    w.enter(DOWN);
                    w.step(node.depth, w.all, &[link], &destinations);
                }
            }
        }
    }
}

/// A rank's place in one copy's tree, hung from the call's root. Every root uses the same edges.
struct Node {
    parent: Option<Rank>,
    /// Each with the number of ranks in its subtree.
    children: Vec<(Rank, u32)>,
    depth: u32,
}

impl Node {
    fn of(w: &Window) -> Self {
        let (islands, size, turn) = (&w.topology.islands, w.topology.size(), w.copy / 2);
        // Odd nodes are leaves, so the second tree is the first moved along by one.
        let shift = w.copy % 2;
        let node = |rank| (islands.position(rank, turn) + size - shift) % size;
        let rank = |node: u32| islands.at((node + shift) % size, turn);
        let ancestry = |node| std::iter::successors(Some(node), move |&node| above(node, size));

        let me = node(w.rank);
        let mine: Vec<u32> = ancestry(me).collect();
        let roots: Vec<u32> = ancestry(w.operation.root().map_or(0, node)).collect();
        let common = mine.iter().filter(|node| roots.contains(node)).count();
        let parent = match roots.iter().position(|&node| node == me) {
            Some(place) => place.checked_sub(1).map(|place| roots[place]),
            None => above(me, size),
        };
        let steps = (0..levels(size)).map(|k| 1 << k);
        let near = steps
            .flat_map(|step| [me.checked_sub(step), Some(me + step)])
            .flatten();
        let below = near.filter(|&node| node < size && above(node, size) == Some(me));
        let below = below.map(|node| (node, subtree(node, size)));
        let neighbours = below.chain(above(me, size).map(|node| (node, size - subtree(me, size))));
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
