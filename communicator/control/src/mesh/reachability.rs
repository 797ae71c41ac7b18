//! How ranks agree on who is lost when a connection goes silent, which looks the same from both ends.
//!
//! Long before it gives a neighbour up, a rank asks all others for a report, over whatever
//! connections still work. The reports show which hosts are on its side of the cut, and whether the
//! neighbour is one of them.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::message::Report;
use crate::{Instant, Rank};

pub(super) struct Reachability {
    /// How often a rank asks. A report counts for two periods, so none is from before the cut.
    period: Duration,
    /// This rank's last report, and when it was made.
    own: Report,
    reported: Option<Instant>,
    /// When this rank last asked for reports.
    asked: Option<Instant>,
    owes_reply: bool,
    reports: BTreeMap<Rank, Heard>,
    /// Reports that are yet to be passed on.
    outbox: Vec<Report>,
}

/// Another rank's last report.
struct Heard {
    report: Report,
    at: Instant,
    /// Since when its reports have come without a gap.
    since: Instant,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Decision {
    /// Fewer than half of the hosts answer, so this rank accuses no one.
    CutOff,
    /// These ranks are lost: the neighbour, or all on its host.
    Silent(Vec<Rank>),
    /// Only the path between the two is broken, and this one of them is evicted.
    Unreachable(Rank),
}

impl Reachability {
    /// A neighbour may be silent for `silence`, and is suspect after half of that.
    pub fn new(rank: Rank, silence: Duration) -> Self {
        Self {
            period: silence / 4,
            own: Report {
                rank,
                serial: 0,
                suspects: Vec::new(),
                wants_replies: false,
            },
            reported: None,
            asked: None,
            owes_reply: false,
            reports: BTreeMap::new(),
            outbox: Vec::new(),
        }
    }

    pub fn handle(&mut self, reports: Vec<Report>, now: Instant) {
        for report in reports {
            let last = self.reports.get(&report.rank);
            let known = last.map(|last| last.report.serial);
            if report.rank == self.own.rank || known >= Some(report.serial) {
                continue;
            }
            self.owes_reply |= report.wants_replies;
            self.outbox.push(report.clone());
            let since = self.recent(report.rank, now).map_or(now, |last| last.since);
            let heard = Heard {
                report,
                at: now,
                since,
            };
            self.reports.insert(heard.report.rank, heard);
        }
    }

    /// Whether a rank has only just begun to answer, so that no decision can be trusted. A cut may
    /// have healed, and then the other connections are about to come back. Or it healed only for a
    /// moment, and then the reports that got through are about to expire.
    pub fn is_unsettled(&self, now: Instant) -> bool {
        let mut recent = (self.reports.keys()).filter_map(|&rank| self.recent(rank, now));
        recent.any(|heard| {
            now - heard.since < self.period || heard.at - heard.since < self.period / 2
        })
    }

    /// Returns the reports to send to every neighbour, with this rank's own if one is due.
    pub fn advance(&mut self, suspects: Vec<Rank>, now: Instant) -> Vec<Report> {
        let is_older = |at: Option<Instant>, time| at.is_none_or(|at| now - at > time);
        let asks = !suspects.is_empty() && is_older(self.asked, self.period);
        // Many ranks ask at about the same time, and one reply serves them all.
        let spacing = (self.period / 2).min(Duration::from_secs(1));
        let replies = std::mem::take(&mut self.owes_reply) && is_older(self.reported, spacing);
        if asks {
            self.asked = Some(now);
        }
        if asks || replies {
            self.own.serial += 1;
            self.own.suspects = suspects;
            self.own.wants_replies = asks;
            self.reported = Some(now);
            self.outbox.push(self.own.clone());
        }
        std::mem::take(&mut self.outbox)
    }

