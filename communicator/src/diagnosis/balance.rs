//! Finds data that was sent and never received, when the ranks destroy their communicator.
//!
//! A rank that has made its last call tells its peers how many chunks it has put into their links
//! and taken out, and waits until their control threads have heard that. So of any two ranks, at
//! least one knows both counts before it goes, and neither waits for the other's program.

use std::collections::{BTreeMap, BTreeSet};

use anyccl_planner::{Rank, RouteKind};
use anyccl_scheduler::Direction;
use serde::{Deserialize, Serialize};

use super::{Remark, Remarks};
use crate::communicator::Condition;

/// What the caller and the control thread share.
#[derive(Default)]
pub(crate) struct Balance {
    /// This rank's counts with each peer, once they are final.
    own: Option<BTreeMap<Rank, Counts>>,
    /// The peers that are yet to be told them, and those that are yet to answer.
    untold: BTreeSet<Rank>,
    awaited: BTreeSet<Rank>,
    theirs: BTreeMap<Rank, Counts>,
}

/// The chunks that a rank has sent to a peer, and received from it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    sent: u64,
    received: u64,
}

impl Balance {
    /// Takes the counts of a rank whose work is done.
    pub fn close(&mut self, condition: &Condition) {
        if self.own.is_some() {
            return;
        }
        let mut own = BTreeMap::<_, Counts>::new();
        for end in condition.links.ends().iter() {
            let counts = own.entry(end.key.peer).or_default();
            match end.direction {
                Direction::Produce => counts.sent += end.position(),
                Direction::Consume => counts.received += end.position(),
            }
            // Both ends of another link see its counters.
            let is_open = end.kind == RouteKind::Pumped || end.has_untaken();
            if is_open && condition.departures.gone(end.key.peer).is_none() {
                self.untold.insert(end.key.peer);
            }
        }
        (self.own, self.awaited) = (Some(own), self.untold.clone());
        condition.alarm.ring();
    }

    /// A peer that has yet to hear this rank's counts.
    pub fn awaited(&self, condition: &Condition) -> Option<Rank> {
        let mut peers = self.awaited.iter().copied();
        peers.find(|&peer| condition.departures.gone(peer).is_none())
    }

    /// The sender and the receiver of data that will never be received, if any is known.
    pub fn unreceived(&self, condition: &Condition) -> Option<(Rank, Rank)> {
        let (own, rank) = (self.own.as_ref()?, condition.rank);
        let told = self.theirs.iter().find_map(|(&peer, theirs)| {
            let ours = own.get(&peer).copied().unwrap_or_default();
            let outward = (ours.sent > theirs.received).then_some((rank, peer));
            outward.or((theirs.sent > ours.received).then_some((peer, rank)))
        });
        told.or_else(|| {
            condition.links.ends().iter().find_map(|end| {
                let peer = end.key.peer;
                // Read before the link, which is then as the peer left it.
                let has_left = condition.has_departed(peer);
                match end.direction {
                    Direction::Consume => end.has_untaken().then_some((peer, rank)),
                    Direction::Produce => (has_left && end.has_untaken()).then_some((rank, peer)),
                }
            })
        })
    }

    /// Whether a rank is known to have made its last call.
    pub fn has_closed(&self, condition: &Condition, rank: Rank) -> bool {
        rank == condition.rank || self.theirs.contains_key(&rank) || condition.has_departed(rank)
    }

    pub(super) fn tell(&mut self, remarks: &mut Remarks) {
        let untold = std::mem::take(&mut self.untold).into_iter();
        remarks.extend(untold.filter_map(|peer| Some((peer, Remark::Counts(self.with(peer)?)))));
    }

    /// Notes a peer's final counts, and gives the answer.
    pub(super) fn hear(&mut self, peer: Rank, counts: Counts) -> Remark {
        self.theirs.insert(peer, counts);
        Remark::CountsHeard(self.with(peer))
    }

    pub(super) fn hear_answer(&mut self, peer: Rank, counts: Option<Counts>) {
        self.theirs.extend(counts.map(|counts| (peer, counts)));
        self.awaited.remove(&peer);
    }

    fn with(&self, peer: Rank) -> Option<Counts> {
        Some(self.own.as_ref()?.get(&peer).copied().unwrap_or_default())
    }
}
