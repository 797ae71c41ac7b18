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

use super::Condition;
use crate::{Error, ErrorKind};

/// How long a failure takes to reach the other ranks of a host, whose gates must close before an
/// aborted vendor's library hands them garbage.
const SPREAD_TIME: Duration = Duration::from_millis(200);
/// A program that has been given the failure gets this many times as long to act on it. PyTorch's
/// watchdog waits a minute between finding an error and aborting.
const INFORMED: u32 = 3;
/// How long a call that nothing holds up may take to start on its device.
const START_TIME: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Unfinished {
    made: Option<std::time::Instant>,
    has_started: bool,
}

impl Condition {
    /// Lets the streams run on, with garbage for output, if the communicator has stopped.
    pub fn release(&self) {
        if !self.has_failed() || !self.state.claim_release() {
            return;
        }
        if self.own_exit() != Some(ExitReason::Finished) {
            self.fail_dependents();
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

    /// Fails the other communicators whose calls are queued behind this one's unfinished work. They
    /// could otherwise pass its garbage to their peers, as a success.
    fn fail_dependents(&self) {
        let mut others = Self::all();
        others.retain(|other| {
            other.recorder.name != self.recorder.name
                && other.hold.device == self.hold.device
                && other.recorder.has_same_caller(&self.recorder)
                && !other.state.is_released()
        });
        let own = (!others.is_empty()).then(|| self.unfinished_work());
        let Some(own) = own.flatten() else { return };
        let is_queued = |other: &Arc<Self>| {
            (other.unfinished_work()).is_some_and(|work| {
                !work.has_started && (work.made.zip(own.made)).is_none_or(|(later, at)| later >= at)
            })
        };
        let start = Instant::now();
        others.retain(is_queued);
        while !others.is_empty() && start.elapsed() < START_TIME {
            std::thread::sleep(Duration::from_millis(2));
            others.retain(is_queued);
        }
        for other in &others {
            other.fail(Error::new(
                ErrorKind::Aborted,
                format_args!(
                    "its call was queued behind one of communicator {}, which was given up and \
                     leaves garbage for output",
                    self.recorder.name
                ),
            ));
        }
        // A stopped rank's kernels still send. This poisons their links.
        others.iter().for_each(|other| other.release());
    }

    /// The first of its groups that has not ended. Links show nothing of replays or of a library.
    fn unfinished_work(&self) -> Option<Unfinished> {
        let calls = &self.recorder.calls;
        if !calls.is_exact() || self.vendor_group.get().is_some() {
            return self.may_have_work().then(Unfinished::default);
        }
        let chunks = self.links.chunks();
        let running = calls.running_group(chunks.moved);
        let (made, has_moved) = running.filter(|_| chunks.moved < chunks.demanded)?;
        Some(Unfinished {
            made: Some(made),
            has_started: has_moved || chunks.is_active,
        })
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
