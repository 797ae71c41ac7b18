//! Reads what a rank is doing. It calls no device, and takes no lock that a call holds for long.

use std::sync::atomic::Ordering::Relaxed;

use std::collections::BTreeSet;

use anyccl_diagnosis::Activity;
use anyccl_planner::{Executor, Rank};
use anyccl_scheduler::Chunks;
use anyccl_status::{Counters, Member, State};

use crate::communicator::Condition;

/// Gives the meter a sample. Returns whether the rank has been idle since before the last.
pub(super) fn sample(rank: &Condition) -> bool {
    let gauges = &rank.gauges;
    // A rank may have hundreds of links, which do not change between calls.
    let next = rank.recorder.calls.groups() + 1;
    let is_idle = gauges.idle_after.load(Relaxed) == next;
    if is_idle && gauges.counted_after.swap(next, Relaxed) == next {
        gauges.meter.lock().sample(gauges.age(), &[]);
        return true;
    }
    let chunks = rank.links.chunks();
    let (_, awaited) = state(rank, chunks);
    let now = gauges.age();
    let is_step_due = gauges.meter.lock().is_step_due(now);
    if is_step_due || is_idle {
        gauges.count_bytes(&rank.links, &rank.pumps);
    }
    let progress = rank.recorder.progress(chunks);
    let mut meter = gauges.meter.lock();
    meter.note_activity(now, progress);
    meter.sample(now, &awaited);
    false
}

pub(super) fn counters(rank: &Condition) -> Counters {
    let Condition {
        gauges,
        members,
        recorder,
        ..
    } = rank;
    gauges.count_bytes(&rank.links, &rank.pumps);
    let chunks = rank.links.chunks();
    let (state, awaits) = state(rank, chunks);
    let progress = recorder.progress(chunks);
    let mut meter = gauges.meter.lock();
    let now = gauges.age();
    meter.note_activity(now, progress);
    let measured = meter.counters(now);
    drop(meter);
    let peers = (0..members.size).map(Rank);
    let peers = peers.filter(|&peer| peer != rank.rank);
    let transports = BTreeSet::from_iter(peers.filter_map(|peer| gauges.transport(peer)));
    let failure = rank.state.failure().filter(|_| state == State::Failed);
    Counters {
        communicator: recorder.name.clone(),
        name: gauges.name.lock().clone(),
        job: members.settings.job(members.size),
        size: members.size,
        rank: rank.rank.0,
        job_rank: members.name_of(rank.rank).0,
        host: members.settings.host.clone(),
        pid: std::process::id(),
        device: gauges.device.clone(),
        transports: transports.into_iter().map(String::from).collect(),
        uses_vendor: rank.has_library(),
        state,
        call: recorder.present_call(chunks),
        awaits,
        failure: failure.map(ToString::to_string),
        calls: recorder.calls.groups(),
        collectives: recorder.calls.collectives(),
        ..measured
    }
}

/// All ranks of its communicator, as it knows them.
pub(super) fn members(rank: &Condition) -> Vec<Member> {
    let members = &rank.members;
    let topology = rank.gauges.topology.get();
    let member = |peer| {
        let exit = members.exit(peer);
        Member {
            job_rank: members.name_of(peer).0,
            host: members.host(peer),
            device: topology.map(|all| all.member(peer).device.plugin.clone()),
            state: match exit {
                None => State::NotAnswering,
                Some(exit) if exit.reason.is_loss() => State::Lost,
                Some(_) => State::Left,
            },
            failure: (exit.filter(|exit| exit.reason.is_loss()))
                .map(|exit| exit.reason.text().into()),
        }
    };
    (0..members.size).map(Rank).map(member).collect()
}

/// With the peers that it waits for.
fn state(rank: &Condition, chunks: Chunks) -> (State, Vec<u32>) {
    if rank.has_failed() {
        // Giving a communicator up stops it too, but with no error for the others.
        let has_left = rank.own_exit().is_some() && rank.peer_error().is_none();
        let state = if has_left { State::Left } else { State::Failed };
        return (state, Vec::new());
    }
    let topology = rank.gauges.topology.get();
    let shows_waits = topology.is_some_and(|all| all.executor(rank.rank) == Executor::Fused);
    let blocked = || {
        let ends = rank.links.ends();
        let blocked = ends.iter().filter(|end| end.is_blocked());
        blocked.map(|end| end.key.peer).collect()
    };
    let state = match rank.recorder.activity(chunks, shows_waits, blocked) {
        Activity::Idle if rank.state.is_suspended() => State::Suspended,
        Activity::Idle => State::Idle,
        Activity::Queued => State::Queued,
        Activity::InCall(peers) if peers.is_empty() => State::Running,
        Activity::InCall(peers) => {
            return (State::Waiting, peers.iter().map(|peer| peer.0).collect());
        }
    };
    (state, Vec::new())
}
