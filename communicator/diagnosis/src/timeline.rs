//! When a device ran the groups that were enqueued for it. The host sees that from the links'
//! counters, without calling the device, and as exactly as it looks often.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use crate::Chunks;

/// The recent groups that were unfinished when their callers returned.
#[derive(Clone, Default)]
pub struct Timeline {
    /// In the order in which they run.
    spans: VecDeque<Span>,
    /// How many of them have ended.
    ended: usize,
}

#[derive(Clone)]
pub(crate) struct Span {
    group: u64,
    /// Its part of all the rank's chunks.
    chunks: Range<u64>,
    pub start: Option<Instant>,
    pub end: Option<Instant>,
}

/// As many as the journal keeps of ended calls, and of all.
const MOST_ENDED: usize = 2048;
const MOST_SPANS: usize = 32 * MOST_ENDED;

impl Timeline {
    /// Whether a group has yet to end, so that [`look`](Self::look) should be called often.
    pub fn is_open(&self) -> bool {
        self.ended < self.spans.len()
    }

    /// Notes how far the links have come. Returns whether a group has started or ended.
    pub fn look(&mut self, chunks: Chunks, now: Instant) -> bool {
        let mut has_changed = false;
        while let Some(span) = self.spans.get_mut(self.ended)
            && span.has_started(chunks)
        {
            has_changed |= span.start.is_none();
            span.start.get_or_insert(now);
            if chunks.moved < span.chunks.end {
                break;
            }
            span.end = Some(now);
            self.ended += 1;
            has_changed = true;
        }
        let excess = self.ended.saturating_sub(MOST_ENDED);
        self.spans.drain(..excess);
        self.ended -= excess;
        has_changed
    }

    pub(crate) fn span(&self, group: u64) -> Option<&Span> {
        let index = self.spans.binary_search_by_key(&group, |span| span.group);
        self.spans.get(index.ok()?)
    }

    /// `own` are its chunks. Returns whether no other group is unfinished.
    pub(crate) fn add(
        &mut self,
        group: u64,
        own: Range<u64>,
        made_at: Instant,
        chunks: Chunks,
    ) -> bool {
        if own.is_empty() || chunks.moved >= own.end || self.spans.len() >= MOST_SPANS {
            return false;
        }
        let was_open = self.is_open();
        let mut span = Span {
            group,
            chunks: own,
            start: None,
            end: None,
        };
        // It has started while it was being enqueued.
        if !was_open && span.has_started(chunks) {
            let last_end = self.spans.back().and_then(|last| last.end);
            span.start = last_end.max(Some(made_at));
        }
        self.spans.push_back(span);
        !was_open
    }
}

impl Span {
    fn has_started(&self, chunks: Chunks) -> bool {
        chunks.moved + u64::from(chunks.is_active) > self.chunks.start
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn moved(moved: u64, is_active: bool) -> Chunks {
        Chunks {
            moved,
            demanded: 0,
            is_active,
        }
    }

    #[test]
    fn a_group_runs_from_its_first_chunk_or_wait_to_its_last_chunk() {
        let zero = Instant::now();
        let at = |seconds| zero + Duration::from_secs(seconds);
        let mut timeline = Timeline::default();
        assert!(timeline.add(1, 0..4, at(0), moved(0, false)));
        assert!(!timeline.add(2, 4..6, at(0), moved(0, false)));
        assert!(!timeline.add(3, 6..7, at(0), moved(0, false)));
        let looks = [
            (0, false),
            (1, false),
            (3, false),
            (4, false),
            (4, true),
            (4, true),
            (7, false),
        ];
        for (seconds, (chunks, is_active)) in (1..).zip(looks) {
            assert!(timeline.is_open());
            timeline.look(moved(chunks, is_active), at(seconds));
        }
        assert!(!timeline.is_open());
        for (group, start, end) in [(1, 2, 4), (2, 5, 7), (3, 7, 7)] {
            let span = timeline.span(group).unwrap();
            assert_eq!((span.start, span.end), (Some(at(start)), Some(at(end))));
        }
    }

    #[test]
    fn a_group_that_has_ended_or_has_no_chunks_keeps_the_hosts_time() {
        let mut timeline = Timeline::default();
        timeline.add(1, 0..4, Instant::now(), moved(4, false));
        timeline.add(2, 9..9, Instant::now(), moved(4, false));
        assert!(timeline.span(1).is_none() && timeline.span(2).is_none());
    }
}
