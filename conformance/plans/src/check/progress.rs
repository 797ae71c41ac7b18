//! Runs a group's steps as their links allow, until all have run or none can.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::{Fault, FaultKind, Group};
use anyccl_planner::{LinkKey, Rank, Shape, Step, Track, link_name, stream_order};
use anyccl_plugin_api::abi::LINK_SLOTS;

/// A step whose links are ready.
#[derive(Clone, Copy)]
pub struct Ready<'a> {
    pub rank: Rank,
    /// Numbers the streams and tracks of all ranks.
    pub thread: usize,
    pub call: usize,
    pub shape: &'a Shape,
    pub track: Track,
    pub round: u64,
    pub step: &'a Step,
}

/// A link: its sender, and the sender's key for it.
pub type LinkName = (Rank, LinkKey);

/// Shows that the group ends with short and with real links, on every mix of executors.
pub fn check(group: &Group) -> Result<(), Fault> {
    let streams: [fn(Rank) -> bool; 3] = [|_| true, |rank| rank.0 % 2 == 0, |_| false];
    for slots in [1, LINK_SLOTS] {
        for has_stream in streams {
            run(group, slots, has_stream, |_| Ok(()))?;
        }
    }
    Ok(())
}

/// Calls `take` for every step, in an order that links of `slots` slots allow.
pub fn run<'a>(
    group: &'a Group,
    slots: usize,
    has_stream: fn(Rank) -> bool,
    mut take: impl FnMut(&Ready<'a>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut threads = threads(group, slots, has_stream);
    // The chunks in each link, and the threads that wait for that to change.
    let mut links = HashMap::<LinkName, (usize, Vec<usize>)>::new();
    let mut runnable: Vec<usize> = (0..threads.len()).collect();
    while let Some(thread) = runnable.pop() {
        'steps: while let Some(&ready) = threads[thread].front() {
            for end in ready.step.link_ends() {
                let (chunks, waiting) = links.entry(link_name(ready.rank, end)).or_default();
                if *chunks == if end.1 { slots } else { 0 } {
                    waiting.push(thread);
                    break 'steps;
                }
            }
            take(&Ready { thread, ..ready })?;
            for end in ready.step.link_ends() {
                let (chunks, waiting) = links.entry(link_name(ready.rank, end)).or_default();
                *chunks = if end.1 { *chunks + 1 } else { *chunks - 1 };
                runnable.append(waiting);
            }
            threads[thread].pop_front();
        }
    }
    if let Some(stuck) = threads.iter().find_map(VecDeque::front) {
        let how = match has_stream(stuck.rank) {
            true => "in one stream",
            false => "in lanes",
        };
        let detail = format!(
            "{how} with {slots} slots, call {} stops on {:?} at {:?}",
            stuck.call, stuck.track, stuck.step
        );
        return Err(FaultKind::Deadlock.on(stuck.rank, detail));
    }
    let unread = links.iter().filter(|(_, (chunks, _))| *chunks > 0);
    match unread.map(|(name, _)| name).min() {
        Some((rank, key)) => {
            Err(FaultKind::Mismatch.on(*rank, format!("nothing receives on {key:?}")))
        }
        None => Ok(()),
    }
}

/// The steps of each stream, and of each track of the other ranks, in order.
fn threads(group: &Group, slots: usize, has_stream: fn(Rank) -> bool) -> Vec<VecDeque<Ready<'_>>> {
    let mut threads = Vec::new();
    for (rank, calls) in (0..).map(Rank).zip(&group.0) {
        let ready = |call: usize, lane: usize, (index, round, step): (usize, u64, usize)| {
            let (shape, plan) = &calls[call];
            let lane = &plan.lanes[lane];
            Ready {
                rank,
                thread: 0,
                call,
                shape,
                track: lane.track,
                round,
                step: &lane.loops[index].steps[step],
            }
        };
        if has_stream(rank) {
            let plans: Vec<_> = calls.iter().map(|(shape, plan)| (shape, plan)).collect();
            let order = stream_order(&plans, slots as u64);
            let steps = order.map(|at| ready(at.call, at.lane, (at.loop_index, at.round, at.step)));
            threads.push(steps.collect());
            continue;
        }
        let mut tracks = BTreeMap::<Track, VecDeque<Ready>>::new();
        for (call, (_, plan)) in calls.iter().enumerate() {
            for (index, lane) in plan.lanes.iter().enumerate() {
                let steps = lane.positions().map(|place| ready(call, index, place));
                tracks.entry(lane.track).or_default().extend(steps);
            }
        }
        threads.extend(tracks.into_values());
    }
    threads
}
