//! Compresses the chunks of links that cross a network, where that pays.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyccl_codec::{Capacity, Codec, Credit, SMALLEST_CHUNK, Throughput, Trial};
use anyccl_host::{Connection, Error, ErrorKind, Result};
use anyccl_planner::PortModel;
use anyccl_plugin_api::abi::NO_PORT;
use anyccl_scheduler::{Compressor, Outgoing};
use parking_lot::Mutex;

use crate::Settings;

/// A connection is asked for its speed after so many bytes.
const ASK_AFTER: u64 = 1 << 20;
/// A connection sees nothing of the path beyond a relay, which is seldom faster than this.
const RELAY_SPEED: f64 = 125e6;

/// What the links of a rank share.
#[derive(Default)]
pub(crate) struct Compression {
    /// Those that no thread is using. There are no more than have worked at once.
    codecs: Mutex<Vec<Codec>>,
    throughput: Mutex<Throughput>,
    /// It orders nothing.
    bytes_saved: AtomicU64,
}

struct LinkCompressor {
    shared: Arc<Compression>,
    /// `None` leaves it to the credit.
    forced: Option<bool>,
    credit: Credit,
    capacity: Capacity,
    /// Whether the connection is to tell its speed, and can.
    asks: bool,
    /// The bytes that it has been given since it was last asked.
    unasked_bytes: u64,
}

impl Compression {
    /// The compressor of an end on this port, which has so many threads.
    pub fn for_end(
        self: &Arc<Self>,
        settings: &Settings,
        (port, threads): (&PortModel, u32),
        connection: &Connection,
    ) -> Box<dyn Compressor> {
        Box::new(LinkCompressor {
            shared: self.clone(),
            forced: settings.compression(),
            credit: Credit::default(),
            capacity: Capacity {
                speed: port.speed.max(1) as f64,
                threads: threads.max(1).into(),
                copies: connection.takes_unregistered(),
            },
            asks: settings.link_speed(&port.transport).is_none(),
            unasked_bytes: ASK_AFTER,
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
    fn follow_speed(&mut self, connection: &mut Connection) {
        let bytes = std::mem::take(&mut self.unasked_bytes);
        let least = self.shared.throughput.lock().add(bytes, Instant::now());
        let path = connection.describe();
        self.asks = path.is_ok();
        self.capacity.speed = least.max(match path {
            Ok(path) if path.speed > 0 => path.speed as f64,
            Ok(path) if path.port == NO_PORT => RELAY_SPEED,
            _ => self.capacity.speed,
        });
    }

    fn encode(&mut self, chunk: Outgoing<'_>) -> Option<usize> {
        let bytes = chunk.slot.len();
        self.shared.with_codec(|codec| {
            let start = Instant::now();
            let frame = codec.encode(chunk.lent.unwrap_or(chunk.slot));
            let trial = Trial {
                bytes,
                frame_bytes: frame.len(),
                seconds: start.elapsed().as_secs_f64(),
                is_alone: chunk.is_alone,
            };
            let pays = self
                .forced
                .unwrap_or_else(|| self.credit.settle(trial, self.capacity));
            (pays && frame.len() < bytes).then(|| {
                chunk.slot[..frame.len()].copy_from_slice(frame);
                (self.shared.bytes_saved).fetch_add((bytes - frame.len()) as u64, Relaxed);
                frame.len()
            })
        })
    }
}

impl Compressor for LinkCompressor {
    fn compress(&mut self, chunk: Outgoing<'_>, connection: &mut Connection) -> Option<usize> {
        let bytes = chunk.slot.len();
        if bytes < SMALLEST_CHUNK {
            return None;
        }
        let tries = self.forced.unwrap_or_else(|| {
            if self.asks && self.unasked_bytes >= ASK_AFTER {
                self.follow_speed(connection);
            }
            self.credit.allows(bytes, self.capacity)
        });
        let frame_bytes = tries.then(|| self.encode(chunk)).flatten();
        self.unasked_bytes += frame_bytes.unwrap_or(bytes) as u64;
        frame_bytes
    }

    fn restore(&mut self, chunk: &mut [u8], frame_bytes: usize) -> Result<()> {
        let outcome = (self.shared).with_codec(|codec| codec.decode_in_place(chunk, frame_bytes));
        outcome.map_err(|damaged| {
            let advice = "the transport or this host's memory has changed it";
            Error::new(ErrorKind::Internal, format!("{damaged}: {advice}"))
        })
    }
}
