//! A rank's recent calls. Collectives are numbered from one, and so are the sends to each peer, and
//! the receives from each.

use std::collections::{HashSet, VecDeque};
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyccl_planner::{Operation, Rank, Selection};
use anyccl_scheduler::{Label, Origin, Transfer, opened_by_capture};
use serde::{Deserialize, Serialize};

use super::testimony::{Collective, Message, Testimony};

pub(crate) struct Journal {
    pub(super) entries: VecDeque<Entry>,
    /// How many entries are kept at least.
    window: usize,
    size: u32,
    groups: u64,
    pub(super) state: State,
    /// What that was before the last group.
    before: State,
    /// The `Entry::call` of each collective that a graph has captured.
    captured: HashSet<u64>,
    /// The sends to each rank, and the receives from it. Empty until there is one.
    messages: Vec<[Tally; 2]>,
    /// The thread that made the last call.
    pub(super) thread: u64,
    /// The last group that the trace file has.
    pub(super) traced: u64,
}

/// How far a rank's collectives have come.
#[derive(Clone, Copy)]
pub(super) struct State {
    planned: Tally,
    all: Tally,
    /// Whether there has been an exchange of messages, which ends `Series::All`.
    has_exchanged: bool,
    counted: Tally,
}

/// A way to number a rank's collectives that every rank shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) enum Series {
    /// It ends at a rank's first exchange of messages, which may stand for an all-to-all.
    All,
    /// All but the all-to-alls.
    Counted,
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    label: Label,
    selection: Selection,
    place: u16,
    /// Its number and hash in `Series::All`, if it opens a collective there. Else the count is zero.
    among_all: Tally,
    /// Likewise in `Series::Counted`.
    among_counted: Tally,
    pub group: u64,
    pub number: u64,
    /// Covers every call of its sequence up to this one.
    pub hash: u64,
    /// The chunks that the groups before this one move.
    chunks_before: u64,
    pub at: Instant,
    /// How long the caller took, if that is timed.
    pub took: Duration,
}

/// The calls of one sequence so far.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub count: u64,
    pub hash: u64,
}

/// Stands for all of a rank's collectives up to one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Digest {
    pub(super) series: Series,
    pub(super) number: u64,
    pub(super) hash: u64,
    pub(super) is_exact: bool,
}

/// The numbers of the calls that a peer must have started for a group to end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Needs {
    pub(super) collective: u64,
    pub(super) send: u64,
    pub(super) receive: u64,
    pub(super) exchange: u64,
    /// Whether the asker waits for the data of that send. Otherwise the link will do.
    pub(super) has_link: bool,
    /// What the hashes of that send and that receive must be.
    hashes: [u64; 2],
}

const MOST_WINDOWS: usize = 32;
/// A call may yet turn out to be captured, or be taken back, until it is this old.
const SETTLED: Duration = Duration::from_millis(300);

impl Journal {
    pub(super) fn new(size: u32) -> Self {
        let state = State {
            planned: Tally::default(),
            all: Tally::default(),
            has_exchanged: false,
            counted: Tally::default(),
        };
        // An all-to-all is 2n messages.
        let window = 2048.max(4 * size as usize);
        Self {
            // Growing would double it, and each call writes to the part that was used longest ago.
            entries: VecDeque::with_capacity(window + 2 * size as usize),
            window,
            size,
            groups: 0,
            state,
            before: state,
            captured: HashSet::new(),
            messages: Vec::new(),
            thread: thread(),
            traced: 0,
        }
    }

