//! Compresses the chunks of links that cross a network, where that pays.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyccl_codec::{Balance, Codec, Network, SMALLEST_CHUNK, Trial};
use anyccl_host::{Connection, Error, ErrorKind, Result};
use anyccl_planner::PortModel;
use anyccl_scheduler::{Compressor, Outgoing};
use parking_lot::Mutex;

use crate::Settings;

/// A connection is asked for its speed after so many bytes.
const ASK_AFTER: u64 = 1 << 20;
/// No more links are taken to share a wire. One that was idle for long would otherwise count many.
const MOST_SHARING: f64 = 16.0;

/// What the links of a rank share.
#[derive(Default)]
pub(crate) struct Compression {
    /// Those that no thread is using. There are no more than have worked at once.
    codecs: Mutex<Vec<Codec>>,
    /// Of the chunks that a balance has seen. These order nothing.
    bytes_offered: AtomicU64,
    bytes_saved: AtomicU64,
}

struct LinkCompressor {
    shared: Arc<Compression>,
    /// `None` leaves it to the balance.
    forced: Option<bool>,
    balance: Balance,
    network: Network,
    /// The most threads that the port has.
    threads: u32,
    /// Whether the connection is to tell its speed, and can.
    asks: bool,
    /// The link's bytes since it was last asked, and the rank's `bytes_offered` then.
    unasked_bytes: u64,
    offered_before: u64,
    /// The rank's traffic over this link's own. A connection's speed is only its share of the wire.
    sharing: f64,
}

impl Compression {
    /// The compressor of an end on this port, which has so many threads.
    pub fn for_end(
        self: &Arc<Self>,
        settings: &Settings,
        (port, threads): (&PortModel, u32),
        connection: &Connection,
    ) -> Box<dyn Compressor> {
        let mut given = settings.link_speeds.iter();
        Box::new(LinkCompressor {
            shared: self.clone(),
            forced: settings.compression(),
            balance: Balance::default(),
            network: Network {
                speed: port.speed.max(1) as f64,
                threads: threads.max(1).into(),
                copies: connection.takes_unregistered(),
            },
            threads: threads.max(1),
            asks: !given.any(|(name, _)| *name == port.transport),
            unasked_bytes: ASK_AFTER,
            offered_before: self.bytes_offered.load(Relaxed),
            sharing: 1.0,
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
    fn network(&mut self, bytes: u64, connection: &mut Connection) -> Network {
        let offered = self.shared.bytes_offered.fetch_add(bytes, Relaxed);
        if self.asks && self.unasked_bytes >= ASK_AFTER {
            let all = offered - std::mem::replace(&mut self.offered_before, offered);
            let own = std::mem::take(&mut self.unasked_bytes);
            let sharing = (all as f64 / own as f64).clamp(1.0, MOST_SHARING);
            self.sharing += (sharing - self.sharing) / 4.0;
            let path = connection.describe();
            self.asks = path.is_ok();
            if let Some(path) = path.ok().filter(|path| path.speed > 0) {
                self.network.speed = path.speed as f64 * self.sharing;
                // A link has one thread at a time, and so has the one that comes the other way.
                self.network.threads = f64::from(self.threads).min(2.0 * self.sharing);
            }
        }
        self.unasked_bytes += bytes;
        self.network
    }
}

impl Compressor for LinkCompressor {
    fn compress(&mut self, chunk: Outgoing<'_>, connection: &mut Connection) -> Option<usize> {
        let bytes = chunk.slot.len();
        if bytes < SMALLEST_CHUNK || self.forced == Some(false) {
            return None;
        }
        let network = self
            .forced
            .is_none()
            .then(|| self.network(bytes as u64, connection));
        if network.is_some_and(|network| !self.balance.allows(bytes, network)) {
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
            let pays = network.is_none_or(|network| self.balance.settle(trial, network));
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
