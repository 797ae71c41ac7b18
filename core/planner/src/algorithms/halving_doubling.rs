//! Recursive halving and doubling, for any number of ranks.
//!
//! The ranks form blocks whose sizes are the binary digits of their number, largest first. Each
//! block halves, with neighbours first, and adds in the result of the smaller blocks. That is the
//! fixed tree.

use std::ops::Range;

use super::binomial;
use crate::algorithm::{Algorithm, Order, Path, levels};
use crate::instance::Instance;
use crate::window::{Argument, Role, Span, Window};
use crate::{Cluster, Operation, Rank};

pub struct HalvingDoubling;

impl Algorithm for HalvingDoubling {
    fn name(&self) -> &'static str {
        "halving-doubling"
    }

    fn serves(&self, operation: Operation) -> bool {
        operation != Operation::AllGather
    }

    fn order(&self, _: &Cluster) -> Order {
        Order::FixedTree
    }

    fn window(&self, instance: &Instance, chunk: u64) -> u64 {
        match instance.shape.operation {
            Operation::AllReduce(_) => 2 * chunk,
            _ => chunk,
        }
    }

    fn path(&self, instance: &Instance) -> Path {
        let size = instance.cluster.size();
        match instance.shape.operation {
            Operation::AllReduce(_) => path(size),
            Operation::ReduceScatter(_) => Path::chain(2 * size, 1),
            _ => Path::chain(levels(size), 2 * levels(size)),
        }
    }

    fn describe(&self, w: &mut Window) {
        let input = w.input();
        let size = w.cluster.size();
        match w.operation {
            Operation::AllReduce(_) => {
                let ranks = |members: Range<u32>| members.end - members.start;
                all_reduce(w, Role(0), size, w.rank.0, Rank, ranks, input);
            }
            Operation::Reduce(_, root) => binomial::reduce(w, [(root, input)].into_iter()),
            Operation::ReduceScatter(_) => {
                binomial::reduce(w, w.cluster.ranks().map(|root| (root, input.block(root))));
            }
            Operation::Broadcast(root) => binomial::broadcast(w, root),
            Operation::AllGather | Operation::Send(_) | Operation::Receive(_) => {}
        }
    }
}

/// The path of [`all_reduce`] among `size` members.
pub(super) fn path(size: u32) -> Path {
    let volume = match size.is_power_of_two() {
        true => 2.0 - 2.0 / f64::from(size),
        false => 2.0,
    };
    Path {
        volume,
        ..Path::chain(2 * levels(size), 1)
    }
}

/// Reduces `source` into the output of `size` members, of which this rank is number `me`. `ranks`
/// says how many ranks' inputs the sources of some members hold. It uses the stages from 1 to below
/// [`LAST_STAGE`].
pub(super) fn all_reduce(
    w: &mut Window,
    role: Role,
    size: u32,
    me: u32,
    member: impl Fn(u32) -> Rank,
    ranks: impl Fn(Range<u32>) -> u32,
    mut source: Argument,
) {
    let all = w.all;
    let output = w.output();
    // This rank's block has 2^level members, and starts after the larger ones.
    let level = (size ^ me).ilog2();
    let first = me >> level << level;
    let width = 1 << level;
    let index = me - first;
    let mine = piece(all, index, level);
    let rest = size - first - width;
    let smaller = rest
        .checked_ilog2()
        .map(|level| member(first + width + index % (1 << level)));
    let larger_level = first.trailing_zeros();
    let larger = (first > 0).then(|| (index..1 << larger_level).step_by(width as usize));
    let larger = larger.into_iter().flatten().map(|index| {
        let peer = member(first - (1 << larger_level) + index);
        (peer, piece(all, index, larger_level))
    });
    let ends_by_halving = size.is_power_of_two();
    let stage = |part: u32, place: u32| (part * 64) + 1 + 2 * place;
    // At level `k`: the half that this rank keeps, and the half that its partner does.
    let halves = |k: u32| [index, index ^ (1 << k)].map(|index| piece(all, index, k + 1));

    if size == 1 {
        return w.finish(1, all, &[source], &[output]);
    }
    let kept = if level == 0 || size == 2 {
        output
    } else {
        w.scratch(piece(all, index, 1))
    };
    for k in 0..level {
        let link = w.partial(member(me ^ (1 << k)), role);
        let [own, other] = halves(k);
        w.step(stage(0, k), other, &[source], &[link]);
        let group = |member: u32| ranks(member >> k << k..((member >> k) + 1) << k);
        let mut pair = [
            source.holding(group(me)),
            link.holding(group(me ^ (1 << k))),
        ];
        if index >> k & 1 == 1 {
            pair.reverse();
        }
        if ends_by_halving && k + 1 == level {
            w.finish(stage(0, k) + 1, mine, &pair, &[output]);
        } else {
            w.step(stage(0, k) + 1, own, &pair, &[kept]);
        }
        source = kept;
    }

    // The blocks hand their sums up to the largest, and the result comes back down.
    if let Some(peer) = smaller {
        let pair = [
            source.holding(ranks(first..first + width)),
            w.partial(peer, role).holding(ranks(first + width..size)),
        ];
        match first {
            0 => w.finish(stage(1, level), mine, &pair, &[output]),
            _ => w.step(stage(1, level), mine, &pair, &[kept]),
        }
    }
    for (peer, span) in larger.clone() {
        let link = w.partial(peer, role);
        w.step(stage(1, level) + 1, span, &[source], &[link]);
    }
    let down = stage(2, 31 - level);
    for (peer, span) in larger {
        w.step(down, span, &[w.result(peer, role)], &[output]);
    }
    if let Some(peer) = smaller {
        w.step(down + 1, mine, &[output], &[w.result(peer, role)]);
    }

    for k in (0..level).rev() {
        let link = w.result(member(me ^ (1 << k)), role);
        let [own, other] = halves(k);
        w.step(stage(3, 31 - k), own, &[output], &[link]);
        w.step(stage(3, 31 - k) + 1, other, &[link], &[output]);
    }
}

/// Follows every stage of [`all_reduce`].
pub(super) const LAST_STAGE: u32 = 4 * 64 + 1;

/// What member `index` of a block holds after `halvings`.
fn piece(all: Span, index: u32, halvings: u32) -> Span {
    (0..halvings).fold(all, |span, k| span.part((index >> k & 1).into(), 2))
}
