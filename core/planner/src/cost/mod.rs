//! The cost model, which chooses a collective's algorithm, channels and chunk size.
//!
//! All ranks must make the same choice on any machine, so floats are only added, subtracted,
//! multiplied, divided, rooted and compared, which IEEE 754 makes exact, always in the same order.

mod budget;
mod choice;
pub mod hardware;
pub(crate) mod limits;
mod measure;
mod profile;
mod sample;
mod shard_weights;
mod stages;
mod tuning;

pub use choice::{Candidate, Choice, CostModel};
