//! Whether compression pays on a link.

/// A shorter chunk is not worth a look at its bytes.
pub const SMALLEST_CHUNK: usize = 4 << 10;
/// No connection that carries this many bytes a second gains: the cores are its limit, not the wire.
pub const FASTEST_WIRE: f64 = 3e9;
/// What a core spends on a byte that it sends or receives, in seconds.
const TRANSPORT: f64 = 0.25e-9;
/// Where compression does not pay, tries take this part of the wire's time.
const EXPLORATION: f64 = 0.005;
/// The seconds that earlier gains can make up for, such as those of a thread that lost its core.
const MOST_CREDIT: f64 = 0.01;
/// Enough for a first chunk that finds the caches cold.
const FIRST_CREDIT: f64 = 0.0005;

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
pub struct Balance {
    seconds: f64,
}

impl Trial {
    /// How much sooner the frame arrives than the chunk would, at `speed` bytes a second. Decoding is
    /// taken to be as slow as encoding, and to need the same core, since most traffic goes both ways.
    pub fn gain(&self, speed: f64) -> f64 {
        let frame_bytes = self.frame_bytes.min(self.bytes) as f64;
        let (wire, codec) = (frame_bytes / speed, 2.0 * self.seconds);
        let time = match self.is_alone {
            true => wire + codec,
            false => wire.max(codec + frame_bytes * TRANSPORT),
        };
        self.bytes as f64 / speed - time
    }
}

impl Default for Balance {
    fn default() -> Self {
        Self {
            seconds: FIRST_CREDIT,
        }
    }
}

impl Balance {
    /// Whether to encode the next chunk.
    pub fn allows(&mut self, bytes: usize, speed: f64) -> bool {
        if speed >= FASTEST_WIRE {
            return false;
        }
        self.add(EXPLORATION * bytes as f64 / speed);
        self.seconds > 0.0
    }

    /// Takes the outcome, and returns whether to send the frame.
    pub fn settle(&mut self, trial: Trial, speed: f64) -> bool {
        let gain = trial.gain(speed);
        let pays = gain > 0.0 && trial.frame_bytes < trial.bytes;
        self.add(if pays { gain } else { -trial.seconds });
        pays
    }

    fn add(&mut self, seconds: f64) {
        self.seconds = (self.seconds + seconds).clamp(-FIRST_CREDIT, MOST_CREDIT);
    }
}
