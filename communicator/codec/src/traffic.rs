//! What a rank's own traffic says of its network, and of compression there.
//!
//! On a fast network the cores are near their limit, and a codec that takes too much of them makes the
//! wire look slow, which seems a reason to compress. So the rank times its traffic both ways.

use std::time::Instant;

use crate::gain::Capacity;

/// A rate is taken over this much, which is several times what sockets hold.
const STRETCH_BYTES: u64 = 32 << 20;
/// Below so many bytes a second for each thread, a small part of its core keeps up.
const SLOW: f64 = 150e6;
/// Below so many for each thread, the cores keep up unless other programs take them.
const EASY: f64 = 300e6;
/// The stretches of each kind that a verdict needs.
const SAMPLES: u32 = 2;
/// A job's first stretches are slow, so compression gets more unless its rate is under this part.
const HOPELESS: f64 = 0.7;
/// A rank that should keep up, or beats its port's own speed, puts off its first plain stretch for so
/// many. It must still try one, since some ports claim too little.
const PATIENCE: u32 = 32;
/// What is left of a best rate after each slower stretch.
const FADING: f64 = 0.97;
/// The same for the wire's.
const WIRE_FADING: f64 = 0.9;
/// It starts again after so many stretches, so that the slower way has about 1% of the traffic.
const CYCLE: u32 = 256;
/// A longer wait than the wire needs for so many bytes is a pause between calls.
const PAUSE_BYTES: f64 = 16e6;
/// A stretch that has saved less than this part of its bytes counts as plain.
const LEAST_SAVING: f64 = 0.02;

/// The best rates at which a rank has lately sent its payload, as it is and compressed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    last: Option<Instant>,
    stretch: Stretch,
    wire: Wire,
    /// The last word of [`Self::allows`].
    is_open: bool,
    plain: Best,
    compressed: Best,
    has_restarted: bool,
}

