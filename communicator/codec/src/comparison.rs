//! Checks on a fast network that compression does make a rank faster.
//!
//! There the cores are near their limit, and a codec that takes too much of them makes the wire look
//! slow, which seems a reason to compress. So the rank times its traffic both ways.

use std::time::Instant;

use crate::gain::{Capacity, STRETCH_BYTES};

/// Below so many bytes a second, a small part of a core keeps up.
const SLOW: f64 = 150e6;
/// Below so many for each thread, the cores keep up unless other programs take them.
const EASY: f64 = 250e6;
/// The stretches of each kind that a verdict needs.
const SAMPLES: u32 = 2;
/// A job's first stretches are slow, so compression gets more unless its rate is under this part.
const HOPELESS: f64 = 0.7;
/// A rank that should keep up, or beats its port's own speed, puts off its first plain stretch for so
/// many. It must still try one, since some ports claim too little.
const PATIENCE: u32 = 32;
/// What is left of a best rate after each slower stretch.
const FADING: f64 = 0.97;
/// It starts again after so many stretches, so that the slower way has about 1% of the traffic.
const CYCLE: u32 = 256;
/// A longer wait than the wire needs for so many bytes is a pause between calls.
const PAUSE_BYTES: f64 = 16e6;
/// A stretch that has saved less than this part of its bytes counts as plain.
const LEAST_SAVING: f64 = 0.02;

/// The best rates at which a rank has lately sent its payload, as it is and compressed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Comparison {
    last: Option<Instant>,
    stretch: Stretch,
    plain: Best,
    compressed: Best,
    has_restarted: bool,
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

impl Comparison {
    /// Counts `bytes` of payload for a link, and returns whether that may compress.
    /// Its port has `claimed` a speed too. `saved` is all that the rank has saved until `now`.
    pub fn allows(
        &mut self,
        bytes: u64,
        capacity: Capacity,
        claimed: f64,
        saved: u64,
        now: Instant,
    ) -> bool {
        let speed = capacity.speed;
        if speed < SLOW {
            return true;
        }
        let to_beat = if speed < EASY * capacity.threads {
            0.0
        } else {
            claimed
        };
        let seconds = (now - self.last.replace(now).unwrap_or(now)).as_secs_f64();
        if seconds < PAUSE_BYTES / speed {
            self.stretch.seconds += seconds;
            self.stretch.bytes += bytes;
        }
        if self.stretch.bytes >= STRETCH_BYTES {
            self.end_stretch(saved, self.is_open(to_beat));
        }
        self.is_open(to_beat)
    }

    fn is_open(&self, to_beat: f64) -> bool {
        let (plain, compressed) = (self.plain, self.compressed);
        let lead = compressed.rate / plain.rate;
        match compressed.stretches {
            ..SAMPLES => true,
            count if plain.stretches < SAMPLES => {
                !self.has_restarted && count < PATIENCE && compressed.rate > to_beat
            }
            count => lead > 1.0 || lead > HOPELESS && count < 2 * SAMPLES,
        }
    }

    fn end_stretch(&mut self, saved: u64, is_open: bool) {
        let next = Stretch {
            saved_before: saved,
            ..Stretch::default()
        };
        let stretch = std::mem::replace(&mut self.stretch, next);
        let saving = saved.saturating_sub(stretch.saved_before) as f64 / stretch.bytes as f64;
        // Chunks that were under way when it closed are still compressed.
        let best = match is_open && saving > LEAST_SAVING {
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The part of so many MB that is compressed, at these MB/s, with a pause after every 10 MB and
    /// a slow start. The port claims 1,250.
    fn compressed_part(megabytes: u64, plain: f64, compressed: f64) -> f64 {
        let (mut comparison, mut now, mut count) = (Comparison::default(), Instant::now(), 0);
        let capacity = Capacity {
            speed: plain * 1e6,
            threads: 2.0,
            coders: 1.0,
            copies: true,
        };
        for megabyte in 0..megabytes {
            let allows = comparison.allows(1_000_000, capacity, 1.25e9, count * 300_000, now);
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
    fn a_slow_network_is_not_compared() {
        assert_eq!(compressed_part(20_000, 115.0, 160.0), 1.0);
    }
}
