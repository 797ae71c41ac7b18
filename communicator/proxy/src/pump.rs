//! Moves one link's slots through a net plugin. It knows nothing of the collective, and calls no
//! device.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyccl_host::{Connection, Error, Region, Result};
use anyccl_plugin_api::abi::{Address, Completion, Wakeup};
use anyccl_process::Instant;
use anyccl_scheduler::{Direction, End, Landing, Poll, State};
use parking_lot::Mutex;

use crate::buffers::Buffers;
use crate::flow::{Flow, Wire};

/// Stands in for the far end of a link: it consumes what this rank produces, or the reverse.
pub struct Pump {
    /// This rank's end.
    pub end: Arc<End>,
    /// `None` once it has stopped.
    flow: Mutex<Option<Flow>>,
    sends_zero_copy: bool,
    /// Whether its connection can be given buffers in the device's memory.
    pub takes_regions: bool,
    /// When a call last gave the progress threads work for it, by their count of sweeps, or zero
    /// if they do not poll it. Their lock orders it.
    pub(crate) wanted_at: AtomicU64,
    broken: OnceLock<(Error, Instant)>,
    loss: OnceLock<(Error, Instant)>,
    /// Whether its ring may have pages, or `None` if a device or a NIC may have pinned them. It is
    /// locked while they are given back.
    has_pages: Option<Mutex<bool>>,
    state: Arc<State>,
}

/// A producer's connection that outlives an abort, until the chunks of finished calls are out.
pub struct Leftover {
    flow: Flow,
    /// Whether the end's chunks are good, and stay so. Otherwise only completed sends are awaited.
    may_send: bool,
}

impl Pump {
    pub(crate) fn new(end: Arc<End>, wire: Wire, state: Arc<State>, is_host: bool) -> Result<Self> {
        let reaches_device = is_host || wire.device_region.is_some();
        Ok(Self {
            sends_zero_copy: wire.connection.takes_unregistered(),
            has_pages: (is_host && wire.connection.takes_unregistered()).then(Mutex::default),
            takes_regions: reaches_device && wire.connection.takes_regions(),
            flow: Mutex::new(Some(Flow::new(end.clone(), wire)?)),
            end,
            wanted_at: AtomicU64::new(0),
            broken: OnceLock::new(),
            loss: OnceLock::new(),
            state,
        })
    }

    /// Gives the pages of a CPU rank's ring back to the system, if no call has work for it.
    pub fn trim(&self) {
        let mut has_pages = self.has_pages.as_ref().map(Mutex::lock);
        let Some(has_pages) = has_pages.as_deref_mut().filter(|has_pages| **has_pages) else {
            return;
        };
        // While this is held, no buffer is posted for demand that is yet to claim the ring.
        let Some(mut guard) = self.flow.try_lock_for(Duration::from_millis(1)) else {
            return;
        };
        let end = &*self.end;
        let last = end.demand.load(Relaxed).checked_sub(1);
        if end.captured.load(Relaxed) || !last.is_some_and(|last| end.is_freed(last)) {
            return;
        }
        *has_pages = false;
        // SAFETY: every chunk in demand has been freed, and the locks keep new ones out.
        if let Some(Err(error)) = guard.as_mut().map(|flow| unsafe { flow.discard_ring() }) {
            *guard = None;
            let _ = self.broken.set((error, Instant::now()));
        }
    }

    /// Keeps a registered buffer for the chunks before `until`, and returns whether the connection
    /// reaches it. `None` means that it has not been [offered](Self::offer).
    pub fn keep(&self, registration: u64, until: u64) -> Option<bool> {
        let mut flow = self.flow.lock();
        (flow.as_mut()).map_or(Some(false), |flow| flow.buffers.keep(registration, until))
    }

    /// Has `register` try to make a buffer's region. It must not call a device, since no chunk
    /// moves meanwhile.
    pub fn offer(
        &self,
        registration: u64,
        range: Range<u64>,
        register: impl FnOnce(&mut Connection) -> Option<Region>,
    ) {
        if let Some(flow) = self.flow.lock().as_mut() {
            let region = register(&mut flow.connection);
            flow.buffers.add(registration, range, region);
        }
    }

    /// Drops a buffer's region: now, or else before the last call that uses it ends.
    pub fn deregister(&self, registration: u64) {
        if let Some(flow) = self.flow.lock().as_mut() {
            flow.buffers.deregister(registration);
            flow.buffers.release(flow.done);
        }
    }

