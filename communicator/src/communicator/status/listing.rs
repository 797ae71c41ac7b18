//! Keeps a rank among those that can be watched.

use std::sync::Arc;

use anyccl_control::Members;
use anyccl_process::Instant;

use super::ranks::RANKS;
use super::worker::Worker;
use super::{metrics, sampler};
use crate::Result;
use crate::communicator::Condition;

/// Dropping it takes the rank off the list, and after the last one ends the threads.
pub(crate) struct Listing {
    entry: Entry,
    _workers: Vec<Arc<Worker>>,
}

enum Entry {
    Joining(Arc<Members>),
    Running(Arc<Condition>),
}

impl Listing {
    /// For a rank that is at the rendezvous, until it has its communicator.
    pub fn joining(members: &Arc<Members>) -> Self {
        (RANKS.lock().joining).push((members.clone(), Instant::now()));
        Self::new(Entry::Joining(members.clone()), vec![sampler::start()])
    }

    pub fn running(condition: &Arc<Condition>) -> Self {
        let mut ranks = RANKS.lock();
        (ranks.joining).retain(|(other, _)| !Arc::ptr_eq(other, &condition.members));
        ranks.running.push(condition.clone());
        drop(ranks);
        let mut workers = vec![sampler::start()];
        if condition.members.settings.metrics_file.is_some() {
            workers.push(metrics::start());
        }
        Self::new(Entry::Running(condition.clone()), workers)
    }

    /// A job does not fail because it cannot be watched.
    fn new(entry: Entry, workers: Vec<Result<Arc<Worker>>>) -> Self {
        let log = |error: &_| tracing::info!(target: "INIT", "this rank is not watched: {error}");
        let workers = workers.into_iter().flat_map(|each| each.inspect_err(log));
        Self {
            entry,
            _workers: workers.collect(),
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut ranks = RANKS.lock();
        match &self.entry {
            Entry::Joining(own) => ranks.joining.retain(|(other, _)| !Arc::ptr_eq(other, own)),
            Entry::Running(own) => {
                ranks.running.retain(|other| !Arc::ptr_eq(other, own));
                metrics::note_end(own);
            }
        }
    }
}
