//! What passes between the connections and their driver.

use std::net::IpAddr;

use anyccl_socket::Endpoint;

use crate::PeerId;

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
    /// The other end has closed the socket in order.
    Closed(SocketId),
    /// The socket has ended in any other way, which may be a firewall's doing.
    Broken(SocketId),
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
