//! What this process answers, for all of its ranks. So a question that goes through the job's largest
//! communicator also finds those that have no rank on the asker's host.

use std::sync::atomic::Ordering::Relaxed;

use anyccl_control::encode;
use anyccl_process::Instant;
use anyccl_status::{Joining, Question, Report, to_json};

use super::ranks::{RANKS, Ranks};
use super::readings;

/// Where an answer goes. One that crosses the network must not grow with the number of ranks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Asker {
    Local,
    Remote,
}

/// The most paths, and awaited peers, of a rank in a remote answer.
const MOST_PEERS: usize = 32;
/// So many ranks of each communicator list all of its ranks in a remote answer.
const LISTERS: u32 = 4;

/// A `Report`, nothing, or a list of trace events in JSON, as the question says.
pub(super) fn answer(question: Question, asker: Asker) -> Vec<u8> {
    let ranks = RANKS.lock();
    match question {
        Question::Counters => encode(&report(&ranks, asker)),
        Question::TimeCalls(time) => {
            for rank in ranks.running.iter().filter(|r| r.trace_file.is_none()) {
                let mut until = rank.gauges.timed_until.lock();
                *until = (*until).max(Some(Instant::now() + time));
                rank.gauges.is_timed.store(true, Relaxed);
            }
            Vec::new()
        }
        Question::Trace(most_calls) => {
            let traces = ranks.running.iter().map(|rank| {
                let mut traced = (rank.recorder.calls.groups()).saturating_sub(most_calls.into());
                let events = rank.trace_events(&mut traced);
                let key = (rank.recorder.name.clone(), rank.rank.0);
                (key, Vec::from_iter(events.iter().map(to_json)))
            });
            encode(&Traces::from_iter(traces))
        }
    }
}

/// The events of each communicator and rank.
pub(super) type Traces = std::collections::BTreeMap<(String, u32), Vec<String>>;

fn report(ranks: &Ranks, asker: Asker) -> Report {
    let mut report = Report::default();
    for rank in &ranks.running {
        let mut counters = readings::counters(rank);
        if asker == Asker::Remote {
            counters.paths.truncate(MOST_PEERS);
            counters.waits.truncate(MOST_PEERS);
        }
        let id = &counters.communicator;
        let is_listed = report.members.iter().any(|(listed, _)| listed == id);
        if !is_listed && (asker == Asker::Local || counters.rank < LISTERS) {
            report.members.push((id.clone(), readings::members(rank)));
        }
        report.ranks.push(counters);
    }
    for (members, since) in ranks.joining.iter().filter(|_| asker == Asker::Local) {
        report.joining.push(Joining {
            job: members.settings.job(members.size),
            rank: members.rank.0,
            size: members.size,
            host: members.settings.host.clone(),
            pid: std::process::id(),
            seconds: since.elapsed().as_secs_f64(),
        });
    }
    report
}