    /// Who is lost, now that `peer` has been silent for too long. `hosts` lists the ranks of each.
    /// The `stopped` neighbours send no reports, but their hosts answer.
    pub fn decide(
        &self,
        peer: Rank,
        hosts: &[Vec<Rank>],
        stopped: &[Rank],
        now: Instant,
    ) -> Decision {
        let answers = |host: &&Vec<Rank>| {
            let mut ranks = host.iter();
            ranks.any(|&rank| {
                rank == self.own.rank || stopped.contains(&rank) || self.recent(rank, now).is_some()
            })
        };
        // Half is enough, or one of two hosts could never go on without the other.
        if 2 * hosts.iter().filter(answers).count() < hosts.len() {
            return Decision::CutOff;
        }
        if let Some(other) = self.recent(peer, now) {
            // Both ends have both reports, and so pick the same rank.
            let trouble = |report: &Report| (report.suspects.len(), report.rank);
            return Decision::Unreachable(trouble(&self.own).max(trouble(&other.report)).1);
        }
        let host = hosts.iter().find(|host| host.contains(&peer));
        let silent = host.filter(|host| !answers(host));
        Decision::Silent(silent.cloned().unwrap_or(vec![peer]))
    }

    fn recent(&self, rank: Rank, now: Instant) -> Option<&Heard> {
        self.reports
            .get(&rank)
            .filter(|heard| now - heard.at < 2 * self.period)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Exchanges reports among ranks that are all neighbours, over the paths that are not cut. Returns
    /// each rank's decision on the first neighbour that it cannot hear.
    fn decisions(hosts: &[&[u32]], is_cut: impl Fn(u32, u32) -> bool) -> Vec<Option<Decision>> {
        let hosts = hosts.iter().map(|host| host.iter().copied().map(Rank));
        let hosts: Vec<Vec<_>> = hosts.map(Vec::from_iter).collect();
        let ranks = 0..hosts.concat().len() as u32;
        let suspects = |own: u32| {
            let others = ranks.clone().filter(|&other| other != own);
            let cut = others.filter(|&other| is_cut(own, other) || is_cut(other, own));
            Vec::from_iter(cut.map(Rank))
        };
        let now = Instant::now();
        let new = |rank| Reachability::new(Rank(rank), Duration::from_secs(3600));
        let mut all = Vec::from_iter(ranks.clone().map(new));
        for from in ranks.clone().cycle().take(100) {
            let reports = all[from as usize].advance(suspects(from), now);
            for to in ranks
                .clone()
                .filter(|&to| !suspects(from).contains(&Rank(to)))
            {
                all[to as usize].handle(reports.clone(), now);
            }
        }
        let decide =
            |rank: u32| Some(all[rank as usize].decide(*suspects(rank).first()?, &hosts, &[], now));
        ranks.clone().map(decide).collect()
    }

    fn silent(ranks: &[u32]) -> Option<Decision> {
        Some(Decision::Silent(ranks.iter().copied().map(Rank).collect()))
    }

    #[test]
    fn a_host_that_is_cut_off_accuses_no_one_and_is_lost_as_a_whole() {
        let found = decisions(&[&[0, 1, 2], &[3], &[4]], |a, b| a < 3 && b >= 3);
        assert!(
            found[..3]
                .iter()
                .all(|each| *each == Some(Decision::CutOff))
        );
        assert!(found[3..].iter().all(|each| *each == silent(&[0, 1, 2])));
    }

    #[test]
    fn each_of_two_hosts_can_go_on_without_the_other() {
        let found = decisions(&[&[0], &[1, 2]], |a, _| a == 0);
        assert_eq!(found, [silent(&[1, 2]), silent(&[0]), silent(&[0])]);
    }

    #[test]
    fn a_rank_is_lost_alone_if_others_of_its_host_answer() {
        let found = decisions(&[&[0], &[1, 2]], |a, _| a == 2);
        assert_eq!(found[..2], [silent(&[2]), silent(&[2])]);
    }

    #[test]
    fn both_ends_of_a_broken_path_give_up_the_one_with_more_such_paths() {
        let hosts: [&[u32]; 4] = [&[0], &[1], &[2], &[3]];
        let lost = |rank| Some(Decision::Unreachable(Rank(rank)));
        let found = decisions(&hosts, |a, b| (a, b) == (1, 2));
        assert_eq!(found, [None, lost(2), lost(2), None]);
        let found = decisions(&hosts, |a, b| a == 0 && b > 1);
        assert_eq!(found, [lost(0), None, lost(0), lost(0)]);
    }
}
