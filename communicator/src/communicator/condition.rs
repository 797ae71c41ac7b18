//! Whether a rank of a communicator still works, and what the other ranks are told of that.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use anyccl_control::{ExitReason, Members, Waker};
use anyccl_diagnosis::{Calls, Recorder, trace_events};
use anyccl_host::OwnedEvent;
use anyccl_planner::Rank;
use anyccl_process::{Instant, PerProcess};
use anyccl_proxy::Pumps;
use anyccl_scheduler::{Links, State};
use parking_lot::Mutex;

use super::gauges::Gauges;
use super::trace::{self, TraceFile};
use crate::library::VendorGroup;
use crate::notes::Notes;
use crate::survey::Surveyor;
use crate::{Device, Error, ErrorKind, Result};

/// What the caller and the control thread share. None of its methods waits for a peer or calls a
/// device.
pub(crate) struct Condition {
    pub rank: Rank,
    pub members: Arc<Members>,
    pub recorder: Arc<Recorder>,
    pub state: Arc<State>,
    pub links: Arc<Links>,
    pub pumps: Arc<Pumps>,
    pub hold: Hold,
    pub gauges: Gauges,
    /// Set at start-up on every rank, if a vendor's library serves any of them.
    pub vendor_group: OnceLock<VendorGroup>,
    pub(super) notes: Notes,
    pub(super) one_sided: Notes,
    pub(super) registrations: Arc<Notes>,
    /// Set at start-up, if there is a network to measure.
    pub(super) surveyor: OnceLock<Weak<Surveyor>>,
    pub(super) trace_file: Option<TraceFile>,
    pub(super) control_thread: Waker,
    pub(super) this: Weak<Self>,
    /// Whether the program has been given the failure. It orders nothing.
    pub(super) has_reported: AtomicBool,
    /// The error for the other ranks, if the first failure had none.
    late_peer_error: OnceLock<Error>,
    /// The peer whose chunk belonged to another call.
    mismatched_peer: OnceLock<Rank>,
    own_exit: Mutex<Option<ExitReason>>,
}

/// What decides when the streams that a failure holds are released.
pub(crate) struct Hold {
    /// Follows the communicator's work.
    pub fence: OnceLock<Weak<OwnedEvent>>,
    /// How many threads are blocked in a call that will return the failure. It orders nothing.
    pub waiters: AtomicU32,
    /// The caller's stream of the last group, or `NO_STREAM`. It orders nothing.
    pub stream: AtomicUsize,
    /// Whether a stream has had a one-sided call, whose time is not known. It orders nothing.
    pub has_one_sided: AtomicBool,
    /// When the error for the other ranks was ready to go.
    pub(super) announced_at: OnceLock<Instant>,
    /// The device's id.
    pub(super) device: String,
    pub(super) exit_after: Option<Duration>,
}

impl Hold {
    pub const NO_STREAM: usize = usize::MAX;
}

/// Longer than the ranks take to compare their calls, unless the control thread is starved.
const LONGEST_EXPLANATION: Duration = Duration::from_secs(3);

static ALL: PerProcess<Vec<Weak<Condition>>> = PerProcess::new();

