//! Proves and simulates the planner's plans, on clusters that topology files describe.

#![forbid(unsafe_code)]

pub mod check;
mod graphviz;
mod simulate;
mod topology_file;

pub use graphviz::graphviz;
pub use simulate::{Simulation, SimulationError, simulate, simulate_with_progress};
pub use topology_file::{networks_json, read_members, read_topology};
