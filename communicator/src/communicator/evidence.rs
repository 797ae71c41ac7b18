//! The part of a [`Condition`] that serves diagnosis.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyccl_planner::Rank;
use anyccl_socket::Instant;

use super::Condition;
use crate::diagnosis::append_trace;
use crate::vendor::Tie;
use crate::{Error, ErrorKind};

/// Longer than a hearing, so that it matters only if the control thread is starved.
const LONGEST_DISPUTE: Duration = Duration::from_secs(3);

impl Condition {
    /// Stops this rank because `peer` has made another call. The control thread then finds out
    /// which, and tells the other ranks. Until it has, the failure is `error`.
    pub fn dispute(&self, peer: Rank, error: Error) -> Error {
        if let Some(tie @ Tie::Rail { whole, .. }) = self.tie.get()
            && let Some(whole) = whole.upgrade()
        {
            // That has the calls as the user made them.
            return whole.dispute(tie.name(peer), error);
        }
        if !self.has_failed() {
            let _ = self.disputed.set(peer);
        }
        self.stop(error, None)
    }

    /// The peer of a dispute that is the communicator's failure, and is yet to be concluded.
    pub fn disputed(&self) -> Option<Rank> {
        let is_open =
            self.failure()?.kind() == ErrorKind::InvalidUsage && self.state.finding().is_none();
        self.disputed.get().copied().filter(|_| is_open)
    }

    /// Fails the communicator with what the ranks have found out together.
    pub fn conclude(&self, finding: Error) {
        if self.disputed().is_some() && self.state.refine(finding.clone()) {
            let rank = self.name_of(self.rank);
            tracing::warn!("the communicator of {rank} has failed: {finding}");
            self.add_news(finding.clone());
        }
        self.stop(finding.clone(), Some(finding));
    }

    /// Gives a caller that may block the best explanation of its `error`.
    #[cold]
    pub fn explain(&self, error: Error) -> Error {
        self.await_finding();
        self.note_reported();
        self.state.finding().cloned().unwrap_or(error)
    }

    /// Waits until a dispute, if there is one, has been concluded.
    pub(super) fn await_finding(&self) {
        let start = Instant::now();
        while self.disputed().is_some() && start.elapsed() < LONGEST_DISPUTE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Notes that the program is being given the failure, if there is one.
    pub fn note_reported(&self) {
        self.has_reported.store(self.has_failed(), Relaxed);
    }

    /// Whether no other rank of the communicator is in this process.
    pub fn is_alone_in_process(&self) -> bool {
        self.topology.get().is_some_and(|topology| {
            let process = |rank| (&topology.member(rank).host, topology.member(rank).process);
            topology
                .ranks()
                .all(|rank| rank == self.rank || process(rank) != process(self.rank))
        })
    }

    /// Writes the recent calls to the trace file, if there is one.
    pub fn trace(&self) {
        let is_rail = matches!(self.tie.get(), Some(Tie::Rail { .. }));
        if let Some(path) = self.trace_file.as_ref().filter(|_| !is_rail)
            && let Err(error) = append_trace(self, path)
        {
            tracing::warn!("cannot add to the trace file {path}: {error}");
        }
    }

    /// Does that once after a failure, since the program may never destroy the communicator.
    pub fn trace_failure(&self) {
        if self.news().is_some() && !self.has_traced.swap(true, Relaxed) {
            self.trace();
        }
    }
}
