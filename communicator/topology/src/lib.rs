//! Turns what ranks report, the settings and the measured network into the planner's view of a
//! cluster: its routes, islands and rails. [`Topology`] is the way in.
//!
//! Nothing here does I/O or reads a clock, so every rank derives the same from what the ranks
//! agreed.

#![forbid(unsafe_code)]

mod algorithm_lists;
mod error;
mod graph;
mod grouping;
mod islands;
mod layout;
mod model;
mod placement;
mod policy;
mod revision;
mod router;
mod rules;
mod topology;
mod vendor;

pub use error::Error;
pub use graph::{Attachment, Graph, Network, Wire};
pub use policy::Policy;
pub use revision::Findings;
pub use rules::Rule;
pub use topology::Topology;
