//! Ring: every rank sends only to the next. The ring visits the islands one after another, and
//! each channel leaves an island from a different rank. On cables, odd channels run the other way.

use crate::algorithm::{Algorithm, Path};
use crate::instance::Instance;
use crate::span::Span;
use crate::window::{Argument, Role, Window};
use crate::{Cluster, Operation, Rank};

const ONLY: Role = Role(0);

pub struct Ring;

impl Algorithm for Ring {
    fn name(&self) -> &'static str {
        "ring"
    }

    fn is_chain(&self, operation: Operation) -> bool {
        operation.root().is_none()
    }

    fn period(&self, cluster: &Cluster) -> u32 {
        // Within one island the channels differ only in which rank splits its steps. A long ring
        // hardly feels that, and every rank would spend a tenth of a second on
        // measuring them.
        const LONG: u32 = 32;
        match cluster.islands.count() == 1 && cluster.size() > LONG {
            true => 1,
            false => cluster.size(),
        }
    }

    fn window(&self, instance: &Instance, chunk: u64) -> u64 {
        match instance.shape.operation {
            Operation::AllReduce(_) => chunk * u64::from(instance.cluster.size()),
            _ => chunk,
        }
    }

    fn path(&self, instance: &Instance, _: u64) -> Path {
        let size = instance.cluster.size();
        let (laps, pieces, in_flight) = match instance.shape.operation {
            Operation::AllReduce(_) => (2, size, 1),
            Operation::ReduceScatter(_) | Operation::AllGather => (1, 1, 1),
            _ => (1, 1, 2 * size),
        };
        let hops = laps * (size - 1);
        Path {
            crossings: hops.min(laps * instance.cluster.islands.count()),
            volume: f64::from(hops) / f64::from(pieces),
            ..Path::chain(hops, in_flight)
        }
    }

    fn describe(&self, w: &mut Window) {
        let ring = Position::of(w);
        let input = w.input();
        let output = w.output();
        let all = w.all;
        let size = ring.size;
        let shard = |owner: Rank| all.part(owner.0.into(), size.into());
        let onward = [output, w.result(ring.next, ONLY)];
        match w.operation {
            Operation::AllReduce(_) => {
                ring.reduce_scatter(w, |owner| (shard(owner), input), &onward);
                ring.all_gather(w, size, |owner| (shard(owner), output));
            }
            Operation::ReduceScatter(_) => {
                ring.reduce_scatter(w, |owner| (all, input.block(owner)), &[output]);
            }
            Operation::AllGather => {
                w.step(0, all, &[input], &[output.block(w.rank), onward[1]]);
                ring.all_gather(w, 0, |owner| (all, output.block(owner)));
            }
            Operation::Broadcast(root) => {
                let hop = ring.distance_from(root);
                let source = match hop {
                    0 => input,
                    _ => w.result(ring.previous, ONLY),
                };
                let is_last = hop + 1 == size;
                w.step(hop, all, &[source], &onward[..if is_last { 1 } else { 2 }]);
            }
            Operation::Reduce(_, root) => {
                let sources = |before| [input, w.partial(ring.previous, ONLY).holding(before)];
                match ring.distance_from(root) {
                    0 => w.finish(size, all, &sources(size - 1), &[output]),
                    1 => w.step(1, all, &[input], &[w.partial(ring.next, ONLY)]),
                    hop => w.step(hop, all, &sources(hop - 1), &[w.partial(ring.next, ONLY)]),
                }
            }
            Operation::Send(_) | Operation::Receive(_) => {}
        }
    }
}

/// A rank's place in one channel's ring.
struct Position<'a> {
    cluster: &'a Cluster,
    channel: u32,
    size: u32,
    position: u32,
    previous: Rank,
    next: Rank,
    /// If every rank received and sent in one step, a ring of full links could not move. So in
    /// each channel one rank does it in two.
    splits_steps: bool,
}

impl<'a> Position<'a> {
    fn of(w: &Window<'a>) -> Self {
        let size = w.cluster.size();
        let position = position_of(w.cluster, w.rank, w.channel);
        Self {
            cluster: w.cluster,
            channel: w.channel,
            size,
            position,
            previous: rank_at(w.cluster, position + size - 1, w.channel),
            next: rank_at(w.cluster, position + 1, w.channel),
            splits_steps: w.rank.0 == w.channel % size,
        }
    }

    /// Each piece starts just after its owner, and gains every rank's input on the way there.
    fn reduce_scatter(
        &self,
        w: &mut Window,
        piece: impl Fn(Rank) -> (Span, Argument),
        last: &[Argument],
    ) {
        let from = w.partial(self.previous, ONLY);
        let to = w.partial(self.next, ONLY);
        let relay =
            (self.splits_steps && self.size > 2).then(|| w.relay_scratch(piece(Rank(0)).0.count));
        for hop in 1..self.size.min(w.instance.stage_limit) {
            let (span, input) = piece(self.behind(hop));
            let from = from.holding(hop - 1);
            match relay {
                _ if hop == 1 => w.step(hop, span, &[input], &[to]),
                None => w.step(hop, span, &[from, input], &[to]),
                Some(relay) => {
                    w.step(hop, span, &[from, input], &[relay]);
                    w.step(hop, span, &[relay], &[to]);
                }
            }
        }
        let (span, input) = piece(w.rank);
        let (now, later) = last.split_at(if self.splits_steps { 1 } else { last.len() });
        w.finish(self.size, span, &[from.holding(self.size - 1), input], now);
        w.step(self.size, span, now, later);
    }

    /// Stores and passes on the pieces of the others, once its own was sent at stage `sent`.
    fn all_gather(&self, w: &mut Window, sent: u32, piece: impl Fn(Rank) -> (Span, Argument)) {
        let from = w.result(self.previous, ONLY);
        let to = w.result(self.next, ONLY);
        for hop in 1..self.size.min(w.instance.stage_limit.saturating_sub(sent)) {
            let (span, output) = piece(self.behind(hop));
            let stage = sent + hop;
            if hop + 1 == self.size {
                w.step(stage, span, &[from], &[output]);
            } else if self.splits_steps {
                w.step(stage, span, &[from], &[output]);
                w.step(stage, span, &[output], &[to]);
            } else {
                w.step(stage, span, &[from], &[output, to]);
            }
        }
    }

    fn behind(&self, hops: u32) -> Rank {
        rank_at(self.cluster, self.position + self.size - hops, self.channel)
    }

    fn distance_from(&self, rank: Rank) -> u32 {
        (self.position + self.size - position_of(self.cluster, rank, self.channel)) % self.size
    }
}

fn position_of(cluster: &Cluster, rank: Rank, channel: u32) -> u32 {
    turned(cluster, cluster.islands.position(rank, channel), channel)
}

fn rank_at(cluster: &Cluster, position: u32, channel: u32) -> Rank {
    let position = turned(cluster, position % cluster.size(), channel);
    cluster.islands.at(position, channel)
}

/// A position as counted in the channel's direction.
fn turned(cluster: &Cluster, position: u32, channel: u32) -> u32 {
    match cluster.islands.is_two_way && channel % 2 == 1 {
        true => cluster.size() - 1 - position,
        false => position,
    }
}
