//! A path's speed, from how long the kernel has had data on its way. The kernel's own rate is that of
//! its last few packets, which a shaper lets through in a burst.

use std::time::Duration;

/// The kernel counts the time in ticks of about this length.
const TICK: f64 = 0.004;
/// The assumed speed counts as much as if it had carried so many bytes.
const ASSUMED_BYTES: f64 = 1e6;
/// Past either of these, the earlier traffic counts half.
const MOST_BYTES: f64 = 128e6;
const MOST_SECONDS: f64 = 0.5;

/// What a socket has done since it was opened.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    /// Those that were acknowledged.
    pub bytes: u64,
    /// The time with data unacknowledged, while the receiver had room for more.
    pub busy: Duration,
    /// Each of these probably waited a round trip with the path idle.
    pub short_writes: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Meter {
    last: Totals,
    bytes: f64,
    seconds: f64,
    /// The part of those that went on the round trips of short writes.
    latency: f64,
    /// A bit for each recent look, set if packets were queued.
    queues: u16,
}

impl Meter {
    /// Bytes a second.
    pub(crate) fn speed(&mut self, now: Totals, round_trip: Duration, assumed: u64) -> u64 {
        let last = std::mem::replace(&mut self.last, now);
        let short_writes = now.short_writes - last.short_writes;
        let is_full = self.bytes > MOST_BYTES || self.seconds > MOST_SECONDS;
        let kept = if is_full { 0.5 } else { 1.0 };
        self.bytes = kept * self.bytes + now.bytes.saturating_sub(last.bytes) as f64;
        self.seconds = kept * self.seconds + now.busy.saturating_sub(last.busy).as_secs_f64();
        self.latency = kept * self.latency + short_writes as f64 * round_trip.as_secs_f64();
        // On a long path, short writes follow each other within one round trip.
        let moving = (self.seconds - self.latency).max(self.seconds / 8.0);
        let prior = ASSUMED_BYTES / assumed as f64;
        ((self.bytes + ASSUMED_BYTES) / ((moving - TICK).max(0.0) + prior)) as u64
    }

    pub(crate) fn note_queue(&mut self, has_queue: bool) {
        self.queues = self.queues << 1 | u16::from(has_queue);
    }

    /// Whether loopback has a shaper. Without one it has no wire, and is slow only for want of cores. A
    /// packet then waits for the device only while another core is in the middle of sending it.
    pub(crate) fn is_shaped(&self) -> bool {
        self.queues.count_ones() >= 3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The MB/s after each stretch of so many megabytes at so many MB/s, in writes of that size.
    fn speeds(stretches: &[(u64, f64)], write: u64, round_trip: Duration) -> Vec<f64> {
        let (mut meter, mut totals) = (Meter::default(), Totals::default());
        let after = |&(megabytes, rate): &(u64, f64)| {
            let each = (0..megabytes).map(|_| {
                let writes = 1_000_000 / write;
                totals.bytes += 1_000_000;
                totals.short_writes += writes;
                totals.busy += Duration::from_secs_f64(1.0 / rate) + round_trip * writes as u32;
                meter.speed(totals, round_trip, 1_250_000_000)
            });
            each.fold(0, |_, speed| speed) as f64 / 1e6
        };
        stretches.iter().map(after).collect()
    }

    #[test]
    fn it_follows_a_change_and_leaves_out_the_round_trips_of_small_messages() {
        let stretches = [(20, 125.0), (1000, 3000.0), (200, 20.0)];
        for (write, microseconds) in [(u64::MAX, 0), (100_000, 50)] {
            let found = speeds(&stretches, write, Duration::from_micros(microseconds));
            for (found, (_, rate)) in found.into_iter().zip(stretches) {
                assert!((0.8..1.25).contains(&(found / rate)), "{found} for {rate}");
            }
        }
    }
}
