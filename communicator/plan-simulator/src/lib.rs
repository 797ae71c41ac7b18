//! Times the real plans of all ranks, chunk by chunk, on the cost model's view of the hardware.
//!
//! The planner's choices on an irregular network depend on these times. So, as there, floats are
//! only used in ways that give the same bits on every machine.

#![forbid(unsafe_code)]

mod events;
mod model;
mod run;

use anyccl_planner::{Cluster, DataType, Plan, Rank};

pub use model::Model;

/// The planner's [`Simulator`](anyccl_planner::Simulator).
pub fn seconds(cluster: &Cluster, data_type: DataType, plan: &dyn Fn(Rank) -> Plan) -> f64 {
    let mut model = Model::default();
    for rank in cluster.ranks() {
        model.add(cluster, rank, &plan(rank), data_type);
    }
    model.seconds(u64::MAX)
}

impl Model {
    /// The time at which all lanes end, if the call stops after `most_rounds`. Lanes wait for
    /// chunks and free slots as they really do, and queue for all that they share.
    pub fn seconds(&self, most_rounds: u64) -> f64 {
        run::Run::time(self, most_rounds)
    }
}
