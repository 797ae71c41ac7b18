//! A model of the data plane, with just enough for the diagnosis to look at.
//!
//! An all-reduce runs on a ring, and ends once every rank has made the same one. A receive never
//! ends, since no rank sends. Each call moves one chunk.

use std::sync::Arc;

use anyccl_control::{Contact, Members};
use anyccl_diagnosis::{LinkState, Recorder};
use anyccl_host::DeviceSlice;
use anyccl_planner::{DataType, Operation, Rank, Reducer};
use anyccl_scheduler::{Chunks, Transfer};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    /// Of this many elements.
    AllReduce(u64),
    Receive(Rank),
}

pub struct DataPlane {
    /// What the ranks tell each other at start-up.
    pub contacts: Arc<[Contact]>,
    /// Whether different all-reduces take the same links, and so show as a wrong tag.
    pub shows_tags: bool,
    /// Whether any two ranks are cut off from each other.
    pub is_cut: bool,
    /// Each rank's calls, and how many of them have ended.
    ranks: Vec<(Vec<Call>, usize)>,
}

impl DataPlane {
    pub fn new(contacts: Vec<Contact>, shows_tags: bool) -> Self {
        Self {
            ranks: vec![(Vec::new(), 0); contacts.len()],
            contacts: contacts.into(),
            shows_tags,
            is_cut: false,
        }
    }

    /// Starts a call or goes on with it. Returns whether it has ended, or the peer whose chunk has
    /// the wrong tag.
    pub fn advance(
        &mut self,
        recorder: &Recorder,
        call: Call,
        now: std::time::Instant,
    ) -> Result<bool, Rank> {
        let rank = recorder.members.rank;
        let (calls, ended) = &mut self.ranks[rank.index()];
        let number = *ended;
        if calls.len() == number {
            calls.push(call);
            recorder
                .calls
                .begin([&transfer(call)].into_iter(), number as u64, now);
        }
        let call_of = |rank: Rank| self.ranks[rank.index()].0.get(number).copied();
        let previous = self.previous(rank);
        if self.shows_tags && call_of(previous).is_some_and(|theirs| theirs != call) {
            return Err(previous);
        }
        let mut ranks = (0..recorder.members.size).map(Rank);
        let has_ended = !self.is_cut && ranks.all(|rank| call_of(rank) == Some(call));
        if has_ended {
            self.ranks[rank.index()].1 += 1;
            recorder.calls.end(None);
        }
        Ok(has_ended)
    }

    pub fn chunks(&self, rank: Rank) -> Chunks {
        let (calls, ended) = &self.ranks[rank.index()];
        Chunks {
            moved: *ended as u64,
            demanded: calls.len() as u64,
            is_active: calls.len() > *ended,
        }
    }

    pub fn links(&self, members: &Members) -> Vec<LinkState> {
        let (calls, ended) = &self.ranks[members.rank.index()];
        let peer = match calls.get(*ended) {
            Some(&Call::Receive(peer)) => peer,
            _ => self.previous(members.rank),
        };
        vec![LinkState {
            peer,
            exit: members.exit(peer),
            broken: None,
            loss: None,
            is_outgoing: false,
            is_pumped: true,
            position: *ended as u64,
            progress: *ended as u64,
            needs_peer: calls.len() > *ended,
            has_untaken: false,
        }]
    }

    fn previous(&self, rank: Rank) -> Rank {
        let size = self.ranks.len() as u32;
        Rank((rank.0 + size - 1) % size)
    }
}

fn transfer(call: Call) -> Transfer {
    let (operation, count) = match call {
        Call::AllReduce(count) => (Operation::AllReduce(Reducer::Sum), count),
        Call::Receive(peer) => (Operation::Receive(peer), 8),
    };
    let none = DeviceSlice::default();
    Transfer::new(operation, DataType::U8, count, none, none)
}
