//! Recursive halving and doubling, for any number of ranks.
//!
//! The ranks form cubes whose sizes are the binary digits of their number, largest first. Each
//! cube halves, with neighbours first, and adds in the result of the smaller cubes. That is the
//! fixed tree.
//!
//! A reduce-scatter doubles only towards the ranks that need each result, and an all-gather is its
//! mirror image. Both load all ranks alike at any size. Short calls are faster by `quartering`.

use super::team::Team;
use super::{binomial, quartering};
use crate::algorithm::{Algorithm, Order, Path, levels};
use crate::cluster::FEW_RANKS;
use crate::instance::Instance;
use crate::span::Span;
use crate::window::{Argument, Window};
use crate::{Cluster, Operation};

pub struct HalvingDoubling;

impl Algorithm for HalvingDoubling {
    fn name(&self) -> &'static str {
        "halving-doubling"
    }

    fn joins_blocks(&self, instance: &Instance) -> bool {
        !is_binomial(instance)
    }

    fn can_quarter(&self) -> bool {
        true
    }

    fn order(&self, _: &Cluster) -> Order {
        Order::FixedTree
    }

    fn window(&self, instance: &Instance, chunk: u64) -> u64 {
        match instance.quarters || is_binomial(instance) {
            true => chunk,
            false => 2 * chunk,
        }
    }

    fn path(&self, instance: &Instance, windows: u64) -> Path {
        let size = instance.cluster.size();
        let path = match instance.shape.operation {
            // Its parts then end within islands, so that every hop may cross.
            _ if instance.quarters && !size.is_power_of_two() => {
                return path(instance, size, windows);
            }
            _ if !is_binomial(instance) => path(instance, size, windows),
            Operation::ReduceScatter(_) => Path::chain(2 * size, 1),
            Operation::Reduce(_, root) | Operation::Broadcast(root) if size > FEW_RANKS => {
                return binomial::path(instance.cluster, root);
            }
            _ => Path::chain(levels(size), 2 * levels(size)),
        };
        path.over_ranks(instance.cluster)
    }

    fn describe(&self, w: &mut Window) {
        let team = Team::of_all(w);
        let (input, output) = (w.input(), w.own_output());
        match w.operation {
            Operation::AllReduce(_) => reduce(w, &team, input, w.output()),
            Operation::Reduce(_, root) => binomial::reduce(w, [(root, input)].into_iter()),
            Operation::ReduceScatter(_) if is_binomial(&w.instance) => {
                binomial::reduce(w, w.cluster.ranks().map(|root| (root, input.block(root))));
            }
            Operation::Broadcast(root) => binomial::broadcast(w, root),
            _ => w.mirror_for_all_gather(team.role, |w| {
                if w.instance.quarters {
                    return quartering::reduce_scatter(w, &team, input, output);
                }
                let results = w.results();
                reduce(w, &team, input, results);
                let block = w.blocks(team.me..team.me + 1);
                w.step(LAST_STAGE, block, &[results], &[output]);
            }),
        }
    }
}

/// Whether a call takes binomial trees. A reduce-scatter may have one for each block, which then
/// crosses between two hosts only once.
fn is_binomial(instance: &Instance) -> bool {
    match instance.shape.operation {
        Operation::ReduceScatter(_) => instance.by_block || instance.cluster.size() <= FEW_RANKS,
        operation => operation.root().is_some(),
    }
}

/// The path among `size` members, of a call without a root that is cut into so many `windows`.
pub(super) fn path(instance: &Instance, size: u32, windows: u64) -> Path {
    if instance.quarters {
        return quartering::path(size, windows);
    }
    let half = match size.is_power_of_two() {
        true => 1.0 - 1.0 / f64::from(size),
        false => 1.0,
    };
    // The fewer members a window's results are for, the more of them each doubles.
    let crowding = match instance.joins_blocks() {
        true => (2.0 * (windows as f64 / f64::from(size)).sqrt()).min(1.0),
        false => 0.0,
    };
    let hops = 2 * levels(size);
    Path {
        // One step sends a chunk, and another takes it.
        steps: if instance.cluster.size() > FEW_RANKS {
            (2 * hops).max(1)
        } else {
            hops + 1
        },
        volume: half * if crowding > 0.0 { 1.0 + crowding } else { 2.0 },
        crowding,
        ..Path::chain(hops, 1)
    }
}

/// Reduces `source` into the `output` of each member: all of it, or the member's blocks if the
/// buffer has blocks. It uses the stages from 1 to below [`LAST_STAGE`].
pub(super) fn reduce(w: &mut Window, team: &Team, mut source: Argument, output: Argument) {
    let Team { size, me, role, .. } = *team;
    let member = |member| team.rank(member);
    let ranks = |members| team.inputs(members);
    // The members that have met `member` before level `k`.
    let group = |member: u32, k: u32| member >> k << k..((member >> k) + 1) << k;
    let wanted = |w: &Window, span: Span, members| span.within(w.blocks(team.blocks(members)));
    let all = w.all;
    // This rank's cube has 2^level members, and starts after the larger ones.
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
        let mut pair = [
            source.holding(ranks(group(me, k))),
            link.holding(ranks(group(me ^ (1 << k), k))),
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

    // The cubes hand their sums up to the largest, and the result comes back down.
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
        let span = wanted(w, span, first..size);
        w.step(down, span, &[w.result(peer, role)], &[output]);
    }
    if let Some(peer) = smaller {
        let span = wanted(w, mine, first + width..size);
        w.step(down + 1, span, &[output], &[w.result(peer, role)]);
    }

    for k in (0..level).rev() {
        let link = w.result(member(me ^ (1 << k)), role);
        let [own, other] = halves(k);
        let own = wanted(w, own, group(me ^ (1 << k), k));
        let other = wanted(w, other, group(me, k));
        w.step(stage(3, 31 - k), own, &[output], &[link]);
        w.step(stage(3, 31 - k) + 1, other, &[link], &[output]);
    }
}

/// Follows every stage of [`reduce`].
pub(super) const LAST_STAGE: u32 = 4 * 64 + 1;

/// What member `index` of a cube holds after `halvings`.
fn piece(all: Span, index: u32, halvings: u32) -> Span {
    (0..halvings).fold(all, |span, k| span.part((index >> k & 1).into(), 2))
}
