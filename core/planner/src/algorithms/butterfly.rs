//! Butterfly, or recursive doubling: at each level of the fixed tree, the two halves of a group
//! swap all that they have. It has the fewest hops of any algorithm that does not link every pair.
//! A reduce-scatter does the same, and each rank keeps its block.

use crate::algorithm::{Algorithm, Order, Path, levels, subtree};
use crate::instance::Instance;
use crate::window::{Argument, Role, Window};
use crate::{Cluster, Operation, Rank};

const ONLY: Role = Role(0);

pub struct Butterfly;

impl Algorithm for Butterfly {
    fn name(&self) -> &'static str {
        "butterfly"
    }

    fn serves(&self, operation: Operation) -> bool {
        matches!(
            operation,
            Operation::AllReduce(_) | Operation::ReduceScatter(_)
        )
    }

    fn joins_blocks(&self, _: &Instance) -> bool {
        true
    }

    fn is_for_latency(&self) -> bool {
        true
    }

    fn order(&self, _: &Cluster) -> Order {
        Order::FixedTree
    }

    fn path(&self, instance: &Instance, _: u64) -> Path {
        Path::chain(levels(instance.cluster.size()), 1).over_ranks(instance.cluster)
    }

    fn describe(&self, w: &mut Window) {
        let swaps = (0..levels(w.cluster.size())).filter_map(|level| Swap::at(w, level));
        let swaps: Vec<Swap> = swaps.collect();
        let all = w.all;
        let mut own = w.input();
        let kept = (swaps.len() > 1 || w.instance.scaled).then(|| w.scratch(all));
        let keep_and_send = |swap: &Swap| Vec::from_iter(kept.into_iter().chain(swap.to.clone()));
        match kept.filter(|_| w.instance.scaled) {
            // A rank must use its scaled input as rounded as the others get it.
            Some(kept) => {
                w.step(0, all, &[own], &keep_and_send(&swaps[0]));
                own = kept;
            }
            None => w.step(0, all, &[own], &swaps[0].to),
        }
        for (index, swap) in swaps.iter().enumerate() {
            own = own.holding(subtree(w.rank.0, swap.level, w.cluster.size()));
            let pair = match swap.is_left {
                true => [own, swap.from],
                false => [swap.from, own],
            };
            match swaps.get(index + 1).zip(kept) {
                Some((next, kept)) => {
                    w.step(swap.level + 1, all, &pair, &keep_and_send(next));
                    own = kept;
                }
                None if w.instance.joins_blocks() => {
                    // A step takes whole chunks, and only a part of this one is wanted.
                    let sums = w.results();
                    let block = w.blocks(w.rank.0..w.rank.0 + 1);
                    w.finish(swap.level + 1, all, &pair, &[sums]);
                    w.step(swap.level + 1, block, &[sums], &[w.own_output()]);
                }
                None => w.finish(swap.level + 1, all, &pair, &[w.output()]),
            }
        }
    }
}

/// A rank's part in one level.
struct Swap {
    level: u32,
    is_left: bool,
    from: Argument,
    to: Vec<Argument>,
}

impl Swap {
    /// The right half of a group may be short, and then serves the left in turn, or be empty.
    fn at(w: &Window, level: u32) -> Option<Self> {
        let rank = w.rank.0;
        let width = 1 << level;
        let left = rank / width / 2 * 2 * width;
        let right = left + width;
        let index = rank % width;
        let in_right = w.cluster.size().saturating_sub(right).min(width);
        let link = |rank| w.partial(Rank(rank), ONLY);
        let (from, to) = if rank >= right {
            let served = (left + index..right).step_by(in_right as usize);
            (left + index, served.map(link).collect())
        } else {
            let twin = (index < in_right).then(|| link(right + index));
            (right + index.checked_rem(in_right)?, Vec::from_iter(twin))
        };
        Some(Self {
            level,
            is_left: rank < right,
            from: link(from).holding(subtree(from, level, w.cluster.size())),
            to,
        })
    }
}
