//! Tells the device's arena when freeing memory could wait for this communicator for ever.

use std::sync::Arc;

use anyccl_planner::Rank;

use super::{Condition, Inner};
use crate::device::Submitter;

struct Status {
    condition: Arc<Condition>,
    /// Whether another of its ranks is in this process, on any device.
    has_local_peer: bool,
}

pub(super) fn register(comm: &Inner) {
    let process = |rank| {
        let member = comm.topology.member(rank);
        (&member.host, member.process)
    };
    let own = comm.condition.rank;
    let mut ranks = (0..comm.topology.size()).map(Rank);
    let status = Status {
        condition: comm.condition.clone(),
        has_local_peer: ranks.any(|rank| rank != own && process(rank) == process(own)),
    };
    comm.device.arena().consult(&comm.fence, Box::new(status));
}

impl Submitter for Status {
    fn has_failed(&self) -> bool {
        self.condition.has_failed()
    }

    fn replay_may_block(&self) -> bool {
        self.condition.has_graphs() && (self.has_local_peer || self.has_failed())
    }
}
