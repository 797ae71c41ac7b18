//! The three phases of one segment of a call.

use super::Handover;
use crate::instance::UNIT_BYTES;
use crate::{Operation, Rank, Reducer, Shape};

/// One rank's part in a segment. Each phase is one group, and follows the one before.
#[derive(Debug, Default)]
pub struct Segment {
    /// The vendor's calls that bring the data to its owners. Ranks are places in the island.
    pub inward: Vec<Move>,
    /// The rail's calls. Ranks are islands. In a `PreMulSum`, the scalar of an island with a
    /// library is one.
    pub across: Vec<Move>,
    /// The vendor's calls that deliver the results.
    pub outward: Vec<Move>,
    /// The scratch memory that it uses. No segment of a call needs more than the first.
    pub scratch_bytes: u64,
}

/// One call within a phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    /// What it does.
    pub shape: Shape,
    /// What it reads.
    pub input: Location,
    /// What it writes.
    pub output: Location,
}

/// A place, with its offset in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// This rank does not use that side of the call.
    Nowhere,
    /// In the call's input.
    Input(u64),
    /// In the call's output.
    Output(u64),
    /// In the segment's scratch memory.
    Scratch(u64),
}

/// What one rail carries to one rank, or from it.
struct Parcel {
    rail: u32,
    count: u64,
    /// Where it lies in the buffer that every rank has.
    everywhere: u64,
    /// Where it lies in its owners' scratch memory.
    scratch: u64,
    home: Rank,
    /// Where it lies in the other buffer of that rank.
    at_home: u64,
    /// Whether it is in a row of one for each island, which a single call carries.
    in_row: bool,
}

use Location::{Input, Nowhere, Output, Scratch};

impl Handover {
    /// The part of `rank` in segment `index` of a call whose way is `Phases(length)`.
    pub fn segment(&self, shape: &Shape, length: u64, index: u64, rank: Rank) -> Segment {
        let start = index * length;
        let count = length.min(shape.count - start);
        let parcels = self.parcels(shape, start, count);
        let segment = match shape.operation {
            Operation::AllReduce(reducer) => self.all_reduce(shape, reducer, &parcels, rank),
            Operation::Reduce(reducer, _) | Operation::ReduceScatter(reducer) => {
                self.collect(shape, reducer, &parcels, rank)
            }
            _ => self.collect(shape, Reducer::Sum, &parcels, rank).reversed(),
        };
        match self.island(rank).len() {
            1 => Segment {
                across: segment.across,
                ..Segment::default()
            },
            _ => segment,
        }
    }

    fn parcels(&self, shape: &Shape, start: u64, count: u64) -> Vec<Parcel> {
        let rails = self.loads.len() as u64;
        if let Operation::ReduceScatter(_) | Operation::AllGather = shape.operation {
            // A rank that is alone works in its own buffers, where the blocks are not in rows.
            let rows = if rails > 1 { self.islands.len() } else { 0 };
            let loads = (0..).zip(&self.loads).flat_map(|(rail, load)| {
                load.iter().enumerate().map(move |(slot, &home)| Parcel {
                    rail,
                    count,
                    everywhere: u64::from(home.0) * shape.count + start,
                    scratch: slot as u64 * count,
                    home,
                    at_home: start,
                    in_row: slot < rows,
                })
            });
            return loads.collect();
        }
        let unit = UNIT_BYTES / shape.data_type.bytes();
        let piece = count.div_ceil(rails).next_multiple_of(unit);
        let pieces = (0..count.div_ceil(piece)).map(|rail| Parcel {
            rail: rail as u32,
            count: piece.min(count - rail * piece),
            everywhere: start + rail * piece,
            scratch: 0,
            home: shape.operation.root().unwrap_or(Rank(0)),
            at_home: start + rail * piece,
            in_row: false,
        });
        pieces.collect()
    }

