//! A rank's recent calls. Collectives are numbered from one, and so are the sends to each peer, and
//! the receives from each. Every call passes through here, so adding one must stay cheap.

mod calls;
mod digest;
mod entry;
mod history;
mod needs;

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use anyccl_planner::Operation;
use anyccl_scheduler::{Origin, Transfer, opened_by_capture};
pub use calls::Calls;
pub(crate) use digest::Digest;
use entry::Prefix;
pub(crate) use entry::{Entry, Series};
pub(crate) use history::{Collective, History};
pub(crate) use needs::Needs;

pub(crate) struct Journal {
    pub entries: VecDeque<Entry>,
    /// How many entries are kept at least.
    window: usize,
    size: u32,
    groups: u64,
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

impl Journal {
    fn new(size: u32, thread: u64) -> Self {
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
            thread,
        }
    }

    pub fn last_group(&self) -> u64 {
        self.groups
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

    #[inline]
    fn add_group<'a>(
        &mut self,
        transfers: impl Iterator<Item = &'a Transfer>,
        chunks_before: u64,
        at: Instant,
    ) {
        self.groups += 1;
        self.before = self.prefixes;
        transfers.for_each(|transfer| self.push(transfer, chunks_before, at));
    }

    /// Takes the calls of the last group back.
    fn retract_group(&mut self) {
        while let Some(entry) = self.entries.pop_back_if(|entry| entry.group == self.groups) {
            (self.prefix_of(entry.operation())).pop(entry.label.hash, entry.selection);
        }
        self.prefixes = self.before;
    }

    /// Notes that a graph captures the last group.
    fn capture_group(&mut self, opens_places: bool) {
        for entry in last_group(&mut self.entries, self.groups) {
            if opens_places {
                entry.place |= opened_by_capture(entry.place);
            }
            self.captured.insert(entry.call_hash());
        }
    }

    /// Notes that the caller has returned from the last group.
    fn time_group(&mut self, now: Instant) {
        for entry in last_group(&mut self.entries, self.groups) {
            entry.took = now.saturating_duration_since(entry.at);
        }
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
        let Transfer {
            ref label,
            selection,
            ..
        } = *transfer;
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
