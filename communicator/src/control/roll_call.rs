//! How ranks agree on who is lost when a line goes silent, which looks the same from both ends.
//!
//! Long before it gives a neighbour up, a rank asks all others for a report, over whatever lines
//! still work. The reports show which hosts are on its side of the cut, and whether the neighbour is
//! one of them. This holds no socket: the server carries the reports.

use std::collections::HashMap;
use std::time::Duration;

use anyccl_planner::Rank;
use anyccl_socket::Instant;
use serde::{Deserialize, Serialize};

pub(super) struct RollCall {
    /// This rank's last report, and when it was made.
    own: (Report, Option<Instant>),
    /// When this rank last asked.
    asked: Option<Instant>,
    is_asked: bool,
    /// The others' last reports, and when each came.
    reports: HashMap<Rank, (Report, Instant)>,
    /// Reports that are yet to be passed on.
    news: Vec<Report>,
    period: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Report {
    pub rank: Rank,
    serial: u64,
    /// The neighbours that it has not heard for long.
    unheard: Vec<Rank>,
    /// Whether every rank should answer with its own.
    asks: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// Fewer than half of the hosts answer, so this rank accuses no one.
    CutOff,
    /// These ranks are lost: the neighbour, or all on its host.
    Silent(Vec<Rank>),
    /// Only the path between the two is broken, and this one of them is given up.
    Unreachable(Rank),
}

impl RollCall {
    /// A neighbour may be silent for `silence`, and counts as unheard after half of that.
    pub fn new(rank: Rank, silence: Duration) -> Self {
        let own = Report {
            rank,
            serial: 0,
            unheard: Vec::new(),
            asks: false,
        };
        Self {
            own: (own, None),
            asked: None,
            is_asked: false,
            reports: HashMap::new(),
            news: Vec::new(),
            period: silence / 4,
        }
    }

    /// How often a rank asks. A report counts for two periods, so none is from before the cut.
    pub fn period(&self) -> Duration {
        self.period
    }

    /// Takes reports in. Returns whether a rank has answered that had not lately.
    pub fn hear(&mut self, reports: Vec<Report>) -> bool {
        let mut has_grown = false;
        for report in reports {
            let known = self.reports.get(&report.rank).map(|(last, _)| last.serial);
            if report.rank == self.own.0.rank || known >= Some(report.serial) {
                continue;
            }
            has_grown |= self.answer_of(report.rank).is_none();
            self.is_asked |= report.asks;
            self.news.push(report.clone());
            self.reports.insert(report.rank, (report, Instant::now()));
        }
        has_grown
    }

    /// Gives the reports to send to every neighbour, with this rank's own if one is due.
    pub fn advance(&mut self, unheard: Vec<Rank>) -> Vec<Report> {
        let is_older = |at: Option<Instant>, time| at.is_none_or(|at| at.elapsed() > time);
        let asks = !unheard.is_empty() && is_older(self.asked, self.period);
        // Many ranks ask at about the same time, and one answer serves them all.
        let spacing = (self.period / 2).min(Duration::from_secs(1));
        let answers = std::mem::take(&mut self.is_asked) && is_older(self.own.1, spacing);
        if asks || answers {
            let (own, now) = (&mut self.own, Some(Instant::now()));
            (own.0.serial, own.0.unheard, own.0.asks) = (own.0.serial + 1, unheard, asks);
            (own.1, self.asked) = (now, if asks { now } else { self.asked });
            self.news.push(own.0.clone());
        }
        std::mem::take(&mut self.news)
    }

