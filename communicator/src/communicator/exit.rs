//! Delivers what finished calls have sent when a rank leaves without destroying its communicator:
//! by an abort, or by the end of its process.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use anyccl_control::{ExitReason, relay};
use anyccl_diagnosis::{DELIVERY, GRACE};
use anyccl_planner::Rank;
use anyccl_process::{Backoff, Instant, PerProcess};
use anyccl_proxy::Leftover;
use anyccl_scheduler::Direction;

use super::{Communicator, Handle, Inner, Wait};
use crate::Error;

#[derive(Default)]
struct Unfinished {
    communicators: Vec<Weak<Handle>>,
    /// The threads that send for communicators that were aborted.
    senders: Vec<JoinHandle<()>>,
}

static UNFINISHED: PerProcess<Unfinished> = PerProcess::new();

unsafe extern "C" {
    /// Like `atexit`, but the handler is given the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Has the process's exit see to this communicator, if it still exists then.
pub(super) fn register(comm: &Communicator) {
    let mut unfinished = UNFINISHED.lock();
    let all = &mut unfinished.communicators;
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(&comm.0));
    // It orders nothing.
    static IS_HANDLED: AtomicBool = AtomicBool::new(false);
    if IS_HANDLED.swap(true, Relaxed) {
        return;
    }
    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
    // SAFETY: `dladdr` fills in plain data, whose name stays valid while this code is loaded. The
    // handler outlives any `dlclose`, since `dlopen` pins its library, if it is in one.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(at_exit as *const c_void, &mut found) != 0 {
            libc::dlopen(found.dli_fname, flags);
        }
        on_exit(at_exit, std::ptr::null_mut());
    }
}

/// Sends what can be sent now, and leaves the rest to a thread.
fn deliver(mut leftovers: Vec<Leftover>) {
    leftovers.retain_mut(Leftover::advance);
    if leftovers.is_empty() {
        return;
    }
    let send = move || {
        let start = Instant::now();
        let mut backoff = Backoff::default();
        while !leftovers.is_empty() && start.elapsed() < DELIVERY {
            leftovers.retain_mut(Leftover::advance);
            backoff.pause();
        }
    };
    // Without the thread, the peers get an error that names this rank.
    let thread = anyccl_host::spawn("anyccl-leftover", send);
    let senders = &mut UNFINISHED.lock().senders;
    senders.retain(|sender| !sender.is_finished());
    senders.extend(thread);
}

impl Communicator {
    /// Ends this rank's calls and frees its streams, from any thread. Other ranks get an error if
    /// they need more of it.
    pub fn abort(&self) {
        self.end_calls(ExitReason::Aborted);
    }

    pub(super) fn end_calls(&self, reason: ExitReason) {
        if self.0.condition.state.check_process().is_err() {
            return;
        }
        let condition = &self.0.condition;
        let leftovers = self.0.give_up(reason);
        // A vendor's aborted kernels hand their peers garbage, so those must fail first.
        if condition.has_library() && condition.may_have_work() {
            let rank = condition.describe(condition.rank);
            condition.fail_peers(Error::remote(format_args!("{rank} aborted during a call")));
        }
        condition.release();
        deliver(leftovers);
    }
}

impl Inner {
    /// Stops this rank, but for the connections with the last chunks of calls that it has finished.
    fn give_up(&self, reason: ExitReason) -> Vec<Leftover> {
        // While a queue is locked no call starts, whose stream could overwrite those chunks.
        let locked = self.queue.try_lock();
        let leftovers = self.leftovers(locked.is_some());
        self.condition.give_up(reason);
        leftovers
    }

