//! All the link ends of a rank, and how a failure lets go of them.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use super::end::{Direction, End, EndKey};
use super::protocol;
use super::pump::Pump;
use crate::state::State;

/// A rank's link ends and their pumps. Any thread may look at them. Only a suspension removes any.
pub struct Links {
    pub(crate) state: Arc<State>,
    ends: RwLock<Vec<Arc<End>>>,
    by_key: Mutex<HashMap<EndKey, Link>>,
    /// The sums over the ends that were removed. It changes together with `ends`.
    removed: Mutex<Chunks>,
}

/// An end, with its pump if it has one.
#[derive(Clone)]
pub(crate) struct Link {
    pub end: Arc<End>,
    pub pump: Option<Arc<dyn Pump>>,
}

/// Sums over a rank's links.
#[derive(Clone, Copy, Default)]
pub struct Chunks {
    /// The chunks that have moved.
    pub moved: u64,
    /// The chunks that will have, once all submitted work is done.
    pub demanded: u64,
    /// Whether any link shows that the device is at work.
    pub is_active: bool,
}

impl Links {
    /// An empty set, of the rank with this `state`.
    pub fn new(state: Arc<State>) -> Arc<Self> {
        Arc::new(Self {
            state,
            ends: RwLock::default(),
            by_key: Mutex::default(),
            removed: Mutex::default(),
        })
    }

    /// The ends, in the order in which they were made. None is added while this is held.
    #[inline]
    pub fn ends(&self) -> impl Deref<Target = Vec<Arc<End>>> {
        self.ends.read_recursive()
    }

    /// The end with this name, if it has been made.
    pub fn end(&self, key: &EndKey) -> Option<Arc<End>> {
        Some(self.get(key)?.end)
    }

    pub(crate) fn get(&self, key: &EndKey) -> Option<Link> {
        self.by_key.lock().get(key).cloned()
    }

    /// Takes a new end, and its pump if it crosses a network.
    pub fn add(&self, end: Arc<End>, pump: Option<Arc<dyn Pump>>) {
        self.ends.write().push(end.clone());
        let key = (end.key, end.direction);
        self.by_key.lock().insert(key, Link { end, pump });
    }

    /// Takes all links out. None may have work.
    pub(crate) fn remove_all(&self) -> HashMap<EndKey, Link> {
        let chunks = self.chunks();
        let mut ends = self.ends.write();
        ends.clear();
        *self.removed.lock() = Chunks {
            is_active: false,
            ..chunks
        };
        drop(ends);
        std::mem::take(&mut *self.by_key.lock())
    }

    /// How far the work on all links has come.
    pub fn chunks(&self) -> Chunks {
        let ends = self.ends();
        let mut chunks = *self.removed.lock();
        for end in ends.iter() {
            let position = end.position();
            chunks.moved += position;
            chunks.demanded += end.demand.load(Relaxed);
            chunks.is_active |= end.kernel_wants() > position
                || end.direction == Direction::Produce && end.is_published(position);
        }
        chunks
    }

    /// Disconnects every pumped link.
    pub fn stop_pumps(&self) {
        let pumps = Vec::from_iter(self.by_key.lock().values().flat_map(|l| l.pump.clone()));
        pumps.iter().for_each(|pump| pump.stop());
    }

    /// Lets the streams of a rank that has stopped run on, with garbage for output. Returns the
    /// ends that a stream may have been waiting on, for [`raise_flags`](Self::raise_flags).
    pub fn release(&self) -> Vec<Weak<End>> {
        // Before a released stream can reuse a buffer, or overwrite a chunk that is half sent.
        self.stop_pumps();
        fence(SeqCst);
        // It tells a consumer why its kernel has found a loan recalled.
        (self.ends().iter().filter(|end| end.has_loans()))
            .for_each(|end| protocol::recall(end.control()));
        // Publishes the failure to whoever sees the device's work end early.
        self.state.health().abort.store(1, Release);
        // The peers of the other ends may still be taking good chunks from them.
        let mut busy = Vec::new();
        if self.state.has_link_waits() {
            busy.extend(self.ends().iter().filter(|end| end.is_busy()).cloned());
        }
        // All are poisoned before any wait ends.
        let producers = (busy.iter()).filter(|end| end.direction == Direction::Produce);
        producers.for_each(|end| protocol::poison(end.control()));
        let busy = Vec::from_iter(busy.iter().map(Arc::downgrade));
        self.raise_flags(&busy);
        busy
    }

    /// Ends every wait on `ends` and on the gates. A peer or a kernel that is still running may
    /// lower a flag again, so this must be repeated until the streams have drained.
    pub fn raise_flags(&self, ends: &[Weak<End>]) {
        for end in ends.iter().filter_map(Weak::upgrade) {
            match end.direction {
                Direction::Produce => protocol::release_producer(end.control()),
                Direction::Consume => protocol::release_consumer(end.control()),
            }
        }
        self.state.open_gates();
    }
}
