//! What the diagnosis is told of a rank at one moment.

use std::sync::Arc;

use anyccl_control::ExitReason;

use crate::{Chunks, Instant, LinkState, Rank, Recorder};

/// One rank of a communicator at one moment.
pub struct Snapshot<'a> {
    /// The time by the clock that stands still while the process is stopped.
    pub now: Instant,
    /// The time by the clock of the journal, which does not.
    pub call_time: std::time::Instant,
    /// This rank's end of each link.
    pub links: Vec<LinkState>,
    /// Their sums.
    pub chunks: Chunks,
    /// The ranks to which the control plane has connections.
    pub neighbours: &'a [Rank],
    /// Whether the communicator has failed.
    pub has_failed: bool,
    /// The peer whose chunk belonged to another call, while that failure awaits its explanation.
    pub mismatched_peer: Option<Rank>,
    /// Why this rank makes no more calls.
    pub own_exit: Option<ExitReason>,
    /// Whether this is the last snapshot, so that there is no time to learn more.
    pub is_closing: bool,
    /// Whether a vendor's library has a part in the calls, which the links then do not show.
    pub uses_vendor: bool,
    /// Lists the recorders of all communicators of this process.
    pub process: &'a dyn Fn() -> Vec<Arc<Recorder>>,
}
