//! The ranks of this process that can be watched.

use std::sync::Arc;

use anyccl_control::Members;
use anyccl_process::{Instant, PerProcess};
use anyccl_status::Counters;

use super::readings;
use crate::communicator::Condition;

/// A rank is used only under this lock, so that no watcher keeps its memory after it has ended.
/// Nothing that waits may hold it.
pub(super) static RANKS: PerProcess<Ranks> = PerProcess::new();

#[derive(Default)]
pub(super) struct Ranks {
    pub running: Vec<Arc<Condition>>,
    /// Those at a rendezvous, and since when.
    pub joining: Vec<(Arc<Members>, Instant)>,
}

/// The counters of every rank of this process.
pub fn counters() -> Vec<Counters> {
    let ranks = RANKS.lock();
    Vec::from_iter(ranks.running.iter().map(|rank| readings::counters(rank)))
}
