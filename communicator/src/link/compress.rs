//! Compresses the chunks of links that cross a network, where that pays.

use std::mem::take;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyccl_codec::{Capacity, Codec, Credit, SMALLEST_CHUNK, Traffic, Trial};
use anyccl_host::{Connection, Error, ErrorKind};
use anyccl_planner::PortModel;
use anyccl_plugin_api::abi::NO_PORT;
use anyccl_proxy::{Coding, Compressor};
use parking_lot::Mutex;

use super::coders::Coders;
use crate::Settings;

/// A connection is asked for its speed after so many bytes.
const ASK_AFTER: u64 = 1 << 20;
/// A connection sees nothing of the path beyond a relay, which is seldom faster than this.
const RELAY_SPEED: f64 = 125e6;
/// So many coders keep up with 25 Gbit/s in both directions.
const MOST_CODERS: u32 = 4;
/// The rest goes on reducing, and on changing from thread to thread.
const SHARE_OF_CORES: f64 = 0.7;

/// What the links of a rank share.
pub(crate) struct Compression {
    /// How many cores the rank may count on.
    cores: f64,
    coders: Coders,
    codecs: Arc<Codecs>,
    traffic: Mutex<Traffic>,
}

#[derive(Default)]
struct Codecs {
    /// Those that no thread is using. There are no more than have worked at once.
    idle: Mutex<Vec<Codec>>,
    /// It orders nothing.
    bytes_saved: AtomicU64,
}

struct LinkCompressor {
    shared: Arc<Compression>,
    /// `None` leaves it to the credit.
    forced: Option<bool>,
    credit: Arc<Mutex<Credit>>,
    capacity: Capacity,
    /// What the port reports, or the settings say.
    claimed_speed: f64,
    /// What the connection has last told, or else the claim.
    own_speed: f64,
    /// Whether the connection is to tell its speed, and can.
    asks: bool,
    /// The last word of the rank's traffic, if it has been asked, and the payload since then.
    is_open: Option<bool>,
    unasked_bytes: u64,
}

/// Memory that a coding has been lent.
struct Lent(NonNull<[u8]>);

// SAFETY: a link lends it until the coding is dropped, whichever thread does the work.
unsafe impl Send for Lent {}

impl Compression {
    pub fn new(cores: f64) -> Self {
        Self {
            cores,
            coders: Coders::new(((cores - 1.0) as u32).min(MOST_CODERS)),
            codecs: Arc::default(),
            traffic: Mutex::default(),
        }
    }

    /// The compressor of an end on this port.
    pub fn for_end(
        self: &Arc<Self>,
        settings: &Settings,
        port: &PortModel,
        connection: &Connection,
    ) -> Box<dyn Compressor> {
        Box::new(LinkCompressor {
            shared: self.clone(),
            forced: settings.compression(),
            credit: Arc::default(),
            capacity: Capacity {
                speed: port.speed.max(1) as f64,
                threads: self.cores.min((MOST_CODERS + 2).into()) * SHARE_OF_CORES,
                coders: self.coders.count.max(1).into(),
                copies: connection.takes_unregistered(),
            },
            claimed_speed: port.speed as f64,
            own_speed: port.speed.max(1) as f64,
            asks: settings.link_speed(&port.transport).is_none(),
            is_open: None,
            unasked_bytes: 0,
        })
    }

    pub fn bytes_saved(&self) -> u64 {
        self.codecs.bytes_saved.load(Relaxed)
    }

    pub fn free_memory(&self) {
        self.codecs.idle.lock().clear();
    }
}

impl Codecs {
    /// `work` is told whether the codec is new.
    fn with<T>(&self, work: impl FnOnce(&mut Codec, bool) -> T) -> T {
        let idle = self.idle.lock().pop();
        let is_new = idle.is_none();
        let mut codec = idle.unwrap_or_default();
        let outcome = work(&mut codec, is_new);
        self.idle.lock().push(codec);
        outcome
    }

