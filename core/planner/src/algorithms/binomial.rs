//! Halving and doubling towards one root: the fixed tree, laid over the ranks so that the root
//! holds its top. These are the rooted forms of `halving-doubling`.

use crate::algorithm::{Path, levels, subtree};
use crate::window::{Argument, Role, Window};
use crate::{Cluster, Rank};

const ONLY: Role = Role(0);

/// The path between `root` and the farthest rank.
pub(super) fn path(cluster: &Cluster, root: Rank) -> Path {
    // The largest whole subtree is the deepest, and a root outside it is one hop further.
    let depth = |root: u32, size: u32| size.ilog2() + (root >> size.ilog2());
    let islands = &cluster.islands;
    let mut path = Path::chain(depth(root.0, cluster.size()), 2 * levels(cluster.size()));
    path.steps = levels(cluster.size()) + 1;
    if islands.aligned {
        path.crossings = depth(islands.island_of(root), islands.count());
    }
    path
}

/// For each root in turn, reduces that input of every rank into the root's output.
pub(super) fn reduce(w: &mut Window, roots: impl Iterator<Item = (Rank, Argument)>) {
    let stages = levels(w.cluster.size()) + 1;
    let mut kept = None;
    for (turn, (root, mut source)) in (0..w.instance.stage_limit.div_ceil(stages)).zip(roots) {
        let (children, parent) = family(w, root);
        let last = parent.map_or(w.output(), |(_, parent)| w.partial(parent, ONLY));
        if children.is_empty() {
            w.step(turn * stages, w.all, &[source], &[last]);
        }
        for (index, &(level, child)) in children.iter().enumerate() {
            let stage = turn * stages + level + 1;
            let link = w.partial(child, ONLY);
            let ranks = |rank: Rank| subtree(rank.0, level, w.cluster.size());
            let mut pair = [source.holding(ranks(w.rank)), link.holding(ranks(child))];
            if child < w.rank {
                pair.reverse();
            }
            if index + 1 < children.len() {
                source = *kept.get_or_insert_with(|| w.scratch(w.all));
                w.step(stage, w.all, &pair, &[source]);
            } else if parent.is_some() {
                w.step(stage, w.all, &pair, &[last]);
            } else {
                w.finish(stage, w.all, &pair, &[last]);
            }
        }
    }
}

pub(super) fn broadcast(w: &mut Window, root: Rank) {
    let (children, parent) = family(w, root);
    let (stage, source) = match parent {
        Some((level, parent)) => (levels(w.cluster.size()) - level, w.result(parent, ONLY)),
        None => (0, w.input()),
    };
    let links = children
        .iter()
        .rev()
        .map(|&(_, child)| w.result(child, ONLY));
    let destinations: Vec<Argument> = [w.output()].into_iter().chain(links).collect();
    w.step(stage, w.all, &[source], &destinations);
}

/// A neighbour in the tree, and the level at which it is met.
type Relative = (u32, Rank);

/// This rank's children, nearest first, and its parent.
fn family(w: &Window, root: Rank) -> (Vec<Relative>, Option<Relative>) {
    let me = w.rank.0;
    let size = w.cluster.size();
    // A subtree's sum is held by the rank that is placed in it most like the root.
    let holder = |first: u32, level: u32| {
        let bits = (0..level).rev().map(|k| root.0 & (1 << k));
        bits.fold(
            first,
            |rank, bit| if rank + bit < size { rank + bit } else { rank },
        )
    };
    let mut children = Vec::new();
    for level in 0..levels(size) {
        let sibling = ((me >> level) ^ 1) << level;
        if sibling >= size {
            continue;
        }
        let other = (level, Rank(holder(sibling, level)));
        if holder(sibling & !(1 << level), level + 1) != me {
            return (children, Some(other));
        }
        children.push(other);
    }
    (children, None)
}
