use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use crate::{Lane, Plan, Shape, Track};

/// When a step's round comes, on an executor that runs a call's lanes in one stream.
///
/// If every rank takes its steps in the order of their turns, breaking ties by track and then by
/// their order in the lane, the call cannot deadlock. Rounds go in batches of as many as a link has
/// slots, so that a phase fills its links before the stream waits for the next one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    batch: u64,
    phase: u8,
    round: u64,
    stage: u32,
}

/// One step in one round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Visit {
    /// The index of the call in the group.
    pub call: usize,
    /// The index of the lane in the call's plan.
    pub lane: usize,
    /// The index of the loop in the lane.
    pub loop_index: usize,
    /// The round, counted from the start of the loop.
    pub round: u64,
    /// The index of the step in the loop.
    pub step: usize,
    /// Never decreases. A thread that feeds several ranks' streams interleaves them by it.
    pub turn: (u32, Turn),
}

/// The order in which one stream runs a rank's group of calls, when links have `slots` slots.
///
/// The collectives come first, call after call. Then come all sends and receives together, with
/// the rounds of each track numbered on from its previous message.
pub fn stream_order<'a>(
    plans: &[(&Shape, &'a Plan)],
    slots: u64,
) -> impl Iterator<Item = Visit> + use<'a> {
    let mut lanes = Vec::new();
    let mut heap = BinaryHeap::new();
    let mut collectives = 0;
    let mut rounds_so_far = HashMap::<Track, u64>::new();
    for (call, (shape, plan)) in plans.iter().enumerate() {
        let is_message = shape.operation.peer().is_some();
        let part = if is_message { u32::MAX } else { collectives };
        for (index, lane) in plan.lanes.iter().enumerate() {
            let mut earlier_rounds = 0;
            if let Some(last) = lane.loops.last().filter(|_| is_message) {
                let rounds = rounds_so_far.entry(lane.track).or_default();
                earlier_rounds = *rounds;
                *rounds += last.first_round + last.rounds;
            }
            let mut visits = lane.positions().map(move |(loop_index, round, step)| {
                let number = earlier_rounds + lane.loops[loop_index].first_round + round;
                let turn = Turn {
                    batch: number / slots,
                    phase: lane.phase,
                    round: number,
                    stage: lane.loops[loop_index].steps[step].stage,
                };
                Visit {
                    call,
                    lane: index,
                    loop_index,
                    round,
                    step,
                    turn: (part, turn),
                }
            });
            if let Some(first) = visits.next() {
                heap.push(Reverse((first.turn, lane.track, first, lanes.len())));
                lanes.push(visits);
            }
        }
        collectives += u32::from(!is_message);
    }
    std::iter::from_fn(move || {
        let Reverse((_, track, visit, lane)) = heap.pop()?;
        if let Some(next) = lanes[lane].next() {
            heap.push(Reverse((next.turn, track, next, lane)));
        }
        Some(visit)
    })
}

impl Lane {
    /// The loop, round and step of all that it runs, in order.
    pub fn positions(&self) -> impl Iterator<Item = (usize, u64, usize)> {
        self.loops.iter().enumerate().flat_map(|(index, each)| {
            let steps = move |round| (0..each.steps.len()).map(move |step| (index, round, step));
            (0..each.rounds).flat_map(steps)
        })
    }
}
