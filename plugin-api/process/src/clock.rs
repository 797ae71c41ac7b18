//! A clock that stands still while the process does not run, for every deadline.
//!
//! A scheduler may stop a whole job for hours, by a signal, a cgroup's freezer or a paused virtual
//! machine, and its ranks must not then blame each other. No clock of the kernel's leaves all of
//! those out. So this one takes a long gap between two readings, by any threads, for a stop.

use std::ops::{Add, Sub};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::Duration;

/// Like [`std::time::Instant`], but it counts only the time for which this process has run.
///
/// A gap between two readings counts for about half a second at most. So a thread that waits for
/// a deadline must read the clock more often, which [`time_to_sleep`](Self::time_to_sleep) sees to.
/// One that does not only finds that the deadline comes late.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(Duration);

/// Gaps are measured in ticks of 2^26 ns, about 67 ms, so that readers seldom write.
const TICK_BITS: u32 = 26;
const LONGEST_GAP_TICKS: u32 = 8;
const LONGEST_SLEEP: Duration = Duration::from_millis(400);

/// The tick of the last reading in the upper half, and the ticks left out so far in the lower. In
/// one word, no reader can see that a gap is over without seeing it left out.
struct Clock(AtomicU64);

impl Instant {
    /// Reads the clock.
    pub fn now() -> Self {
        static CLOCK: Clock = Clock(AtomicU64::new(0));
        CLOCK.read(|| {
            let mut time = libc::timespec::default();
            // SAFETY: `time` is writable, and every Linux has this clock.
            unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
            time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
        })
    }

    /// The running time since then, or zero if it is yet to come.
    pub fn elapsed(self) -> Duration {
        Self::now() - self
    }

    /// How long a thread that waits for this deadline may sleep before it looks again.
    pub fn time_to_sleep(self) -> Duration {
        (self - Self::now()).min(LONGEST_SLEEP)
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    /// A deadline that is too far off to write down never comes.
    fn add(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time))
    }
}

impl Sub for Instant {
    type Output = Duration;

    /// Zero if `earlier` is later.
    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Clock {
    /// `monotonic` gives the kernel's time in nanoseconds.
    fn read(&self, monotonic: impl Fn() -> u64) -> Instant {
        loop {
            // The orderings keep the kernel's time after that of whoever wrote the word.
            let word = self.0.load(Acquire);
            let last = (word >> 32) as u32;
            let left_out = word as u32;
            let now = monotonic();
            let tick = (now >> TICK_BITS) as u32;
            let gap = tick.wrapping_sub(last);
            let left_out = left_out.saturating_add(gap.saturating_sub(LONGEST_GAP_TICKS));
            let new = u64::from(tick) << 32 | u64::from(left_out);
            if new == word || self.0.compare_exchange(word, new, AcqRel, Acquire).is_ok() {
                let running = now.saturating_sub(u64::from(left_out) << TICK_BITS);
                return Instant(Duration::from_nanos(running));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const MILLISECOND: u64 = 1_000_000;

    proptest! {
        #[test]
        fn short_gaps_count_in_full_and_long_ones_hardly(
            // Up to four years since boot. The clock can leave out nine.
            mut now in 0u64..1 << 57,
            gaps in vec(prop_oneof![0..=500 * MILLISECOND, 1000 * MILLISECOND..1 << 50], 1..50),
        ) {
            let clock = Clock(AtomicU64::new(0));
            let mut last = clock.read(|| now);
            for gap in gaps {
                now += gap;
                let counted = clock.read(|| now).0 - last.0;
                match gap <= 500 * MILLISECOND {
                    true => prop_assert_eq!(counted, Duration::from_nanos(gap)),
                    false => prop_assert!(counted < Duration::from_millis(610)),
                }
                last = last + counted;
            }
        }
    }
}
