//! Keeps a failed call's output from being read as a success.
//!
//! A failure leaves the communicator's work where it waits, and so holds its streams. Only the
//! program lets them run on, by giving the communicator up, or by being blocked in a call that
//! returns the failure. If it does neither, the process ends with the cause.

use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

use anyccl_control::ExitReason;
use anyccl_process::Instant;
use anyccl_scheduler::End;

use super::condition::{Condition, Hold};
use crate::{Error, ErrorKind};

/// How long a failure takes to reach the other ranks of a host, whose gates must close before an
/// aborted vendor's library hands them garbage.
const SPREAD_TIME: Duration = Duration::from_millis(200);
/// A program that has been given the failure gets this many times as long to act on it. PyTorch's
/// watchdog waits a minute between finding an error and aborting.
const INFORMED: u32 = 3;

impl Condition {
    /// Lets the streams run on, with garbage for output, if the communicator has stopped.
    pub fn release(&self) {
        if !self.has_failed() || self.state.is_released() {
            return;
        }
        // They would pass the garbage to their peers, as a success, unless their links are poisoned.
        for other in self.queued_behind() {
            other.fail(Error::new(
                ErrorKind::Aborted,
                format_args!(
                    "its call was queued behind one of communicator {}, which was given up and \
                     leaves garbage for output",
                    self.recorder.name
                ),
            ));
            other.release_alone();
        }
        self.release_alone();
    }

    fn release_alone(&self) {
        if !self.state.claim_release() {
            return;
        }
        self.let_failure_spread();
        // The links first, so that they carry nothing of what aborted kernels leave.
        let busy = self.links.release();
        self.vendor_group.get().inspect(|group| group.abort());
        let has_gates = self.state.has_gates();
        if !busy.is_empty() || has_gates && self.own_exit() != Some(ExitReason::Finished) {
            self.keep_raising(busy);
        }
    }

    /// The other communicators that have a call behind this one's unfinished work, on its stream.
    fn queued_behind(&self) -> Vec<Arc<Self>> {
        let stream = self.hold.stream.load(Relaxed);
        if stream == Hold::NO_STREAM || self.own_exit() == Some(ExitReason::Finished) {
            return Vec::new();
        }
        let mut others = Self::all();
        others.retain(|other| {
            other.recorder.name != self.recorder.name
                && other.hold.device == self.hold.device
                && other.hold.stream.load(Relaxed) == stream
                && other.recorder.has_same_caller(&self.recorder)
        });
        if others.is_empty() || !self.has_unfinished_work() {
            return Vec::new();
        }
        let moved = self.links.chunks().moved;
        let first = (self.recorder.calls.made_at(moved)).filter(|_| self.links_show_work());
        others.retain(|other| {
            let is_later = other.recorder.calls.made_at(u64::MAX) >= first;
            (is_later || other.hold.has_one_sided.load(Relaxed)) && other.has_unfinished_work()
        });
        others
    }

    fn has_unfinished_work(&self) -> bool {
        let chunks = self.links.chunks();
        match self.links_show_work() {
            true => chunks.moved < chunks.demanded,
            false => self.may_have_work(),
        }
    }

    /// They show nothing of a graph's replays, or of a vendor's library.
    fn links_show_work(&self) -> bool {
        self.recorder.calls.is_exact() && self.vendor_group.get().is_none()
    }

    /// Releases the failed communicators whose work this one's may be behind: those that the same
    /// thread drives on the same device.
    pub(super) fn release_neighbours(&self) {
        for other in Self::all() {
            if other.hold.device == self.hold.device
                && other.recorder.calls.thread() == self.recorder.calls.thread()
            {
                other.release();
            }
        }
    }