    /// Puts the chunk's frame in the slot and gives its length, if `pays` says so of that length
    /// and the seconds that it took.
    fn encode(
        &self,
        slot: &mut [u8],
        lent: Option<&[u8]>,
        pays: impl FnOnce(usize, f64) -> bool,
    ) -> Option<usize> {
        self.with(|codec, is_new| {
            // Its page faults say nothing of its speed.
            if is_new {
                codec.encode(lent.unwrap_or(slot));
            }
            let start = Instant::now();
            let frame = codec.encode(lent.unwrap_or(slot));
            let pays = pays(frame.len(), start.elapsed().as_secs_f64());
            (pays && frame.len() < slot.len()).then(|| {
                slot[..frame.len()].copy_from_slice(frame);
                (self.bytes_saved).fetch_add((slot.len() - frame.len()) as u64, Relaxed);
                frame.len()
            })
        })
    }
}

impl Lent {
    fn pointer(self) -> NonNull<[u8]> {
        self.0
    }
}

impl LinkCompressor {
    /// Whether to try the next chunk.
    fn allows(&mut self, bytes: usize, connection: &mut Connection) -> bool {
        if self.is_open.is_none() || self.unasked_bytes >= ASK_AFTER {
            self.ask(connection);
        }
        self.unasked_bytes += bytes as u64;
        self.is_open == Some(true) && self.credit.lock().allows(bytes, self.capacity)
    }

    fn ask(&mut self, connection: &mut Connection) {
        let path = self.asks.then(|| connection.describe().ok()).flatten();
        self.asks = path.is_some();
        let (capacity, claimed) = (&mut self.capacity, self.claimed_speed);
        let (bytes, saved) = (take(&mut self.unasked_bytes), self.shared.bytes_saved());
        let mut traffic = self.shared.traffic.lock();
        traffic.add(bytes, saved, self.own_speed, Instant::now());
        if let Some(path) = path {
            self.own_speed = match path.speed {
                0 if path.port == NO_PORT => RELAY_SPEED,
                0 => self.own_speed,
                speed => speed as f64,
            };
            capacity.speed = self.own_speed;
            capacity.speed = traffic.speed(*capacity, claimed);
        }
        self.is_open = Some(traffic.allows(*capacity, claimed));
    }
}

impl Compressor for LinkCompressor {
    unsafe fn compress(
        &mut self,
        slot: NonNull<[u8]>,
        lent: Option<NonNull<[u8]>>,
        is_alone: bool,
        connection: &mut Connection,
    ) -> Option<Box<dyn Coding>> {
        let (bytes, forced) = (slot.len(), self.forced);
        if bytes < SMALLEST_CHUNK || !forced.unwrap_or_else(|| self.allows(bytes, connection)) {
            return None;
        }
        let (codecs, credit) = (self.shared.codecs.clone(), self.credit.clone());
        let (slot, lent, capacity) = (Lent(slot), lent.map(Lent), self.capacity);
        Some(self.shared.coders.start(bytes, is_alone, move || {
            // SAFETY: the work ends before its coding is dropped, and until then the memory is lent.
            let (slot, lent) = unsafe {
                let lent = lent.map(|lent| lent.pointer().as_ref());
                (slot.pointer().as_mut(), lent)
            };
            let pays = |frame_bytes, seconds| {
                let trial = Trial {
                    bytes,
                    frame_bytes,
                    seconds,
                    is_alone,
                };
                forced.unwrap_or_else(|| credit.lock().settle(trial, capacity))
            };
            // The chunks ahead of this one may have spent the credit.
            let tries = forced.unwrap_or_else(|| credit.lock().is_left());
            Ok(tries.then(|| codecs.encode(slot, lent, pays)).flatten())
        }))
    }

    unsafe fn restore(
        &mut self,
        slot: NonNull<[u8]>,
        frame_bytes: usize,
        is_alone: bool,
    ) -> Box<dyn Coding> {
        let (codecs, bytes, slot) = (self.shared.codecs.clone(), slot.len(), Lent(slot));
        self.shared.coders.start(bytes, is_alone, move || {
            // SAFETY: the work ends before its coding is dropped, and until then the slot is lent.
            let chunk = unsafe { slot.pointer().as_mut() };
            let outcome = codecs.with(|codec, _| codec.decode_in_place(chunk, frame_bytes));
            outcome.map(|()| None).map_err(|damaged| {
                let advice = "the transport or this host's memory has changed it";
                Error::new(ErrorKind::Internal, format!("{damaged}: {advice}"))
            })
        })
    }
}
