//! Calls: what they ask for, how they are checked and split, and how their chunks are told apart.

mod collective;
mod label;
mod part;
mod request;
mod split;

pub use collective::{Collective, Op, Scalar};
pub(crate) use label::Sequence;
pub use label::{Label, Origin, opened_by_capture};
pub use part::{Part, Parts, Transfer, mark_exchange};
pub(crate) use part::{PlanKey, overlap, transfers};
pub use request::Request;
