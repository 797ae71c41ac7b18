//! What the connections report to the state machine above them.

use crate::message::Message;

pub(crate) enum Event {
    Message(Message),
    /// The connection is retired from now on.
    Lost(Loss),
}

/// Why a connection has ended.
pub(crate) struct Loss {
    pub cause: Cause,
    /// Whether the peer has ever answered.
    pub has_connected: bool,
    /// Whether it has also sent a message.
    pub has_spoken: bool,
    pub detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    /// The peer's host answers, and its listener is not there.
    Refused,
    /// Another job's listener is in its place.
    Stranger,
    /// Its host does not answer.
    Silent,
    /// Its host answers, and its process does not.
    Stopped,
}