    /// Whether disconnecting would lose nothing that the network has taken.
    pub fn is_drained(&self) -> bool {
        let mut flow = self.flow.lock();
        flow.as_mut()
            .is_none_or(|flow| flow.connection.is_drained() != Ok(false))
    }

    /// Asks its connection something, unless that has gone or stays busy.
    pub fn inspect<T>(&self, ask: impl FnOnce(&mut Connection) -> T) -> Option<T> {
        let mut flow = self.flow.try_lock_for(Duration::from_millis(1))?;
        Some(ask(&mut flow.as_mut()?.connection))
    }

    /// Has its connection move to another address of the same listener.
    pub fn steer(&self, address: &Address) -> Result<()> {
        let mut flow = self.flow.lock();
        (flow.as_mut()).map_or(Ok(()), |flow| flow.connection.steer(address))
    }

    /// Gives its connection away. `may_send` says that the end's chunks are good and stay so. If
    /// not, a connection that still reads them is closed instead.
    pub fn leftover(&self, may_send: bool) -> Option<Leftover> {
        // Until a flow that is not kept has been dropped, `stop` must not return.
        let mut guard = self.flow.lock();
        let mut flow = guard.take().filter(|_| !self.end.has_loans())?;
        flow.buffers = Buffers::default();
        let leftover = (may_send || !self.end.has_unsent()).then_some(Leftover { flow, may_send });
        drop(guard);
        leftover
    }

    /// Why chunks that the network has taken will never arrive, and since when that is known.
    /// Nobody polls a pump that has sent all, and its peer may not even know of the link.
    pub fn loss(&self) -> Option<&(Error, Instant)> {
        if self.end.direction == Direction::Produce
            && let Some(mut flow) = self.flow.try_lock()
            && let Some(error) = flow.as_mut().and_then(Flow::loss)
        {
            let _ = self.loss.set((error, Instant::now()));
        }
        self.loss.get()
    }

    /// Why its connection will deliver no more, and since when.
    pub fn broken(&self) -> Option<&(Error, Instant)> {
        self.broken.get()
    }
}

impl anyccl_scheduler::Pump for Pump {
    fn end(&self) -> &End {
        &self.end
    }

    fn poll(&self) -> Poll {
        let Some(mut guard) = self.flow.try_lock() else {
            return Poll::Waiting;
        };
        let Some(flow) = guard.as_mut() else {
            return Poll::Idle;
        };
        let (end, state) = (&*self.end, &*self.state);
        // Nobody tells the host of a graph's replays, so all that can move must.
        let demand = match end.captured.load(Relaxed) && state.may_replay() {
            true => u64::MAX,
            false => end.demand.load(Relaxed),
        };
        let before = flow.progress();
        let outcome = match end.direction {
            Direction::Produce => flow.send(|| state.has_failed()),
            Direction::Consume if flow.done < demand => flow.receive(demand, state.started()),
            Direction::Consume => Ok(()),
        };
        match outcome {
            Ok(()) if flow.progress() != before => Poll::Moved,
            Ok(()) if flow.done < demand || end.has_unsent() => Poll::Waiting,
            Ok(()) => Poll::Idle,
            Err(error) => {
                *guard = None;
                // A peer may close once it has sent all, so this is not yet a failure.
                let _ = self.broken.set((error, Instant::now()));
                Poll::Idle
            }
        }
    }

    fn wakeup(&self) -> Option<Wakeup> {
        self.flow.try_lock()?.as_mut()?.wakeup()
    }

    fn sends_zero_copy(&self) -> bool {
        self.sends_zero_copy
    }

    fn claim_ring(&self) {
        if let Some(has_pages) = &self.has_pages {
            // Publishes the demand to `trim`, or else waits until that has finished.
            *has_pages.lock() = true;
        }
    }

    fn land(&self, landings: &[Landing]) {
        if let Some(flow) = self.flow.lock().as_mut() {
            flow.buffers.landings.extend(landings);
        }
    }

    fn stop(&self) {
        *self.flow.lock() = None;
    }
}

impl Leftover {
    /// Moves what can be moved now. Returns whether there is a reason to call it again.
    pub fn advance(&mut self) -> bool {
        if self.may_send && self.flow.end.has_unsent() {
            return self.flow.send(|| false).is_ok();
        }
        let connection = &mut self.flow.connection;
        connection.is_drained() == Ok(false)
            && connection.test(&mut [Completion::default()]).is_ok()
    }
}
