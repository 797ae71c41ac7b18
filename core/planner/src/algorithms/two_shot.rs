//! Two-shot: each rank owns a shard. It gets that shard from the others, reduces it, and sends the
//! result back. The three roles are separate lanes, so windows follow each other without a pause.

use anyccl_plugin_api::abi::LINK_SLOTS;

use super::one_shot::inputs;
use crate::algorithm::{Algorithm, Order, Path};
use crate::instance::Instance;
use crate::span::Span;
use crate::window::{Argument, Role, Window};
use crate::{Cluster, Operation, Rank};

const SCATTER: Role = Role(0);
const OWN: Role = Role(1);
const GATHER: Role = Role(2);

pub struct TwoShot;

impl Algorithm for TwoShot {
    fn name(&self) -> &'static str {
        "two-shot"
    }

    fn is_direct(&self) -> bool {
        true
    }

    fn order(&self, _: &Cluster) -> Order {
        Order::AtOnce
    }

    fn window(&self, instance: &Instance, chunk: u64) -> u64 {
        match instance.shape.operation {
            Operation::ReduceScatter(_) | Operation::AllGather => chunk,
            operation => Shards::of(instance.cluster, operation).window(chunk),
        }
    }

    fn path(&self, instance: &Instance, _: u64) -> Path {
        let hops = match instance.shape.operation {
            Operation::ReduceScatter(_) | Operation::AllGather => 1,
            Operation::Reduce(..) | Operation::Broadcast(_) if instance.cluster.size() == 2 => 1,
            _ => 2,
        };
        Path {
            volume: f64::from(hops << 10) / self.window(instance, 1 << 10) as f64,
            ..Path::chain(hops, LINK_SLOTS as u32)
        }
    }

    fn describe(&self, w: &mut Window) {
        let input = w.input();
        let output = w.output();
        let all = w.all;
        let rank = w.rank;
        let shards = Shards::of(w.cluster, w.operation);
        let shard = |owner| shards.span(all, owner);
        match w.operation {
            Operation::AllReduce(_) => {
                scatter(w, |owner| (shard(owner), input));
                reduce(w, shard(rank), input, &everywhere(w, output, None));
                gather(w, |owner| (shard(owner), output));
            }
            Operation::ReduceScatter(_) => {
                scatter(w, |owner| (all, input.block(owner)));
                reduce(w, all, input.block(rank), &[output]);
            }
            Operation::AllGather => {
                w.enter(OWN);
                w.step(0, all, &[input], &everywhere(w, output.block(rank), None));
                gather(w, |owner| (all, output.block(owner)));
            }
            Operation::Reduce(_, root) if root == rank => {
                scatter(w, |owner| (shard(owner), input));
                reduce(w, shard(rank), input, &[output]);
                gather(w, |owner| (shard(owner), output));
            }
            Operation::Reduce(_, root) => {
                scatter(w, |owner| (shard(owner), input));
                reduce(w, shard(rank), input, &[w.result(root, GATHER)]);
            }
            Operation::Broadcast(root) if root == rank => {
                for owner in w.peers() {
                    w.step(0, shard(owner), &[input], &[output, w.result(owner, OWN)]);
                }
            }
            Operation::Broadcast(root) => {
                w.enter(OWN);
                let destinations = everywhere(w, output, Some(root));
                w.step(0, shard(rank), &[w.result(root, SCATTER)], &destinations);
                gather(w, |owner| (shard(owner), output));
            }
            Operation::Send(_) | Operation::Receive(_) => {}
        }
    }
}

fn scatter(w: &mut Window, piece: impl Fn(Rank) -> (Span, Argument)) {
    w.enter(SCATTER);
    for owner in w.peers() {
        let (span, input) = piece(owner);
        w.step(0, span, &[input], &[w.contribution(owner, OWN)]);
    }
}

fn reduce(w: &mut Window, span: Span, own: Argument, destinations: &[Argument]) {
    w.enter(OWN);
    let sources = inputs(w, w.cluster.ranks(), own, SCATTER);
    w.finish(0, span, &sources, destinations);
}

/// In place it overwrites only what the owner has already received.
fn gather(w: &mut Window, piece: impl Fn(Rank) -> (Span, Argument)) {
    w.enter(GATHER);
    for owner in w.peers() {
        let (span, output) = piece(owner);
        w.step(0, span, &[w.result(owner, OWN)], &[output]);
    }
}

fn everywhere(w: &Window, output: Argument, except: Option<Rank>) -> Vec<Argument> {
    let peers = w.peers().filter(|&peer| Some(peer) != except);
    let links = peers.map(|peer| w.result(peer, GATHER));
    [output].into_iter().chain(links).collect()
}

/// Each rank's share of a window, as a weight.
struct Shards(Vec<u64>);

impl Shards {
    fn of(cluster: &Cluster, operation: Operation) -> Self {
        let mut weights = cluster.shard_weights.clone();
        if let Some(root) = operation.root() {
            // The root's link carries the whole message anyway, so it owns none of it; but of two
            // ranks, the one that needs the result owns all.
            if weights.iter().sum::<u64>() == weights[root.index()] {
                weights.fill(1);
            }
            weights[root.index()] = 0;
            if weights.len() == 2 && operation.reducer().is_some() {
                weights.reverse();
            }
        }
        Self(weights)
    }

    fn span(&self, all: Span, owner: Rank) -> Span {
        let start = self.0[..owner.index()].iter().sum();
        all.between(start, start + self.0[owner.index()], self.0.iter().sum())
    }

    /// The most units in a window whose shards have at most `chunk`.
    fn window(&self, chunk: u64) -> u64 {
        chunk * self.0.iter().sum::<u64>() / self.0.iter().copied().fold(1, u64::max)
    }
}
