//! What a rank that waits needs of a peer, in numbers that both know.

use std::time::Instant;

use anyccl_planner::Operation;
use serde::{Deserialize, Serialize};

use super::Journal;
use crate::Rank;

/// The numbers of the calls that a peer must have started for a group to end. Zero means none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Needs {
    pub collective: u64,
    pub send: u64,
    pub receive: u64,
    /// Among those of the control plane.
    pub all_gather: u64,
    /// Whether the rank has its links, and waits for data. Otherwise a link will do.
    pub has_link: bool,
    send_hash: u64,
    receive_hash: u64,
}

impl Needs {
    pub fn of_all_gather(all_gather: u64) -> Self {
        Self {
            all_gather,
            ..Self::default()
        }
    }

    /// What `group` needs of `peer`. Until it runs, only what it needs for certain: a send, a
    /// broadcast or a reduce may end without the peer.
    pub fn of_group(journal: &Journal, group: u64, peer: Rank, is_running: bool) -> Self {
        let mut needs = Self::default();
        for entry in journal.calls_of(group) {
            match entry.operation() {
                Operation::Send(to) if to == peer && is_running => {
                    needs.receive = entry.prefix.count;
                    needs.receive_hash = entry.prefix.hash;
                }
                Operation::Receive(from) if from == peer => {
                    needs.send = entry.prefix.count;
                    needs.send_hash = entry.prefix.hash;
                }
                Operation::Send(_) | Operation::Receive(_) => {}
                operation if operation.root().is_some() && !is_running => {}
                _ => needs.collective = entry.prefix.count,
            }
        }
        needs
    }

    /// The most that `peer` can need of this rank's groups up to `group`.
    pub fn met(journal: &Journal, group: u64, peer: Rank) -> Self {
        let messages = journal.messages.get(peer.index()).copied();
        let [send, receive] = messages.unwrap_or_default().map(|prefix| prefix.count);
        let mut met = Self {
            collective: journal.prefixes.planned.count,
            send,
            receive,
            ..Self::default()
        };
        for entry in (journal.entries.iter().rev()).take_while(|entry| entry.group > group) {
            match entry.operation() {
                Operation::Send(to) => met.send -= u64::from(to == peer),
                Operation::Receive(from) => met.receive -= u64::from(from == peer),
                _ => met.collective -= 1,
            }
        }
        met
    }

    /// Whether the messages in this rank's `journal` are other ones than `peer` needs.
    pub fn contradict(&self, journal: &Journal, peer: Rank, now: Instant) -> bool {
        let differs = |operation, number, hash| {
            let mut entries = journal.entries.iter().rev();
            let entry = entries.find(|e| e.operation() == operation && e.prefix.count == number);
            entry.is_some_and(|entry| entry.prefix.hash != hash && entry.is_settled(now))
        };
        self.send > 0 && differs(Operation::Send(peer), self.send, self.send_hash)
            || self.receive > 0
                && differs(Operation::Receive(peer), self.receive, self.receive_hash)
    }
}
