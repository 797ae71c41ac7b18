//! The frames on a socket, and the numbering by which a message arrives once and in order.
//!
//! Every new socket starts with all unacknowledged messages, and the receiver drops those that it
//! has had. Heartbeats carry the acknowledgements.

use anyccl_socket::Endpoint;
use serde::{Deserialize, Serialize};

use crate::PeerId;

/// It stays as it is in every release, so that ranks can tell each other their versions.
#[derive(Serialize, Deserialize)]
pub(super) enum Frame<'a> {
    /// The first frame of a socket that carries messages, with the dialler's own listener.
    Hello(Endpoint),
    Heartbeat {
        /// How many messages the sender has received.
        received: u64,
        wants_reply: bool,
    },
    Message {
        number: u64,
        body: &'a [u8],
    },
    /// The first and only frame of a sentinel.
    Sentinel(PeerId),
    /// A heartbeat that also says that the sender could do without the socket.
    Idle {
        received: u64,
    },
}
