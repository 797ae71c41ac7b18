//! A rank's membership of a communicator, from start-up to its end.

mod client;
mod condition;
mod exit;
mod fallback;
mod float8;
mod gauges;
mod hold;
mod identity;
mod inspection;
mod join;
mod member;
mod misconfigured;
mod monitor;
mod offer;
mod outside;
mod peers;
mod pool;
mod proximity;
mod register;
mod regroup;
mod relocation;
mod service;
pub mod status;
mod suspend;
mod trace;
mod vendor;
mod watch;
mod window;

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use anyccl_control::{Control, ExitReason, Names};
use anyccl_planner::{Plan, Rank, Selection, Shape};
use anyccl_process::Backoff;
use anyccl_proxy::Progress;
use anyccl_scheduler::{Block, Counter, End, EndKey, Queue};
use anyccl_socket::Key;
use anyccl_topology::{Graph, Topology};
use condition::Condition;
pub(crate) use condition::Hold;
use parking_lot::Mutex;
use pool::Pool;
pub use register::Registration;
use relocation::Relocator;
use service::Service;
pub(crate) use watch::Wait;
pub use window::Window;

use crate::library::Library;
use crate::link::{self, Compression, LinkSetup};
use crate::registration::Registry;
use crate::survey::Surveyor;
use crate::{Device, Error, ErrorKind, Result, Runtime, Settings};

/// One rank of a set of ranks that make calls together.
///
/// Clones are the same rank. Dropping the last one waits for the rank's work, unless the
/// communicator has failed or was aborted, and then frees it. Every rank must make its collective
/// calls in the same order. After a failure, every call returns that failure.
#[derive(Clone)]
pub struct Communicator(pub(crate) Arc<Handle>);

/// What a communicator has done so far. Replays of a graph are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// The collectives, and the messages to or from other ranks, that it has submitted.
    pub calls: u64,
    /// The calls that it has made of a vendor's library, whose traffic is not counted here.
    pub vendor_calls: u64,
    /// The bytes that they put into links.
    pub bytes_sent: u64,
    /// The bytes that they take from links.
    pub bytes_received: u64,
    /// The memory that its links and scratch hold.
    pub link_bytes: u64,
}

/// Ends the communicator, but only in the process that made it.
pub(crate) struct Handle(ManuallyDrop<Inner>);

pub(crate) struct Inner {
    pub condition: Arc<Condition>,
    /// One for each [`Counter`]. They order nothing.
    counters: [AtomicU64; 6],
    /// Whether its ranks can reduce 8-bit floats together.
    pub float8: Result<()>,
    pub bounce: Mutex<BounceBuffers>,
    /// `None` means that the device has every type.
    host_reducer: Option<crate::device::HostReducer>,
    link_setup: Mutex<LinkSetup>,
    registry: Arc<Registry>,
    pub one_sided: Arc<Service>,
    one_sided_support: Result<()>,
    compression: Arc<Compression>,
    /// `None` means that there is no network to measure.
    pub surveyor: Option<Arc<Surveyor>>,
    /// The queue's planner.
    pub topology: Arc<Topology>,
    /// Its lock is held for the whole of a submission. Neither `check` nor `abort` needs it.
    pub queue: Queue,
    /// The ends that it had when it was last suspended.
    suspended_ends: Mutex<Vec<EndKey>>,
    relocation: Relocator,
    pool: Pool,
    progress: Progress,
    /// Set at start-up, if this rank shares a vendor's library with others.
    pub library: OnceLock<Library>,
    /// Its lock is held for the whole of an all-gather or a shrink.
    pub control: Mutex<Control>,
    secret: Key,
    inheritance: identity::Inheritance,
    /// The last id that this rank has made for a grow, until one has used it.
    growth_id: Mutex<Option<crate::UniqueId>>,
    pub device: Device,
    pub runtime: Runtime,
}

/// The scratch memory of groups whose buffers overlap.
#[derive(Default)]
pub(crate) struct BounceBuffers {
    /// `None` while a group uses it.
    pub eager: Option<Arc<Block>>,
    /// The size of that.
    pub bytes: u64,
    /// That of the last capture with such a group, whose graph owns it.
    pub captured: Option<(u64, Weak<Block>)>,
}

