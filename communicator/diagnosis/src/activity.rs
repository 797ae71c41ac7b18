//! What a rank is doing at one moment, for those who watch a job.

use anyccl_planner::Operation;

use crate::journal::Journal;
use crate::{Chunks, Rank, Recorder};

/// What a rank is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It has no unfinished call that its links show.
    Idle,
    /// Its stream has not come to its first unfinished call.
    Queued,
    /// It is in a call, and waits for these peers, which are in order. There may be none.
    InCall(Vec<Rank>),
}

impl Recorder {
    /// `blocked` gives the peers of the links that cannot move. `shows_waits` says whether the
    /// rank's executor marks a link that it waits for.
    pub fn activity(
        &self,
        chunks: Chunks,
        shows_waits: bool,
        blocked: impl FnOnce() -> Vec<Rank>,
    ) -> Activity {
        if let Some(stall) = &*self.caller_stall.lock() {
            return Activity::InCall(stall.peers.clone());
        }
        let calls = &self.calls;
        let journal = calls.journal();
        let is_running = match self.unfinished(&journal, chunks) {
            _ if chunks.is_active => true,
            Some((group, chunks_before)) => {
                chunks.moved > chunks_before
                    || calls.is_open() && group == journal.groups
                    || !shows_waits && self.only_receives(&journal, group)
            }
            None if calls.is_open() || calls.is_gathering() => true,
            None => return Activity::Idle,
        };
        drop(journal);
        if !is_running {
            return Activity::Queued;
        }
        let mut peers = blocked();
        peers.sort();
        peers.dedup();
        Activity::InCall(peers)
    }

    /// The first unfinished call in words, or else the last one.
    pub fn present_call(&self, chunks: Chunks) -> Option<String> {
        let calls = &self.calls;
        if calls.is_gathering() {
            return Some("an init, split, shrink, grow, suspend or resume".into());
        }
        if !calls.is_exact() && !calls.is_open() {
            return Some("a call or a graph's replay".into());
        }
        let journal = calls.journal();
        let unfinished = self.unfinished(&journal, chunks);
        let mut entries = journal.calls_of(unfinished.map_or(journal.groups, |(group, _)| group));
        let first = entries.next()?.describe(&self.members);
        Some(match entries.count() {
            0 => first,
            more => format!("a group of {first} and {more} more"),
        })
    }

    /// A number that changes whenever the rank makes a call or moves a chunk.
    pub fn progress(&self, chunks: Chunks) -> u64 {
        chunks.moved + self.calls.groups() + self.calls.all_gathers()
    }

    /// Has the timeline follow the last group, from which the caller is returning, if the device has
    /// yet to finish that. Returns whether the timeline has only now got something to look for.
    pub fn follow_last_group(&self, chunks: Chunks) -> bool {
        let journal = self.calls.journal();
        let first = journal.calls_of(journal.groups).next().copied();
        drop(journal);
        let Some(entry) = first.filter(|_| self.calls.is_exact()) else {
            return false;
        };
        let own = entry.chunks_before..chunks.demanded;
        (self.timeline.lock()).add(entry.group, own, entry.at, chunks)
    }

    /// The first group with chunks left to move, and the chunks before it.
    pub(crate) fn unfinished(&self, journal: &Journal, chunks: Chunks) -> Option<(u64, u64)> {
        let is_busy = self.calls.is_exact() && chunks.moved < chunks.demanded;
        is_busy.then(|| journal.group_at(chunks.moved))?
    }

    /// Such a group moves nothing while it waits.
    fn only_receives(&self, journal: &Journal, group: u64) -> bool {
        (journal.calls_of(group)).all(|entry| match entry.operation() {
            Operation::Broadcast(root) => root != self.members.rank,
            operation => matches!(operation, Operation::Receive(_)),
        })
    }
}
