//! Which of a rank's groups is running, as far as its journal and its links tell.

use crate::chain::{Hop, HopId};
use crate::{Recorder, Snapshot};

/// Where a rank's calls have come to.
pub(super) struct Position {
    /// The first group that has not ended.
    pub running: Option<Hop>,
    /// That group, or else the last one.
    pub started: u64,
    /// Whether the journal can tell.
    pub is_exact: bool,
    /// Whether the running group is still making its links, and so has sent nothing.
    pub is_connecting: bool,
}

impl Position {
    pub fn of(recorder: &Recorder, snapshot: &Snapshot, is_stalled: bool) -> Self {
        let Recorder { calls, members, .. } = recorder;
        let chunks = snapshot.chunks;
        let is_open = calls.is_open();
        let is_gathering = calls.is_gathering();
        let is_busy = is_open || chunks.moved < chunks.demanded;
        let journal = calls.journal();
        let last = journal.groups;
        let found = journal.group_at(chunks.moved);
        let found = found.filter(|_| is_busy && calls.is_exact());
        let is_exact = calls.is_exact() && !snapshot.uses_vendor && found.is_some() == is_busy;
        let (group, chunks_before) = found.filter(|_| is_exact).unwrap_or((last, 0));
        let mut entries = journal.calls_of(group);
        let first = entries.next().map(|entry| entry.describe(members));
        let call = match (first, entries.count()) {
            _ if is_gathering => "an init, split, shrink, grow, suspend or resume".into(),
            (Some(first), 0) if is_exact => first,
            (Some(first), more) if is_exact => format!("a group of {first} and {more} more"),
            _ => "a call".into(),
        };
        drop(journal);
        let is_held_up = is_gathering || if is_exact { is_busy } else { is_stalled };
        let running = is_held_up.then(|| Hop {
            name: members.describe(members.rank),
            call: format!("{call} on communicator {}", recorder.name),
            id: HopId {
                token: recorder.token,
                group,
            },
            // A stream may not have come to its group yet.
            is_running: is_open && group == last
                || is_gathering
                || chunks.moved > chunks_before
                || chunks.is_active,
        });
        Self {
            running,
            started: group,
            is_exact,
            is_connecting: is_exact && is_open && group == last && chunks.demanded == chunks_before,
        }
    }
}
