//! Hierarchical: in each channel one leader reduces its island, all-reduces with the other leaders,
//! and hands the result back. The channels have different leaders, so each of an island's ports
//! carries a share, and islands need not have equal sizes.
//!
//! In a reduce-scatter the leaders reduce-scatter, and each sends the blocks that it ends up with
//! to their ranks. An all-gather is the mirror image.

use super::halving_doubling::{self, LAST_STAGE};
use super::one_shot::inputs;
use super::quartering;
use super::team::Team;
use crate::algorithm::{Algorithm, Order, Path};
use crate::instance::Instance;
use crate::window::{Argument, Role, Window};
use crate::{Cluster, Operation, Rank};

const SEND: Role = Role(0);
const LEAD: Role = Role(1);
const RECEIVE: Role = Role(2);

pub struct Hierarchical;

impl Algorithm for Hierarchical {
    fn name(&self) -> &'static str {
        "hierarchical"
    }

    fn serves(&self, operation: Operation) -> bool {
        operation.root().is_none()
    }

    fn joins_blocks(&self, _: &Instance) -> bool {
        true
    }

    fn can_quarter(&self) -> bool {
        true
    }

    fn order(&self, cluster: &Cluster) -> Order {
        if cluster.islands.aligned {
            Order::FixedTree
        } else {
            Order::ByIslands
        }
    }

    fn period(&self, cluster: &Cluster) -> u32 {
        cluster.size() - cluster.islands.count() + 1
    }

    fn path(&self, instance: &Instance, windows: u64) -> Path {
        let across = halving_doubling::path(instance, instance.cluster.islands.count(), windows);
        Path {
            hops: across.hops + 2,
            // Members work ahead of their leader, so their chunks add little.
            volume: across.volume.max(1.0),
            ..across
        }
    }

    fn describe(&self, w: &mut Window) {
        match w.operation {
            Operation::AllReduce(_) => all_reduce(w),
            _ => w.mirror_for_all_gather(RECEIVE, reduce_scatter),
        }
    }
}

fn all_reduce(w: &mut Window) {
    let team = Team::of_leaders(w, LEAD);
    let leader = team.rank(team.me);
    let output = w.output();
    if reduce(w, &team).is_none() {
        w.enter(RECEIVE);
        return w.step(0, w.all, &[w.result(leader, LEAD)], &[output]);
    }
    let members = w.cluster.islands.members(team.me).iter();
    let others = members.filter(|&&member| member != leader);
    let links: Vec<Argument> = others.map(|&member| w.result(member, RECEIVE)).collect();
    w.step(LAST_STAGE, w.all, &[output], &links);
}

/// A leader's blocks are consecutive, so that one step can carry them. They are those of its own
/// island, unless the ranks are strewn over the islands.
fn reduce_scatter(w: &mut Window) {
    let team = Team::of_leaders(w, LEAD);
    let block = |w: &Window, rank: Rank| w.blocks(rank.0..rank.0 + 1);
    let output = w.own_output();
    if let Some(results) = reduce(w, &team) {
        for owner in team.blocks(team.me..team.me + 1).map(Rank) {
            let to = match owner == w.rank {
                true => output,
                false => w.result(owner, RECEIVE),
            };
            w.step(LAST_STAGE, block(w, owner), &[results], &[to]);
        }
    }
    let islands = &w.cluster.islands;
    let holder = team.rank(islands.island_of(islands.at(w.rank.0, 0)));
    if holder != w.rank {
        w.enter(RECEIVE);
        w.step(0, block(w, w.rank), &[w.result(holder, LEAD)], &[output]);
    }
}

/// Reduces each island to its leader, and then among the leaders. Gives where a leader has its
/// results, and `None` on any other rank.
fn reduce(w: &mut Window, team: &Team) -> Option<Argument> {
    let input = w.input();
    let leader = team.rank(team.me);
    if w.rank != leader {
        w.step(0, w.all, &[input], &[w.contribution(leader, LEAD)]);
        return None;
    }
    w.enter(LEAD);
    let members = w.cluster.islands.members(team.me);
    let sources = inputs(w, members.iter().copied(), input, SEND);
    let results = w.results();
    // Only the step that combines weighted sources can finish their average.
    if team.size == 1 && (w.instance.shape.averages_floats() || w.instance.quarters) {
        w.finish(0, w.all, &sources, &[results]);
        return Some(results);
    }
    let mut sum = input;
    if members.len() > 1 {
        sum = w.scratch(w.all);
        w.step(0, w.all, &sources, &[sum]);
    }
    match w.instance.quarters {
        true => quartering::reduce_scatter(w, team, sum, results),
        false => halving_doubling::reduce(w, team, sum, results),
    }
    Some(results)
}
