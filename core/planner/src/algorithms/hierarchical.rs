//! Hierarchical: in each channel one leader reduces its island, all-reduces with the other leaders,
//! and hands the result back. The channels have different leaders, so each of an island's ports
//! carries a share, and islands need not have equal sizes.
//!
//! A slow island would hold up all other leaders. So it is attached to a fast one, where its leader
//! is one more member. It then moves the message once each way, which is the least that it can.
//!
//! In a reduce-scatter the leaders reduce-scatter, and each sends the blocks that it ends up with
//! to their ranks. An all-gather is the mirror image.

use super::halving_doubling::{self, LAST_STAGE};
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

    fn works_ahead(&self, cluster: &Cluster, rank: Rank) -> bool {
        cluster.islands.is_attached(rank)
    }

    fn order(&self, cluster: &Cluster) -> Order {
        if cluster.islands.aligned && !has_attached(cluster) {
            Order::FixedTree
        } else {
            Order::ByIslands
        }
    }

    fn period(&self, cluster: &Cluster) -> u32 {
        cluster.size() - cluster.islands.count() + 1
    }

    fn path(&self, instance: &Instance, windows: u64) -> Path {
        let leaders = instance.cluster.islands.merged().count();
        let across = halving_doubling::path(instance, leaders, windows);
        Path {
            hops: across.hops + 2,
            steps: across.steps + 2,
            crossings: across.crossings + 2 * u32::from(has_attached(instance.cluster)),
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
    let output = w.output();
    let others = below(w).into_iter().filter(|&(rank, _)| rank != w.rank);
    let links = Vec::from_iter(others.map(|(rank, _)| w.result(rank, RECEIVE)));
    if reduce(w, &team).is_some() {
        return w.step(LAST_STAGE, w.all, &[output], &links);
    }
    let (stage, from) = match above(w, &team) {
        (rank, LEAD) => (0, w.result(rank, LEAD)),
        (rank, _) => (1, w.result(rank, RECEIVE)),
    };
    w.enter(RECEIVE);
    w.step(stage, w.all, &[from], &[&[output], &links[..]].concat());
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
    let islands = w.cluster.islands.merged();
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
    let sources = Vec::from_iter(
        below(w)
            .into_iter()
            .map(|(rank, inputs)| match rank == w.rank {
                true => input,
                false => w.contribution(rank, SEND).holding(inputs),
            }),
    );
    if w.rank != team.rank(team.me) {
        let (rank, role) = above(w, team);
        let stage = u32::from(sources.len() > 1);
        w.step(stage, w.all, &sources, &[w.contribution(rank, role)]);
        return None;
    }
    w.enter(LEAD);
    let results = w.results();
    // Only the step that combines weighted sources can finish their average.
    if team.size == 1 && (w.instance.shape.averages_floats() || w.instance.quarters) {
        w.finish(0, w.all, &sources, &[results]);
        return Some(results);
    }
    let mut sum = input;
    if sources.len() > 1 {
        sum = w.scratch(w.all);
        w.step(0, w.all, &sources, &[sum]);
    }
    match w.instance.quarters {
        true => quartering::reduce_scatter(w, team, sum, results),
        false => halving_doubling::reduce(w, team, sum, results),
    }
    Some(results)
}

/// The lane that takes the input of a rank outside the team.
fn above(w: &Window, team: &Team) -> (Rank, Role) {
    let islands = &w.cluster.islands;
    let near = islands.leader(islands.island_of(w.rank), w.channel);
    match near != w.rank && islands.is_attached(w.rank) {
        true => (near, SEND),
        false => (team.rank(team.me), LEAD),
    }
}

/// The ranks whose inputs this one adds up, itself included, each with how many it brings.
fn below(w: &Window) -> Vec<(Rank, u32)> {
    let islands = &w.cluster.islands;
    let own = islands.island_of(w.rank);
    if islands.leader(own, w.channel) != w.rank {
        return vec![(w.rank, 1)];
    }
    let merged = islands.merged();
    let members = match islands.is_attached(w.rank) {
        true => islands.members(own),
        false => merged.members(merged.island_of(w.rank)),
    };
    let brings = |&rank: &Rank| match islands.island_of(rank) {
        island if island == own => Some((rank, 1)),
        island => (islands.leader(island, w.channel) == rank)
            .then(|| (rank, islands.members(island).len() as u32)),
    };
    members.iter().filter_map(brings).collect()
}

fn has_attached(cluster: &Cluster) -> bool {
    cluster.islands.merged().count() < cluster.islands.count()
}
