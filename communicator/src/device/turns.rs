//! Turns at giving a stream its first work.
//!
//! A GPU's driver picks the stream's hardware queue then. Threads that come at once can get the
//! same one, where a rank's calls would wait behind its peer's. A plain lock will not do: an enqueue
//! can block until the peer has made its own, and no driver says when the queue has been picked. So
//! a turn that lasts too long passes to one waiting thread, and the others go on waiting.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::time::Duration;

use anyccl_process::{Backoff, Instant};

/// Picking a queue takes microseconds.
const LONGEST_TURN: Duration = Duration::from_millis(100);

/// The number of the present turn, which is odd, or an even number between turns.
#[derive(Default)]
pub(crate) struct Turns(AtomicU64);

/// Lasts until it is dropped, or has passed on.
pub(crate) struct Turn<'a> {
    turns: &'a Turns,
    number: u64,
}

impl Turns {
    pub fn take(&self) -> Turn<'_> {
        let mut backoff = Backoff::spinning();
        let mut watched = None;
        loop {
            let present = self.0.load(Relaxed);
            let mut has_lasted = || {
                watched.take_if(|(number, _)| *number != present);
                let (_, since) = watched.get_or_insert_with(|| (present, Instant::now()));
                since.elapsed() > LONGEST_TURN
            };
            let number = (present + 1) | 1;
            // Acquires the enqueues of the turn before.
            let claim = || self.0.compare_exchange(present, number, AcqRel, Relaxed);
            if (present.is_multiple_of(2) || has_lasted()) && claim().is_ok() {
                return Turn {
                    turns: self,
                    number,
                };
            }
            backoff.pause();
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        // Publishes its enqueues. It fails if the turn has passed on.
        let _ = (self.turns.0).compare_exchange(self.number, self.number + 1, Release, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_wait_behind_a_blocked_turn_go_on_one_at_a_time() {
        let turns = Turns::default();
        let start = Instant::now();
        let _blocked = turns.take();
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| std::mem::forget(turns.take()));
            }
        });
        assert!(start.elapsed() > 3 * LONGEST_TURN);
    }

    #[test]
    fn the_end_of_a_turn_that_has_passed_on_does_not_end_the_next() {
        let turns = Turns::default();
        let start = Instant::now();
        let first = turns.take();
        let _second = turns.take();
        drop(first);
        let _third = turns.take();
        assert!(start.elapsed() > 2 * LONGEST_TURN);
    }
}
