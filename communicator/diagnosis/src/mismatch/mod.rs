//! Finds the rank that made another call.
//!
//! Ranks send their neighbours a digest of their collectives all the time, so a mismatch shows even
//! if it never meets on a link, or stalls nobody. A rank that sees one, there or on a link, asks its
//! neighbours for their histories, and names those that are in the minority.

mod comparison;
mod difference;

use std::collections::BTreeMap;
use std::time::Duration;

use anyccl_control::ExitReason;
use comparison::{Comparison, Mismatch};

use crate::journal::{Digest, History, Series};
use crate::message::{Message, Outbox};
use crate::recorder::Stall;
use crate::{Error, Instant, Rank, Recorder, Snapshot};

#[derive(Default)]
pub(crate) struct Detector {
    /// The number of the last digest that each peer was sent, and when any was due.
    sent: BTreeMap<(Rank, Series), u64>,
    sent_at: Option<Instant>,
    /// The peers' digests that this rank has yet to confirm.
    digests: BTreeMap<(Rank, Series), Digest>,
    /// The histories that peers sent unasked, as they finished.
    final_histories: BTreeMap<Rank, History>,
    /// A peer whose messages are not those of this rank.
    pub suspect: Option<Rank>,
    comparison: Option<Comparison>,
    has_reported: bool,
    has_warned: bool,
    /// When a difference last turned out to be one that replays may explain.
    excused: Option<Instant>,
    /// Whether this rank has long been in a call, and waiting for a peer.
    is_stuck: bool,
}

const DIGEST_EVERY: Duration = Duration::from_millis(250);
/// The neighbours take turns, so many at a time, since each digest wakes a control thread.
const MOST_TOLD: usize = 3;
/// The most neighbours that are asked for their histories.
const MOST_ASKED: usize = 16;
/// How many calls of each kind a final history has.
const FINAL_CALLS: usize = 16;
/// How long every rank must have waited, for a difference that replays may explain to be the cause.
const STUCK: Duration = Duration::from_secs(3);
/// The most ranks that are all asked whether they have.
const MOST_RANKS: u32 = 128;

impl Detector {
    pub fn handle_digest(&mut self, rank: Rank, digest: Digest) {
        self.digests.insert((rank, digest.series), digest);
    }

    pub fn handle_history(&mut self, rank: Rank, history: History) {
        match &mut self.comparison {
            Some(comparison) => drop(comparison.histories.insert(rank, Some(history))),
            None => drop(self.final_histories.insert(rank, history)),
        }
    }

    pub fn history_for(&self, peer: Rank, recorder: &Recorder) -> History {
        History {
            is_stuck: self.is_stuck,
            ..History::of(&recorder.calls, peer, usize::MAX)
        }
    }

    pub fn is_comparing(&self) -> bool {
        self.comparison.is_some()
    }

