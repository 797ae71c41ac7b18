//! A rank's recent calls. Collectives are numbered from one, and so are the sends to each peer, and
//! the receives from each. Every call passes through here, so adding one must stay cheap.

mod digest;
mod entry;
mod history;
mod needs;

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use anyccl_planner::{Operation, Rank};
use anyccl_scheduler::{Origin, Transfer, opened_by_capture};
pub(crate) use digest::Digest;
use entry::Prefix;
pub(crate) use entry::{Entry, Series};
pub(crate) use history::{Collective, History};
pub(crate) use needs::Needs;
use parking_lot::{Mutex, MutexGuard};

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

pub(crate) struct Journal {
    pub entries: VecDeque<Entry>,
    /// How many entries are kept at least.
    window: usize,
    size: u32,
    /// How many groups have started, which is also the number of the last.
    pub groups: u64,
    prefixes: Prefixes,
    /// What those were before the last group.
    before: Prefixes,
    /// The `Entry::call_hash` of each collective that a graph has captured.
    captured: BTreeSet<u64>,
    /// The sends to each rank, and the receives from it. Empty until there is one.
    messages: Vec<[Prefix; 2]>,
    /// The thread that made the last call.
    thread: u64,
}

/// How far a rank's collectives have come.
#[derive(Clone, Copy, Default)]
struct Prefixes {
    planned: Prefix,
    series: [Prefix; 2],
    /// Whether there has been an exchange of messages, which ends `Series::All`.
    has_exchanged: bool,
}

const MOST_WINDOWS: usize = 32;

