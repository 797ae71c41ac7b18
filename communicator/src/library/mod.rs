//! A rank's use of its vendor's own library, once that has started.

mod recent_calls;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Instant;

use anyccl_control::{ExitReason, Members};
use anyccl_diagnosis::GRACE;
use anyccl_host::{Error, ErrorKind, Result, VendorCommunicator};
use anyccl_planner::Rank;
use anyccl_scheduler::State;
use parking_lot::Mutex;
pub(crate) use recent_calls::RecentCalls;

/// What a rank that shares a library with others owns.
pub(crate) struct Library {
    pub communicator: Arc<VendorCommunicator>,
    pub recent_calls: Mutex<RecentCalls>,
    /// The queue's lock orders it.
    pub is_suspended: AtomicBool,
}

impl Library {
    /// Leaves the library on this thread, and not on the control thread, which may be checking it.
    pub fn end(self) {
        let (mut communicator, start) = (self.communicator, Instant::now());
        while let Err(shared) = Arc::try_unwrap(communicator)
            && start.elapsed() < GRACE
        {
            communicator = shared;
            std::thread::yield_now();
        }
    }

    /// Has it give its memory back, if it can.
    pub fn suspend(&self) -> Result<()> {
        match self.on_own_thread(VendorCommunicator::suspend) {
            Ok(()) => self.is_suspended.store(true, Relaxed),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                tracing::info!(target: "ALLOC", "the vendor's library keeps its memory: {error}");
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub fn resume(&self) -> Result<()> {
        match self.is_suspended.swap(false, Relaxed) {
            true => self.on_own_thread(VendorCommunicator::resume),
            false => Ok(()),
        }
    }

    /// Keeps `call` from changing the caller's current device.
    fn on_own_thread(&self, call: fn(&VendorCommunicator) -> Result<()>) -> Result<()> {
        let communicator = self.communicator.clone();
        let thread = anyccl_host::spawn("anyccl-vendor", move || call(&communicator))?;
        (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// What other threads need to watch and abort the library, without keeping it.
pub(crate) struct VendorGroup {
    /// It never had a library if the rank is alone in its group.
    pub library: Weak<VendorCommunicator>,
    pub ranks: Vec<Rank>,
}

impl VendorGroup {
    pub fn has_library(&self) -> bool {
        self.library.strong_count() > 0
    }

    pub fn abort(&self) {
        self.library.upgrade().inspect(|library| library.abort());
    }

    /// Fails if the library, or another rank of the group during a call, has failed. It never blocks.
    pub fn check(&self, state: &State) -> Result<()> {
        if state.has_bad_verdict() {
            return Err(Error::remote(
                "a rank of this one's vendor group failed during a call; its log says why",
            ));
        }
        self.library
            .upgrade()
            .map_or(Ok(()), |library| library.check())
    }

    /// Fails if a rank of the group has left abruptly, which the library may never notice.
    pub fn check_exits(&self, members: &Members) -> Result<()> {
        let mut exits = self.ranks.iter().filter_map(|&peer| members.exit(peer));
        let abrupt = exits.find(|exit| {
            use ExitReason::{Aborted, Exited, Revoked};
            matches!(exit.reason, Aborted | Revoked | Exited) && exit.at.elapsed() > GRACE
        });
        abrupt.map_or(Ok(()), |exit| {
            Err(members.root_cause(exit.rank, exit.reason))
        })
    }
}