/// The most that a rank has lately put on the wire, which is at least that fast. Pauses count here,
/// since buffers go on draining in them.
#[derive(Clone, Copy, Debug, Default)]
struct Wire {
    payload: u64,
    /// When its stretch began, and all that had been sent by then.
    start: Option<(Instant, u64)>,
    peak: f64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Stretch {
    bytes: u64,
    seconds: f64,
    /// What the rank had saved in all when it began.
    saved_before: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Best {
    rate: f64,
    stretches: u32,
}

impl Traffic {
    /// Counts `bytes` of payload for a link whose connection tells this `speed`. `saved` is all that
    /// the rank has saved until `now`.
    pub fn add(&mut self, bytes: u64, saved: u64, speed: f64, now: Instant) {
        self.wire.add(bytes, saved, now);
        let seconds = (now - self.last.replace(now).unwrap_or(now)).as_secs_f64();
        if seconds < PAUSE_BYTES / speed {
            self.stretch.seconds += seconds;
            self.stretch.bytes += bytes;
        }
        if self.stretch.bytes >= STRETCH_BYTES && self.stretch.seconds > 0.0 {
            self.end_stretch(saved);
        }
    }

    /// The network's speed, where a connection has `measured` its own share, and the port has `claimed`
    /// one. A slow start is no reason to doubt the port, unless the cores keep up with what it shows.
    pub fn speed(&self, measured: Capacity, claimed: f64) -> f64 {
        let speed = measured.speed.max(self.wire.peak);
        let is_timed = self.has_restarted || self.plain.stretches >= SAMPLES;
        match is_timed || speed < SLOW.max(EASY * measured.threads) {
            true => speed,
            false => speed.max(claimed),
        }
    }

    /// Whether a link may compress.
    pub fn allows(&mut self, capacity: Capacity, claimed: f64) -> bool {
        let (plain, compressed) = (self.plain, self.compressed);
        let lead = compressed.rate / plain.rate;
        let should_pay = capacity.speed < EASY * capacity.threads || compressed.rate > claimed;
        self.is_open = match compressed.stretches {
            _ if capacity.speed < SLOW * capacity.threads.max(1.0) => true,
            ..SAMPLES => true,
            count if plain.stretches < SAMPLES => {
                !self.has_restarted && count < PATIENCE && should_pay
            }
            count => lead > 1.0 || lead > HOPELESS && count < 2 * SAMPLES,
        };
        self.is_open
    }

    fn end_stretch(&mut self, saved: u64) {
        let next = Stretch {
            saved_before: saved,
            ..Stretch::default()
        };
        let stretch = std::mem::replace(&mut self.stretch, next);
        let saving = saved.saturating_sub(stretch.saved_before) as f64 / stretch.bytes as f64;
        // Chunks that were under way when it closed are still compressed.
        let best = match self.is_open && saving > LEAST_SAVING {
            true => &mut self.compressed,
            false => &mut self.plain,
        };
        best.rate = (best.rate * FADING).max(stretch.bytes as f64 / stretch.seconds);
        best.stretches += 1;
        if self.plain.stretches + self.compressed.stretches == CYCLE {
            (self.plain, self.compressed) = Default::default();
            self.has_restarted = true;
        }
    }
}

impl Wire {
    fn add(&mut self, bytes: u64, saved: u64, now: Instant) {
        self.payload += bytes;
        let sent = self.payload.saturating_sub(saved);
        let (start, before) = *self.start.get_or_insert((now, sent));
        if sent >= before + STRETCH_BYTES && now > start {
            let rate = (sent - before) as f64 / (now - start).as_secs_f64();
            (self.start, self.peak) = (Some((now, sent)), rate.max(self.peak * WIRE_FADING));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn capacity(megabytes_a_second: f64) -> Capacity {
        Capacity {
            speed: megabytes_a_second * 1e6,
            threads: 2.0,
            coders: 1.0,
            copies: true,
        }
    }

    /// The part of so many MB that is compressed, at these MB/s, with a pause after every 10 MB and
    /// a slow start. The port claims 1,250.
    fn compressed_part(megabytes: u64, plain: f64, compressed: f64) -> f64 {
        let (mut traffic, mut now, mut count) = (Traffic::default(), Instant::now(), 0);
        let capacity = capacity(plain);
        for megabyte in 0..megabytes {
            traffic.add(1_000_000, count * 300_000, capacity.speed, now);
            let allows = traffic.allows(capacity, 1.25e9);
            count += u64::from(allows);
            let warmth = if megabyte < 70 { 0.75 } else { 1.0 };
            now += Duration::from_secs_f64(1.0 / warmth / if allows { compressed } else { plain });
            if megabyte % 10 == 0 {
                now += Duration::from_millis(50 + megabyte % 700);
            }
        }
        count as f64 / megabytes as f64
    }

    #[test]
    fn the_faster_way_gets_nearly_all_of_the_traffic() {
        assert!(compressed_part(20_000, 1150.0, 1300.0) > 0.97);
        for (plain, compressed) in [(1150.0, 1000.0), (3000.0, 2000.0), (450.0, 350.0)] {
            let loser = compressed_part(20_000, plain, compressed);
            let most = if compressed == 1000.0 { 0.025 } else { 0.08 };
            assert!((0.005..most).contains(&loser), "{loser}");
        }
    }

    #[test]
    fn a_short_job_that_beats_its_port_is_all_compressed() {
        assert_eq!(compressed_part(1000, 1150.0, 1700.0), 1.0);
    }

    #[test]
    fn a_port_is_believed_until_plain_traffic_has_been_timed_unless_the_cores_keep_up() {
        let (mut traffic, mut now) = (Traffic::default(), Instant::now());
        assert_eq!(traffic.speed(capacity(120.0), 1.25e9), 120e6);
        assert_eq!(traffic.speed(capacity(700.0), 1.25e9), 1.25e9);
        for _ in 0..70 {
            now += Duration::from_millis(2);
            traffic.add(1_000_000, 0, 600e6, now);
        }
        assert_eq!(traffic.speed(capacity(700.0), 1.25e9), 700e6);
    }

    #[test]
    fn the_wires_rate_outlasts_a_pause_and_fades_on_a_slower_network() {
        let (mut traffic, mut now, mut saved) = (Traffic::default(), Instant::now(), 0);
        let mut send = |megabytes, microseconds, saving| {
            (0..megabytes).fold(0.0, |_, _| {
                now += Duration::from_micros(microseconds);
                saved += saving;
                traffic.add(1_000_000, saved, 100e6, now);
                traffic.allows(capacity(100.0), 0.0);
                traffic.speed(capacity(0.0), 0.0) / 1e6
            })
        };
        assert_eq!(send(20, 500, 0), 0.0);
        assert_eq!(send(100, 500, 0).round(), 2000.0);
        send(1, 5_000_000, 0);
        assert!(send(30, 500, 0) > 1700.0);
        assert_eq!(send(2000, 1000, 500_000).round(), 500.0);
        assert_eq!(send(2000, 8000, 0).round(), 125.0);
    }

    #[test]
    fn calls_that_start_with_empty_buffers_do_not_make_the_wire_seem_faster() {
        let (mut traffic, mut now) = (Traffic::default(), Instant::now());
        for megabyte in (0..64).cycle().take(2000) {
            // The wire carries 1,000 MB/s, and the buffers hold 16 MB.
            now += Duration::from_millis(match megabyte {
                0 => 16 + 50,
                ..16 => 0,
                _ => 1,
            });
            traffic.add(1_000_000, 0, 1e9, now);
        }
        assert!(traffic.speed(capacity(0.0), 0.0) < 1.1e9);
    }

    #[test]
    fn a_slow_network_is_not_compared() {
        assert_eq!(compressed_part(20_000, 115.0, 160.0), 1.0);
        assert_eq!(compressed_part(20_000, 290.0, 400.0), 1.0);
    }
}
