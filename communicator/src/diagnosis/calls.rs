//! Where a rank's calls have come to: its journal, and whether it is in a call or an exchange.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use anyccl_planner::{Operation, Rank};
use anyccl_scheduler::Transfer;
use parking_lot::{Mutex, MutexGuard};

use super::journal::{Digest, Entry, Journal, Series};

/// What the caller writes and the control thread reads. The atomics order nothing: a stale value
/// only delays a diagnosis.
pub(crate) struct Calls {
    journal: Mutex<Journal>,
    /// Whether the caller has yet to return from the last group.
    is_open: AtomicBool,
    /// Whether the journal has the calls that ran. A graph's replays are not in it.
    is_exact: AtomicBool,
    /// Twice the exchanges that have started, less one during an exchange.
    exchanges: AtomicU64,
    /// How many chunks are known to have moved. On the host, where calls end as they are made, all.
    moved: AtomicU64,
    /// Whether the ends of calls are timed.
    is_traced: bool,
}

pub(crate) struct Exchanging<'a>(&'a Calls);

impl Calls {
    pub fn new(size: u32, is_host: bool, is_traced: bool) -> Self {
        Self {
            journal: Mutex::new(Journal::new(size)),
            is_open: AtomicBool::new(false),
            is_exact: AtomicBool::new(true),
            exchanges: AtomicU64::new(0),
            moved: AtomicU64::new(if is_host { u64::MAX } else { 0 }),
            is_traced,
        }
    }

    /// Notes a group. Groups must be noted in the order in which they run.
    #[inline]
    pub fn begin<'a>(&self, calls: impl Iterator<Item = &'a Transfer>, chunks_before: u64) {
        let (at, mut journal) = (Instant::now(), self.journal.lock());
        journal.trim(self.moved.load(Relaxed));
        journal.add_group(calls, chunks_before, at);
        self.is_open.store(true, Relaxed);
    }

    /// Takes the last group back, because it was refused and the communicator goes on without it.
    pub fn retract(&self) {
        self.journal.lock().retract_group();
    }

    /// Notes that the caller returns from the last group.
    #[inline]
    pub fn end(&self) {
        self.is_open.store(false, Relaxed);
        if self.is_traced {
            self.journal.lock().time_group();
        }
    }

    pub fn exchange(&self) -> Exchanging<'_> {
        self.exchanges.fetch_add(1, Relaxed);
        Exchanging(self)
    }

    pub fn note_moved(&self, moved: impl FnOnce() -> u64) {
        if self.moved.load(Relaxed) != u64::MAX {
            self.moved.store(moved(), Relaxed);
        }
    }

    /// Whether the last group only takes in what others have sent, and no exchange is going on.
    pub fn only_receives(&self, own: Rank) -> bool {
        let journal = self.journal();
        let mut calls = journal.calls_of(journal.last_group()).peekable();
        let receives = |entry: &Entry| match entry.operation() {
            Operation::Broadcast(root) => root != own,
            operation => matches!(operation, Operation::Receive(_)),
        };
        !self.exchanges().1 && calls.peek().is_some() && calls.all(receives)
    }

    /// Notes that a graph captures the last group.
    pub fn captured(&self, opens_places: bool) {
        self.is_exact.store(false, Relaxed);
        self.journal().capture_group(opens_places);
    }

    pub(super) fn journal(&self) -> MutexGuard<'_, Journal> {
        self.journal.lock()
    }

    /// A number for the thread that made the last call.
    pub fn thread(&self) -> u64 {
        self.journal().thread
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub fn is_exact(&self) -> bool {
        self.is_exact.load(Relaxed)
    }

    /// How many exchanges have started, and whether the last is still going on.
    pub(super) fn exchanges(&self) -> (u64, bool) {
        let count = self.exchanges.load(Relaxed);
        (count.div_ceil(2), count % 2 == 1)
    }

    /// That of collective `number`, or of the last one, once it has settled or the rank `is_done`.
    pub(super) fn digest(
        &self,
        series: Series,
        number: Option<u64>,
        is_done: bool,
    ) -> Option<Digest> {
        let tally = self.journal().settled_collective(series, number, is_done)?;
        Some(Digest {
            series,
            number: tally.count,
            hash: tally.hash,
            is_exact: self.is_exact(),
        })
    }
}

impl Drop for Exchanging<'_> {
    fn drop(&mut self) {
        self.0.exchanges.fetch_add(1, Relaxed);
    }
}
