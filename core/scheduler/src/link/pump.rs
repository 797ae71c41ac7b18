//! What the scheduler needs of whoever carries a link across a network.

use std::time::Duration;

use anyccl_plugin_api::abi::Wakeup;

use super::end::End;

/// Stands in for the far end of a link: it consumes what this rank produces, or the reverse.
pub trait Pump: Send + Sync {
    /// This rank's end.
    fn end(&self) -> &End;

    /// Moves what can be moved now, up to the end's demand. Any thread may call it.
    fn poll(&self) -> Poll;

    /// What to sleep on, if it waits for the network.
    fn wakeup(&self) -> Option<Wakeup>;

    /// Whether a chunk's payload may lie in a buffer of the caller's that is not registered.
    fn sends_zero_copy(&self) -> bool;

    /// Must come between new demand, or a capture, and the work that uses the ring.
    fn claim_ring(&self);

    /// Has chunks that are not yet in demand received into buffers that it keeps.
    fn land(&self, landings: &[Landing]);

    /// Disconnects. On return the network uses neither the ring nor a caller's buffer.
    fn stop(&self);
}

/// What one poll found. The outcome of several is the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Poll {
    /// Nothing is left to do.
    Idle,
    /// Something is left, but nothing could move.
    Waiting,
    /// Something has moved.
    Moved,
}

/// A chunk that is received straight into a buffer.
#[derive(Clone, Copy)]
pub struct Landing {
    /// The chunk's position in its link.
    pub position: u64,
    /// Where it goes.
    pub address: u64,
    /// Its length.
    pub bytes: u64,
    /// Earlier work may use the buffer until the stream has stored this number.
    pub start: u64,
}

/// Sleeps until the network has something for one of the pumps, for at most `time`.
pub fn sleep<'a, P: Pump + ?Sized + 'a>(pumps: impl Iterator<Item = &'a P>, time: Duration) {
    // If a connection closes meanwhile, the sleep is cut short or runs its full time.
    let wakeups = pumps.filter_map(P::wakeup);
    anyccl_process::sleep_on(wakeups.map(|each| (each.descriptor, each.events)), time);
}
