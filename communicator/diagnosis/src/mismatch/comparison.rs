//! One round of collecting ranks' histories, and what it concludes.

use std::collections::BTreeMap;
use std::time::Duration;

use super::difference::{Difference, odd_message, unmatched_call};
use crate::journal::History;
use crate::message::{Message, Outbox};
use crate::{Instant, Rank, Recorder, Snapshot};

pub(super) struct Comparison {
    /// `None` for a rank that has yet to reply.
    pub histories: BTreeMap<Rank, Option<History>>,
    /// Whether any difference is an error. Graphs can make ranks that agree look different.
    pub is_binding: bool,
    pub started: Instant,
    pub asked: Instant,
}

pub(super) struct Mismatch {
    pub text: String,
    /// Whether it is an error, whatever the graphs.
    pub is_certain: bool,
}

/// Shorter than the time for which the other ranks wait to hear why a link broke.
const LONGEST: Duration = Duration::from_millis(600);
/// While no rank has replied, the host may be stalled, and there is nothing to tell them yet.
const LONGEST_UNANSWERED: Duration = Duration::from_secs(2);
const ASK_EVERY: Duration = Duration::from_millis(150);

impl Comparison {
    /// Returns what differs, once there is no more to learn.
    pub fn advance(
        &mut self,
        recorder: &Recorder,
        snapshot: &Snapshot,
        outbox: &mut Outbox,
    ) -> Option<Mismatch> {
        let longest = match self.received().next() {
            Some(_) => LONGEST,
            None => LONGEST_UNANSWERED,
        };
        let is_over = snapshot.is_closing || snapshot.now - self.started > longest;
        if !is_over && self.histories.values().any(Option::is_none) {
            return None;
        }
        let members = &recorder.members;
        let own = History::of(&recorder.calls, members.rank, usize::MAX);
        let mut all = Vec::from_iter(self.received().chain([(members.rank, &own)]));
        all.sort_by_key(|&(rank, _)| rank);
        let Some(difference) = Difference::first(&all) else {
            return Some(Mismatch {
                text: self.explain_messages(recorder, snapshot),
                is_certain: false,
            });
        };
        // Those that have yet to make the call may break a tie.
        let behind = self
            .received()
            .filter(|(_, each)| difference.is_after(each));
        let behind = Vec::from_iter(behind.map(|(rank, _)| (rank, Message::HistoryRequest)));
        if is_over || behind.is_empty() {
            return Some(Mismatch {
                text: difference.describe(&all, members),
                is_certain: difference.is_beyond_replays(&all),
            });
        }
        if snapshot.now - self.asked > ASK_EVERY {
            self.asked = snapshot.now;
            outbox.extend(behind);
        }
        None
    }

    /// How many of the other ranks have said that they have long been waiting.
    pub fn stuck_ranks(&self) -> u32 {
        self.received().filter(|(_, each)| each.is_stuck).count() as u32
    }

    fn received(&self) -> impl Iterator<Item = (Rank, &History)> {
        let histories = self.histories.iter();
        histories.filter_map(|(&rank, history)| Some((rank, history.as_ref()?)))
    }

    /// What differs, if the collectives do not.
    fn explain_messages(&self, recorder: &Recorder, snapshot: &Snapshot) -> String {
        let members = &recorder.members;
        let own = members.rank;
        let own_history = |peer| History::of(&recorder.calls, peer, usize::MAX);
        let odd = self.received().find_map(|(peer, theirs)| {
            let ours = own_history(peer);
            odd_message((peer, theirs), (own, &ours), members)
                .or_else(|| odd_message((own, &ours), (peer, theirs), members))
        });
        if let Some(text) = odd {
            return text;
        }
        let unreceived = recorder.delivery.lock().unexplained;
        if let Some((unreceived, peer)) = unreceived.zip(snapshot.mismatched_peer) {
            let ours = own_history(peer);
            let theirs = self.histories.get(&peer).cloned().flatten();
            let call = match unreceived.sender == peer {
                true => unmatched_call(&theirs.unwrap_or_default(), &ours),
                false => unmatched_call(&ours, &theirs.unwrap_or_default()),
            };
            return format!(
                "{} called {}, whose data {} never received",
                members.describe(unreceived.sender),
                call.unwrap_or_else(|| "a collective or a send".into()),
                members.describe(unreceived.receiver),
            );
        }
        let peer = (snapshot.mismatched_peer).or(self.histories.keys().next().copied());
        let peer = peer.map_or("a rank".into(), |peer| members.describe(peer));
        let own = members.describe(own);
        format!("{peer} made another call than {own}, and did not say which")
    }
}
