//! Compresses the chunks of links that cross a network, where that pays.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyccl_codec::{Balance, Codec, SMALLEST_CHUNK, Trial};
use anyccl_host::{Connection, Error, ErrorKind, Result};
use anyccl_scheduler::{Compressor, Outgoing};
use parking_lot::Mutex;

use crate::Settings;

/// A connection is asked for its speed after so many bytes.
const ASK_AFTER: usize = 1 << 20;

/// What the links of a rank share.
#[derive(Default)]
pub(crate) struct Compression {
    /// Those that no thread is using. There are no more than have worked at once.
    codecs: Mutex<Vec<Codec>>,
    /// It orders nothing.
    bytes_saved: AtomicU64,
}

struct LinkCompressor {
    shared: Arc<Compression>,
    /// `None` leaves it to the balance.
    forced: Option<bool>,
    balance: Balance,
    /// Bytes a second.
    speed: u64,
    /// The bytes since the connection gave that. `None` if the connection cannot tell, or the user has.
    unasked_bytes: Option<usize>,
}

impl Compression {
    /// The compressor of an end whose port has this transport and speed.
    pub fn for_end(
        self: &Arc<Self>,
        settings: &Settings,
        transport: &str,
        speed: u64,
    ) -> Box<dyn Compressor> {
        let is_given = (settings.link_speeds.iter()).any(|(name, _)| name == transport);
        Box::new(LinkCompressor {
            shared: self.clone(),
            forced: settings.compression(),
            balance: Balance::default(),
            speed,
            unasked_bytes: (!is_given).then_some(ASK_AFTER),
        })
    }

    pub fn bytes_saved(&self) -> u64 {
        self.bytes_saved.load(Relaxed)
    }

    pub fn free_memory(&self) {
        self.codecs.lock().clear();
    }

    fn with_codec<T>(&self, work: impl FnOnce(&mut Codec) -> T) -> T {
        let idle = self.codecs.lock().pop();
        let mut codec = idle.unwrap_or_default();
        let outcome = work(&mut codec);
        self.codecs.lock().push(codec);
        outcome
    }
}

impl LinkCompressor {
    fn speed(&mut self, bytes: usize, connection: &mut Connection) -> f64 {
        if self.unasked_bytes.is_some_and(|sent| sent >= ASK_AFTER) {
            let path = connection.describe().ok();
            self.unasked_bytes = path.map(|_| 0);
            if let Some(path) = path.filter(|path| path.speed > 0) {
                self.speed = path.speed;
            }
        }
        self.unasked_bytes = self.unasked_bytes.map(|sent| sent + bytes);
        self.speed.max(1) as f64
    }
}

impl Compressor for LinkCompressor {
    fn compress(&mut self, chunk: Outgoing<'_>, connection: &mut Connection) -> Option<usize> {
        let bytes = chunk.slot.len();
        if bytes < SMALLEST_CHUNK || self.forced == Some(false) {
            return None;
        }
        let speed = self.forced.is_none().then(|| self.speed(bytes, connection));
        if speed.is_some_and(|speed| !self.balance.allows(bytes, speed)) {
            return None;
        }
        self.shared.with_codec(|codec| {
            let start = Instant::now();
            let frame = codec.encode(chunk.lent.unwrap_or(chunk.slot));
            let trial = Trial {
                bytes,
                frame_bytes: frame.len(),
                seconds: start.elapsed().as_secs_f64(),
                is_alone: chunk.is_alone,
            };
            let pays = speed.is_none_or(|speed| self.balance.settle(trial, speed));
            (pays && frame.len() < bytes).then(|| {
                chunk.slot[..frame.len()].copy_from_slice(frame);
                (self.shared.bytes_saved).fetch_add((bytes - frame.len()) as u64, Relaxed);
                frame.len()
            })
        })
    }

    fn restore(&mut self, chunk: &mut [u8], frame_bytes: usize) -> Result<()> {
        let outcome = (self.shared).with_codec(|codec| codec.decode_in_place(chunk, frame_bytes));
        outcome.map_err(|damaged| {
            let advice = "the transport or this host's memory has changed it";
            Error::new(ErrorKind::Internal, format!("{damaged}: {advice}"))
        })
    }
}
