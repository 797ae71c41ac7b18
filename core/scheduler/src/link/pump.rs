//! Moves one link's slots through a net plugin. It knows nothing of the collective, and calls no
//! device.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyccl_plugin_api::abi::Wakeup;
use anyccl_socket::Instant;
use parking_lot::Mutex;

use super::flow::{Flow, Wire};
use super::{Direction, End, Leftover};
use crate::communicator::Condition;
use crate::{Error, Result};

/// Stands in for the far end of a link: it consumes what this rank produces, or the reverse.
pub(crate) struct Pump {
    /// Gone once it has stopped. Dropped before `end`, whose memory the plugin uses.
    flow: Mutex<Option<Flow>>,
    pub end: Arc<End>,
    /// Whether a slot's payload may lie in the caller's own buffer.
    pub takes_loans: bool,
    /// The progress thread that turns it.
    pub(super) worker: usize,
    /// Another thread has moved it since that one last looked. Orders nothing.
    pub(super) was_helped: AtomicBool,
    loss: OnceLock<(Error, Instant)>,
}

/// What a turn of a pump did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Turn {
    /// Nothing is expected of it.
    Idle,
    Waiting,
    Moved,
}

impl Pump {
    pub(super) fn new(end: Arc<End>, wire: Wire, worker: usize) -> Result<Self> {
        Ok(Self {
            takes_loans: wire.connection.takes_unregistered(),
            // SAFETY: the pump keeps the end, and drops the flow first.
            flow: Mutex::new(Some(unsafe { Flow::new(&end, wire) }?)),
            end,
            worker,
            was_helped: AtomicBool::new(false),
            loss: OnceLock::new(),
        })
    }

    /// Moves what can be moved now. Any thread may call it.
    pub fn turn(&self, condition: &Condition) -> Turn {
        let Some(mut guard) = self.flow.try_lock() else {
            return Turn::Waiting;
        };
        let Some(flow) = guard.as_mut() else {
            return Turn::Idle;
        };
        let end = &*self.end;
        // Nobody tells the host of a graph's replays, so all that can move must.
        let replayed = end.captured.load(Relaxed) && condition.may_replay();
        let demand = if replayed {
            u64::MAX
        } else {
            end.demand.load(Relaxed)
        };
        let before = flow.progress();
        let turned = match end.direction {
            Direction::Produce => flow.send(end, &|| condition.has_failed()),
            Direction::Consume if flow.done < demand => flow.receive(end, demand),
            Direction::Consume => Ok(()),
        };
        match turned {
            Ok(()) if flow.progress() != before => return Turn::Moved,
            Ok(()) if flow.done < demand || end.has_unsent() => return Turn::Waiting,
            Ok(()) => return Turn::Idle,
            Err(error) => {
                *guard = None;
                // A peer may close once it has sent all; the watch decides if more was needed.
                let _ = end.broken.set((error, Instant::now()));
            }
        }
        Turn::Idle
    }

    /// What to sleep on, if it waits for the network.
    pub fn wakeup(&self) -> Option<Wakeup> {
        self.flow.try_lock()?.as_mut()?.wakeup()
    }

    /// Whether `stop` would lose nothing that the network has taken.
    pub fn is_drained(&self) -> bool {
        let mut flow = self.flow.lock();
        flow.as_mut()
            .is_none_or(|flow| flow.connection.is_drained() != Ok(false))
    }

    /// Gives its connection away. Unless the end's chunks are good and stay so, which `may_send`
    /// says, one that still uses them is stopped instead.
    pub fn leftover(&self, may_send: bool) -> Option<Leftover> {
        let (flow, end) = (self.flow.lock().take()?, self.end.clone());
        (may_send || !end.has_unsent()).then_some(Leftover {
            flow,
            end,
            may_send,
        })
    }

    /// Why chunks that the network has taken will never arrive, and since when that is known.
    /// Nobody turns a pump that has sent all, and its peer may not even know of the link.
    pub fn loss(&self) -> Option<&(Error, Instant)> {
        if self.end.direction == Direction::Produce
            && let Some(error) = self
                .flow
                .try_lock()
                .and_then(|mut flow| flow.as_mut()?.loss())
        {
            let _ = self.loss.set((error, Instant::now()));
        }
        self.loss.get()
    }

    /// Disconnects. On return the network uses neither the ring nor a lent buffer.
    pub fn stop(&self) {
        *self.flow.lock() = None;
    }
}
