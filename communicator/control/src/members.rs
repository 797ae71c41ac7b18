//! What a rank knows of its communicator's ranks: their names and hosts, and which have exited.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyccl_settings::Settings;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use crate::{Contact, Error, Instant, Names, Rank};

/// The [`Mesh`](crate::mesh::Mesh) writes it, and any thread reads it.
pub struct Members {
    /// This rank.
    pub rank: Rank,
    /// The number of ranks.
    pub size: u32,
    /// This rank's host and timeouts, among others.
    pub settings: Settings,
    /// What messages call the ranks.
    pub names: RwLock<Names>,
    /// Every rank's. Setting it, once the ranks have told each other, lets this rank reach any other.
    pub contacts: OnceLock<Arc<[Contact]>>,
    /// The hosts that are known before the contacts are.
    pub(crate) hosts: Mutex<BTreeMap<Rank, String>>,
    pub(crate) exits: Mutex<BTreeMap<Rank, Exit>>,
    /// The lock of `exits` orders it.
    exits_recorded: AtomicU64,
}

/// A rank that makes no more calls.
#[derive(Clone, Copy, Debug)]
pub struct Exit {
    /// Which rank.
    pub rank: Rank,
    /// Why.
    pub reason: ExitReason,
    /// When this rank learned that.
    pub at: Instant,
    /// How many exits it had learned of before. One turn may bring a death and those that it caused.
    pub(crate) order: u64,
}

/// Why a rank makes no more calls. A later variant replaces an earlier one, so that ranks agree in
/// whatever order they hear of them: a neighbour may take a rank for dead before it hears why it left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ExitReason {
    /// It has revoked its communicator, and is still there to shrink.
    Revoked,
    /// It stays until its peers have taken what it sent.
    Draining,
    /// This rank has given it up, and is in no position to say that it is lost. Other ranks are not
    /// told of this.
    Unknown,
    /// It was gone when a rank first dialled it, and no gossip has said why. It may have finished,
    /// or have been lost together with all of its neighbours.
    Vanished,
    /// Its process has ended without a word.
    Died,
    /// Its process ended with success, between calls, and did not destroy the communicator.
    Exited,
    /// It has aborted its communicator, or dropped it after a failure.
    Aborted,
    /// Its host does not answer. This and the next two are evictions. They stand even if the rank
    /// comes back and aborts, so that all survivors exclude the same ranks.
    Silent,
    /// Its host answers, and its process does not.
    Stopped,
    /// Some ranks hear it, and others do not.
    Unreachable,
    /// It has destroyed its communicator.
    Finished,
}

impl Members {
    /// What `rank` knows before it has heard from any other.
    pub fn new(rank: Rank, size: u32, names: Names, settings: &Settings) -> Self {
        Self {
            rank,
            size,
            settings: settings.clone(),
            names: RwLock::new(names),
            contacts: OnceLock::new(),
            hosts: Mutex::new([(rank, settings.host.clone())].into()),
            exits: Mutex::default(),
            exits_recorded: AtomicU64::new(0),
        }
    }

    /// The number by which users know a rank.
    pub fn name_of(&self, rank: Rank) -> Rank {
        self.names.read().of(rank)
    }

    /// `rank N on host H`, as far as the host is known.
    pub fn describe(&self, rank: Rank) -> String {
        let name = self.name_of(rank);
        match self.host(rank) {
            Some(host) => format!("{name} on host {host}"),
            None => name.to_string(),
        }
    }

    /// Why and since when a rank makes no more calls. `None` means that it may still make some.
    pub fn exit(&self, rank: Rank) -> Option<Exit> {
        self.exits.lock().get(&rank).copied()
    }

    /// The same, but only for a rank that no longer answers either.
    pub fn gone(&self, rank: Rank) -> Option<Exit> {
        self.exit(rank).filter(|exit| !exit.reason.still_answers())
    }

    /// Whether other hosts cannot dial this rank.
    pub fn is_hidden(&self) -> bool {
        self.contact(self.rank).is_some_and(|own| own.is_hidden)
    }

    /// When this rank first learned that some rank makes no more calls.
    pub fn first_exit(&self) -> Option<Instant> {
        self.exits.lock().values().map(|exit| exit.at).min()
    }

    /// The ranks that have died or were evicted, the earliest first.
    pub fn lost(&self) -> Vec<Exit> {
        self.exits_in_order(ExitReason::is_loss)
    }

