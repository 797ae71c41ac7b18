//! What passes between the connections, their driver and the state machine above them.

use std::net::IpAddr;

use anyccl_socket::Endpoint;

use crate::message::Message;
use crate::{Error, PeerId};

/// The driver's name for a socket. It stays taken until the [`Action::Reset`] of that socket.
pub type SocketId = usize;

/// A socket whose other end has proved the pre-shared key.
#[derive(Clone, Copy, Debug)]
pub struct Socket {
    /// Its name in later inputs and actions.
    pub id: SocketId,
    /// The address of the other end.
    pub address: IpAddr,
    /// Whether the other end is on another host.
    pub is_remote: bool,
}

/// What has happened on the network.
#[derive(Debug)]
pub enum Input {
    /// The listener has accepted a socket.
    Accepted(Socket),
    /// A dial has made progress, or has ended.
    Dial(PeerId, DialStatus),
    /// A frame has arrived.
    Received(SocketId, Vec<u8>),
    /// The socket has ended: in order, or else in a way that may be a firewall's doing.
    Ended(SocketId, bool),
}

/// How far a dial has come.
#[derive(Debug)]
pub enum DialStatus {
    /// It goes on.
    Pending {
        /// Whether the peer's host has taken the connection, and only its process has yet to answer.
        host_answers: bool,
        /// Why each address has failed so far.
        problems: String,
    },
    /// It goes on, but its last try has met a limit of either process, such as on descriptors.
    Blocked(Error),
    /// The peer has answered.
    Connected(Socket),
    /// The peer's listener is not there.
    Refused {
        /// Whether another job's listener is in its place.
        by_stranger: bool,
        /// The error's text.
        detail: String,
    },
}

/// What the driver must do on the network.
#[derive(Debug)]
pub enum Action {
    /// Dials an endpoint, first at the address that has led to it before. The dial goes on until it
    /// is connected, refused or cancelled.
    Dial(Endpoint, Option<IpAddr>),
    /// Lets a refusal end the dial. Without this, one from another host may be a firewall's.
    TrustRefusals(PeerId),
    /// Drops the dial.
    CancelDial(PeerId),
    /// Sends a frame.
    Send(SocketId, Vec<u8>),
    /// Drops a socket with a reset, so that the other end does not conclude that this one has left.
    Reset(SocketId),
}

/// What the connections report to the state machine above them.
pub(crate) enum Event {
    Message(Message),
    /// The connection is retired from now on.
    Lost(Loss),
    /// One end may have slept.
    Woke,
    /// It needs a socket, and a limit has kept it from one for too long. It goes on dialling.
    Blocked(Error),
}

/// Why a connection has ended.
pub(crate) struct Loss {
    pub cause: Cause,
    /// Whether the peer has ever answered.
    pub has_connected: bool,
    /// Whether it has also sent a message.
    pub has_spoken: bool,
    /// Whether it has said that its process is about to end.
    pub is_exiting: bool,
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
