//! The planner through its public interface.

mod attached;
mod blocks;
mod broken_plans;
mod choice;
mod clusters;
mod documents;
mod files;
mod graphs;
mod memory;
mod proofs;
mod rules;
mod scale;
mod settings;
mod topology;
mod vendor;