    #[inline]
    pub(super) fn add_group<'a>(
        &mut self,
        calls: impl Iterator<Item = &'a Transfer>,
        chunks_before: u64,
        at: Instant,
    ) {
        self.groups += 1;
        (self.thread, self.before) = (thread(), self.state);
        calls.for_each(|call| self.push(call, chunks_before, at));
    }

    /// Takes the calls of the last group back.
    pub(super) fn retract_group(&mut self) {
        while let Some(entry) = self.entries.pop_back_if(|entry| entry.group == self.groups) {
            let tally = self.tally(entry.operation());
            tally.count -= 1;
            let weight = weight(entry.label.hash, entry.selection, entry.number);
            tally.hash = tally.hash.wrapping_sub(weight);
        }
        self.state = self.before;
    }

    /// Notes that a graph captures the last group.
    pub(super) fn capture_group(&mut self, is_open: bool) {
        let entries = self.entries.iter_mut().rev();
        for entry in entries.take_while(|entry| entry.group == self.groups) {
            if is_open {
                entry.place |= opened_by_capture(entry.place);
            }
            self.captured.insert(entry.call());
        }
    }

    /// Notes that the caller has returned from the last group.
    pub(super) fn time_group(&mut self) {
        let entries = self.entries.iter_mut().rev();
        let entries = entries.take_while(|entry| entry.group == self.groups);
        entries.for_each(|entry| entry.took = entry.at.elapsed());
    }

    /// Collective `number`, or the last one, among those that have settled. All have once the rank
    /// `is_done`.
    pub(super) fn settled_collective(
        &self,
        series: Series,
        number: Option<u64>,
        is_done: bool,
    ) -> Option<Tally> {
        let now = Instant::now();
        let is_settled =
            |entry: &&Entry| is_done || now.saturating_duration_since(entry.at) > SETTLED;
        let latest = match series {
            Series::All => self.state.all,
            Series::Counted => self.state.counted,
        };
        // This spares the caller, who needs the lock, a search of all entries.
        self.entries
            .front()
            .filter(|entry| latest.count > 0 && is_settled(entry))?;
        let settled = self.entries.iter().rev().filter(is_settled);
        let mut tallies = settled.filter_map(|entry| entry.tally_in(series));
        let tally = tallies.find(|tally| number.is_none_or(|number| tally.count <= number))?;
        (number.is_none_or(|number| number == tally.count)).then_some(tally)
    }

    pub(super) fn last_group(&self) -> u64 {
        self.groups
    }

    /// Has at most the `last` so many calls of each kind.
    pub(super) fn testify(&self, peer: Rank, last: usize) -> Testimony {
        fn newest<T>(all: impl DoubleEndedIterator<Item = T>, last: usize) -> Vec<T> {
            let mut newest: Vec<_> = all.rev().take(last).collect();
            newest.reverse();
            newest
        }
        let collectives = |series| {
            let calls = self.entries.iter().filter_map(|entry| {
                let Tally { count, hash } = entry.tally_in(series)?;
                Some(Collective {
                    number: count,
                    hash,
                    call: entry.call(),
                    text: entry.label.call() + &entry.limits(),
                })
            });
            newest(calls, last)
        };
        let messages = |operation| {
            let entries = self.entries.iter().filter(|e| e.operation() == operation);
            let messages = entries.map(|entry| Message {
                number: entry.number,
                bytes: entry.label.shape.count,
                signature: entry.label.signature(entry.place),
                context: entry.label.context(),
            });
            newest(messages, last)
        };
        Testimony {
            collectives: Series::EACH.map(collectives),
            sends: messages(Operation::Send(peer)),
            receives: messages(Operation::Receive(peer)),
            captured: self.captured.iter().copied().collect(),
            is_stuck: false,
        }
    }

    /// The group that is running once `moved` chunks have, with the chunks before it. Groups end in
    /// order, so it is the last that can have started.
    pub(super) fn group_at(&self, moved: u64) -> Option<(u64, u64)> {
        let entry = self
            .entries
            .iter()
            .rfind(|entry| entry.chunks_before <= moved)?;
        Some((entry.group, entry.chunks_before))
    }

    pub(super) fn calls_of(&self, group: u64) -> impl Iterator<Item = &Entry> {
        let start = self.entries.partition_point(|entry| entry.group < group);
        self.entries
            .range(start..)
            .take_while(move |entry| entry.group == group)
    }

    /// What `group` needs of `peer`. Until it runs, only what it needs for certain: a send, a
    /// broadcast or a reduce may end without the peer.
    pub(super) fn needs(&self, group: u64, peer: Rank, is_running: bool) -> Needs {
        let mut needs = Needs::default();
        for entry in self.calls_of(group) {
            match entry.operation() {
                Operation::Send(to) if to == peer && is_running => {
                    (needs.receive, needs.hashes[1]) = (entry.number, entry.hash);
                }
                Operation::Receive(from) if from == peer => {
                    (needs.send, needs.hashes[0]) = (entry.number, entry.hash);
                }
                Operation::Send(_) | Operation::Receive(_) => {}
                operation if operation.root().is_some() && !is_running => {}
                _ => needs.collective = entry.number,
            }
        }
        needs
    }

    /// Whether this rank's messages are other ones than `peer` needs.
    pub(super) fn contradicts(&self, peer: Rank, needs: &Needs) -> bool {
        let wanted = [
            (Operation::Send(peer), needs.send),
            (Operation::Receive(peer), needs.receive),
        ];
        let differs = |(call, hash): (&(Operation, u64), u64)| {
            let mut entries = self.entries.iter().rev();
            let entry = entries.find(|entry| (entry.operation(), entry.number) == *call);
            entry.is_some_and(|entry| entry.hash != hash && entry.at.elapsed() > SETTLED)
        };
        wanted
            .iter()
            .zip(needs.hashes)
            .filter(|(call, _)| call.1 > 0)
            .any(differs)
    }

    /// The most that `peer` can need of the groups up to `group`.
    pub(super) fn started(&self, group: u64, peer: Rank) -> Needs {
        let messages = self.messages.get(peer.index()).copied().unwrap_or_default();
        let ([send, receive], collective) = (messages.map(|m| m.count), self.state.planned.count);
        let mut started = Needs {
            collective,
            send,
            receive,
            ..Needs::default()
        };
        for entry in self
            .entries
            .iter()
            .rev()
            .take_while(|entry| entry.group > group)
        {
            match entry.operation() {
                Operation::Send(to) => started.send -= u64::from(to == peer),
                Operation::Receive(from) => started.receive -= u64::from(from == peer),
                _ => started.collective -= 1,
            }
        }
        started
    }

    /// Keeps a window of calls before the one that is running, and within reason all after it.
    #[inline]
    pub(super) fn trim(&mut self, moved: u64) {
        while let Some(entry) = self.entries.get(self.window)
            && (entry.chunks_before <= moved || self.entries.len() > MOST_WINDOWS * self.window)
        {
            self.entries.pop_front();
        }
    }

    #[inline]
    fn push(&mut self, call: &Transfer, chunks_before: u64, at: Instant) {
        let place = call.place.unwrap_or_default();
        let (label, selection, group) = (&call.label, call.selection, self.groups);
        if label.origin == Origin::Exchange
            && !std::mem::replace(&mut self.state.has_exchanged, true)
        {
            // The messages of a group may stand for an all-to-all anywhere in it.
            let entries = self.entries.iter_mut().rev();
            let entries = entries.take_while(|entry| entry.group == group);
            entries.for_each(|entry| entry.among_all = Tally::default());
        }
        let counts = label.is_first && !label.is_lone_message() && !self.state.has_exchanged;
        let among_all = counts.then(|| self.state.all.add(label.hash_of_call(), selection));
        let among_counted =
            (label.is_counted()).then(|| self.state.counted.add(label.hash, selection));
        let tally = self.tally(label.shape.operation);
        let Tally { count, hash } = tally.add(label.hash, selection);
        self.entries.push_back(Entry {
            label: *label,
            selection,
            place,
            among_all: among_all.unwrap_or_default(),
            among_counted: among_counted.unwrap_or_default(),
            group,
            number: count,
            hash,
            chunks_before,
            at,
            took: Duration::ZERO,
        });
    }

    #[inline]
    fn tally(&mut self, operation: Operation) -> &mut Tally {
        let Some(peer) = operation.peer() else {
            return &mut self.state.planned;
        };
        self.messages.resize(self.size as usize, Default::default());
        &mut self.messages[peer.index()][usize::from(matches!(operation, Operation::Receive(_)))]
    }
}

