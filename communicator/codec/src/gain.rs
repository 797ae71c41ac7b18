//! Whether compression pays on a link.

/// A shorter chunk is not worth a look at its bytes.
pub const SMALLEST_CHUNK: usize = 4 << 10;
/// What a slow core spends on a byte that it sends or receives through the kernel, in seconds.
const KERNEL: f64 = 0.6e-9;
/// About the best that the codec does. Where even that gains nothing, no chunk is tried.
const BEST: Trial = Trial {
    bytes: 3,
    frame_bytes: 1,
    seconds: 3.0 / 12e9,
    is_alone: false,
};
/// Where compression does not pay, tries take this part of the wire's time.
const EXPLORATION: f64 = 0.005;
/// The seconds that earlier gains can make up for, such as those of a thread that lost its core.
const MOST_CREDIT: f64 = 0.01;
/// Enough for two trials.
const FIRST_CREDIT: f64 = 0.0005;

/// What carries a rank's chunks, on all of its links that are busy.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Bytes a second.
    pub speed: f64,
    /// The threads that drive it, in both directions together.
    pub threads: f64,
    /// How many of those can code at once.
    pub coders: f64,
    /// Whether the threads also copy every byte, as with sockets.
    pub copies: bool,
}

/// What compressing one chunk has achieved.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    /// The chunk's length.
    pub bytes: usize,
    /// Its frame's.
    pub frame_bytes: usize,
    /// The time that encoding took.
    pub seconds: f64,
    /// Whether the wire has no other chunk to carry meanwhile.
    pub is_alone: bool,
}

/// The time that compression has saved a link, less the time that it has cost. A link compresses for as
/// long as that is positive, and otherwise tries a chunk now and then.
#[derive(Clone, Copy, Debug)]
pub struct Credit {
    seconds: f64,
    /// The seconds that trials have lately taken for a byte.
    pace: Option<f64>,
}

impl Trial {
    /// How much sooner the frame arrives than the chunk would. The rank is taken to receive as much as it
    /// sends, and to decode as slowly as it encodes.
    pub fn gain(&self, capacity: Capacity) -> f64 {
        let frame_bytes = self.frame_bytes.min(self.bytes) as f64;
        let (wire, codec) = (frame_bytes / capacity.speed, 2.0 * self.seconds);
        let copying = frame_bytes * if capacity.copies { 2.0 * KERNEL } else { 0.0 };
        let time = match self.is_alone {
            true => wire + codec,
            false => (wire.max(codec / capacity.coders)).max((codec + copying) / capacity.threads),
        };
        self.bytes as f64 / capacity.speed - time
    }
}

impl Default for Credit {
    fn default() -> Self {
        Self {
            seconds: FIRST_CREDIT,
            pace: None,
        }
    }
}

impl Credit {
    /// Whether to encode the next chunk.
    pub fn allows(&mut self, bytes: usize, capacity: Capacity) -> bool {
        if BEST.gain(capacity) <= 0.0 {
            return false;
        }
        self.add(EXPLORATION * bytes as f64 / capacity.speed);
        self.is_left()
    }

    /// Whether it is positive.
    pub fn is_left(&self) -> bool {
        self.seconds > 0.0
    }

    /// Takes the outcome, and returns whether to send the frame.
    pub fn settle(&mut self, trial: Trial, capacity: Capacity) -> bool {
        // A trial that is much slower than another says only that its thread was interrupted.
        let own = trial.seconds / trial.bytes as f64;
        let smoothed = |last: f64| last + (own.min(2.0 * last) - last) / 4.0;
        let pace = self.pace.map_or(own, smoothed).min(1.5 * own);
        let is_first = self.pace.replace(pace).is_none();
        let seconds = pace * trial.bytes as f64;
        let gain = Trial { seconds, ..trial }.gain(capacity);
        let pays = gain > 0.0 && trial.frame_bytes < trial.bytes;
        self.add(match pays {
            true => gain,
            // So that a second trial follows.
            false if is_first => -seconds.min(FIRST_CREDIT / 2.0),
            false => -seconds,
        });
        pays
    }

    fn add(&mut self, seconds: f64) {
        self.seconds = (self.seconds + seconds).clamp(-FIRST_CREDIT, MOST_CREDIT);
    }
}
