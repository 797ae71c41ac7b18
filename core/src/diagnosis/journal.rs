//! A rank's recent calls. Collectives are numbered from one, and so are the sends to each peer, and
//! the receives from each.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyccl_planner::{Operation, Rank, Selection, Shape};
use serde::{Deserialize, Serialize};

use crate::call::PlanKey;
use crate::schedule::signature;

pub(crate) struct Journal {
    pub(super) entries: VecDeque<Entry>,
    /// How many entries are kept at least.
    window: usize,
    size: u32,
    groups: u64,
    collectives: Tally,
    /// The sends to each rank, and the receives from it. Empty until there is one.
    messages: Vec<[Tally; 2]>,
    /// The thread that made the last call.
    pub(super) thread: u64,
    /// The last group that the trace file has.
    pub(super) traced: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub key: PlanKey,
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
struct Tally {
    count: u64,
    hash: u64,
}

/// Stands for all of a rank's collectives up to one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Digest {
    pub(super) number: u64,
    pub(super) hash: u64,
    pub(super) is_exact: bool,
}

/// A rank's recent collectives, and its messages with one peer, each with its number.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Testimony {
    /// With the hash, and the call in words.
    pub(super) collectives: Vec<(u64, u64, String)>,
    /// With the bytes.
    pub(super) sends: Vec<(u64, u64)>,
    pub(super) receives: Vec<(u64, u64)>,
}

/// The numbers of the calls that a peer must have started for a group to end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Needs {
    pub(super) collective: u64,
    pub(super) send: u64,
    pub(super) receive: u64,
    pub(super) exchange: u64,
    /// What the hashes of that send and that receive must be.
    hashes: [u64; 2],
}

const MOST_WINDOWS: usize = 32;
/// A call may yet turn out to be captured, or be taken back, until it is this old.
const SETTLED: Duration = Duration::from_millis(300);

impl Journal {
    pub(super) fn new(size: u32) -> Self {
        Self {
            entries: VecDeque::new(),
            // An all-to-all is 2n messages.
            window: 2048.max(4 * size as usize),
            size,
            groups: 0,
            collectives: Tally::default(),
            messages: Vec::new(),
            thread: thread(),
            traced: 0,
        }
    }

    #[inline]
    pub(super) fn add_group(
        &mut self,
        calls: impl Iterator<Item = PlanKey>,
        chunks_before: u64,
        at: Instant,
    ) {
        self.groups += 1;
        self.thread = thread();
        calls.for_each(|key| self.push(key, chunks_before, at));
    }

    /// Takes the calls of the last group back.
    pub(super) fn retract_group(&mut self) {
        while let Some(entry) = self.entries.pop_back_if(|entry| entry.group == self.groups) {
            let tally = self.tally(entry.key.0.operation);
            tally.count -= 1;
            tally.hash = tally.hash.wrapping_sub(weight(entry.key, entry.number));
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
    pub(super) fn settled_collective(&self, number: Option<u64>, is_done: bool) -> Option<&Entry> {
        let now = Instant::now();
        let is_settled =
            |entry: &&Entry| is_done || now.saturating_duration_since(entry.at) > SETTLED;
        self.entries.front().filter(is_settled)?;
        let mut settled = self.entries.iter().rev().filter(is_settled);
        let entry =
            settled.find(|e| e.message().is_none() && number.is_none_or(|n| e.number <= n))?;
        number
            .is_none_or(|number| number == entry.number)
            .then_some(entry)
    }

    pub(super) fn last_group(&self) -> u64 {
        self.groups
    }

    /// Of at most the `last` so many calls.
    pub(super) fn testify(&self, peer: Rank, last: usize) -> Testimony {
        let mut testimony = Testimony::default();
        for entry in self
            .entries
            .range(self.entries.len().saturating_sub(last)..)
        {
            let (
                number,
                Shape {
                    operation, count, ..
                },
            ) = (entry.number, entry.key.0);
            match operation {
                Operation::Send(to) if to == peer => testimony.sends.push((number, count)),
                Operation::Receive(from) if from == peer => {
                    testimony.receives.push((number, count))
                }
                Operation::Send(_) | Operation::Receive(_) => {}
                _ => testimony
                    .collectives
                    .push((number, entry.hash, entry.to_string())),
            }
        }
        testimony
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
            match entry.key.0.operation {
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
            let entry = entries.find(|entry| (entry.key.0.operation, entry.number) == *call);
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
        let ([send, receive], collective) = (messages.map(|m| m.count), self.collectives.count);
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
            match entry.key.0.operation {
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
    fn push(&mut self, key: PlanKey, chunks_before: u64, at: Instant) {
        let tally = self.tally(key.0.operation);
        tally.count += 1;
        tally.hash = tally.hash.wrapping_add(weight(key, tally.count));
        let (number, hash) = (tally.count, tally.hash);
        let (group, took) = (self.groups, Duration::ZERO);
        self.entries.push_back(Entry {
            key,
            group,
            number,
            hash,
            chunks_before,
            at,
            took,
        });
    }

    #[inline]
    fn tally(&mut self, operation: Operation) -> &mut Tally {
        let Some(peer) = operation.peer() else {
            return &mut self.collectives;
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

impl Entry {
    /// The peer, if it is a send or a receive.
    pub fn message(&self) -> Option<Rank> {
        self.key.0.operation.peer()
    }

    /// Its text, with the `name` of its peer.
    pub fn named(mut self, name: impl Fn(Rank) -> Rank) -> String {
        if let Operation::Send(peer) | Operation::Receive(peer) = &mut self.key.0.operation {
            *peer = name(*peer);
        }
        self.to_string()
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (
            Shape {
                operation,
                data_type,
                count,
            },
            selection,
        ) = self.key;
        f.write_str(operation.name())?;
        match operation.reducer() {
            Some(reducer) => {
                let reducer = format!("{reducer:?}").to_lowercase();
                write!(f, " ({reducer}) of {count} {}", data_type.name())?;
            }
            None => write!(f, " of {count} bytes")?,
        }
        match operation {
            Operation::Send(rank) => write!(f, " to {rank}")?,
            Operation::Receive(rank) => write!(f, " from {rank}")?,
            Operation::Reduce(_, root) | Operation::Broadcast(root) => {
                write!(f, " with root {}", root.0)?
            }
            _ => {}
        }
        if selection != Selection::default() {
            write!(f, " without the algorithms {:#b}", selection.bits())?;
        }
        Ok(())
    }
}

/// What a call adds to its sequence's hash. It is a sum, so that a call can be taken back.
#[inline]
fn weight((shape, selection): PlanKey, number: u64) -> u64 {
    let call = u64::from(signature(&shape)) << 32 | u64::from(selection.bits());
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