impl Needs {
    pub(super) fn of_exchange(exchange: u64) -> Self {
        Self {
            exchange,
            ..Self::default()
        }
    }
}

impl Series {
    /// In the order of their discriminants, of which the first says more.
    pub const EACH: [Self; 2] = [Self::All, Self::Counted];
}

impl Tally {
    #[inline]
    fn add(&mut self, call: u64, selection: Selection) -> Self {
        self.count += 1;
        self.hash = self.hash.wrapping_add(weight(call, selection, self.count));
        *self
    }
}

impl Entry {
    /// Its text, with the `name` of its peer.
    pub fn named(mut self, name: impl Fn(Rank) -> Rank) -> String {
        if let Operation::Send(peer) | Operation::Receive(peer) = &mut self.label.shape.operation {
            *peer = name(*peer);
        }
        self.to_string()
    }

    pub fn operation(&self) -> Operation {
        self.label.shape.operation
    }

    /// Stands for the collective that it is a part of, wherever that comes.
    fn call(&self) -> u64 {
        weight(self.label.hash_of_call(), self.selection, 0)
    }

    fn tally_in(&self, series: Series) -> Option<Tally> {
        let tally = match series {
            Series::All => self.among_all,
            Series::Counted => self.among_counted,
        };
        (tally.count > 0).then_some(tally)
    }

    fn limits(&self) -> String {
        match self.selection == Selection::default() {
            true => String::new(),
            false => format!(" without the algorithms {:#b}", self.selection.bits()),
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.label, self.limits())
    }
}

/// What a call adds to its sequence's hash. It is a sum, so that a call can be taken back.
#[inline]
fn weight(call: u64, selection: Selection, number: u64) -> u64 {
    let call = call ^ u64::from(selection.bits());
    let mixed =
        (call ^ number.wrapping_mul(0x9e37_79b9_7f4a_7c15)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (mixed ^ mixed >> 29).wrapping_mul(0x94d0_49bb_1331_11eb)
}

/// A number that no other thread has had.
#[inline]
fn thread() -> u64 {
    static THREADS: AtomicU64 = AtomicU64::new(0);
    thread_local!(static NUMBER: u64 = THREADS.fetch_add(1, Relaxed));
    NUMBER.with(|&number| number)
}