    /// Who is lost, now that `peer` has been silent for too long. `hosts` lists the ranks of each.
    pub fn judge(&self, peer: Rank, hosts: &[Vec<Rank>]) -> Verdict {
        let own = &self.own.0;
        let answers = |host: &&Vec<Rank>| {
            let mut ranks = host.iter();
            ranks.any(|&rank| rank == own.rank || self.answer_of(rank).is_some())
        };
        // Half is enough, or one of two hosts could never go on without the other.
        if 2 * hosts.iter().filter(answers).count() < hosts.len() {
            return Verdict::CutOff;
        }
        if let Some(other) = self.answer_of(peer) {
            // Both ends have both reports, and so pick the same rank.
            let trouble = |report: &Report| (report.unheard.len(), report.rank);
            return Verdict::Unreachable(trouble(own).max(trouble(other)).1);
        }
        let host = hosts.iter().find(|host| host.contains(&peer));
        let silent = host.filter(|host| !answers(host));
        Verdict::Silent(silent.cloned().unwrap_or(vec![peer]))
    }

    fn answer_of(&self, rank: Rank) -> Option<&Report> {
        let (report, at) = self.reports.get(&rank)?;
        (at.elapsed() < 2 * self.period).then_some(report)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Calls the roll among ranks that all have lines to each other, of which some are cut. Gives
    /// each rank's verdict on the first neighbour that it cannot hear.
    fn verdicts(hosts: &[&[u32]], is_cut: impl Fn(u32, u32) -> bool) -> Vec<Option<Verdict>> {
        let hosts = hosts.iter().map(|host| host.iter().copied().map(Rank));
        let hosts: Vec<Vec<_>> = hosts.map(Vec::from_iter).collect();
        let ranks = 0..hosts.concat().len() as u32;
        let unheard = |own: u32| {
            let others = ranks.clone().filter(|&other| other != own);
            let cut = others.filter(|&other| is_cut(own, other) || is_cut(other, own));
            Vec::from_iter(cut.map(Rank))
        };
        let new = |rank| RollCall::new(Rank(rank), Duration::from_secs(3600));
        let mut all = Vec::from_iter(ranks.clone().map(new));
        for from in ranks.clone().cycle().take(100) {
            let reports = all[from as usize].advance(unheard(from));
            for to in ranks
                .clone()
                .filter(|&to| !unheard(from).contains(&Rank(to)))
            {
                all[to as usize].hear(reports.clone());
            }
        }
        let judge = |rank: u32| Some(all[rank as usize].judge(*unheard(rank).first()?, &hosts));
        ranks.clone().map(judge).collect()
    }

    fn silent(ranks: &[u32]) -> Option<Verdict> {
        Some(Verdict::Silent(ranks.iter().copied().map(Rank).collect()))
    }

    #[test]
    fn a_host_that_is_cut_off_accuses_no_one_and_is_lost_as_a_whole() {
        let found = verdicts(&[&[0, 1, 2], &[3], &[4]], |a, b| a < 3 && b >= 3);
        assert!(found[..3].iter().all(|each| *each == Some(Verdict::CutOff)));
        assert!(found[3..].iter().all(|each| *each == silent(&[0, 1, 2])));
    }

    #[test]
    fn each_of_two_hosts_can_go_on_without_the_other() {
        let found = verdicts(&[&[0], &[1, 2]], |a, _| a == 0);
        assert_eq!(found, [silent(&[1, 2]), silent(&[0]), silent(&[0])]);
    }

    #[test]
    fn a_rank_is_lost_alone_if_others_of_its_host_answer() {
        let found = verdicts(&[&[0], &[1, 2]], |a, _| a == 2);
        assert_eq!(found[..2], [silent(&[2]), silent(&[2])]);
    }

    #[test]
    fn both_ends_of_a_broken_path_give_up_the_one_with_more_such_paths() {
        let hosts: [&[u32]; 4] = [&[0], &[1], &[2], &[3]];
        let lost = |rank| Some(Verdict::Unreachable(Rank(rank)));
        let found = verdicts(&hosts, |a, b| (a, b) == (1, 2));
        assert_eq!(found, [None, lost(2), lost(2), None]);
        let found = verdicts(&hosts, |a, b| a == 0 && b > 1);
        assert_eq!(found, [lost(0), None, lost(0), lost(0)]);
    }
}
