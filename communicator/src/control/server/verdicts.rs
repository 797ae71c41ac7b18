//! What a rank concludes when a neighbour's line ends, or goes silent.

use std::collections::HashMap;
use std::time::Duration;

use anyccl_planner::Rank;

use super::Server;
use crate::Error;
use crate::communicator::Farewell;
use crate::control::line::{Cause, Ending};
use crate::control::roll_call::{Report, Verdict};
use crate::control::{Message, Party};

/// A stopped neighbour is named after this, or after half of the time that it may take.
const WARN_OF_STOP: Duration = Duration::from_secs(10);

impl Server {
    /// A line has ended with no farewell.
    pub(super) fn lose(&mut self, party: Party, ending: &Ending) {
        let Some(&rank) = self.ranks.get(&party) else {
            return;
        };
        tracing::info!(target: "BOOTSTRAP", "the line to {rank} has ended: {}", ending.detail);
        let condition = self.condition.clone();
        // Until the ranks have exchanged their contacts, none can have finished.
        let is_starting = self.shared.contacts.get().is_none();
        // The others no longer make sure that their farewells reach this rank.
        let is_out = condition.farewell().is_some_and(|own| !own.stays())
            || condition.departures.gone(condition.rank).is_some();
        // It may have finished long ago. If it is lost, its neighbours say so.
        let is_unknown = !ending.has_met && !is_starting;
        if is_out || is_unknown {
            condition.departures.note(rank, Farewell::Vanished);
        } else if self.board.is_exiting(party) {
            self.spread(rank, Farewell::Exited);
        } else if ending.cause != Cause::Silent {
            self.spread(rank, Farewell::Died);
        } else if ending.is_stopped {
            self.spread(rank, Farewell::Stopped);
        } else if condition.departures.gone(rank).is_none() {
            self.judge(rank, ending);
        }
    }

    /// Whether nothing that a rank says counts any more. It may have its own view of who is lost.
    pub(super) fn has_given_up(&self, rank: Rank) -> bool {
        let gone = self.condition.departures.gone(rank);
        gone.is_some_and(|how| how.is_verdict() || self.is_cut_off && how == Farewell::Vanished)
    }

    /// Asks who can still be reached while a neighbour is fading, and passes reports on.
    pub(super) fn call_the_roll(&mut self) {
        let unheard = self
            .fading()
            .filter(|&(_, party)| self.board.has_met(party));
        let unheard = unheard.map(|(rank, _)| rank).collect();
        let reports = self.roll_call.advance(unheard);
        if !reports.is_empty() {
            let parties: Vec<_> = self.present().map(|(_, party)| party).collect();
            self.board.send(parties, &Message::Reports(reports));
        }
    }

    pub(super) fn hear_reports(&mut self, mut reports: Vec<Report>) {
        reports.retain(|report| report.rank.0 < self.shared.size);
        if self.roll_call.hear(reports) {
            // A cut may just have healed, and then the other lines are about to be mended.
            self.board.reprieve(self.roll_call.period());
        }
    }

    pub(super) fn hear_cut_off(&mut self, rank: Rank) {
        if !self.is_cut_off {
            self.spread(rank, Farewell::Silent);
        }
    }

    pub(super) fn warn_of_stops(&mut self) {
        let (condition, most) = (&self.condition, self.board.longest_stop());
        let after = most.map_or(WARN_OF_STOP, |most| WARN_OF_STOP.min(most / 2));
        let after = after.min(self.board.longest_cut() / 2);
        let stops = self
            .present()
            .filter_map(|(rank, party)| Some((rank, self.board.stopped_for(party)?)));
        let stops: Vec<_> = stops.filter(|&(_, time)| time > after).collect();
        for &(rank, time) in stops.iter().filter(|stop| !self.stopped.contains(&stop.0)) {
            let limit = most.map_or("for ever".into(), |most| format!("for {most:?} in all"));
            tracing::warn!(
                "{} has been stopped for {time:.0?}, as by a debugger or SIGSTOP; its host still \
                 answers, so {} waits for it {limit} (ANYCCL_STOPPED_TIMEOUT)",
                condition.describe(rank),
                condition.describe(condition.rank),
            );
        }
        self.stopped = stops.into_iter().map(|(rank, _)| rank).collect();
    }

    /// Decides who is lost, now that the host of `rank` has been silent for too long.
    fn judge(&mut self, rank: Rank, ending: &Ending) {
        let condition = self.condition.clone();
        let (own, peer, detail) = (condition.rank, condition.describe(rank), &ending.detail);
        let verdict = match self.hosts() {
            _ if self.is_cut_off => Verdict::CutOff,
            Some(hosts) => self.roll_call.judge(rank, &hosts),
            // During start-up a rank knows only its neighbours.
            None if self.present().count() > 1 && self.fading().eq(self.present()) => {
                Verdict::CutOff
            }
            None => Verdict::Silent(vec![rank]),
        };
        match verdict {
            Verdict::CutOff => {
                self.is_cut_off = true;
                let fading: Vec<_> = self.fading().collect();
                for &(rank, party) in &fading {
                    condition.departures.note(rank, Farewell::Vanished);
                    self.board.send([party], &Message::CutOff);
                    self.board.retire(party);
                }
                condition.fail(Error::remote(format_args!(
                    "cut off from most of the other ranks, such as {peer} ({detail})"
                )));
            }
            _ if !ending.has_met => {
                condition.fail(Error::remote(format_args!(
                    "{peer} cannot be reached ({detail}); check NCCL_SOCKET_IFNAME, and let \
                     ANYCCL_PORT_RANGE through any firewall"
                )));
            }
            Verdict::Silent(ranks) => {
                for rank in ranks {
                    self.spread(rank, Farewell::Silent);
                }
            }
            Verdict::Unreachable(lost) => {
                tracing::warn!(
                    "{} cannot reach {peer} ({detail}), though other ranks hear both; {} is given up",
                    condition.describe(own),
                    condition.describe(lost),
                );
                self.spread(lost, Farewell::Unreachable);
                if lost == own {
                    condition.departures.note(rank, Farewell::Vanished);
                }
            }
        }
    }

    /// The neighbours whose hosts have been silent for long.
    fn fading(&self) -> impl Iterator<Item = (Rank, Party)> {
        self.present()
            .filter(|&(_, party)| self.board.is_fading(party))
    }

    /// The ranks that have not left, host by host. Containers may share a name, or addresses.
    fn hosts(&self) -> Option<Vec<Vec<Rank>>> {
        let mut hosts = HashMap::<_, Vec<_>>::new();
        for (rank, contact) in (0..).map(Rank).zip(self.shared.contacts.get()?) {
            if self.condition.departures.gone(rank).is_none() {
                let mut addresses = contact.endpoint.addresses.clone();
                addresses.sort();
                hosts
                    .entry((&contact.host, addresses))
                    .or_default()
                    .push(rank);
            }
        }
        Some(hosts.into_values().collect())
    }
}
