//! Puts the reports of processes together. A job is the communicators that processes join up.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Communicator, Counters, Job, Member, RankStatus, Report, State, Status, VERSION, stragglers,
};

/// What the reports say of one communicator.
#[derive(Default)]
struct Heard {
    ranks: BTreeMap<u32, Counters>,
    members: Vec<Member>,
    /// Other communicators of the same processes.
    related: BTreeSet<String>,
}

impl Status {
    /// Of two reports of one rank, the first counts.
    pub fn new(reports: impl IntoIterator<Item = Report>, problems: Vec<String>) -> Self {
        let mut heard = BTreeMap::<String, Heard>::new();
        let mut joining = Vec::new();
        for report in reports {
            joining.extend(report.joining);
            add(&mut heard, report.ranks, report.members);
        }
        joining.sort_by_key(|each| (each.job.clone(), each.rank, each.pid));
        let mut jobs = Vec::new();
        while let Some(first) = heard.pop_first() {
            let mut unvisited = vec![first];
            let mut parts = Vec::new();
            while let Some((id, part)) = unvisited.pop() {
                unvisited.extend(part.related.iter().filter_map(|id| heard.remove_entry(id)));
                parts.push(Communicator::new(id, part));
            }
            jobs.push(Job::new(parts));
        }
        jobs.sort_by(|a, b| a.name.cmp(&b.name));
        Self {
            version: VERSION,
            jobs,
            joining,
            problems,
        }
    }
}

/// Takes in the report of one process.
fn add(
    heard: &mut BTreeMap<String, Heard>,
    ranks: Vec<Counters>,
    members: Vec<(String, Vec<Member>)>,
) {
    let Some(first) = ranks.first().map(|rank| rank.communicator.clone()) else {
        return;
    };
    for rank in ranks {
        let id = rank.communicator.clone();
        let of_first = heard.entry(first.clone()).or_default();
        of_first.related.insert(id.clone());
        let own = heard.entry(id).or_default();
        own.related.insert(first.clone());
        own.ranks.entry(rank.rank).or_insert(rank);
    }
    for (id, members) in members {
        if let Some(heard) = heard.get_mut(&id).filter(|heard| heard.members.is_empty()) {
            heard.members = members;
        }
    }
}

impl Job {
    fn new(mut communicators: Vec<Communicator>) -> Self {
        stragglers::follow(&mut communicators);
        communicators.sort_by_key(|each| (Reverse(each.ranks.len()), each.id.clone()));
        let name = (communicators.iter().flat_map(Communicator::answered))
            .find_map(|rank| rank.job.clone());
        communicators.sort_by_cached_key(|each| {
            let has_cause = each.stragglers.iter().any(|s| s.waits_in.is_none());
            let is_troubled = each.ranks.iter().any(RankStatus::is_troubled);
            Reverse((has_cause, each.stalled, is_troubled))
        });
        Self {
            name,
            communicators,
        }
    }
}

impl Communicator {
    fn new(id: String, mut heard: Heard) -> Self {
        let size = heard.ranks.values().next().map_or(0, |rank| rank.size);
        let name = heard.ranks.values().find_map(|rank| rank.name.clone());
        let status = |rank| match heard.ranks.remove(&rank) {
            Some(counters) => RankStatus::Answered(counters.into()),
            None => {
                let member = heard.members.get(rank as usize).cloned();
                let member = member.unwrap_or(Member {
                    job_rank: rank,
                    host: None,
                    device: None,
                    state: State::NotAnswering,
                    failure: None,
                });
                RankStatus::Absent { rank, member }
            }
        };
        let mut communicator = Self {
            id,
            name,
            stragglers: Vec::new(),
            stalled: false,
            ranks: (0..size).map(status).collect(),
        };
        stragglers::find(&mut communicator);
        communicator
    }
}