impl Calls {
    /// For a communicator of `size` ranks, on a device that is the host's or not.
    pub fn new(size: u32, is_host: bool) -> Self {
        Self {
            journal: Mutex::new(Journal::new(size)),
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
        journal.groups += 1;
        journal.before = journal.prefixes;
        transfers.for_each(|transfer| journal.push(transfer, chunks_before, now));
        journal.thread = this_thread();
        self.is_open.store(true, Relaxed);
    }

    /// Notes that the caller returns from the last group. With `now`, a trace shows how long it took.
    #[inline]
    pub fn end(&self, now: Option<Instant>) {
        self.is_open.store(false, Relaxed);
        if let Some(now) = now {
            let journal = &mut *self.journal();
            for entry in last_group(&mut journal.entries, journal.groups) {
                entry.took = now.saturating_duration_since(entry.at);
            }
        }
    }

    /// Takes the last group back, because it was refused and the communicator goes on without it.
    pub fn retract(&self) {
        let journal = &mut *self.journal();
        while let Some(entry) = journal.entries.pop_back_if(|e| e.group == journal.groups) {
            let prefix = journal.prefix_of(entry.operation());
            prefix.pop(entry.label.hash, entry.selection);
        }
        journal.prefixes = journal.before;
    }

    /// Notes that the rank's streams may from now on wait in calls that no link shows.
    pub fn allow_hidden_calls(&self) {
        self.is_exact.store(false, Relaxed);
    }

    /// Notes that a graph captures the last group, and whether its signatures then have open places.
    pub fn captured(&self, opens_places: bool) {
        self.is_exact.store(false, Relaxed);
        let journal = &mut *self.journal();
        for entry in last_group(&mut journal.entries, journal.groups) {
            if opens_places {
                entry.place |= opened_by_capture(entry.place);
            }
            journal.captured.insert(entry.call_hash());
        }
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

    /// When the group that is running once `moved` chunks have was made.
    pub fn made_at(&self, moved: u64) -> Option<Instant> {
        let journal = self.journal();
        let (group, _) = journal.group_at(moved)?;
        Some(journal.calls_of(group).next()?.at)
    }

    /// How many groups have started.
    pub fn groups(&self) -> u64 {
        self.journal().groups
    }

    /// How many collectives it has made that every rank makes alike, unless a graph hides that.
    pub fn collectives(&self) -> Option<u64> {
        let counted = self.journal().prefixes.series[Series::Counted as usize];
        self.is_exact().then_some(counted.count)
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
        let mut calls = journal.calls_of(journal.groups).peekable();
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

impl Journal {
    fn new(size: u32) -> Self {
        // An all-to-all is 2n messages.
        let window = 2048.max(4 * size as usize);
        Self {
            // Growing would double it, and each call writes to the part that was used longest ago.
            entries: VecDeque::with_capacity(window + 2 * size as usize),
            window,
            size,
            groups: 0,
            prefixes: Prefixes::default(),
            before: Prefixes::default(),
            captured: BTreeSet::new(),
            messages: Vec::new(),
            thread: this_thread(),
        }
    }

    /// The group that is running once `moved` chunks have, with the chunks before it. Groups end in
    /// order, so it is the last that can have started.
    pub fn group_at(&self, moved: u64) -> Option<(u64, u64)> {
        let entry = self.entries.iter().rfind(|e| e.chunks_before <= moved)?;
        Some((entry.group, entry.chunks_before))
    }

    pub fn calls_of(&self, group: u64) -> impl Iterator<Item = &Entry> {
        let start = self.entries.partition_point(|entry| entry.group < group);
        (self.entries.range(start..)).take_while(move |entry| entry.group == group)
    }

    /// Keeps a window of calls before the one that is running, and within reason all after it.
    #[inline]
    fn trim(&mut self, moved: u64) {
        while let Some(entry) = self.entries.get(self.window)
            && (entry.chunks_before <= moved || self.entries.len() > MOST_WINDOWS * self.window)
        {
            self.entries.pop_front();
        }
    }

    #[inline]
    fn push(&mut self, transfer: &Transfer, chunks_before: u64, at: Instant) {
        let label = &transfer.label;
        let selection = transfer.selection;
        let [all, counted] = &mut self.prefixes.series;
        let has_exchanged = &mut self.prefixes.has_exchanged;
        if label.origin == Origin::Exchange && !std::mem::replace(has_exchanged, true) {
            // The messages of a group may stand for an all-to-all anywhere in it.
            for entry in last_group(&mut self.entries, self.groups) {
                entry.in_series[Series::All as usize] = Prefix::default();
            }
        }
        let opens_call = label.is_first && !label.is_lone_message() && !*has_exchanged;
        let among_all = opens_call.then(|| all.push(label.hash_of_call(), selection));
        let among_counted = label
            .is_counted()
            .then(|| counted.push(label.hash, selection));
        let prefix = (self.prefix_of(label.shape.operation)).push(label.hash, selection);
        self.entries.push_back(Entry {
            label: *label,
            selection,
            place: transfer.place,
            prefix,
            in_series: [
                among_all.unwrap_or_default(),
                among_counted.unwrap_or_default(),
            ],
            group: self.groups,
            chunks_before,
            at,
            took: Duration::ZERO,
        });
    }

    /// That of the sequence in which such calls are numbered.
    #[inline]
    fn prefix_of(&mut self, operation: Operation) -> &mut Prefix {
        let Some(peer) = operation.peer() else {
            return &mut self.prefixes.planned;
        };
        self.messages.resize(self.size as usize, Default::default());
        &mut self.messages[peer.index()][usize::from(matches!(operation, Operation::Receive(_)))]
    }
}

fn last_group(entries: &mut VecDeque<Entry>, group: u64) -> impl Iterator<Item = &mut Entry> {
    (entries.iter_mut().rev()).take_while(move |entry| entry.group == group)
}

/// A number that no other thread has had.
#[inline]
fn this_thread() -> u64 {
    static THREADS: AtomicU64 = AtomicU64::new(0);
    thread_local!(static NUMBER: u64 = THREADS.fetch_add(1, Relaxed));
    NUMBER.with(|&number| number)
}
