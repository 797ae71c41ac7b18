//! One-shot: every rank sends its input straight to each rank that needs it.

use anyccl_plugin_api::abi::LINK_SLOTS;

use crate::algorithm::{Algorithm, Order, Path};
use crate::instance::Instance;
use crate::window::{Argument, Role, Window};
use crate::{Cluster, Operation, Rank};

/// One lane sends and then overwrites, which is what makes it safe in place.
const ONLY: Role = Role(0);

pub struct OneShot;

impl Algorithm for OneShot {
    fn name(&self) -> &'static str {
        "one-shot"
    }

    fn is_direct(&self) -> bool {
        true
    }

    fn is_for_latency(&self) -> bool {
        true
    }

    fn order(&self, _: &Cluster) -> Order {
        Order::AtOnce
    }

    fn path(&self, instance: &Instance, _: u64) -> Path {
        let one_way = instance.shape.operation.root().is_some();
        Path::chain(1, if one_way { LINK_SLOTS as u32 } else { 1 })
    }

    fn describe(&self, w: &mut Window) {
        let input = w.input();
        let output = w.output();
        let links: Vec<Argument> = w.peers().map(|peer| w.contribution(peer, ONLY)).collect();
        match w.operation {
            Operation::AllReduce(_) => {
                w.step(0, w.all, &[input], &links);
                reduce(w, input);
            }
            Operation::Reduce(_, root) if root == w.rank => reduce(w, input),
            Operation::Reduce(_, root) => w.step(0, w.all, &[input], &[w.contribution(root, ONLY)]),
            Operation::ReduceScatter(_) => {
                for (peer, link) in w.peers().zip(links) {
                    w.step(0, w.all, &[input.block(peer)], &[link]);
                }
                reduce(w, input.block(w.rank));
            }
            Operation::AllGather => {
                let destinations = [&[output.block(w.rank)], &links[..]].concat();
                w.step(0, w.all, &[input], &destinations);
                for (peer, link) in w.peers().zip(links) {
                    w.step(1, w.all, &[link], &[output.block(peer)]);
                }
            }
            Operation::Broadcast(root) if root == w.rank => {
                w.step(0, w.all, &[input], &[&[output], &links[..]].concat());
            }
            Operation::Broadcast(root) => w.step(1, w.all, &[w.result(root, ONLY)], &[output]),
            Operation::Send(_) | Operation::Receive(_) => {}
        }
    }
}

/// The input of each of `ranks`: `own`, or what that rank's lane of `role` sends.
pub(super) fn inputs(
    w: &Window,
    ranks: impl Iterator<Item = Rank>,
    own: Argument,
    role: Role,
) -> Vec<Argument> {
    let input = |rank| {
        if rank == w.rank {
            own
        } else {
            w.contribution(rank, role)
        }
    };
    ranks.map(input).collect()
}

fn reduce(w: &mut Window, own: Argument) {
    let sources = inputs(w, w.cluster.ranks(), own, ONLY);
    w.finish(1, w.all, &sources, &[w.output()]);
}
