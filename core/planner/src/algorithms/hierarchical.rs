//! Hierarchical: in each copy one leader reduces its island, all-reduces with the other leaders,
//! and hands the result back. The copies have different leaders, so each of an island's ports
//! carries a share, and islands need not have equal sizes.

use super::one_shot::inputs;
use super::{Algorithm, Path, Sums, halving_doubling};
use crate::call::Call;
use crate::window::{Role, Spot, Window};
use crate::{Operation, Topology};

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

    fn sums(&self, topology: &Topology) -> Sums {
        if topology.islands.aligned() {
            Sums::FixedTree
        } else {
            Sums::AnyOrder
        }
    }

    fn period(&self, topology: &Topology) -> u32 {
        topology.size() - topology.islands.count() + 1
    }

    fn path(&self, call: &Call) -> Path {
        let across = halving_doubling::path(call.topology.islands.count());
        Path {
            hops: across.hops + 2,
            // Members work ahead of their leader, so their chunks add little.
            volume: across.volume.max(1.0),
            ..across
        }
    }

    fn describe(&self, w: &mut Window) {
        let islands = &w.topology.islands;
        let (input, output, copy) = (w.input(), w.output(), w.copy);
        let home = islands.home(w.rank);
        let (members, leader) = (islands.members(home), islands.leader(home, copy));
        if w.rank != leader {
            w.step(0, w.all, &[input], &[w.contribution(leader, LEAD)]);
            w.enter(RECEIVE);
            return w.step(0, w.all, &[w.result(leader, LEAD)], &[output]);
        }

        w.enter(LEAD);
        let sources = inputs(w, members.iter().copied(), input, SEND);
        if islands.count() == 1 && w.call.shape.averages_floats() {
            // Only the step that combines weighted sources can finish their average.
            w.finish(0, w.all, &sources, &[output]);
        } else {
            let mut sum = input;
            if members.len() > 1 {
                sum = w.scratch(w.all);
                w.step(0, w.all, &sources, &[sum]);
            }
            let leaders = |island| islands.leader(island, copy);
            let ranks = |range| islands.ranks_in(range);
            halving_doubling::all_reduce(w, LEAD, islands.count(), home, leaders, ranks, sum);
        }
        let others = members.iter().filter(|&&member| member != leader);
        let links: Vec<Spot> = others.map(|&member| w.result(member, RECEIVE)).collect();
        w.step(halving_doubling::LAST_STAGE, w.all, &[output], &links);
    }
}
