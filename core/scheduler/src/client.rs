//! What the scheduler asks of a queue's owner.

use std::sync::Arc;

use anyccl_host::{Error, LiveStream, Result, VendorCommunicator};
use anyccl_plugin_api::abi::{Reduction, Relocation};

use crate::link::{End, EndKey};
use crate::loan::Lender;
use crate::part::Transfer;
use crate::queue::{Queue, Target};

/// One rank of a communicator. It knows its peers, and decides what a failure means for them.
pub trait Client: Connector + Observer + Send + Sync {
    /// What [`first_use`](Self::first_use) gives. The turn lasts until that is dropped.
    type Turn<'a>: Send
    where
        Self: 'a;

    /// The queue that takes its calls.
    fn queue(&self) -> &Queue;

    /// What knows its registered buffers.
    fn lender(&self) -> &impl Lender;

    /// Fails if the group that has just been recorded must not run.
    fn admit(&self) -> Result<()>;

    /// Fails if the communicator has failed, or its devices or library have found a failure.
    fn check(&self) -> Result<()>;

    /// Waits until the queue's work on streams is done, or has failed.
    fn await_streams(&self) -> Result<()>;

    /// Fails the communicator on every rank. Returns its first failure, which may be an earlier one.
    fn fail(&self, error: Error) -> Error;

    /// Returns the error for a next chunk of `end` that does not have the `expected` tag.
    fn mismatch(&self, end: &End, expected: u64) -> Error;

    /// Lets the streams run on, if the communicator has failed.
    fn release(&self);

    /// Has the pumps of these ends polled, after new demand for so many bytes, or a capture.
    fn wake_pumps<'a>(&self, ends: impl Iterator<Item = &'a End>, bytes: u64) -> Result<()>;

    /// Runs `task(0)` on this thread, and meanwhile `task(1)` up to `task(count - 1)` on others.
    /// It may leave out any of those that has not begun when `task(0)` returns.
    fn run_in_parallel(&self, count: usize, task: &(dyn Fn(usize) + Sync));

    /// Waits for a turn to put work on a stream of its device that may have had none.
    fn first_use(&self) -> Self::Turn<'_>;

    /// Lets a launch that is being captured find `targets` again after a suspension. Returns its
    /// relocations, and what its graph must keep, which in turn keeps the targets.
    fn forward(
        &self,
        targets: impl Iterator<Item = Target>,
    ) -> Result<(Vec<Relocation>, Arc<dyn Send + Sync>)>;

    /// Enqueues a reduction of a type that its device lacks.
    ///
    /// # Safety
    ///
    /// The operands must stay valid until the stream has passed it.
    unsafe fn reduce_on_host(&self, stream: LiveStream, reduction: &Reduction) -> Result<()>;

    /// Its communicator in its vendor's library, unless it is alone in its vendor group.
    fn library(&self) -> Option<&VendorCommunicator>;

    /// Fails if another rank of its vendor group has given the library something else than these
    /// transfers, which the library would not notice.
    fn admit_to_library<'a>(&self, transfers: impl Iterator<Item = &'a Transfer>) -> Result<()>;
}

/// Makes links.
pub trait Connector {
    /// Gives each rank's queue the ends that it lacks, with [`Links::add`](crate::Links::add). It must
    /// make them all together, since these ranks may be each other's peers.
    fn connect(missing: &[(&Self, Vec<EndKey>)]) -> Result<()>;
}

/// Follows a queue's groups, for a journal, statistics or a trace. But for `end`, its methods are
/// called with the queue locked, and so in the order in which the groups run.
pub trait Observer {
    /// A group starts, with these transfers. Each has its place.
    fn begin<'a>(&self, transfers: impl Iterator<Item = &'a Transfer>);

    /// The last group was refused, and the other ranks will see nothing of it.
    fn retract(&self);

    /// The last group is about to do so much more.
    fn count(&self, counter: Counter, amount: u64);

    /// A graph captures the last group instead. With `opens_places`, its places change as
    /// [`opened_by_capture`](crate::opened_by_capture) says.
    fn captured(&self, opens_places: bool);

    /// The caller is returning from the last group.
    fn end(&self);
}

/// What [`Observer::count`] counts.
#[derive(Clone, Copy)]
pub enum Counter {
    /// Transfers, without the subcalls of pipelines.
    Transfers,
    /// Bytes put into links.
    BytesSent,
    /// Bytes taken from links.
    BytesReceived,
    /// The chunks of both directions.
    Chunks,
    /// Calls of a vendor's library.
    LibraryCalls,
    /// The bytes that are sent from registered buffers, or received into them, with no copy.
    ZeroCopyBytes,
}

/// Fails every communicator of a group that was cut short, since its peers go on with the calls.
/// Returns a failure that one of them had before, or else the first one's.
#[cold]
pub fn fail_all<'a, C: Client + 'a>(comms: impl Iterator<Item = &'a C>, error: Error) -> Error {
    let comms = Vec::from_iter(comms);
    let earlier = (comms.iter()).find_map(|comm| comm.queue().state.status().err());
    let failures = Vec::from_iter(comms.iter().map(|comm| comm.fail(error.clone())));
    earlier.or(failures.into_iter().next()).unwrap_or(error)
}
