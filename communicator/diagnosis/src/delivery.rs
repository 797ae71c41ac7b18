//! Finds data that was sent and never received, when the ranks destroy their communicator.
//!
//! A rank that has made its last call tells its peers how many chunks it has put into their links
//! and taken out, and waits until their control threads have replied. So of any two ranks, at least
//! one knows both counts before it goes, and neither waits for the other's program.

use std::collections::{BTreeMap, BTreeSet};

use anyccl_control::Members;
use serde::{Deserialize, Serialize};

use crate::{Error, LinkState, Rank};

/// A rank's last counts of chunks, and those of its peers.
#[derive(Default)]
pub struct Delivery {
    /// This rank's counts with each peer, once they are final.
    own: Option<BTreeMap<Rank, Counts>>,
    /// The peers that are yet to be sent them, and those that are yet to reply.
    unsent: BTreeSet<Rank>,
    awaited: BTreeSet<Rank>,
    theirs: BTreeMap<Rank, Counts>,
    /// What the ranks' histories should explain, once this rank has failed for it.
    pub unexplained: Option<Unreceived>,
}

/// The `receiver` has made its last call, and has not taken all that the `sender` sent.
#[derive(Clone, Copy, Debug)]
pub struct Unreceived {
    /// One of the two is this rank.
    pub sender: Rank,
    /// The other is its peer.
    pub receiver: Rank,
}

/// The chunks that a rank has sent to a peer, and received from it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    sent: u64,
    received: u64,
}

impl Delivery {
    /// Takes the counts of a rank whose work is done. The control thread then sends them.
    pub fn close(&mut self, links: &[LinkState]) {
        if self.own.is_some() {
            return;
        }
        let own = self.own.insert(BTreeMap::new());
        for link in links {
            let counts = own.entry(link.peer).or_default();
            match link.is_outgoing {
                true => counts.sent += link.position,
                false => counts.received += link.position,
            }
            // Both ends of another link see its counters.
            let is_open = link.is_pumped || link.has_untaken;
            if is_open && link.exit.is_none_or(|exit| exit.reason.still_answers()) {
                self.unsent.insert(link.peer);
            }
        }
        self.awaited = self.unsent.clone();
    }

    /// A peer that has yet to hear this rank's counts.
    pub fn awaited(&self, members: &Members) -> Option<Rank> {
        let mut peers = self.awaited.iter().copied();
        peers.find(|&peer| members.gone(peer).is_none())
    }

    /// Data that will never be received, if any is known after `close`.
    pub fn unreceived(&self, members: &Members, links: &[LinkState]) -> Option<Unreceived> {
        let own = self.own.as_ref()?;
        let pair = |sender, receiver| Unreceived { sender, receiver };
        let by_counts = self.theirs.iter().find_map(|(&peer, theirs)| {
            let ours = own.get(&peer).copied().unwrap_or_default();
            let outgoing = (ours.sent > theirs.received).then_some(pair(members.rank, peer));
            outgoing.or((theirs.sent > ours.received).then_some(pair(peer, members.rank)))
        });
        let mut untaken = links.iter().filter(|link| link.has_untaken);
        by_counts.or(untaken.find_map(|link| match link.is_outgoing {
            true => link.exit.map(|_| pair(members.rank, link.peer)),
            false => Some(pair(link.peer, members.rank)),
        }))
    }

    /// Whether a rank is known to have made its last call.
    pub fn has_closed(&self, members: &Members, rank: Rank) -> bool {
        rank == members.rank || self.theirs.contains_key(&rank) || members.exit(rank).is_some()
    }

    pub(crate) fn take_unsent(&mut self) -> Vec<(Rank, Counts)> {
        let unsent = std::mem::take(&mut self.unsent).into_iter();
        Vec::from_iter(unsent.filter_map(|peer| Some((peer, self.own_with(peer)?))))
    }

    /// Notes a peer's final counts. Returns this rank's, if they are final too.
    pub(crate) fn handle(&mut self, peer: Rank, counts: Counts) -> Option<Counts> {
        self.theirs.insert(peer, counts);
        self.own_with(peer)
    }

    pub(crate) fn handle_reply(&mut self, peer: Rank, counts: Option<Counts>) {
        self.theirs.extend(counts.map(|counts| (peer, counts)));
        self.awaited.remove(&peer);
    }

    fn own_with(&self, peer: Rank) -> Option<Counts> {
        Some(self.own.as_ref()?.get(&peer).copied().unwrap_or_default())
    }
}

impl Unreceived {
    /// The one of the two that is not this rank.
    pub fn peer(self, members: &Members) -> Rank {
        match self.sender == members.rank {
            true => self.receiver,
            false => self.sender,
        }
    }

    /// Names the two ranks, but not the call.
    pub fn error(self, members: &Members) -> Error {
        let [sender, receiver] = [self.sender, self.receiver].map(|rank| members.describe(rank));
        Error::usage(format!("{sender} sent data that {receiver} never received"))
    }
}
