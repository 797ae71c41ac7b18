//! What a rank tells another of its recent calls, when they seem to differ.

use anyccl_planner::Operation;
use serde::{Deserialize, Serialize};

use super::{Calls, Entry, Series};
use crate::{Rank, Words};

/// A rank's recent collectives, and its messages with one peer. Each list is oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct History {
    /// For each `Series`.
    pub collectives: [Vec<Collective>; 2],
    pub sends: Vec<Message>,
    pub receives: Vec<Message>,
    /// The `Collective::call` of every call that a graph has captured.
    pub captured: Vec<u64>,
    /// Whether the rank's device has long been in a call, and waiting for a peer.
    pub is_stuck: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Collective {
    pub number: u64,
    /// Covers every call of its series up to this one.
    pub hash: u64,
    /// Covers this call alone.
    pub call: u64,
    pub text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Message {
    pub number: u64,
    pub bytes: u64,
    pub signature: u32,
    /// Names the collective that it is a part of, if any.
    pub context: String,
}

impl History {
    /// Has at most the `last` so many calls of each kind.
    pub fn of(calls: &Calls, peer: Rank, last: usize) -> Self {
        let journal = calls.journal();
        let collectives = |series| {
            let collective = |entry: &Entry| {
                entry.prefix_in(series).map(|prefix| Collective {
                    number: prefix.count,
                    hash: prefix.hash,
                    call: entry.call_hash(),
                    text: Words(entry.label).call() + &entry.limits(),
                })
            };
            newest(journal.entries.iter().filter_map(collective), last)
        };
        let messages = |operation| {
            let entries = journal
                .entries
                .iter()
                .filter(|e| e.operation() == operation);
            let messages = entries.map(|entry| Message {
                number: entry.prefix.count,
                bytes: entry.label.shape.count,
                signature: entry.label.signature(entry.place),
                context: Words(entry.label).context(),
            });
            newest(messages, last)
        };
        Self {
            collectives: Series::EACH.map(collectives),
            sends: messages(Operation::Send(peer)),
            receives: messages(Operation::Receive(peer)),
            captured: journal.captured.iter().copied().collect(),
            is_stuck: false,
        }
    }
}

fn newest<T>(all: impl DoubleEndedIterator<Item = T>, count: usize) -> Vec<T> {
    let mut newest = Vec::from_iter(all.rev().take(count));
    newest.reverse();
    newest
}
