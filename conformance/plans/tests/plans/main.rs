//! The planner through its public interface.

mod broken_plans;
mod choice;
mod clusters;
mod documents;
mod files;
mod graphs;
mod memory;
mod proofs;
mod rules;
mod settings;
mod topology;
mod vendor;