    /// The exits for the reasons that are wanted, the earliest first.
    pub(crate) fn exits_in_order(&self, is_wanted: impl Fn(ExitReason) -> bool) -> Vec<Exit> {
        let all = self.exits.lock();
        let mut exits = Vec::from_iter(all.values().copied().filter(|exit| is_wanted(exit.reason)));
        exits.sort_by_key(|exit| exit.order);
        exits
    }

    /// The error that says why a rank has exited.
    pub fn exit_error(&self, rank: Rank, reason: ExitReason) -> Error {
        Error::remote(format_args!("{} {}", self.describe(rank), reason.text()))
    }

    /// The error for a `peer` that is needed and has exited. If a rank was lost before, the peer has
    /// probably exited because of it, and so that one is named.
    pub fn root_cause(&self, peer: Rank, reason: ExitReason) -> Error {
        let mut lost = self.lost().into_iter();
        let first = lost.find(|exit| exit.reason == ExitReason::Died || exit.reason.is_eviction());
        match first.filter(|first| self.exit(peer).is_none_or(|exit| first.order < exit.order)) {
            Some(first) => self.exit_error(first.rank, first.reason),
            None => self.exit_error(peer, reason),
        }
    }

    /// A rank's host, if that is known yet.
    pub fn host(&self, rank: Rank) -> Option<String> {
        match self.contact(rank) {
            Some(contact) => Some(contact.host.clone()),
            None => self.hosts.lock().get(&rank).cloned(),
        }
    }

    pub(crate) fn contact(&self, rank: Rank) -> Option<&Contact> {
        self.contacts.get()?.get(rank.index())
    }

    /// Returns whether this is new, and so worth passing on.
    pub(crate) fn record_exit(&self, rank: Rank, reason: ExitReason, at: Instant) -> bool {
        let mut exits = self.exits.lock();
        let is_new = exits.get(&rank).is_none_or(|known| known.reason < reason);
        if is_new {
            let order = self.exits_recorded.fetch_add(1, Relaxed);
            let exit = Exit {
                rank,
                reason,
                at,
                order,
            };
            exits.insert(rank, exit);
        }
        is_new
    }
}

impl ExitReason {
    /// Whether the rank's control thread is still there.
    pub fn still_answers(self) -> bool {
        matches!(self, Self::Revoked | Self::Draining)
    }

    /// Whether the rank has gone without giving its communicator up.
    pub fn is_loss(self) -> bool {
        matches!(self, Self::Vanished | Self::Died | Self::Exited) || self.is_eviction()
    }

    /// Whether the others have given up a rank that may still live. That fails the communicator
    /// even for ranks that need no more of it.
    pub fn is_eviction(self) -> bool {
        matches!(self, Self::Silent | Self::Stopped | Self::Unreachable)
    }

    /// What an error says after the rank's name.
    pub fn text(self) -> &'static str {
        match self {
            Self::Revoked => "revoked its communicator",
            Self::Unknown | Self::Vanished => "has left, died or cannot be reached",
            Self::Silent => {
                "has been silent for longer than ANYCCL_SILENCE_TIMEOUT allows; its host is down or \
                 cut off"
            }
            Self::Stopped => {
                "has been stopped for longer than ANYCCL_STOPPED_TIMEOUT allows, as by a debugger or \
                 SIGSTOP; its host still answers"
            }
            Self::Unreachable => {
                "has been out of reach of some ranks, but not of all, for longer than \
                 ANYCCL_SILENCE_TIMEOUT allows; check the routes and firewalls that the log names"
            }
            Self::Died => "died, or exited without destroying its communicator",
            Self::Exited => {
                "exited without destroying its communicator, and this rank still needed it"
            }
            Self::Aborted => "aborted its communicator, or failed",
            Self::Draining | Self::Finished => {
                "destroyed its communicator while this rank still needed it"
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_two_deaths_in_one_turn_the_first_is_the_cause() {
        let members = Members::new(Rank(2), 3, Names::default(), &Settings::load().unwrap());
        let now = Instant::now();
        members.record_exit(Rank(1), ExitReason::Died, now);
        members.record_exit(Rank(0), ExitReason::Died, now);
        assert_eq!(members.lost()[0].rank, Rank(1));
        let error = members.root_cause(Rank(0), ExitReason::Died).to_string();
        assert!(error.starts_with("rank 1 died"), "{error}");
    }
}
