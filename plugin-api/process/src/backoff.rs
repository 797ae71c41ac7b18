use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::yielding::{shares_core, yield_core};

/// Waits for something that can only be polled: it spins, then yields, then sleeps.
///
/// A sleep is a small share of the time already waited, so it adds little to the wait, and
/// usually at most a millisecond.
#[derive(Debug, Default)]
pub struct Backoff {
    spin_limit: u32,
    spins: u32,
    crowding: u32,
    since: Option<Instant>,
}

const YIELD_FOR: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

thread_local!(static BEFORE_SLEEP: Cell<Option<fn()>> = const { Cell::new(None) });

impl Backoff {
    /// Has the calling thread's waits call `hook` before each sleep, and returns the hook that they
    /// had. With it, an interpreter can run its signal handlers while a call blocks. The waiting
    /// call's communicators are locked meanwhile, so the hook may only fail or abort those.
    pub fn set_hook(hook: Option<fn()>) -> Option<fn()> {
        BEFORE_SLEEP.replace(hook)
    }

    /// Spins first. That is only right when whoever is awaited has a core of its own, so a thread
    /// that has lately had to share its core does not.
    #[inline]
    pub fn spinning() -> Self {
        Self {
            spin_limit: if shares_core() { 0 } else { 256 },
            ..Self::default()
        }
    }

    /// Yields and sleeps up to so many times as long. Among hundreds of ranks a single yield takes
    /// a millisecond, and their wake-ups would take the cores from those that work.
    #[inline]
    pub fn crowded(crowding: u32) -> Self {
        Self {
            crowding,
            ..Self::default()
        }
    }

    /// Starts over, after progress.
    pub fn reset(&mut self) {
        self.spins = 0;
        self.since = None;
    }

    /// How long it has been yielding and sleeping.
    pub fn waited(&self) -> Duration {
        self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Pauses once.
    pub fn pause(&mut self) {
        self.pause_with(std::thread::sleep);
    }

    /// Pauses once, with a `sleep` that may end early.
    pub fn pause_with(&mut self, sleep: impl FnOnce(Duration)) {
        if self.spins < self.spin_limit {
            self.spins += 1;
            return std::hint::spin_loop();
        }
        let now = Instant::now();
        let waited = now - *self.since.get_or_insert(now);
        let crowding = self.crowding.max(1);
        if waited < YIELD_FOR * crowding {
            return yield_core(now);
        }
        if let Some(hook) = BEFORE_SLEEP.get() {
            hook();
        }
        sleep((waited / 16).min(LONGEST_SLEEP * crowding));
    }
}
