//! anyccl's algorithms: pure functions from a call and a topology to a plan.
//!
//! Nothing here does I/O or reads a clock, so every rank derives its part of the same plan from
//! what the ranks agreed at start-up. [`Topology`] is the way in.

#![forbid(unsafe_code)]

mod algorithms;
mod allowed;
mod call;
pub mod check;
mod cost;
pub mod document;
mod error;
mod file;
mod graphviz;
mod handover;
mod islands;
mod member;
mod message;
mod order;
mod plan;
mod route;
mod rules;
mod shape;
mod simulate;
mod topology;
mod unweighted;
mod window;

pub use algorithms::algorithm_names;
pub use allowed::Selection;
pub use cost::limits::THREAD_BYTES;
pub use cost::{Candidate, Explanation, Prediction};
pub use error::Error;
pub use file::TopologyFile;
pub use handover::{Handover, Location, Move, Offer, Segment, Way, Willingness, vendor_islands};
pub use member::*;
pub use order::{Visit, stream_order};
pub use plan::*;
pub use route::{Route, RouteKind};
pub use rules::Rule;
pub use shape::*;
pub use simulate::{Simulation, simulate};
pub use topology::{Executor, Topology};
