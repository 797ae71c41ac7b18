//! Reduce-scatter by recursive halving with a radix of four. Its mirror image is all-gather by
//! recursive doubling.
//!
//! A group splits into four parts of nearly equal size. Each member sends the blocks of every other
//! part to its counterpart there, and adds up what it gets for its own. Then each part does the
//! same, until it is one member. That takes half the hops of a radix of two, and moves no more.
//!
//! Distant members are added first, so this is not the fixed tree.

use std::ops::Range;

use super::team::Team;
use crate::algorithm::{Path, levels};
use crate::window::{Argument, Window};

const RADIX: u32 = 4;

/// The path among `size` members, of a call that is cut into so many `windows`.
pub(super) fn path(size: u32, windows: u64) -> Path {
    // While a window has the blocks of only one part, the three others send it all to that one.
    let windows = windows.min(size.into()) as u32;
    let narrow = f64::from(levels(windows)) / 2.0;
    // At those levels it is spared what the average member sends and receives.
    let spared = 2.0 * f64::from(windows - 1) / f64::from(size);
    let hops = levels(size).div_ceil(2);
    Path {
        // There a member takes one step at most, instead of four.
        density: 1.0 - 0.75 * narrow / f64::from(hops.max(1)),
        volume: narrow + 1.0 / f64::from(RADIX - 1),
        crowding: narrow * f64::from(RADIX - 1) - spared,
        ..Path::chain(hops, 2)
    }
}

/// Reduces each member's blocks of `source` into its `result`. There must be two members or more.
pub(super) fn reduce_scatter(w: &mut Window, team: &Team, mut source: Argument, result: Argument) {
    let mut kept = None;
    for (depth, split) in (0..).zip(splits(team.size, team.me)) {
        let stage = 1 + 2 * depth;
        for part in split.others() {
            let link = w.partial(team.rank(split.counterpart(&part)), team.role);
            w.step(stage, w.blocks(team.blocks(part)), &[source], &[link]);
        }
        // Only an average needs these numbers, which take long to count.
        let holding = |argument: Argument, member| match w.instance.shape.averages_floats() {
            true => argument.holding(inputs(team, member, depth)),
            false => argument,
        };
        let link = |member| holding(w.partial(team.rank(member), team.role), member);
        let mut sources = vec![holding(source, team.me)];
        sources.extend(split.senders().map(link));
        let span = w.blocks(team.blocks(split.own.clone()));
        if split.own.len() == 1 {
            w.finish(stage + 1, span, &sources, &[result]);
        } else if sources.len() > 1 {
            source = *kept.get_or_insert_with(|| w.scratch(span));
            w.step(stage + 1, span, &sources, &[source]);
        }
    }
}

/// How many ranks' inputs a member has added up after so many splits.
fn inputs(team: &Team, member: u32, depth: u32) -> u32 {
    let mut sum = team.inputs(member..member + 1);
    for (depth, split) in (0..depth).zip(splits(team.size, member)) {
        sum += (split.senders().map(|sender| inputs(team, sender, depth))).sum::<u32>();
    }
    sum
}

/// A group in parts, as one of its members sees it.
struct Split {
    parts: [Range<u32>; RADIX as usize],
    own: Range<u32>,
    /// The member's place in its part.
    index: u32,
}

/// The groups that have `member`, from the whole team down.
fn splits(size: u32, member: u32) -> impl Iterator<Item = Split> {
    let split = move |group: &Range<u32>| {
        let count = group.end - group.start;
        let edge = |part: usize| group.start + (count * part as u32).div_ceil(RADIX);
        let parts = std::array::from_fn(|part| edge(part)..edge(part + 1));
        let own = parts.iter().find(|part| part.contains(&member))?.clone();
        let index = member - own.start;
        (count > 1).then_some(Split { parts, own, index })
    };
    std::iter::successors(split(&(0..size)), move |last| split(&last.own))
}

impl Split {
    /// The other parts, starting with the next, so that not all turn to the same one first.
    fn others(&self) -> impl Iterator<Item = Range<u32>> {
        let after = self.parts.iter().cycle();
        let after = after.skip_while(|&part| *part != self.own).skip(1);
        let others = after.take(RADIX as usize - 1);
        others.filter(|part| !part.is_empty()).cloned()
    }

    /// The member with the same place in `part`, or the last if that part is shorter.
    fn counterpart(&self, part: &Range<u32>) -> u32 {
        (part.start + self.index).min(part.end - 1)
    }

    /// The members whose counterpart this one is.
    fn senders(&self) -> impl Iterator<Item = u32> {
        let is_last = self.own.start + self.index + 1 == self.own.end;
        let most = if is_last { usize::MAX } else { 1 };
        (self.others()).flat_map(move |part| (part.start + self.index..part.end).take(most))
    }
}
