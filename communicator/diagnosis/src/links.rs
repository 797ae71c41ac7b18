//! What the diagnosis is told of a rank's links.

use anyccl_control::Exit;

use crate::{Error, Instant, Rank};

/// One end of a link.
#[derive(Clone, Debug)]
pub struct LinkState {
    /// The rank at the other end.
    pub peer: Rank,
    /// That rank's exit. Read this and `broken` first, so that the rest is as the peer left it.
    pub exit: Option<Exit>,
    /// Why and since when its connection is broken.
    pub broken: Option<(Error, Instant)>,
    /// Why and since when chunks that were sent are known to be lost.
    pub loss: Option<(Error, Instant)>,
    /// Whether this rank is the producer.
    pub is_outgoing: bool,
    /// Whether a network carries it. Otherwise both ends see the same counters.
    pub is_pumped: bool,
    /// How many chunks this end has moved.
    pub position: u64,
    /// A number that changes whenever a chunk moves.
    pub progress: u64,
    /// Whether this rank's work cannot finish unless the peer does more.
    pub needs_peer: bool,
    /// Whether this rank can see a published chunk that the consumer has yet to take.
    pub has_untaken: bool,
}
