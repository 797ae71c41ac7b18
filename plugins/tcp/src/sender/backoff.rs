//! Counts the sockets in a row that carried nothing, and so decides when to give a path up.

use std::time::Duration;

use anyccl_socket::Instant;

use crate::fault::Fault;

/// Enough to try every usual MTU, however short the patience.
const FEWEST_TRIES: u32 = 8;
/// Tries follow each other within seconds, so after this long the trouble is over.
const FORGET_AFTER: Duration = Duration::from_secs(30);
/// A patience longer than this is not sat out in silence.
const WARN_AFTER: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(super) struct Backoff(Option<Run>);

#[derive(Clone, Copy, Debug)]
struct Run {
    fault: Fault,
    count: u32,
    first: Instant,
    last: Instant,
    has_warned: bool,
}

/// What to do after a failure.
#[derive(Debug)]
pub(super) enum Decision {
    TryAgain,
    WarnAndTryAgain(Fault),
    GiveUp(Fault),
}

impl Backoff {
    pub(super) fn count(&mut self, fault: Fault, patience: Duration) -> Decision {
        let now = Instant::now();
        let run = self.0.insert(self.recent().unwrap_or(Run {
            fault,
            count: 0,
            first: now,
            last: now,
            has_warned: false,
        }));
        (run.fault, run.count, run.last) = (run.fault.max(fault), run.count + 1, now);
        let lasted = run.first.elapsed();
        if run.count >= FEWEST_TRIES && lasted > patience {
            Decision::GiveUp(run.fault)
        } else if lasted > WARN_AFTER && !std::mem::replace(&mut run.has_warned, true) {
            Decision::WarnAndTryAgain(run.fault)
        } else {
            Decision::TryAgain
        }
    }

    pub(super) fn clear(&mut self) {
        self.0 = None;
    }

    pub(super) fn are_recent(&self) -> bool {
        self.recent().is_some()
    }

    /// How long to wait before the next attempt. The first few are made at once.
    pub(super) fn pause(&self) -> Duration {
        let count = self.recent().map_or(0, |run| run.count);
        LONGEST_PAUSE.min(count.saturating_sub(3) * Duration::from_millis(10))
    }

    fn recent(&self) -> Option<Run> {
        self.0.filter(|run| run.last.elapsed() < FORGET_AFTER)
    }
}
