//! anyccl's algorithms: pure functions from a call and a cluster to a plan.
//!
//! Nothing here does I/O or reads a clock, so every rank derives its part of the same plan from
//! what the ranks agreed at start-up. A [`Cluster`] and its [`CostModel`] are the way in.
//!
//! | Word | Meaning |
//! |---|---|
//! | channel | One of the instances of an algorithm that share a buffer and run side by side |
//! | window | The part of a channel's share that goes through the algorithm at once |
//! | block | One rank's part of the larger buffer of an all-gather or a reduce-scatter |
//! | role | What a lane does in its channel, such as sending, reducing or receiving |
//! | lane | One rank's steps for one role in one channel, which run in order |
//! | track | The name of a lane across calls: its role and channel |
//! | island | The ranks of one host; on a single host, the ranks that reach each other's memory |
//!
//! Each module below uses only those of its own group and of the groups before it.

#![forbid(unsafe_code)]

// Calls, plans and what ranks report.
mod member;
mod order;
mod plan;
mod shape;

// The cluster.
mod cluster;
mod islands;
mod route;

// The builder that algorithms write their steps to.
mod algorithm;
mod instance;
mod span;
mod window;

// The algorithms, and their expansion to whole plans.
mod algorithms;
mod allowed;
mod expand;

// Costs and choices.
mod cost;
pub mod message;
mod vendor;

// What the scheduler uses.
mod planner;

pub use algorithms::algorithm_names;
pub use allowed::Selection;
pub use cluster::*;
pub use cost::limits::THREAD_BYTES;
pub use cost::{Candidate, Choice, CostModel, hardware};
pub use instance::UNIT_BYTES;
pub use islands::Islands;
pub use member::*;
pub use order::{Turn, Visit, stream_order};
pub use plan::*;
pub use planner::Planner;
pub use route::{Route, RouteKind};
pub use shape::*;
pub use vendor::{Segment, VendorGroups};
