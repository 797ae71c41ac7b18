//! Ring: every rank sends only to the next. The ring visits the islands one after another, and
//! each copy leaves an island from a different rank.

use super::{Algorithm, Path, Sums};
use crate::call::Call;
use crate::window::{Role, Span, Spot, Window};
use crate::{Operation, Rank, Topology};

const ONLY: Role = Role(0);

pub struct Ring;

impl Algorithm for Ring {
    fn name(&self) -> &'static str {
        "ring"
    }

    fn sums(&self, topology: &Topology) -> Sums {
        if topology.size() == 2 {
            Sums::FixedTree
        } else {
            Sums::AnyOrder
        }
    }

    fn period(&self, topology: &Topology) -> u32 {
        // Within one island the copies differ only in their bubble, which a long ring hardly feels,
        // and every rank would spend a tenth of a second on measuring them.
        const LONG: u32 = 32;
        match topology.islands.count() == 1 && topology.size() > LONG {
            true => 1,
            false => topology.size(),
        }
    }

    fn window(&self, call: &Call, chunk: u64) -> u64 {
        match call.shape.operation {
            Operation::AllReduce(_) => chunk * u64::from(call.topology.size()),
            _ => chunk,
        }
    }

    fn path(&self, call: &Call) -> Path {
        let size = call.topology.size();
        let (laps, pieces, in_flight) = match call.shape.operation {
            Operation::AllReduce(_) => (2, size, 1),
            Operation::ReduceScatter(_) | Operation::AllGather => (1, 1, 1),
            _ => (1, 1, 2 * size),
        };
        let hops = laps * (size - 1);
        Path {
            hops,
            crossings: hops.min(laps * call.topology.islands.count()),
            volume: f64::from(hops) / f64::from(pieces),
            in_flight,
        }
    }

    fn describe(&self, w: &mut Window) {
        let ring = Place::of(w);
        let (input, output, all, size) = (w.input(), w.output(), w.all, ring.size);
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
                let source = if hop == 0 {
                    input
                } else {
                    w.result(ring.previous, ONLY)
                };
                w.step(
                    hop,
                    all,
                    &[source],
                    &onward[..if hop + 1 < size { 2 } else { 1 }],
                );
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

/// A rank's place in one copy's ring.
struct Place<'a> {
    topology: &'a Topology,
    copy: u32,
    size: u32,
    position: u32,
    previous: Rank,
    next: Rank,
    /// If every rank received and sent in one step, a ring of full links could not move. So in
    /// each copy one rank does it in two.
    is_bubble: bool,
}

impl<'a> Place<'a> {
    fn of(w: &Window<'a>) -> Self {
        let (islands, size) = (&w.topology.islands, w.topology.size());
        let position = islands.position(w.rank, w.copy);
        Self {
            topology: w.topology,
            copy: w.copy,
            size,
            position,
            previous: islands.at((position + size - 1) % size, w.copy),
            next: islands.at((position + 1) % size, w.copy),
            is_bubble: w.rank.0 == w.copy % size,
        }
    }

    /// Each piece starts just after its owner, and gains every rank's input on the way there.
    fn reduce_scatter(&self, w: &mut Window, piece: impl Fn(Rank) -> (Span, Spot), last: &[Spot]) {
        let (from, to) = (w.partial(self.previous, ONLY), w.partial(self.next, ONLY));
        let stopover =
            (self.is_bubble && self.size > 2).then(|| w.stopover(piece(Rank(0)).0.count));
        for hop in 1..self.size.min(w.call.horizon) {
            let (span, input) = piece(self.behind(hop));
            let from = from.holding(hop - 1);
            match stopover {
                _ if hop == 1 => w.step(hop, span, &[input], &[to]),
                None => w.step(hop, span, &[from, input], &[to]),
                Some(stopover) => {
                    w.step(hop, span, &[from, input], &[stopover]);
                    w.step(hop, span, &[stopover], &[to]);
                }
            }
        }
        let (span, input) = piece(w.rank);
        let (now, later) = last.split_at(if self.is_bubble { 1 } else { last.len() });
        w.finish(self.size, span, &[from.holding(self.size - 1), input], now);
        w.step(self.size, span, now, later);
    }

    /// Stores and passes on the pieces of the others, once its own was sent at stage `sent`.
    fn all_gather(&self, w: &mut Window, sent: u32, piece: impl Fn(Rank) -> (Span, Spot)) {
        let (from, to) = (w.result(self.previous, ONLY), w.result(self.next, ONLY));
        for hop in 1..self.size.min(w.call.horizon.saturating_sub(sent)) {
            let ((span, output), stage) = (piece(self.behind(hop)), sent + hop);
            if hop + 1 == self.size {
                w.step(stage, span, &[from], &[output]);
            } else if self.is_bubble {
                w.step(stage, span, &[from], &[output]);
                w.step(stage, span, &[output], &[to]);
            } else {
                w.step(stage, span, &[from], &[output, to]);
            }
        }
    }

    fn behind(&self, hops: u32) -> Rank {
        let position = (self.position + self.size - hops) % self.size;
        self.topology.islands.at(position, self.copy)
    }

    fn distance_from(&self, rank: Rank) -> u32 {
        (self.position + self.size - self.topology.islands.position(rank, self.copy)) % self.size
    }
}
