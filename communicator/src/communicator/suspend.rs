//! Gives a communicator's memory back while it is not in use.
//!
//! The ranks drop all of their links and scratch memory, and later make them anew. Barriers keep a
//! rank from seeing a peer disconnect, or connect, before it is ready for that.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyccl_scheduler::{Connector, Direction};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Communicator, Handle};
use crate::library::Library;
use crate::{Cancel, Error, ErrorKind, Result};

/// How long freeing waits for the calls of other communicators, while the peers wait for this rank.
const PATIENCE: Duration = Duration::from_secs(1);

/// What a rank tells the others before it suspends.
#[derive(Serialize, Deserialize)]
struct Readiness {
    /// The chunks that it has put into links, and taken from them.
    sent: u64,
    received: u64,
    /// Whether a graph holds addresses that its device cannot relocate.
    has_fixed_links: bool,
}

impl Communicator {
    /// Waits for all enqueued work, and frees the links and scratch memory, and what a vendor's
    /// library can do without. Every rank must call it.
    ///
    /// No call may be made, and no graph replayed, until [`resume`](Self::resume). If a message has
    /// been sent and not yet received, every rank refuses, and the communicator works on.
    pub fn suspend(&self, cancel: &Cancel) -> Result<()> {
        let comm: &Handle = &self.0;
        comm.condition.status()?;
        let mut resources = comm.queue.lock();
        comm.queue.state.check_awake()?;
        comm.finalize()?;
        comm.agree_to_suspend(cancel)?;
        comm.or_fail(|| {
            comm.condition
                .gauges
                .count_bytes(&comm.queue.links, &comm.condition.pumps);
            comm.relocation.release(&comm.queue)?;
            comm.progress.clear();
            let (ends, links) = comm.queue.suspend(&mut resources);
            *comm.suspended_ends.lock() = ends;
            comm.exchange(&(), cancel)?;
            drop(links);
            comm.link_setup.lock().reset()?;
            comm.bounce.lock().clear();
            comm.with_library(Library::suspend)?;
            let timeout = comm.runtime.settings().timeout;
            let patience = timeout.map_or(PATIENCE, |timeout| PATIENCE.min(timeout / 2));
            comm.device.arena().collect_within(patience);
            // Memory that two processes share is free only when both have let go.
            comm.exchange(&(), cancel).map(drop)
        })
    }

    /// Undoes [`suspend`](Self::suspend). Every rank must call it. Graphs that were captured before
    /// can then be replayed again.
    pub fn resume(&self, cancel: &Cancel) -> Result<()> {
        let comm: &Handle = &self.0;
        comm.condition.status()?;
        let mut resources = comm.queue.lock();
        self.check_suspended()?;
        comm.or_fail(|| {
            // A vendor's library would wait for a late rank with no warning and no timeout.
            comm.exchange(&(), cancel)?;
            comm.with_library(Library::resume)?;
            let ends = comm.suspended_ends.lock().clone();
            Handle::connect(&[(comm, ends)])?;
            if comm.relocation.restore(&comm.queue)? {
                let ends = comm.queue.links.ends().clone();
                comm.progress.wake(ends.iter().map(Arc::as_ref), 0)?;
            }
            comm.queue.resume(&mut resources);
            // A peer on the same device must not launch work that waits, while this rank copies.
            comm.exchange(&(), cancel).map(drop)
        })
    }

    /// Whether it is between [`suspend`](Self::suspend) and [`resume`](Self::resume).
    pub fn is_suspended(&self) -> bool {
        self.0.queue.state.is_suspended()
    }

    pub(crate) fn check_suspended(&self) -> Result<()> {
        match self.is_suspended() {
            true => Ok(()),
            false => Err(Error::usage("the communicator is not suspended")),
        }
    }

    /// The part of [`Statistics::link_bytes`](super::Statistics::link_bytes) that a suspension
    /// leaves, because graphs need it.
    pub fn persistent_bytes(&self) -> u64 {
        self.0.queue.persistent_bytes() + self.0.relocation.bytes()
    }
}

impl Handle {
    /// Gives every rank the same answer.
    fn agree_to_suspend(&self, cancel: &Cancel) -> Result<()> {
        let moved = |direction| {
            let ends = self.queue.links.ends();
            let ends = ends.iter().filter(|end| end.direction == direction);
            ends.map(|end| end.position()).sum()
        };
        let own = Readiness {
            sent: moved(Direction::Produce),
            received: moved(Direction::Consume),
            has_fixed_links: self.queue.has_fixed_links(),
        };
        let all = self.or_fail(|| self.exchange(&own, cancel))?;
        let total = |count: fn(&Readiness) -> u64| all.iter().map(count).sum::<u64>();
        if total(|rank| rank.sent) != total(|rank| rank.received) {
            return Err(Error::usage(
                "cannot suspend the communicator: a rank has sent data that is yet to be received",
            ));
        }
        let mut ranks = self.queue.topology.ranks();
        match ranks.find(|rank| all[rank.index()].has_fixed_links) {
            None => Ok(()),
            Some(rank) => Err(Error::new(
                ErrorKind::Unsupported,
                format_args!(
                    "cannot suspend the communicator: {} has graphs, and its device plugin lacks \
                     the extension `relocation`; destroy the graphs first",
                    self.condition.describe(rank)
                ),
            )),
        }
    }

    /// A failure meanwhile aborts the vendor's library, which would wait for a lost rank for ever.
    fn with_library(&self, call: fn(&Library) -> Result<()>) -> Result<()> {
        let waiters = &self.condition.hold.waiters;
        waiters.fetch_add(1, Relaxed);
        let outcome = self.library.get().map_or(Ok(()), call);
        waiters.fetch_sub(1, Relaxed);
        outcome
    }

    fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        own: &T,
        cancel: &Cancel,
    ) -> Result<Vec<T>> {
        let timeout = self.runtime.settings().timeout;
        let purpose = "to suspend or resume the communicator";
        (self.condition).all_gather_for(purpose, &self.control.lock(), own, timeout, cancel)
    }

    /// A rank that stopped halfway would leave the others waiting.
    fn or_fail<T>(&self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        step().map_err(|error| self.condition.explain(self.condition.fail(error)))
    }
}
