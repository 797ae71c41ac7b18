//! Hierarchical: in each channel one leader reduces its island, all-reduces with the other leaders,
//! and hands the result back. The channels have different leaders, so each of an island's ports
//! carries a share, and islands need not have equal sizes.

use super::halving_doubling;
use super::one_shot::inputs;
use crate::algorithm::{Algorithm, Order, Path};
use crate::instance::Instance;
use crate::window::{Argument, Role, Window};
use crate::{Cluster, Operation};

const SEND: Role = Role(0);
const LEAD: Role = Role(1);
const RECEIVE: Role = Role(2);

pub struct Hierarchical;

impl Algorithm for Hierarchical {
    fn name(&self) -> &'static str {
        "hierarchical"
    }

    fn serves(&self, operation: Operation) -> bool {
        matches!(operation, Operation::AllReduce(_))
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

    fn path(&self, instance: &Instance) -> Path {
        let across = halving_doubling::path(instance.cluster.islands.count());
        Path {
            hops: across.hops + 2,
            // Members work ahead of their leader, so their chunks add little.
            volume: across.volume.max(1.0),
            ..across
        }
    }

    fn describe(&self, w: &mut Window) {
        let islands = &w.cluster.islands;
        let input = w.input();
        let output = w.output();
        let channel = w.channel;
        let own_island = islands.island_of(w.rank);
        let members = islands.members(own_island);
        let leader = islands.leader(own_island, channel);
        if w.rank != leader {
            w.step(0, w.all, &[input], &[w.contribution(leader, LEAD)]);
            w.enter(RECEIVE);
            return w.step(0, w.all, &[w.result(leader, LEAD)], &[output]);
        }

        w.enter(LEAD);
        let sources = inputs(w, members.iter().copied(), input, SEND);
        if islands.count() == 1 && w.instance.shape.averages_floats() {
            // Only the step that combines weighted sources can finish their average.
            w.finish(0, w.all, &sources, &[output]);
        } else {
            let mut sum = input;
            if members.len() > 1 {
                sum = w.scratch(w.all);
                w.step(0, w.all, &sources, &[sum]);
            }
            let leaders = |island| islands.leader(island, channel);
            let ranks = |range| islands.ranks_in(range);
            halving_doubling::all_reduce(w, LEAD, islands.count(), own_island, leaders, ranks, sum);
        }
        let others = members.iter().filter(|&&member| member != leader);
        let links: Vec<Argument> = others.map(|&member| w.result(member, RECEIVE)).collect();
        w.step(halving_doubling::LAST_STAGE, w.all, &[output], &links);
    }
}
