//! What the scheduler asks of a queue's owner.

use anyccl_host::{Error, Result};

use crate::call::{Label, Part, Transfer, transfers};
use crate::link::{End, EndKey};
use crate::queue::{Queue, Resources};

/// One rank of a communicator. It knows its peers, and decides what a failure means for them.
pub trait Client: Connector + Observer + Send + Sync {
    /// The queue that takes its calls.
    fn queue(&self) -> &Queue;

    /// Fails if the group that has just been recorded must not run.
    fn admit(&self) -> Result<()>;

    /// Waits until the queue's work on streams is done, or has failed.
    fn await_streams(&self) -> Result<()>;

    /// Fails the communicator on every rank. Returns its first failure, which may be an earlier one.
    fn fail(&self, error: Error) -> Error;

    /// Returns the error for a next chunk of `end` that does not have the `expected` tag.
    fn mismatch(&self, end: &End, expected: u64) -> Error;

    /// Lets the streams run on, if the communicator has failed.
    fn release(&self);

    /// Whether a later collective of the same group could overtake this transfer. Every rank then
    /// cuts the group between the two, in case some rank's buffers overlap.
    fn may_be_overtaken(&self, label: &Label) -> bool;
}

/// Makes links.
pub trait Connector {
    /// Gives each rank's queue the ends that it lacks, with [`Queue::add_link`]. It must make them
    /// all together, since these ranks may be each other's peers.
    fn connect(missing: &[(&Self, Vec<EndKey>)]) -> Result<()>;
}

/// Follows a queue's groups, for a journal, statistics or a trace. But for `end`, its methods are
/// called with the queue locked, and so in the order in which the groups run.
pub trait Observer {
    /// A group starts, with these transfers. Each has its place.
    fn begin<'a>(&self, transfers: impl Iterator<Item = &'a Transfer>);

    /// The last group was refused, and the other ranks will see nothing of it.
    fn retract(&self);

    /// The last group is about to run.
    fn submitted(&self, traffic: Traffic);

    /// A graph captures the last group instead. With `opens_places`, its places change as
    /// [`opened_by_capture`](crate::opened_by_capture) says.
    fn captured(&self, opens_places: bool);

    /// The caller is returning from the last group.
    fn end(&self);
}

/// What a group moves through one rank's links.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    /// The number of its transfers.
    pub transfers: u64,
    /// The bytes that they put into links.
    pub bytes_sent: u64,
    /// The bytes that they take from links.
    pub bytes_received: u64,
    /// The chunks of both directions.
    pub chunks: u64,
}

impl Resources {
    /// Gives a group's transfers their places, unless they have one, and shows them to `observer`.
    /// [`Observer::end`] must follow.
    #[inline]
    pub fn record(&mut self, observer: &impl Observer, parts: &mut [Part]) {
        self.sequence.begin_group();
        for part in parts.iter_mut() {
            if let Part::Transfer(Transfer { place, label, .. }) = part {
                place.get_or_insert_with(|| self.sequence.advance(label));
            }
        }
        observer.begin(transfers(parts));
    }

    /// Takes the last group back, if the communicator goes on without it.
    pub fn retract(&mut self, comm: &impl Client) {
        if !comm.queue().state.has_failed() {
            self.sequence.retract_group();
            comm.retract();
        }
    }

    /// Notes that a graph captures the last group. Returns whether its places are to be opened.
    pub fn note_capture(&mut self, observer: &impl Observer) -> bool {
        self.streams.was_captured = true;
        let opens_places = self.sequence.note_capture();
        observer.captured(opens_places);
        opens_places
    }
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
