//! Where a rank's calls have come to: its journal, and whether it is in a call or an all-gather.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use anyccl_planner::Operation;
use anyccl_scheduler::Transfer;
use parking_lot::{Mutex, MutexGuard};

use super::{Entry, Journal};
use crate::Rank;

/// What the caller writes and the control thread reads. The atomics order nothing: a stale value
/// only delays a diagnosis.
pub struct Calls {
    journal: Mutex<Journal>,
    is_open: AtomicBool,
    is_exact: AtomicBool,
    /// Twice the all-gathers that have started, less one during an all-gather.
    all_gathers: AtomicU64,
    /// How many chunks are known to have moved. On the host, where calls end as they are made, all.
    moved: AtomicU64,
}

impl Calls {
    /// For a communicator of `size` ranks, on a device that is the host's or not.
    pub fn new(size: u32, is_host: bool) -> Self {
        Self {
            journal: Mutex::new(Journal::new(size, this_thread())),
            is_open: AtomicBool::new(false),
            is_exact: AtomicBool::new(true),
            all_gathers: AtomicU64::new(0),
            moved: AtomicU64::new(if is_host { u64::MAX } else { 0 }),
        }
    }

    /// Notes a group. Groups must be noted in the order in which they run, each with the number of
    /// chunks that those before it move.
    #[inline]
    pub fn begin<'a>(
        &self,
        transfers: impl Iterator<Item = &'a Transfer>,
        chunks_before: u64,
        now: Instant,
    ) {
        let mut journal = self.journal();
        journal.trim(self.moved.load(Relaxed));
        journal.add_group(transfers, chunks_before, now);
        journal.thread = this_thread();
        self.is_open.store(true, Relaxed);
    }

    /// Notes that the caller returns from the last group. With `now`, a trace shows how long it took.
    #[inline]
    pub fn end(&self, now: Option<Instant>) {
        self.is_open.store(false, Relaxed);
        if let Some(now) = now {
            self.journal().time_group(now);
        }
    }

    /// Takes the last group back, because it was refused and the communicator goes on without it.
    pub fn retract(&self) {
        self.journal().retract_group();
    }

    /// Notes that a graph captures the last group, and whether its signatures then have open places.
    pub fn captured(&self, opens_places: bool) {
        self.is_exact.store(false, Relaxed);
        self.journal().capture_group(opens_places);
    }

    /// Runs an all-gather of the control plane, so that a wait for it can be followed.
    pub fn during_all_gather<T>(&self, all_gather: impl FnOnce() -> T) -> T {
        self.all_gathers.fetch_add(1, Relaxed);
        let outcome = all_gather();
        self.all_gathers.fetch_add(1, Relaxed);
        outcome
    }

    /// A number for the thread that made the last call.
    pub fn thread(&self) -> u64 {
        self.journal().thread
    }

    /// How many groups have started.
    pub fn groups(&self) -> u64 {
        self.journal().last_group()
    }

    /// Whether the caller has yet to return from the last group.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    /// Whether the journal has the calls that ran. A graph's replays are not in it.
    pub fn is_exact(&self) -> bool {
        self.is_exact.load(Relaxed)
    }

    /// How many all-gathers have started.
    pub(crate) fn all_gathers(&self) -> u64 {
        self.all_gathers.load(Relaxed).div_ceil(2)
    }

    pub(crate) fn is_gathering(&self) -> bool {
        self.all_gathers.load(Relaxed) % 2 == 1
    }

    pub(crate) fn note_moved(&self, moved: u64) {
        self.moved.fetch_max(moved, Relaxed);
    }

    /// Whether the last group only takes in what others have sent, and no all-gather is going on.
    pub(crate) fn only_receives(&self, own: Rank) -> bool {
        let journal = self.journal();
        let mut calls = journal.calls_of(journal.last_group()).peekable();
        let receives = |entry: &Entry| match entry.operation() {
            Operation::Broadcast(root) => root != own,
            operation => matches!(operation, Operation::Receive(_)),
        };
        !self.is_gathering() && calls.peek().is_some() && calls.all(receives)
    }

    #[inline]
    pub(crate) fn journal(&self) -> MutexGuard<'_, Journal> {
        self.journal.lock()
    }
}

/// A number that no other thread has had.
#[inline]
fn this_thread() -> u64 {
    static THREADS: AtomicU64 = AtomicU64::new(0);
    thread_local!(static NUMBER: u64 = THREADS.fetch_add(1, Relaxed));
    NUMBER.with(|&number| number)
}
