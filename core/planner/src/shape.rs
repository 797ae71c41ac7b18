use std::fmt;

pub use anyccl_plugin_api::abi::DataType;
use anyccl_plugin_api::abi::VendorReducer;
use serde::{Deserialize, Serialize};

/// A member of a communicator, numbered from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rank(pub u32);

impl Rank {
    /// The rank's place in a list of all ranks.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.0)
    }
}

/// What a reduction computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reducer {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The largest.
    Max,
    /// The smallest.
    Min,
    /// The sum divided by the number of ranks.
    Average,
    /// The sum of each rank's input times that rank's own scalar.
    PreMulSum,
}

impl From<Reducer> for VendorReducer {
    fn from(reducer: Reducer) -> Self {
        match reducer {
            Reducer::Sum => Self::Sum,
            Reducer::Product => Self::Product,
            Reducer::Max => Self::Max,
            Reducer::Min => Self::Min,
            Reducer::Average => Self::Average,
            Reducer::PreMulSum => Self::PreMulSum,
        }
    }
}

/// What a call does. Gather, scatter and all-to-all are sends and receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// Every rank gets the reduction of all inputs.
    AllReduce(Reducer),
    /// This root gets the reduction of all inputs.
    Reduce(Reducer, Rank),
    /// Rank `r` gets the reduction of block `r` of all inputs.
    ReduceScatter(Reducer),
    /// Block `r` of every output is the input of rank `r`.
    AllGather,
    /// Every rank gets this root's input.
    Broadcast(Rank),
    /// The input goes to this other rank.
    Send(Rank),
    /// The output comes from this other rank.
    Receive(Rank),
}

impl Operation {
    /// The name that users read.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all-reduce",
            Self::Reduce(..) => "reduce",
            Self::ReduceScatter(_) => "reduce-scatter",
            Self::AllGather => "all-gather",
            Self::Broadcast(_) => "broadcast",
            Self::Send(_) => "send",
            Self::Receive(_) => "receive",
        }
    }

    /// What it computes, unless it only moves data.
    pub fn reducer(self) -> Option<Reducer> {
        match self {
            Self::AllReduce(reducer) | Self::Reduce(reducer, _) | Self::ReduceScatter(reducer) => {
                Some(reducer)
            }
            _ => None,
        }
    }

    /// The root of a reduce or broadcast.
    pub fn root(self) -> Option<Rank> {
        match self {
            Self::Reduce(_, root) | Self::Broadcast(root) => Some(root),
            _ => None,
        }
    }

    /// The other rank of a send or receive.
    pub fn peer(self) -> Option<Rank> {
        match self {
            Self::Send(peer) | Self::Receive(peer) => Some(peer),
            _ => None,
        }
    }

    /// How many blocks of `count` elements the input and the output have, among `size` ranks.
    pub fn blocks(self, size: u32) -> (u64, u64) {
        match self {
            Self::ReduceScatter(_) => (size.into(), 1),
            Self::AllGather => (1, size.into()),
            _ => (1, 1),
        }
    }
}

/// All of a call that its plan depends on. Buffers, streams and scalars are no part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// What the call does.
    pub operation: Operation,
    /// The type of the elements. Operations that only move data always use `U8`.
    pub data_type: DataType,
    /// The number of elements; of one block, for reduce-scatter and all-gather. Not zero.
    pub count: u64,
}

impl Shape {
    /// Whether the elements are floats.
    pub fn has_floats(&self) -> bool {
        matches!(self.data_type.accumulator(), DataType::F32 | DataType::F64)
    }

    /// Whether the steps that combine its inputs give their sources weights.
    pub fn averages_floats(&self) -> bool {
        self.has_floats() && self.operation.reducer() == Some(Reducer::Average)
    }
}
