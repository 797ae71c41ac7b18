//! The failure detector: what a rank concludes when it loses a connection, or one goes silent.

use std::collections::BTreeMap;
use std::time::Duration;

use super::reachability::Decision;
use super::{Event, Mesh};
use crate::connection::{Cause, Loss};
use crate::message::Message;
use crate::{Error, ExitReason, PeerId, Rank};

/// A stopped neighbour is named after this, or after half of the time that it may take.
const WARN_OF_STOP: Duration = Duration::from_secs(10);

impl Mesh {
    /// A connection has ended, and its rank has not said why.
    pub(super) fn handle_loss(&mut self, peer: PeerId, loss: &Loss) {
        let Some(&rank) = self.ranks.get(&peer) else {
            return;
        };
        tracing::info!(target: "BOOTSTRAP", "the connection to {rank} has ended: {}", loss.detail);
        // The others no longer make sure that this rank hears of their exits.
        let is_out = self.is_exiting
            || self.own_exit.is_some_and(|own| !own.still_answers())
            || self.members.gone(self.members.rank).is_some();
        match loss.cause {
            _ if is_out => self.give_up_quietly(rank),
            _ if loss.is_exiting => self.spread_exit(rank, ExitReason::Exited),
            Cause::Refused | Cause::Stranger if self.may_have_finished(loss) => {
                self.spread_exit(rank, ExitReason::Vanished);
            }
            Cause::Refused | Cause::Stranger => self.spread_exit(rank, ExitReason::Died),
            Cause::Stopped => self.spread_exit(rank, ExitReason::Stopped),
            Cause::Silent if self.members.gone(rank).is_none() => self.handle_silence(rank, loss),
            Cause::Silent => {}
        }
    }

    /// A connection has needed a socket for too long, and one end has had no descriptor for it.
    pub(super) fn handle_limit(&mut self, peer: PeerId, error: Error) {
        if let Some(&rank) = self.ranks.get(&peer) {
            let peer = self.members.describe(rank);
            let error = error.within(format_args!("cannot reach {peer}"));
            self.events.push(Event::LocalFailure(error));
        }
    }

    /// Whether nothing that a rank says counts any more. It may have its own view of who is lost.
    pub(super) fn ignores(&self, rank: Rank) -> bool {
        self.members.gone(rank).is_some_and(|exit| {
            exit.reason.is_eviction() || self.is_cut_off && exit.reason == ExitReason::Unknown
        })
    }

    /// Asks who can still be reached while a neighbour is suspect, and passes reports on.
    pub(super) fn exchange_reports(&mut self) {
        let has_started = self.members.contacts.get().is_some();
        let suspects = self
            .suspects()
            .filter(|&(_, peer)| has_started || self.connections.has_connected(peer));
        let suspects = suspects.map(|(rank, _)| rank).collect();
        let reports = self.reachability.advance(suspects, self.now);
        if !reports.is_empty() {
            let peers = Vec::from_iter(self.present().map(|(_, peer)| peer));
            self.connections.send(peers, &Message::Reports(reports));
        }
    }

    pub(super) fn warn_of_stops(&mut self) {
        let timeouts = self.connections.context.timeouts;
        let limit = timeouts.stopped.unwrap_or(Duration::MAX);
        let warn_after = WARN_OF_STOP.min(limit.min(timeouts.longest_silence()) / 2);
        for (&rank, &peer) in &self.peers {
            let time = self.connections.stopped_for(peer).unwrap_or_default();
            if time <= warn_after || self.members.gone(rank).is_some() {
                self.stopped.remove(&rank);
            } else if self.stopped.insert(rank) {
                let limit = match timeouts.stopped {
                    Some(limit) => format!("for {limit:?} in all"),
                    None => "for ever".into(),
                };
                tracing::warn!(
                    "{} has been stopped for {time:.0?}, as by a debugger or SIGSTOP; its host still \
                     answers, so {} waits for it {limit} (ANYCCL_STOPPED_TIMEOUT)",
                    self.members.describe(rank),
                    self.members.describe(self.members.rank),
                );
            }
        }
    }

    /// Decides who is lost, now that the host of `rank` has been silent for too long.
    fn handle_silence(&mut self, rank: Rank, loss: &Loss) {
        let own = self.members.rank;
        let peer = self.members.describe(rank);
        let detail = &loss.detail;
        let mut stopped = Vec::from_iter(self.present().map(|(rank, _)| rank));
        stopped.retain(|rank| self.connections.stopped_for(self.peers[rank]).is_some());
        let decision = match self.hosts() {
            _ if self.is_cut_off => Decision::CutOff,
            Some(hosts) => self.reachability.decide(rank, &hosts, &stopped, self.now),
            // During start-up a rank knows only its neighbours.
            None if self.present().count() > 1 && self.suspects().eq(self.present()) => {
                Decision::CutOff
            }
            None => Decision::Silent(vec![rank]),
        };
        let may_have_finished = self.may_have_finished(loss);
        match decision {
            Decision::CutOff if may_have_finished => self.give_up_quietly(rank),
            Decision::Silent(_) if may_have_finished => {
                self.spread_exit(rank, ExitReason::Vanished)
            }
            Decision::CutOff => {
                self.is_cut_off = true;
                for (rank, peer) in Vec::from_iter(self.suspects()) {
                    self.give_up_quietly(rank);
                    self.connections.send([peer], &Message::CutOff);
                }
                self.fail(format!(
                    "cut off from most of the other ranks, such as {peer} ({detail})"
                ));
            }
            Decision::Silent(_) if !loss.has_connected => self.fail(format!(
                "{peer} cannot be reached ({detail}); check NCCL_SOCKET_IFNAME, and let \
                 ANYCCL_PORT_RANGE through any firewall"
            )),
            Decision::Silent(ranks) => {
                for rank in ranks {
                    self.spread_exit(rank, ExitReason::Silent);
                }
            }
            Decision::Unreachable(evicted) => {
                tracing::warn!(
                    "{} cannot reach {peer} ({detail}), though other ranks hear both; {} is given up",
                    self.members.describe(own),
                    self.members.describe(evicted),
                );
                self.spread_exit(evicted, ExitReason::Unreachable);
                if evicted == own {
                    self.give_up_quietly(rank);
                }
            }
        }
    }

    /// A rank that finishes tells only those that it has greeted. None finishes in start-up.
    fn may_have_finished(&self, loss: &Loss) -> bool {
        !loss.has_spoken && self.members.contacts.get().is_some()
    }

    /// Stops counting on a rank, and accuses it of nothing.
    fn give_up_quietly(&mut self, rank: Rank) {
        self.members
            .record_exit(rank, ExitReason::Unknown, self.now);
        self.connections.retire(self.peers[&rank]);
    }

    fn fail(&mut self, message: String) {
        let error = Error::remote(message);
        self.events.push(Event::LocalFailure(error));
    }

    /// The neighbours whose hosts have been silent for long.
    fn suspects(&self) -> impl Iterator<Item = (Rank, PeerId)> {
        self.present()
            .filter(|&(_, peer)| self.connections.is_suspect(peer))
    }

    /// The ranks that have not left, host by host. Containers may share a name, or addresses.
    fn hosts(&self) -> Option<Vec<Vec<Rank>>> {
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        for (rank, contact) in (0..).map(Rank).zip(self.members.contacts.get()?.iter()) {
            if self.members.gone(rank).is_none() {
                let mut addresses = contact.endpoint.addresses.clone();
                addresses.sort();
                let host = hosts.entry((&contact.host, addresses)).or_default();
                host.push(rank);
            }
        }
        Some(hosts.into_values().collect())
    }
}
