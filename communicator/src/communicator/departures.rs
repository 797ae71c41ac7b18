//! Which ranks have gone, and how errors say so.

use std::collections::HashMap;

use anyccl_planner::Rank;
use anyccl_socket::Instant;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Condition;
use crate::Error;

/// How a rank went. News of a later kind replaces that of an earlier one: a rank may be taken for
/// dead by a neighbour that its farewell had not reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Farewell {
    /// It makes no more calls, but is still there to shrink.
    Revoked,
    /// It makes no more calls, and stays until its peers have taken what it sent.
    Draining,
    /// It was gone before this rank first reached it, and no news has said how.
    Vanished,
    Died,
    /// Its process ended with success, between calls, and did not destroy the communicator.
    Exited,
    Aborted,
    /// This and the next two are verdicts. They stand even if the rank comes back and aborts, so
    /// that all survivors exclude the same ranks.
    Silent,
    /// Its host answers, and its process does not.
    Stopped,
    /// Some ranks hear it, and others do not.
    Unreachable,
    Finished,
}

#[derive(Default)]
pub(crate) struct Departures(Mutex<HashMap<Rank, (Farewell, Instant)>>);

impl Farewell {
    /// Whether the rank still answers.
    pub fn stays(self) -> bool {
        matches!(self, Self::Revoked | Self::Draining)
    }

    /// Whether the rank has gone without a word.
    pub fn is_loss(self) -> bool {
        matches!(self, Self::Died | Self::Exited) || self.is_verdict()
    }

    /// Whether the others have given up a rank that may still live. That fails the communicator
    /// even for ranks that need no more of it.
    pub fn is_verdict(self) -> bool {
        matches!(self, Self::Silent | Self::Stopped | Self::Unreachable)
    }
}

impl Departures {
    /// Says whether this is news.
    pub fn note(&self, rank: Rank, farewell: Farewell) -> bool {
        let mut all = self.0.lock();
        let is_news = all.get(&rank).is_none_or(|&(known, _)| known < farewell);
        if is_news {
            all.insert(rank, (farewell, Instant::now()));
        }
        is_news
    }

    /// How and when a rank stopped making calls.
    pub fn get(&self, rank: Rank) -> Option<(Farewell, Instant)> {
        self.0.lock().get(&rank).copied()
    }

    /// How a rank left for good.
    pub fn gone(&self, rank: Rank) -> Option<Farewell> {
        let farewell = self.get(rank).map(|(farewell, _)| farewell);
        farewell.filter(|farewell| !farewell.stays())
    }

    /// What any rank can be told.
    pub fn all(&self) -> Vec<(Rank, Farewell)> {
        let all = self.0.lock();
        let all = all.iter().map(|(&rank, &(farewell, _))| (rank, farewell));
        all.filter(|&(_, farewell)| farewell != Farewell::Vanished)
            .collect()
    }

    /// The ranks that died or went silent, the first one first.
    pub fn lost(&self) -> Vec<(Rank, Farewell, Instant)> {
        let all = self.0.lock();
        let lost = all
            .iter()
            .map(|(&rank, &(farewell, at))| (rank, farewell, at));
        let mut lost: Vec<_> = lost.filter(|each| each.1.is_loss()).collect();
        lost.sort_by_key(|&(rank, _, at)| (at, rank));
        lost
    }
}

/// The error for a `peer` that is needed and has gone. If a rank was lost before, the peer has
/// probably gone because of it, and so that one is named.
pub(crate) fn departed(condition: &Condition, peer: Rank, farewell: Farewell) -> Error {
    let left = condition.departures.get(peer).map(|(_, at)| at);
    let mut lost = condition.departures.lost().into_iter();
    let first = lost.find(|&(_, how, _)| how != Farewell::Exited);
    let first = first.filter(|&(.., at)| left.is_none_or(|left| at < left));
    let (peer, farewell) = first.map_or((peer, farewell), |(rank, how, _)| (rank, how));
    gone(condition, peer, farewell)
}

/// The error that says how `peer` itself has gone.
pub(crate) fn gone(condition: &Condition, peer: Rank, farewell: Farewell) -> Error {
    let how = match farewell {
        Farewell::Revoked => "revoked its communicator",
        Farewell::Vanished => "has left, died or cannot be reached",
        Farewell::Silent => {
            "has been silent for longer than ANYCCL_SILENCE_TIMEOUT allows; its host is down or \
             cut off"
        }
        Farewell::Stopped => {
            "has been stopped for longer than ANYCCL_STOPPED_TIMEOUT allows, as by a debugger or \
             SIGSTOP; its host still answers"
        }
        Farewell::Unreachable => {
            "has been out of reach of some ranks, but not of all, for longer than \
             ANYCCL_SILENCE_TIMEOUT allows; check the routes and firewalls that the log names"
        }
        Farewell::Died => "died, or exited without destroying its communicator",
        Farewell::Exited => {
            "exited without destroying its communicator, and this rank still needed it"
        }
        Farewell::Aborted => "aborted its communicator, or failed",
        Farewell::Draining | Farewell::Finished => {
            "destroyed its communicator while this rank still needed it"
        }
    };
    Error::remote(format_args!("{} {how}", condition.describe(peer)))
}
