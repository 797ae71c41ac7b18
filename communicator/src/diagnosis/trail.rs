//! A chain of ranks that each wait for the next, and how it reads in a warning or an error.

use std::time::Duration;

use anyccl_socket::Instant;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Trail {
    /// The first few ranks that are held up, each with its call.
    hops: Vec<String>,
    /// The greatest hop: a rank's token and its group.
    pub(super) leader: Option<(u64, u64)>,
    /// The rank at its end.
    pub(super) late: String,
    pub(super) certainty: Certainty,
    /// The first collective that the rank at its start has not started.
    pub(super) collective: u64,
    /// How long ago the leader, or without one the late rank, spoke.
    pub(super) age: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Certainty {
    /// A rank is stalled in another communicator, but its thread is free.
    Possible,
    /// A rank's thread or stream is held up in another communicator.
    Likely,
    Proved,
}

/// What a stalled rank shows its process's other communicators, and its own warnings.
#[derive(Clone)]
pub(crate) struct Sighting {
    pub(super) hop: Hop,
    pub(super) trail: Option<(Trail, Instant)>,
}

/// A rank, and the group that holds it up.
#[derive(Clone)]
pub(super) struct Hop {
    pub name: String,
    pub call: String,
    pub id: (u64, u64),
    /// Whether the device has come to it.
    pub is_running: bool,
}

const MOST_HOPS: usize = 8;

impl Hop {
    /// The trail that starts here, and goes on as `rest`.
    pub fn before(&self, rest: Option<Trail>) -> Trail {
        let mut trail = rest.unwrap_or_else(|| Trail::ending_at(self.name.clone()));
        trail.hops.insert(0, self.to_string());
        trail.hops.truncate(MOST_HOPS + 1);
        if trail.leader.is_none_or(|leader| leader.0 <= self.id.0) {
            (trail.leader, trail.age) = (Some(self.id), Duration::ZERO);
        }
        trail
    }
}

impl std::fmt::Display for Hop {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} is in {}", self.name, self.call)
    }
}

impl Trail {
    pub(super) fn ending_at(late: String) -> Self {
        Self {
            hops: Vec::new(),
            leader: None,
            late,
            certainty: Certainty::Proved,
            collective: 0,
            age: Duration::ZERO,
        }
    }

    /// That of a rank which has made the call.
    pub(super) fn ending_in_stream(late: String) -> Self {
        Self {
            hops: vec![format!(
                "{late} has made it, but its stream has not come to it"
            )],
            ..Self::ending_at(late)
        }
    }

    pub(super) fn aged((trail, at): &(Self, Instant)) -> Self {
        let age = trail.age.saturating_add(at.elapsed());
        Self {
            age,
            ..trail.clone()
        }
    }

    pub(super) fn at_most(mut self, certainty: Certainty) -> Self {
        self.certainty = self.certainty.min(certainty);
        self
    }
}

impl Sighting {
    /// Whom the rank is really waiting for, and what else is known, if anything is.
    pub fn culprit(&self) -> Option<(String, String)> {
        let (trail, _) = self.trail.as_ref()?;
        let mut hops = trail
            .hops
            .iter()
            .take(MOST_HOPS)
            .cloned()
            .collect::<Vec<_>>();
        hops.dedup();
        let detail = match self.cycle() {
            Some((cycle, _)) => format!(" ({cycle})"),
            None if hops.is_empty() => String::new(),
            None => format!(" ({})", hops.join("; ")),
        };
        Some((trail.late.clone(), detail))
    }

    pub(super) fn cycle(&self) -> Option<(String, Certainty)> {
        let (trail, _) = self
            .trail
            .as_ref()
            .filter(|(t, _)| t.leader == Some(self.hop.id))?;
        let own = self.hop.to_string();
        let others = trail
            .hops
            .iter()
            .take_while(|&hop| *hop != own)
            .map(String::as_str);
        let mut hops: Vec<_> = [own.as_str()].into_iter().chain(others).collect();
        if hops.len() > MOST_HOPS {
            hops.splice(MOST_HOPS.., ["and more"]);
        }
        let text = format!("ranks wait for each other in a cycle: {}", hops.join("; "));
        Some((text, trail.certainty))
    }
}
