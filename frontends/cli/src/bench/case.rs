//! One row of the table, and what it means for a rank's buffers.

use std::ops::Range;

use anyccl::planner::{Operation, Reducer, Shape};
use anyccl::{DataType, Rank};

use crate::names::Kind;

/// A call that all ranks make. The reducer and root matter only to the kinds that have one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub kind: Kind,
    pub data_type: DataType,
    pub reducer: Reducer,
    pub root: Rank,
    pub ranks: u32,
    /// NCCL's count argument. For all-to-all-v, about how many elements a rank sends in all.
    pub count: u64,
}

/// What a rank's buffers hold, in elements.
pub struct Layout {
    /// The length of the input.
    pub input: u64,
    /// The output: pieces that follow one another.
    pub output: Vec<Piece>,
}

/// A stretch of an output.
pub struct Piece {
    /// The rank whose input it is a copy of, or none if it is a reduction of all inputs.
    pub source: Option<Rank>,
    /// Where it lies in that input, or in those.
    pub range: Range<u64>,
}

impl Case {
    /// The size of the larger buffer, which is what nccl-tests divides by the time.
    pub fn bytes(&self) -> u64 {
        let elements = match self.kind {
            Kind::AllToAllV => self.layout(Rank(0)).input,
            kind if kind.has_blocks() => self.count * u64::from(self.ranks),
            _ => self.count,
        };
        elements * self.data_type.bytes()
    }

    /// The call as the planner sees it, if there are algorithms to choose among.
    pub fn shape(&self) -> Option<Shape> {
        let operation = match self.kind {
            _ if self.count == 0 => return None,
            Kind::AllReduce => Operation::AllReduce(self.reducer),
            Kind::Reduce => Operation::Reduce(self.reducer, self.root),
            Kind::ReduceScatter => Operation::ReduceScatter(self.reducer),
            Kind::AllGather => Operation::AllGather,
            Kind::Broadcast => Operation::Broadcast(self.root),
            _ => return None,
        };
        let (data_type, count) = match self.kind.reduces() {
            true => (self.data_type, self.count),
            false => (DataType::U8, self.count * self.data_type.bytes()),
        };
        Some(Shape {
            operation,
            data_type,
            count,
        })
    }

    pub fn layout(&self, rank: Rank) -> Layout {
        let piece = |source, range| Piece { source, range };
        let first = self.block(Rank(0));
        let own = self.block(rank);
        let from_each =
            |range: Range<u64>| self.peers().map(move |p| piece(Some(p), range.clone()));
        let output = match self.kind {
            Kind::Barrier => vec![],
            Kind::Reduce | Kind::Gather if rank != self.root => vec![],
            Kind::AllReduce | Kind::Reduce => vec![piece(None, first)],
            Kind::ReduceScatter => vec![piece(None, own)],
            Kind::Broadcast => vec![piece(Some(self.root), first)],
            Kind::Scatter => vec![piece(Some(self.root), own)],
            Kind::SendRecv => vec![piece(Some(self.previous(rank)), first)],
            Kind::AllGather | Kind::Gather => from_each(first).collect(),
            Kind::AllToAll => from_each(own).collect(),
            Kind::AllToAllV => (self.peers())
                .map(|peer| piece(Some(peer), self.sends(peer).swap_remove(rank.index())))
                .collect(),
        };
        let input = match self.kind {
            Kind::ReduceScatter | Kind::Scatter | Kind::AllToAll => {
                self.count * u64::from(self.ranks)
            }
            Kind::AllToAllV => self.sends(rank).last().map_or(0, |range| range.end),
            _ => self.count,
        };
        Layout { input, output }
    }

    /// Where the input and the output start when they share a buffer, if the call allows that.
    pub fn in_place(&self, rank: Rank) -> Option<(u64, u64)> {
        match self.kind {
            Kind::AllReduce | Kind::Reduce | Kind::Broadcast => Some((0, 0)),
            Kind::AllGather | Kind::Gather => Some((self.block(rank).start, 0)),
            Kind::ReduceScatter | Kind::Scatter => Some((0, self.block(rank).start)),
            Kind::AllToAll | Kind::AllToAllV | Kind::SendRecv | Kind::Barrier => None,
        }
    }

    /// The elements that `rank` sends to each peer in an all-to-all-v.
    pub fn sends(&self, rank: Rank) -> Vec<Range<u64>> {
        self.shares(|peer| peer.0 + self.ranks - rank.0)
    }

    /// The elements that `rank` receives from each peer in an all-to-all-v.
    pub fn receives(&self, rank: Rank) -> Vec<Range<u64>> {
        self.shares(|peer| rank.0 + self.ranks - peer.0)
    }

    pub fn block(&self, rank: Rank) -> Range<u64> {
        let start = u64::from(rank.0) * self.count;
        start..start + self.count
    }

    pub fn peers(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.ranks).map(Rank)
    }

    /// Where `rank` sends in a send-recv.
    pub fn next(&self, rank: Rank) -> Rank {
        Rank((rank.0 + 1) % self.ranks)
    }

    /// Where `rank` receives from in a send-recv.
    pub fn previous(&self, rank: Rank) -> Rank {
        Rank((rank.0 + self.ranks - 1) % self.ranks)
    }

    /// A pair's share depends on the distance from sender to receiver, so that shares are uneven
    /// and some are empty, while all ranks send and receive the same total.
    fn shares(&self, distance: impl Fn(Rank) -> u32) -> Vec<Range<u64>> {
        const WEIGHTS: [u64; 5] = [1, 3, 0, 4, 2];
        let weight = |peer| WEIGHTS[(distance(peer) % self.ranks) as usize % WEIGHTS.len()];
        let total: u64 = self.peers().map(weight).sum();
        let mut end = 0;
        let share = |peer| {
            let start = end;
            end += (self.count * weight(peer)).div_ceil(total);
            start..end
        };
        self.peers().map(share).collect()
    }
}

impl Layout {
    pub fn output_length(&self) -> u64 {
        let ranges = self.output.iter().map(|piece| &piece.range);
        ranges.map(|range| range.end - range.start).sum()
    }
}
