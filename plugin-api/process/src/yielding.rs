//! Yields the core, and finds out whether another thread wants it.
//!
//! Linux often starts two threads that wait for each other on one core. While both only yield, it
//! leaves them there for tens of milliseconds, though other cores are idle. It does look for an
//! idle core whenever a thread wakes, so a thread that shares its core takes a nap now and then.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A thread looks at its context switches once in so many yields.
const SAMPLE: u32 = 16;
/// A nap takes about 60 us, so this costs little where no core is idle.
const BETWEEN_NAPS: Duration = Duration::from_millis(2);

#[derive(Default)]
struct History {
    yields: Cell<u32>,
    switches: Cell<libc::c_long>,
    shares_core: Cell<bool>,
    last_nap: Cell<Option<Instant>>,
}

thread_local!(static HISTORY: History = History::default());

/// Whether many of this thread's last yields let another thread run.
pub(crate) fn shares_core() -> bool {
    HISTORY.with(|history| history.shares_core.get())
}

pub(crate) fn yield_core(now: Instant) {
    std::thread::yield_now();
    HISTORY.with(|history| {
        history.yields.set((history.yields.get() + 1) % SAMPLE);
        if history.yields.get() != 0 {
            return;
        }
        let mut usage = libc::rusage::default();
        // SAFETY: `usage` is writable.
        unsafe { libc::getrusage(libc::RUSAGE_THREAD, &mut usage) };
        let switches = usage.ru_nivcsw - history.switches.replace(usage.ru_nivcsw);
        history.shares_core.set(switches >= (SAMPLE / 4).into());
        let is_due = |last| now - last > BETWEEN_NAPS;
        if history.shares_core.get() && history.last_nap.get().is_none_or(is_due) {
            history.last_nap.set(Some(now));
            std::thread::sleep(Duration::from_micros(1));
        }
    });
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;

    use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

    use super::*;

    #[test]
    fn a_thread_finds_that_it_shares_its_core_and_takes_a_nap() {
        let mut one = CpuSet::new();
        one.set(sched_getcpu());
        sched_setaffinity(None, &one).unwrap();
        assert!(!shares_core());
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    std::thread::yield_now();
                }
            });
            let mut yields = (0..100_000).map(|_| yield_core(Instant::now()));
            yields.find(|()| shares_core());
            is_over.store(true, Relaxed);
        });
        assert!(shares_core());
        assert!(HISTORY.with(|history| history.last_nap.get().is_some()));
    }
}
