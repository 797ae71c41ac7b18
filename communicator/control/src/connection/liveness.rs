//! When a peer was last heard, and what its silence means.

use std::time::Duration;

use crate::Instant;

/// How long a peer may be silent. `None` waits for ever.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// For a peer whose host does not answer either.
    pub silence: Option<Duration>,
    /// For a peer whose host answers.
    pub stopped: Option<Duration>,
    /// From 1 to 4: heartbeats and checks come so many times as seldom.
    pub crowding: u32,
}

pub(super) struct Liveness {
    /// When the last frame came.
    pub heard: Instant,
    /// When the peer's host last held a dial that its process had yet to answer.
    pub host_answered: Instant,
    /// When the peer last closed a socket in order.
    pub closed: Option<Instant>,
}

const CHECK_EVERY: Duration = Duration::from_millis(100);
const LONGEST_HEARTBEAT: Duration = Duration::from_secs(1);
/// After this many, a new socket may get through sooner than the kernel's retry on the old one.
const MISSED_HEARTBEATS: u32 = 3;

impl Timeouts {
    /// For a job with so many ranks on its one host, whose heartbeats would fill a few cores. Ranks
    /// that are starved would then take each other for silent, though no network lies between them.
    pub(crate) fn on_one_host(self, ranks: u32) -> Self {
        let crowding = (ranks / 64).clamp(1, 4);
        Self {
            silence: self.silence.map(|time| time.saturating_mul(crowding)),
            crowding,
            ..self
        }
    }

    /// How often every connection's timeouts are checked.
    pub(crate) fn check_every(self) -> Duration {
        CHECK_EVERY * self.crowding
    }

    /// The time between two heartbeats.
    pub(super) fn heartbeat(self) -> Duration {
        (self.longest_silence() / 8).min(LONGEST_HEARTBEAT * self.crowding)
    }

    /// How long a socket may be silent before another is dialled.
    pub(super) fn stale_after(self) -> Duration {
        MISSED_HEARTBEATS * self.heartbeat()
    }

    /// `silence`, or a long time, for waits that must end.
    pub(crate) fn longest_silence(self) -> Duration {
        self.silence.unwrap_or(Duration::from_secs(120))
    }
}

impl Liveness {
    pub fn new(now: Instant) -> Self {
        Self {
            heard: now,
            host_answered: now,
            closed: None,
        }
    }

    /// For how long not even the peer's host has answered.
    pub fn silent_for(&self, now: Instant) -> Duration {
        now - self.heard.max(self.host_answered)
    }

    /// For how long the peer has been silent, if its host answers.
    pub fn stopped_for(&self, timeouts: Timeouts, now: Instant) -> Option<Duration> {
        let host_answers =
            self.host_answered > self.heard && self.silent_for(now) < timeouts.heartbeat();
        host_answers.then(|| now - self.heard)
    }

    /// Whether the peer's last act was to close a socket in order. Its last frames may have come a
    /// moment later, over another socket.
    pub fn has_closed(&self, timeouts: Timeouts) -> bool {
        self.closed
            .is_some_and(|at| at + timeouts.heartbeat() >= self.heard)
    }
}