impl Condition {
    /// `name` is short, and the same on every rank.
    pub fn new(
        members: Arc<Members>,
        name: String,
        control_thread: Waker,
        device: &Device,
    ) -> Result<Arc<Self>> {
        let state = State::new(&**device.arena())?;
        let settings = &members.settings;
        let token = u64::from_le_bytes(anyccl_socket::random()?);
        let calls = Calls::new(members.size, device.is_host());
        let condition = Arc::new_cyclic(|this| Self {
            rank: members.rank,
            recorder: Arc::new(Recorder::new(members.clone(), name, token, calls)),
            members: members.clone(),
            links: Links::new(state.clone()),
            pumps: Pumps::new(state.clone(), device.is_host()),
            state,
            hold: Hold {
                fence: OnceLock::new(),
                waiters: AtomicU32::new(0),
                stream: AtomicUsize::new(Hold::NO_STREAM),
                has_one_sided: AtomicBool::new(false),
                announced_at: OnceLock::new(),
                device: format!("{}/{}", device.plugin(), device.properties().id),
                exit_after: settings.exit_after_failure,
            },
            gauges: Gauges::new(
                members.rank,
                device.to_string(),
                settings.trace_file.is_some(),
            ),
            vendor_group: OnceLock::new(),
            notes: Notes::new(&control_thread),
            one_sided: Notes::new(&control_thread),
            surveyor: OnceLock::new(),
            trace_file: settings.trace_file.as_deref().map(TraceFile::new),
            registrations: Arc::new(Notes::new(&control_thread)),
            control_thread,
            this: this.clone(),
            has_reported: AtomicBool::new(false),
            late_peer_error: OnceLock::new(),
            mismatched_peer: OnceLock::new(),
            own_exit: Mutex::default(),
        });
        let mut all = ALL.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&condition));
        Ok(condition)
    }

    /// Those of every communicator of this process.
    pub fn all() -> Vec<Arc<Self>> {
        ALL.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// `rank N on host H`, as far as the host is known.
    pub fn describe(&self, rank: Rank) -> String {
        self.members.describe(rank)
    }

    pub fn has_exited(&self, rank: Rank) -> bool {
        self.members.exit(rank).is_some()
    }

    pub fn has_failed(&self) -> bool {
        self.state.has_failed()
    }

    /// The failure, if there has been one.
    #[inline]
    pub fn status(&self) -> Result<()> {
        self.state.status()
    }

    /// Fails the communicator on every rank, with an error that names this one. Returns its first
    /// failure, which may be an earlier one.
    pub fn fail(&self, error: Error) -> Error {
        let error = error.within(self.describe(self.rank));
        let peer_error = error.for_peers();
        self.stop(error, Some(peer_error))
    }

    /// Fails it with an error that is the same for every rank: one that another has reported, or
    /// that the ranks have found together. That may explain this rank's own mismatch.
    pub fn fail_jointly(&self, error: Error) {
        // First, since the caller may be finding its mismatch at this very moment.
        self.stop(error.clone(), Some(error.clone()));
        let explains = error.kind() == ErrorKind::InvalidUsage && self.mismatched_peer().is_some();
        if explains && self.state.refine(error.clone()) {
            self.warn_of(&error);
            self.fail_peers(error);
        }
    }

    /// Fails this rank because `peer` has made another call. The control thread then finds out
    /// which, and tells the other ranks. Until it has, the failure is `error`.
    pub fn fail_for_mismatch(&self, peer: Rank, error: Error) -> Error {
        if !self.has_failed() {
            let _ = self.mismatched_peer.set(peer);
        }
        self.stop(error, None)
    }

    /// Fails the other ranks too, after this one has stopped with no error for them.
    pub fn fail_peers(&self, error: Error) {
        let _ = self.late_peer_error.set(error);
        let _ = self.hold.announced_at.set(Instant::now());
        self.control_thread.wake();
    }

    /// Records a failure, and the error that the other ranks get, if any. Returns the first failure.
    pub fn stop(&self, error: Error, peer_error: Option<Error>) -> Error {
        let (error, is_first) = self.record(error, peer_error);
        if is_first {
            self.watch_held_streams();
        }
        error
    }

    /// Stops this rank only. The others fail if they need more of it. `release` must follow.
    pub fn give_up(&self, reason: ExitReason) {
        let verb = match reason {
            ExitReason::Finished => "destroyed",
            ExitReason::Revoked => "revoked",
            _ => "aborted",
        };
        let message = format!("{} has {verb} the communicator", self.describe(self.rank));
        self.record(Error::new(ErrorKind::Aborted, message), None);
        self.announce_exit(reason);
    }

    /// Has the other ranks told that this one makes no more calls.
    pub fn announce_exit(&self, reason: ExitReason) {
        let mut own = self.own_exit.lock();
        if own.is_none_or(ExitReason::still_answers) {
            *own = Some(reason);
        }
        drop(own);
        self.control_thread.wake();
    }

    pub fn own_exit(&self) -> Option<ExitReason> {
        *self.own_exit.lock()
    }

    /// Whether it has neither failed nor begun to leave.
    pub fn is_running(&self) -> bool {
        !self.has_failed() && self.own_exit().is_none()
    }

    /// What the other ranks are told of the failure.
    pub fn peer_error(&self) -> Option<Error> {
        let late = self.late_peer_error.get().filter(|_| self.has_failed());
        self.state.peer_error().or(late).cloned()
    }

    /// The peer of a mismatch that is the communicator's failure, and is yet to be explained.
    pub fn mismatched_peer(&self) -> Option<Rank> {
        // A failure with an error for the peers is no mismatch: it has just come ahead of one.
        let is_open = self.state.failure()?.kind() == ErrorKind::InvalidUsage
            && self.state.peer_error().is_none()
            && self.state.explanation().is_none();
        self.mismatched_peer.get().copied().filter(|_| is_open)
    }

    /// Gives a caller that may block the best explanation of its `error`.
    #[cold]
    pub fn explain(&self, error: Error) -> Error {
        self.await_explanation();
        self.note_reported();
        self.state.explanation().cloned().unwrap_or(error)
    }

    /// Waits until a mismatch, if there is one, has been explained.
    pub(super) fn await_explanation(&self) {
        let start = Instant::now();
        while self.mismatched_peer().is_some() && start.elapsed() < LONGEST_EXPLANATION {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Notes that the program is being given the failure, if there is one.
    pub fn note_reported(&self) {
        self.has_reported.store(self.has_failed(), Relaxed);
    }

    /// Writes the recent calls to the trace file, if there is one.
    pub(super) fn write_trace(&self) {
        if let Some(file) = &self.trace_file {
            file.append(|traced| self.trace_events(traced));
        }
    }

    /// The events of the groups after `traced`, which it advances to the last.
    pub(super) fn trace_events(&self, traced: &mut u64) -> Vec<serde_json::Value> {
        let name = self.gauges.name.lock().clone();
        let moment = trace::moment(&self.links);
        let failure = self.state.failure();
        trace_events(&self.recorder, name.as_deref(), failure, traced, moment)
    }

    /// Whether this rank shares a vendor's library with others.
    pub(super) fn has_library(&self) -> bool {
        (self.vendor_group.get()).is_some_and(VendorGroup::has_library)
    }

    /// Returns the first failure, and whether it is this one.
    fn record(&self, error: Error, peer_error: Option<Error>) -> (Error, bool) {
        let (error, is_first) = self.state.stop(error, peer_error);
        let peer_error = self.state.peer_error();
        if is_first {
            if peer_error.is_some() && self.own_exit().is_none() {
                self.warn_of(error);
            }
            if peer_error.is_some() {
                let _ = self.hold.announced_at.set(Instant::now());
            }
            self.control_thread.wake();
            self.links.stop_pumps();
        }
        (error.clone(), is_first)
    }

    fn warn_of(&self, failure: &Error) {
        let rank = self.members.name_of(self.rank);
        tracing::warn!("the communicator of {rank} has failed: {failure}");
    }
}

#[cfg(test)]
mod tests {
    use anyccl_control::Names;
    use anyccl_cpu as _;

    use super::*;
    use crate::Runtime;

    #[test]
    fn a_mismatch_is_explained_whether_it_or_the_peers_word_is_first() {
        let device = Runtime::from_env().unwrap().device("cpu", 0).unwrap();
        let settings = anyccl_settings::Settings::load().unwrap();
        for is_first in [true, false] {
            let members = Arc::new(Members::new(Rank(0), 2, Names::default(), &settings));
            let condition = Condition::new(members, "test".into(), Waker::default(), &device);
            let condition = condition.unwrap();
            // The caller has seen no failure, and is about to record its own.
            condition.mismatched_peer.set(Rank(1)).unwrap();
            let stop = || condition.stop(Error::usage("a wrong chunk"), None);
            let own = is_first.then(stop);
            condition.fail_jointly(Error::usage("both calls"));
            let own = own.unwrap_or_else(stop);
            assert_eq!(condition.mismatched_peer(), None);
            assert_eq!(condition.explain(own).to_string(), "both calls");
        }
    }
}
