use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use crate::{Lane, Plan, Shape, Track, Turn};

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
    let mut cursors = Vec::new();
    let mut heap = BinaryHeap::new();
    let mut collectives = 0;
    let mut rounds_so_far = HashMap::<Track, u64>::new();
    for (call, (shape, plan)) in plans.iter().enumerate() {
        let is_message = shape.operation.peer().is_some();
        for (index, lane) in plan.lanes.iter().enumerate() {
            let mut cursor = Cursor {
                lane,
                slots,
                part: collectives,
                base: 0,
            };
            if is_message {
                let rounds = rounds_so_far.entry(lane.track).or_default();
                (cursor.part, cursor.base) = (u32::MAX, *rounds);
                *rounds += lane
                    .loops
                    .last()
                    .map_or(0, |last| last.first_round + last.rounds);
            }
            if let Some(first) = cursor.visit(call, index, (0, 0, 0)) {
                heap.push(Reverse((first.turn, lane.track, first, cursors.len())));
                cursors.push(cursor);
            }
        }
        collectives += u32::from(!is_message);
    }
    std::iter::from_fn(move || {
        let Reverse((_, track, visit, cursor)) = heap.pop()?;
        if let Some(next) = cursors[cursor].after(&visit) {
            heap.push(Reverse((next.turn, track, next, cursor)));
        }
        Some(visit)
    })
}

struct Cursor<'a> {
    lane: &'a Lane,
    slots: u64,
    part: u32,
    /// The rounds of earlier messages on the lane's track.
    base: u64,
}

impl Cursor<'_> {
    fn after(&self, visit: &Visit) -> Option<Visit> {
        let next = self
            .lane
            .next_step((visit.loop_index, visit.round, visit.step));
        self.visit(visit.call, visit.lane, next)
    }

    fn visit(&self, call: usize, lane: usize, place: (usize, u64, usize)) -> Option<Visit> {
        let (loop_index, round, step) = place;
        let current = self.lane.loops.get(loop_index)?;
        let stage = current.steps.get(step)?.stage;
        let number = self.base + current.first_round + round;
        Some(Visit {
            call,
            lane,
            loop_index,
            round,
            step,
            turn: (
                self.part,
                Turn::new(self.lane.phase, number, stage, self.slots),
            ),
        })
    }
}