    fn leftovers(&self, is_locked: bool) -> Vec<Leftover> {
        let condition = &self.condition;
        // A call on the host may send from its own buffer, and a graph may be replayed at any time.
        let is_settled = is_locked
            && !condition.state.may_replay()
            && (!self.device.is_host() || self.is_quiet());
        let pumps = condition.pumps.all().into_iter().filter(|pump| {
            let end = &pump.end;
            end.direction == Direction::Produce
                && !end.is_busy()
                && condition.members.gone(end.key.peer).is_none()
        });
        let leftovers = Vec::from_iter(pumps.filter_map(|pump| pump.leftover(is_settled)));
        // A failure may have released the streams, which then publish garbage.
        match condition.has_failed() {
            true => Vec::new(),
            false => leftovers,
        }
    }

    /// Whether it works, and no call is under way. This asks no device, whose runtime may have ended.
    fn is_between_calls(&self) -> bool {
        let ends = self.condition.links.ends();
        !self.condition.has_failed()
            && !self.queue.is_locked()
            && !self.one_sided.engine.lock().has_calls()
            && !ends.iter().any(|end| end.is_busy())
    }

    /// A peer that would lose chunks if the process ended now.
    fn undelivered(&self) -> Option<Rank> {
        let _no_submission = self.queue.try_lock()?;
        let mut peers = self.unsent().into_iter().chain(self.undelivered_peers());
        peers.find(|&peer| !self.condition.has_exited(peer))
    }
}

extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    let unfinished = std::mem::take(&mut *UNFINISHED.lock());
    let is_alive = |comm: &Weak<Handle>| comm.strong_count() > 0;
    if unfinished.communicators.iter().any(is_alive)
        || !unfinished.senders.is_empty()
        || relay::is_relaying()
    {
        // This thread has lost its thread-local values, without which logging panics.
        let thread = anyccl_host::spawn("anyccl-exit", move || {
            // Leaked, so that none is destroyed here after its device's runtime has ended.
            let all = unfinished.communicators.iter().filter_map(Weak::upgrade);
            let all = Vec::from_iter(all).leak();
            send_failures(all);
            // A process that fails must not wait for anyone, and its peers should take it for dead.
            if status == 0 {
                leave(all, unfinished.senders);
            }
        });
        let _ = thread.map(JoinHandle::join);
    }
}

/// Without this, the peers of a rank that exits on an error would name its death, and not the cause.
fn send_failures(all: &[Arc<Handle>]) {
    let start = Instant::now();
    for comm in all {
        if comm.condition.peer_error().is_some()
            && let Some(control) = comm.control.try_lock()
        {
            control.await_failure_sent(GRACE.saturating_sub(start.elapsed()));
        }
    }
}

fn leave(all: &[Arc<Handle>], senders: Vec<JoinHandle<()>>) {
    let idle = Vec::from_iter(all.iter().filter(|comm| comm.is_between_calls()));
    for comm in &idle {
        let condition = &comm.condition;
        let mut wait = Wait::new(condition);
        let mut backoff = Backoff::default();
        while let Some(peer) = comm.undelivered()
            && wait.check([peer], "to receive what this rank sent").is_ok()
        {
            // The peer may be waiting for this rank in any of them.
            let silent = all
                .iter()
                .filter(|comm| comm.condition.own_exit().is_none());
            for comm in silent.filter(|_| wait.has_lasted()) {
                comm.condition.announce_exit(ExitReason::Draining);
            }
            backoff.pause();
        }
    }
    // All announce it before any waits, so that a peer which does not answer is awaited only once.
    let start = Instant::now();
    for patience in [Duration::ZERO, DELIVERY] {
        for comm in idle.iter().filter(|comm| !comm.condition.has_failed()) {
            if let Some(control) = comm.control.try_lock() {
                control.announce_process_exit(patience.saturating_sub(start.elapsed()));
            }
        }
    }
    senders.into_iter().for_each(|sender| drop(sender.join()));
    if idle.len() == all.len() && relay::is_relaying() {
        // The others would otherwise learn that this rank has left only from its end.
        for comm in idle
            .iter()
            .filter(|comm| comm.condition.own_exit().is_none())
        {
            comm.condition.announce_exit(ExitReason::Draining);
        }
        tracing::info!(target: "INIT", "this process stays until no other needs it as a relay");
        relay::finish_relaying();
    }
}
