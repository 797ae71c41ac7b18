//! What a rank's caller and its control thread share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyccl_control::Members;
use parking_lot::Mutex;

use crate::chain::Blocked;
use crate::{Calls, Delivery, Instant, Rank, Timeline};

/// What one rank of one communicator has done, and what it waits for. The atomics order nothing: a
/// stale value only delays a warning or an error.
pub struct Recorder {
    /// The communicator's ranks.
    pub members: Arc<Members>,
    /// A short name for the communicator, which is the same on every rank.
    pub name: String,
    /// Tells this from every other rank of every communicator.
    pub token: u64,
    /// How long a call may wait for a late rank, and what errors call that limit.
    pub timeout: Mutex<(Option<Duration>, String)>,
    /// Its recent calls.
    pub calls: Calls,
    /// When its device ran them, while they are timed.
    pub timeline: Mutex<Timeline>,
    /// Its last counts of chunks, and those of its peers.
    pub delivery: Mutex<Delivery>,
    /// Whether no other rank of the communicator is in this process. It is set when start-up ends.
    pub is_alone_in_process: OnceLock<bool>,
    /// What is known of its stall, while it has one.
    pub(crate) blocked: Mutex<Option<Blocked>>,
    /// The caller's wait outside any link.
    pub(crate) caller_stall: Mutex<Option<Stall>>,
    /// Whether the present stall has had its warning.
    pub(crate) has_warned: AtomicBool,
    pub(crate) wants_trace: AtomicBool,
    /// Whether a rank has been dead for longer than [`GRACE`](crate::GRACE).
    pub(crate) knows_of_death: AtomicBool,
    /// The activity of the links, if it has since stayed the same for as long. Otherwise zero.
    pub(crate) idle_at: AtomicU64,
}

/// A rank's wait, during which no chunk has moved.
#[derive(Clone)]
pub(crate) struct Stall {
    pub since: Instant,
    /// In order. There is at least one.
    pub peers: Vec<Rank>,
}

impl Recorder {
    /// The arguments are the fields of the same names.
    pub fn new(members: Arc<Members>, name: String, token: u64, calls: Calls) -> Self {
        let settings = &members.settings;
        Self {
            timeout: Mutex::new((settings.timeout, settings.timeout_origin.clone())),
            members,
            name,
            token,
            calls,
            timeline: Mutex::default(),
            delivery: Mutex::default(),
            is_alone_in_process: OnceLock::new(),
            blocked: Mutex::default(),
            caller_stall: Mutex::default(),
            has_warned: AtomicBool::new(false),
            wants_trace: AtomicBool::new(false),
            knows_of_death: AtomicBool::new(false),
            idle_at: AtomicU64::new(0),
        }
    }

    /// Whether one rank of the job makes the calls of both communicators, as far as can be told.
    pub fn has_same_caller(&self, other: &Self) -> bool {
        let is_alone = |recorder: &Self| recorder.is_alone_in_process.get() == Some(&true);
        self.calls.thread() == other.calls.thread() || is_alone(self) && is_alone(other)
    }

    /// Whether the caller has been waiting for a peer, outside any link, for more than a moment.
    pub fn is_caller_waiting(&self) -> bool {
        self.caller_stall.lock().is_some()
    }

    /// Whether there has been a warning since the last call, which the trace file should explain.
    pub fn take_trace_request(&self) -> bool {
        self.wants_trace.swap(false, Relaxed)
    }
}
