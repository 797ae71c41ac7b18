//! A wait-for chain: ranks that each wait for the next, and how that reads in a warning or an error.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Instant;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WaitChain {
    /// The first few ranks that are held up, each with its call.
    hops: Vec<String>,
    /// The greatest [`Hop::id`] on it.
    pub leader: Option<HopId>,
    /// The rank at its end.
    pub late: String,
    pub certainty: Certainty,
    /// The first collective that the rank at its start has not started.
    pub collective: u64,
    /// How long ago the leader, or without one the late rank, sent its part.
    pub age: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Certainty {
    /// A rank is stalled in another communicator, but its thread is free.
    Possible,
    /// A rank's thread or stream is held up in another communicator.
    Likely,
    Proved,
}

/// A chain, and when its `age` was right.
#[derive(Clone)]
pub(crate) struct Dated(pub WaitChain, pub Instant);

/// What a stalled rank knows of its stall, for its warnings and its process's other communicators.
#[derive(Clone)]
pub(crate) struct Blocked {
    pub hop: Hop,
    /// It starts at a rank that this one waits for.
    pub chain: Option<Dated>,
}

/// A rank, and the group that holds it up.
#[derive(Clone)]
pub(crate) struct Hop {
    pub name: String,
    pub call: String,
    pub id: HopId,
    /// Whether the device has come to the group.
    pub is_running: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct HopId {
    /// That of the rank's `Recorder`.
    pub token: u64,
    pub group: u64,
}

const MOST_HOPS: usize = 8;

impl Hop {
    /// The chain that starts here, and goes on as `rest`.
    pub fn before(&self, rest: Option<WaitChain>) -> WaitChain {
        let mut chain = rest.unwrap_or_else(|| WaitChain::ending_at(self.name.clone()));
        chain.hops.insert(0, self.to_string());
        chain.hops.truncate(MOST_HOPS + 1);
        if (chain.leader).is_none_or(|leader| leader.token <= self.id.token) {
            chain.leader = Some(self.id);
            chain.age = Duration::ZERO;
        }
        chain
    }
}

impl fmt::Display for Hop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is in {}", self.name, self.call)
    }
}

impl WaitChain {
    pub fn ending_at(late: String) -> Self {
        Self {
            hops: Vec::new(),
            leader: None,
            late,
            certainty: Certainty::Proved,
            collective: 0,
            age: Duration::ZERO,
        }
    }

    /// That of a rank which has made the call, and whose stream is behind.
    pub fn ending_in_stream(late: String) -> Self {
        let hop = format!("{late} has made it, but its stream has not come to it");
        Self {
            hops: vec![hop],
            ..Self::ending_at(late)
        }
    }

    pub fn at_most(mut self, certainty: Certainty) -> Self {
        self.certainty = self.certainty.min(certainty);
        self
    }
}

impl Dated {
    pub fn age(&self, now: Instant) -> Duration {
        self.0.age.saturating_add(now - self.1)
    }

    pub fn as_of(&self, now: Instant) -> WaitChain {
        WaitChain {
            age: self.age(now),
            ..self.0.clone()
        }
    }
}

impl Blocked {
    /// The rank that this one is really waiting for, and the details in parentheses, if it is known.
    pub fn cause(&self) -> Option<(String, String)> {
        let Dated(chain, _) = self.chain.as_ref()?;
        let mut hops = Vec::from_iter(chain.hops.iter().take(MOST_HOPS).cloned());
        hops.dedup();
        let detail = match self.cycle() {
            Some((cycle, _)) => format!(" ({cycle})"),
            None if hops.is_empty() => String::new(),
            None => format!(" ({})", hops.join("; ")),
        };
        Some((chain.late.clone(), detail))
    }

    /// The cycle in words, if the chain has led back to this rank.
    pub fn cycle(&self) -> Option<(String, Certainty)> {
        let Dated(chain, _) = self.chain.as_ref()?;
        if chain.leader != Some(self.hop.id) {
            return None;
        }
        let own = self.hop.to_string();
        let others = chain.hops.iter().take_while(|&hop| *hop != own);
        let mut hops = Vec::from_iter([&own].into_iter().chain(others).map(String::as_str));
        if hops.len() > MOST_HOPS {
            hops.splice(MOST_HOPS.., ["and more"]);
        }
        let text = format!("ranks wait for each other in a cycle: {}", hops.join("; "));
        Some((text, chain.certainty))
    }
}