    /// Owners keep their pieces in their outputs.
    fn all_reduce(
        &self,
        shape: &Shape,
        reducer: Reducer,
        pieces: &[Parcel],
        rank: Rank,
    ) -> Segment {
        let (place, members) = (self.seats[rank.index()].1, self.island(rank).len());
        let even = pieces.len() == members && pieces.iter().all(|p| p.count == pieces[0].count);
        let mut segment = Segment::default();
        for piece in pieces {
            let (at, start) = (piece.everywhere, pieces[0].everywhere);
            let call = |operation, input, output| Move::of(shape, operation, piece, input, output);
            let (owner, owns) = (Rank(piece.rail), piece.rail == place);
            if owns {
                let source = if members == 1 { Input(at) } else { Output(at) };
                let across = Operation::AllReduce(reducer);
                segment.across.push(call(across, source, Output(at)));
            }
            let held = if owns { Output(at) } else { Nowhere };
            if !even {
                let (reduce, spread) = (
                    Operation::Reduce(reducer, owner),
                    Operation::Broadcast(owner),
                );
                segment.inward.push(call(reduce, Input(at), held));
                segment.outward.push(call(spread, held, Output(at)));
            } else if owns {
                let (reduce, spread) = (Operation::ReduceScatter(reducer), Operation::AllGather);
                segment.inward.push(call(reduce, Input(start), held));
                segment.outward.push(call(spread, held, Output(start)));
            }
        }
        segment
    }

    /// Reduces each parcel to its owner in every island, then to the owner in its home's island,
    /// who sends it home.
    fn collect(&self, shape: &Shape, reducer: Reducer, parcels: &[Parcel], rank: Rank) -> Segment {
        let ((island, place), alone) = (self.seats[rank.index()], self.island(rank).len() == 1);
        let mut segment = Segment::default();
        for parcel in parcels {
            let call = |operation, input, output| Move::of(shape, operation, parcel, input, output);
            let (home_island, home_place) = self.seats[parcel.home.index()];
            let (owner, owns) = (Rank(parcel.rail), parcel.rail == place);
            let (input, output) = (Input(parcel.everywhere), Output(parcel.at_home));
            let held = match (owns, alone) {
                (true, true) => input,
                (true, false) => Scratch(parcel.scratch),
                (false, _) => Nowhere,
            };
            let reduce = Operation::Reduce(reducer, owner);
            segment.inward.push(call(reduce, input, held));

            let (is_home, is_near) = (parcel.home == rank, home_island == island);
            if !owns {
                let receive = is_home.then(|| call(Operation::Receive(owner), Nowhere, output));
                segment.outward.extend(receive);
                continue;
            }
            let end = (parcel.scratch + parcel.count) * shape.data_type.bytes();
            segment.scratch_bytes = segment.scratch_bytes.max(end);
            let target = match (is_home, is_near) {
                (true, _) => output,
                (false, true) => held,
                (false, false) => Nowhere,
            };
            if !parcel.in_row {
                let reduce = Operation::Reduce(reducer, Rank(home_island));
                segment.across.push(call(reduce, held, target));
            } else if is_near {
                let reduce = Operation::ReduceScatter(reducer);
                segment.across.push(call(reduce, Scratch(0), target));
            }
            if is_near && !is_home {
                let send = Operation::Send(Rank(home_place));
                segment.outward.push(call(send, held, Nowhere));
            }
        }
        segment
    }
}

impl Segment {
    /// A broadcast is a reduce run backwards, and an all-gather a reduce-scatter.
    fn reversed(self) -> Self {
        let each = |moves: Vec<Move>| moves.into_iter().map(Move::reversed).collect();
        Self {
            inward: each(self.outward),
            across: each(self.across),
            outward: each(self.inward),
            scratch_bytes: self.scratch_bytes,
        }
    }
}

impl Move {
    fn of(call: &Shape, operation: Operation, of: &Parcel, from: Location, to: Location) -> Self {
        Self {
            shape: Shape {
                operation,
                count: of.count,
                ..*call
            },
            input: from,
            output: to,
        }
    }

    fn reversed(mut self) -> Self {
        let other = |location| match location {
            Input(at) => Output(at),
            Output(at) => Input(at),
            same => same,
        };
        (self.input, self.output) = (other(self.output), other(self.input));
        self.shape.operation = match self.shape.operation {
            Operation::Reduce(_, root) => Operation::Broadcast(root),
            Operation::ReduceScatter(_) => Operation::AllGather,
            Operation::Send(peer) => Operation::Receive(peer),
            Operation::Receive(peer) => Operation::Send(peer),
            other => other,
        };
        self
    }
}