    /// Whether the device may have work of this communicator's. Another thread may hold the
    /// runtime's lock while it waits for that very work, so a query that does not return says yes.
    pub fn may_have_work(&self) -> bool {
        const PATIENCE: Duration = Duration::from_millis(100);
        let Some(fence) = self.hold.fence.get().and_then(Weak::upgrade) else {
            return false;
        };
        let (sender, answer) = mpsc::channel();
        // If the thread cannot start, the sender is dropped.
        let _ = anyccl_host::spawn("anyccl-query", move || sender.send(fence.is_reached()));
        self.recorder.calls.is_open()
            || matches!(answer.recv_timeout(PATIENCE), Err(_) | Ok(Ok(false)))
    }

    /// Has a thread look after the streams that a failure holds.
    pub(super) fn watch_held_streams(&self) {
        let this = self.this.clone();
        if let Err(error) = anyccl_host::spawn("anyccl-hold", move || watch(&this)) {
            tracing::warn!("a failed communicator may hold its streams for ever: {error}");
        }
    }

    /// A peer or a kernel that is still running may lower a flag again, so a thread keeps raising
    /// them for as long as the arena keeps the links, which is until the streams have drained.
    fn keep_raising(&self, ends: Vec<Weak<End>>) {
        let links = Arc::downgrade(&self.links);
        let started = anyccl_host::spawn("anyccl-release", move || {
            for round in 0u64.. {
                std::thread::sleep(Duration::from_millis((1 + round / 100).min(100)));
                match links.upgrade() {
                    Some(links) => links.raise_flags(&ends),
                    None => return,
                }
            }
        });
        if let Err(error) = started {
            tracing::warn!("the streams may stay held: {error}");
        }
    }

    /// Waits until the vendor group's other ranks know of a failure, before its library is aborted.
    fn let_failure_spread(&self) {
        if self.has_library() {
            self.await_explanation();
            let age = self
                .hold
                .announced_at
                .get()
                .map_or(SPREAD_TIME, |at| at.elapsed());
            std::thread::sleep(SPREAD_TIME.saturating_sub(age));
        }
    }
}

/// Runs from a failure until the streams are released.
fn watch(condition: &Weak<Condition>) -> Option<()> {
    let failed = Instant::now();
    let mut held = None;
    loop {
        let pause = (failed.elapsed() / 8).as_millis().clamp(2, 250) as u64;
        std::thread::sleep(Duration::from_millis(pause));
        let condition = condition.upgrade()?;
        let hold = &condition.hold;
        if condition.state.is_released() {
            return None;
        }
        let is_starting = condition.recorder.calls.is_open();
        if hold.waiters.load(Relaxed) > 0 {
            condition.release();
            return None;
        }
        // The library may be waiting for a peer in the caller's thread. The gates still hold.
        if let Some(group) = condition.vendor_group.get().filter(|_| is_starting) {
            condition.let_failure_spread();
            group.abort();
        }
        let Some(limit) = hold.exit_after else {
            continue;
        };
        let limit = match condition.has_reported.load(Relaxed) {
            true => limit.saturating_mul(INFORMED),
            false => limit,
        };
        // A graph may be replayed long after the failure.
        held = (condition.may_have_work()).then(|| held.unwrap_or_else(Instant::now));
        if held.is_some_and(|since| since.elapsed() > limit) && !condition.state.is_released() {
            exit(&condition, condition.state.failure()?, limit);
        }
    }
}

fn exit(condition: &Condition, failure: &Error, limit: Duration) -> ! {
    let message = format!(
        "anyccl: ending the process of {}, because its communicator has failed and has held a \
         stream for {limit:?}: {failure}. To go on after a failure, abort, revoke or shrink the \
         communicator; ANYCCL_EXIT_AFTER_FAILURE sets the time\n",
        condition.describe(condition.rank),
    );
    // The log may be turned off, or go to a file.
    let _ = std::io::stderr().write_all(message.as_bytes());
    // SAFETY: it has no preconditions. Exit handlers would wait for the held stream.
    unsafe { libc::_exit(1) }
}
