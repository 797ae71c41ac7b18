//! What a rank keeps for those who watch its job.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::Duration;

use anyccl_host::Connection;
use anyccl_planner::{Rank, RouteKind};
use anyccl_process::Instant;
use anyccl_proxy::Pumps;
use anyccl_scheduler::{Direction, End, EndKey, Links};
use anyccl_status::{Answer, Meter, Question};
use anyccl_topology::Topology;
use parking_lot::Mutex;

pub(crate) struct Gauges {
    /// Set when start-up ends.
    pub topology: OnceLock<Arc<Topology>>,
    /// So is this: the queue's.
    pub crowding: OnceLock<u32>,
    /// Whether calls are timed for a trace. It orders nothing.
    pub is_timed: AtomicBool,
    /// When that ends, unless there is a trace file.
    pub(super) timed_until: Mutex<Option<Instant>>,
    /// The name that the program has given the communicator.
    pub(super) name: Mutex<Option<String>>,
    pub(super) device: String,
    pub(super) meter: Mutex<Meter>,
    /// What the control thread is to ask the other ranks.
    pub(super) inquiries: Mutex<Vec<Inquiry>>,
    /// One more than the number of groups, if the control thread found that all had ended, and
    /// the same when their bytes were last counted. They order nothing.
    pub(super) idle_after: AtomicU64,
    pub(super) counted_after: AtomicU64,
    rank: Rank,
    made: Instant,
    /// What the meter has been told of each end.
    counted: Mutex<HashMap<EndKey, Counted>>,
}

/// A question for the other ranks of a communicator.
pub(super) struct Inquiry {
    pub question: Question,
    /// Later answers are dropped.
    pub deadline: Instant,
    /// Takes each answer with `number`.
    pub answers: mpsc::Sender<(usize, Answer)>,
    pub number: usize,
}

#[derive(Default)]
struct Counted {
    /// A resume makes another end with the same key.
    end: Weak<End>,
    bytes: u64,
    resent: u64,
    port: Option<String>,
    /// Whether its connection has ever been free to be asked.
    has_told: bool,
}

/// Bytes whose port is not known would show as a path of their own, so a connection that is busy is
/// first asked this often.
const FIRST_TRIES: usize = 20;

impl Gauges {
    pub fn new(rank: Rank, device: String, is_timed: bool) -> Self {
        Self {
            topology: OnceLock::new(),
            crowding: OnceLock::new(),
            is_timed: AtomicBool::new(is_timed),
            timed_until: Mutex::default(),
            name: Mutex::default(),
            device,
            meter: Mutex::default(),
            inquiries: Mutex::default(),
            idle_after: AtomicU64::new(0),
            counted_after: AtomicU64::new(0),
            rank,
            made: Instant::now(),
            counted: Mutex::default(),
        }
    }

    /// The time by the meter's clock.
    pub fn age(&self) -> Duration {
        self.made.elapsed()
    }

    /// The transport to a peer, as users know it.
    pub(super) fn transport(&self, peer: Rank) -> Option<&str> {
        let route = self.topology.get()?.route(self.rank, peer);
        Some(match route.kind {
            RouteKind::Device => "device",
            _ => route.transport,
        })
    }

    /// Gives the meter the bytes since the last call, which must also come before links are removed.
    pub fn count_bytes(&self, links: &Links, pumps: &Pumps) {
        let mut all = self.counted.lock();
        let ends = links.ends().clone();
        for end in &ends {
            let counted = all.entry((end.key, end.direction)).or_default();
            if counted.end.as_ptr() != Arc::as_ptr(end) {
                *counted = Counted::default();
                counted.end = Arc::downgrade(end);
            }
            let total = end.bytes.load(Relaxed).max(counted.bytes);
            let bytes = total - std::mem::replace(&mut counted.bytes, total);
            if end.direction == Direction::Consume {
                self.meter.lock().add_received(bytes);
                continue;
            }
            let pump = pumps.of(end);
            let wants_port = bytes > 0 || !counted.has_told;
            let ask = |connection: &mut Connection| {
                let port = wants_port.then(|| connection.port_name());
                (port.flatten(), connection.resent_bytes())
            };
            let tries = if counted.has_told { 1 } else { FIRST_TRIES };
            let told = pump.and_then(|pump| (0..tries).find_map(|_| pump.inspect(ask)));
            counted.has_told |= told.is_some();
            let (port, resent) = told.unwrap_or_default();
            counted.port = port.or(counted.port.take());
            let total = resent.unwrap_or(0).max(counted.resent);
            let resent = total - std::mem::replace(&mut counted.resent, total);
            if bytes > 0 || resent > 0 {
                let transport = self.transport(end.key.peer).unwrap_or_default();
                let path = (end.key.peer.0, transport.into(), counted.port.clone());
                self.meter.lock().add_sent(path, bytes, resent);
            }
        }
    }
}
