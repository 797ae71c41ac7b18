//! The frames on a socket, and the numbering by which a message arrives once and in order.
//!
//! Every new socket starts with all unacknowledged messages, and the receiver drops those that it
//! has had. Heartbeats carry the acknowledgements.

use std::collections::VecDeque;

use anyccl_socket::Endpoint;
use serde::{Deserialize, Serialize};

use crate::PeerId;
use crate::message::encode;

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
}

/// The messages that the peer has yet to acknowledge.
#[derive(Default)]
pub(super) struct Unacknowledged {
    pub frames: VecDeque<Vec<u8>>,
    /// The number of the first.
    first: u64,
}

impl Unacknowledged {
    /// Numbers a message, keeps its frame, and returns that.
    pub fn push(&mut self, body: &[u8]) -> &[u8] {
        let number = self.first + self.frames.len() as u64;
        self.frames
            .push_back_mut(encode(&Frame::Message { number, body }))
    }

    /// Drops the messages that are among the first `received`.
    pub fn acknowledge(&mut self, received: u64) {
        while self.first < received && self.frames.pop_front().is_some() {
            self.first += 1;
        }
    }
}