    /// Returns the error for a mismatch, at most once.
    pub fn advance(
        &mut self,
        recorder: &Recorder,
        snapshot: &Snapshot,
        stall: Option<&Stall>,
        outbox: &mut Outbox,
    ) -> Option<Error> {
        let now = snapshot.now;
        // A stream that has yet to come to its call is late, and not stuck.
        self.is_stuck = stall.is_some_and(|stall| now - stall.since > STUCK)
            && (recorder.calls.is_open() || snapshot.chunks.is_active);
        let suspect = self.suspect.take().filter(|_| !snapshot.has_failed);
        let suspect = (snapshot.mismatched_peer.or(suspect)).filter(|_| !self.has_reported);
        let by_digest = self.exchange_digests(recorder, snapshot, outbox);
        if let Some((is_binding, peer)) = suspect.map(|peer| (true, peer)).or(by_digest)
            && (self.comparison.as_ref()).is_none_or(|running| is_binding && !running.is_binding)
        {
            self.start_comparison(peer, is_binding, recorder, snapshot, outbox);
        }

        let comparison = self.comparison.as_mut()?;
        let Mismatch { text, is_certain } = comparison.advance(recorder, snapshot, outbox)?;
        let comparison = self.comparison.take()?;
        let is_deadlock = self.is_stuck && comparison.stuck_ranks() + 1 == recorder.members.size;
        if comparison.is_binding || is_certain || is_deadlock {
            self.has_reported = true;
            return Some(Error::usage(format_args!(
                "{text}; ranks must agree on the operation, count, type, operator and root of each \
                 call, and on their order"
            )));
        }
        self.excused = Some(now);
        if self.is_stuck && !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "{} is stalled, perhaps because {text}; this counts a captured call once, however \
                 often it is replayed",
                recorder.members.name_of(recorder.members.rank)
            );
        }
        None
    }

    fn start_comparison(
        &mut self,
        suspect: Rank,
        is_binding: bool,
        recorder: &Recorder,
        snapshot: &Snapshot,
        outbox: &mut Outbox,
    ) {
        let members = &recorder.members;
        let mut asked = Vec::from_iter(snapshot.neighbours.iter().copied().take(MOST_ASKED));
        asked.push(suspect);
        if !is_binding && self.is_stuck && members.size <= MOST_RANKS {
            asked.extend((0..members.size).map(Rank).filter(|&r| r != members.rank));
        }
        let mut histories = BTreeMap::from_iter(asked.into_iter().map(|rank| (rank, None)));
        let request = |&rank| (rank, Message::HistoryRequest);
        outbox.extend(histories.keys().map(request));
        let known = std::mem::take(&mut self.final_histories).into_iter();
        histories.extend(known.map(|(rank, history)| (rank, Some(history))));
        self.comparison = Some(Comparison {
            histories,
            is_binding,
            started: snapshot.now,
            asked: snapshot.now,
        });
    }

    /// Sends digests when they are due. Returns a peer whose own differ, after whether that is
    /// binding.
    fn exchange_digests(
        &mut self,
        recorder: &Recorder,
        snapshot: &Snapshot,
        outbox: &mut Outbox,
    ) -> Option<(bool, Rank)> {
        let Snapshot { now, call_time, .. } = *snapshot;
        let calls = &recorder.calls;
        let is_final = snapshot.is_closing && snapshot.own_exit == Some(ExitReason::Finished);
        let is_due = self.sent_at.is_none_or(|at| now - at > DIGEST_EVERY) && !snapshot.has_failed;
        if !is_final && !is_due {
            return None;
        }
        self.sent_at = Some(now);
        // It can no longer be asked for them.
        for &peer in snapshot.neighbours.iter().filter(|_| is_final) {
            let history = History::of(calls, peer, FINAL_CALLS);
            outbox.push((peer, Message::History(history)));
        }
        let settled_by = (!is_final).then_some(call_time);
        let digests = Series::EACH.map(|series| Digest::of(calls, series, None, settled_by));
        for digest in digests.into_iter().flatten() {
            let last = |peer| self.sent.get(&(peer, digest.series)).copied();
            let mut peers = snapshot.neighbours.to_vec();
            peers.retain(|&peer| last(peer) != Some(digest.number));
            peers.sort_by_key(|&peer| last(peer));
            peers.truncate(if is_final { usize::MAX } else { MOST_TOLD });
            for peer in peers {
                self.sent.insert((peer, digest.series), digest.number);
                outbox.push((peer, Message::Digest(digest)));
            }
        }
        settled_by?;

        let may_ask = (self.excused).is_none_or(|at| self.is_stuck && now - at > STUCK / 2);
        let mut suspect = None;
        self.digests.retain(|&(rank, series), theirs| {
            let Some(own) = Digest::of(calls, series, Some(theirs.number), settled_by) else {
                return true;
            };
            let is_binding = own.is_exact && theirs.is_exact;
            if own.hash != theirs.hash && (is_binding || may_ask) {
                suspect = suspect.max(Some((is_binding, rank)));
            }
            own.hash != theirs.hash
        });
        suspect
    }
}