impl BounceBuffers {
    /// Lets go of the buffer that no graph owns.
    fn clear(&mut self) {
        if self.eager.take().is_some() {
            self.bytes = 0;
        }
    }
}

impl Communicator {
    /// This rank.
    pub fn rank(&self) -> Rank {
        self.0.condition.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.0.topology.size()
    }

    /// How many fewer bytes this rank has given to the network than to its links, by compression.
    /// Unlike [`Statistics`], it counts a graph's replays.
    pub fn bytes_saved(&self) -> u64 {
        self.0.compression.bytes_saved()
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// What the ranks agreed at start-up, from which all plans follow.
    pub fn topology(&self) -> &Topology {
        &self.0.topology
    }

    /// Measures the network now, unless that has been done, and gives what [`network`](Self::network)
    /// then does. Every rank must call it between the same two collectives.
    pub fn measure_network(&self) -> Result<Graph> {
        self.0.condition.status()?;
        self.0.surveyor.iter().try_for_each(Surveyor::demand)?;
        Ok(self.network())
    }

    /// What is known of the switches and cables between the hosts. It has none before they have been
    /// measured, which happens once calls have moved enough.
    pub fn network(&self) -> Graph {
        let topology = self.topology();
        (topology.findings()).map_or_else(|| topology.graph().clone(), |found| found.measured)
    }

    /// This rank's plan for a call, if that were made now.
    pub fn plan(&self, shape: &Shape) -> Result<Plan> {
        let revision = self.0.surveyor.as_ref().map_or(0, |each| each.revision());
        let selection = Selection::default().on(revision);
        Ok(self.topology().plan_among(shape, self.rank(), selection)?)
    }

    /// What it has done so far.
    pub fn statistics(&self) -> Statistics {
        self.0.statistics()
    }

    /// The communicator's failure, if it has failed. It never blocks.
    ///
    /// Enqueued work that fails holds its stream until [`abort`](Self::abort),
    /// [`revoke`](Self::revoke), [`shrink`](Self::shrink) or the drop. After
    /// `ANYCCL_EXIT_AFTER_FAILURE` with none of those, the process ends.
    pub fn check(&self) -> Result<()> {
        let condition = &self.0.condition;
        let outcome = self.0.check().and_then(|()| condition.check_deaths());
        outcome.inspect_err(|_| condition.note_reported())
    }

    /// Whether it has failed. Unlike [`check`](Self::check), this does not count as having been told.
    pub fn has_failed(&self) -> bool {
        self.0.condition.has_failed()
    }

    /// Fails the communicator on every rank, with an error that names this one and gives the
    /// `reason`. Returns this rank's failure, which may be an earlier one.
    pub fn fail(&self, reason: impl fmt::Display) -> Error {
        let condition = &self.0.condition;
        match condition.state.check_process() {
            Ok(()) => condition.fail(Error::new(ErrorKind::Aborted, reason)),
            Err(error) => error,
        }
    }

    /// Fails, with how it went, if `rank` is known to make no more calls. The communicator itself
    /// does not fail.
    pub fn check_present(&self, rank: Rank) -> Result<()> {
        let members = &self.0.condition.members;
        (members.exit(rank)).map_or(Ok(()), |exit| Err(members.root_cause(rank, exit.reason)))
    }

    /// Has warnings and errors call each rank by its number in the whole job, which `numbers` gives
    /// in rank order. Every rank should pass the same. Splits and shrinks inherit the numbers, and
    /// [`join_named`](Self::join_named) has them apply during start-up too.
    pub fn name_ranks(&self, numbers: &[u32]) -> Result<()> {
        let members = &self.0.condition.members;
        *members.names.write() = Names::new(numbers, self.size())?;
        Ok(())
    }

    /// Gives its calls the timeout of `settings` from now on, also those that are waiting.
    pub fn set_timeout(&self, settings: &Settings) {
        let timeout = (settings.timeout, settings.timeout_origin.clone());
        *self.0.condition.recorder.timeout.lock() = timeout;
    }

    /// Sends a few bytes to a rank over the control plane, without waiting. A rank's notes arrive
    /// once and in order, whatever calls are running, and also after a failure.
    pub fn send_note(&self, rank: Rank, note: &[u8]) -> Result<()> {
        let condition = &self.0.condition;
        condition.state.check_process()?;
        if rank == self.rank() || rank.0 >= self.size() {
            return Err(Error::argument(format_args!(
                "{} cannot send a note to {rank} of {}",
                self.rank(),
                self.size()
            )));
        }
        condition.notes.send(rank, note.to_vec());
        Ok(())
    }

    /// Has `receive` called with each note and its sender, first with those that have come already.
    /// It runs on the control thread, and so must neither block nor use the communicator.
    pub fn receive_notes(&self, mut receive: impl FnMut(Rank, Vec<u8>) + Send + 'static) {
        self.0.condition.notes.listen(move |notes| {
            for (rank, note) in notes.take_incoming() {
                receive(rank, note);
            }
        });
    }

    /// Waits until all enqueued work is done, and the network has taken all that it sent.
    pub fn finalize(&self) -> Result<()> {
        self.0.finalize()?;
        (self.0.condition.check_deaths()).inspect_err(|_| self.0.condition.note_reported())
    }

    /// Like [`finalize`](Self::finalize), and also waits until no peer needs this rank to stay. No
    /// call may follow. Dropping the communicator does the same, but this can be aborted.
    ///
    /// If a rank has sent what another never receives, this fails on at least one of the two.
    pub fn finish(&self) -> Result<()> {
        self.0.finish()
    }

    /// Like [`finish`](Self::finish), for a caller that gives the communicator up whatever its
    /// state. It returns only a failure that no call has returned, and that has cost some data.
    pub fn close(&self) -> Result<()> {
        let inner = &self.0;
        let condition = &inner.condition;
        let was_known = condition.has_reported.load(Relaxed) || condition.own_exit().is_some();
        let has_cost = |error: &Error| {
            let is_left = |end: &Arc<End>| end.has_unsent() || end.has_untaken();
            error.kind() == ErrorKind::InvalidUsage
                || !inner.is_quiet()
                || condition.links.ends().iter().any(is_left)
        };
        match inner.finish() {
            Err(error)
                if !was_known && condition.state.check_process().is_ok() && has_cost(&error) =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// This rank's recent calls as JSON in Chrome's trace format, which Perfetto opens.
    pub fn trace(&self) -> String {
        anyccl_status::to_json(&self.0.condition.trace_events(&mut 0))
    }
}

impl Inner {
    pub fn check(&self) -> Result<()> {
        self.condition.status()?;
        if let Some(group) = self.condition.vendor_group.get() {
            (group.check(&self.queue.state)).map_err(|error| self.condition.fail(error))?;
        }
        watch::device_fault(&self.condition).map_err(|error| self.condition.fail(error))
    }

    /// Whether the device has no work of this communicator's. A device that cannot tell fails it.
    pub fn is_quiet(&self) -> bool {
        let reached = self.queue.fence.is_reached();
        reached.map_err(|error| self.condition.fail(error)) != Ok(false)
    }

    pub fn finalize(&self) -> Result<()> {
        self.condition.state.check_process()?;
        self.await_work()
            .map_err(|error| self.condition.explain(error))
    }

    fn await_work(&self) -> Result<()> {
        let mut backoff = Backoff::default();
        let fail = |error| self.condition.fail(error);
        // The control thread watches both of these waits.
        while !self.queue.fence.is_reached().map_err(fail)? || self.unsent().is_some() {
            self.check()?;
            backoff.pause();
        }
        self.check()
    }

    /// A peer for which chunks wait for the network.
    fn unsent(&self) -> Option<Rank> {
        let ends = self.condition.links.ends();
        let unsent = ends.iter().find(|end| end.has_unsent());
        unsent
            .filter(|_| !self.condition.has_failed())
            .map(|end| end.key.peer)
    }

    /// The peers that would lose chunks, puts or signals if this rank went now.
    fn undelivered_peers(&self) -> impl Iterator<Item = Rank> {
        let one_sided = self.one_sided.engine.lock().undelivered();
        link::undelivered(&self.queue, &self.condition.pumps)
            .into_iter()
            .chain(one_sided)
    }

    fn statistics(&self) -> Statistics {
        let count = |counter: Counter| self.counters[counter as usize].load(Relaxed);
        Statistics {
            calls: count(Counter::Transfers),
            vendor_calls: count(Counter::LibraryCalls),
            bytes_sent: count(Counter::BytesSent),
            bytes_received: count(Counter::BytesReceived),
            link_bytes: self.queue.memory_bytes()
                + self.relocation.bytes()
                + self.bounce.lock().bytes,
        }
    }

    /// Waits for its work, and then for its peers, who may be minutes late for what it has sent.
    fn finish(&self) -> Result<()> {
        self.finalize()?;
        // A rank that has died may never have received what this one sent last.
        self.condition.check_deaths_unless_receiving()?;
        let _no_submission = self.queue.lock();
        let condition = &self.condition;
        let members = &condition.members;
        let mut wait = Wait::new(condition);
        let mut backoff = Backoff::default();
        let delivery = &condition.recorder.delivery;
        delivery.lock().close(&watch::link_states(condition));
        condition.control_thread.wake();
        loop {
            let mut undelivered = self.undelivered_peers();
            let undelivered = undelivered.find(|&peer| !condition.has_exited(peer));
            let mut delivery = delivery.lock();
            let untold = delivery.awaited(members);
            let unreceived = delivery.unreceived(members, &watch::link_states(condition));
            if let Some(data) = unreceived.filter(|data| delivery.has_closed(members, data.sender))
            {
                // Both have made their last call, so their histories show which one sent it.
                delivery.unexplained.get_or_insert(data);
                drop(delivery);
                let error = condition.fail_for_mismatch(data.peer(members), data.error(members));
                return Err(condition.explain(error));
            }
            drop(delivery);
            if undelivered.or(untold).is_none() {
                // A sender that is still in its call learns that this rank has left it there.
                return unreceived.map_or(Ok(()), |data| Err(data.error(members)));
            }
            if wait.has_lasted() && untold.is_none() && condition.own_exit().is_none() {
                // The peer may be waiting in the same way, or for more.
                condition.announce_exit(ExitReason::Draining);
            }
            let untold = untold.filter(|&peer| !condition.has_exited(peer));
            (wait.check(undelivered.or(untold), "to receive what this rank sent"))
                .map_err(|error| condition.explain(error))?;
            backoff.pause();
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let done = self.statistics();
        tracing::info!(
            target: "INIT",
            "communicator {self}: {} ends after calls={} bytes_sent={} bytes_received={} \
             vendor_calls={} zero_copy_bytes={} bytes_saved={}",
            self.condition.rank, done.calls, done.bytes_sent, done.bytes_received, done.vendor_calls,
            self.counters[Counter::ZeroCopyBytes as usize].load(Relaxed),
            self.compression.bytes_saved(),
        );
        if std::thread::panicking() {
            // The others will never get the calls that this thread was to make.
            self.condition.give_up(ExitReason::Aborted);
        } else if let (Err(error), false) = (self.finish(), self.condition.has_failed()) {
            // No caller is left to take it, and only failures are logged by themselves.
            tracing::warn!("{error}");
        }
        self.surveyor.iter().for_each(|surveyor| surveyor.close());
        if !self.condition.has_failed() {
            self.condition.announce_exit(ExitReason::Finished);
            // First, or giving up would abort it.
            self.library.take().into_iter().for_each(Library::end);
            // A graph that is replayed from now on must end at once.
            self.condition.give_up(ExitReason::Finished);
        }
        self.condition.release();
        self.one_sided.stop();
        self.library.take().into_iter().for_each(Library::end);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.condition.state.check_process().is_err() {
            return;
        }
        let device = self.device.clone();
        // Freeing a GPU's memory waits for the program's own kernels, which an abort must not.
        let may_wait = device.is_host() || !self.condition.has_failed();
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
        if may_wait {
            device.arena().collect();
        }
    }
}

impl std::ops::Deref for Handle {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        &self.0
    }
}

impl fmt::Display for Inner {
    /// A short name that is the same on every rank.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.condition.recorder.name)
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inner: &Inner = &self.0;
        write!(
            f,
            "{} of {} in communicator {inner}",
            self.rank(),
            self.size()
        )
    }
}
