//! The lanes that are due to start or end a step, by time and then by their number.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

/// Like hosts have few distinct times, with thousands of lanes each. Sorting those once reads
/// memory in order, which a heap does not.
#[derive(Default)]
pub(crate) struct Events {
    /// The bits of the present time. Those of positive floats sort as the floats do.
    now: u64,
    /// What was known for the present time when it came, last first.
    due: Vec<u32>,
    /// What has been added for it since.
    added: BinaryHeap<Reverse<u32>>,
    later: BTreeMap<u64, Vec<u32>>,
}

impl Events {
    /// `time` must not be before that of the last [`pop`](Self::pop).
    pub fn push(&mut self, time: f64, lane: u32) {
        match time.to_bits() {
            time if time == self.now => self.added.push(Reverse(lane)),
            time => self.later.entry(time).or_default().push(lane),
        }
    }

    pub fn pop(&mut self) -> Option<(f64, u32)> {
        if self.due.is_empty() && self.added.is_empty() {
            (self.now, self.due) = self.later.pop_first()?;
            // This sort makes use of the runs that are already in order.
            self.due.sort();
            self.due.reverse();
        }
        let lane = match (self.due.last(), self.added.peek()) {
            (Some(due), Some(Reverse(added))) if due < added => self.due.pop(),
            (_, Some(_)) => self.added.pop().map(|Reverse(lane)| lane),
            (_, None) => self.due.pop(),
        };
        Some((f64::from_bits(self.now), lane?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_come_by_time_and_then_by_lane_even_if_they_are_added_late() {
        let mut events = Events::default();
        for (time, lane) in [(2.0, 1), (1.0, 8), (1.0, 2), (0.0, 9), (1.0, 5)] {
            events.push(time, lane);
        }
        assert_eq!(
            [(); 2].map(|()| events.pop()),
            [(0.0, 9), (1.0, 2)].map(Some)
        );
        for (time, lane) in [(1.0, 6), (1.5, 7), (1.0, 0)] {
            events.push(time, lane);
        }
        let rest = Vec::from_iter(std::iter::from_fn(|| events.pop()));
        assert_eq!(
            rest,
            [(1.0, 0), (1.0, 5), (1.0, 6), (1.0, 8), (1.5, 7), (2.0, 1)]
        );
    }
}
