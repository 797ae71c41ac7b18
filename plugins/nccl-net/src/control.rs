//! What the two ends of a connection tell each other over its socket.

use anyccl_plugin_api::abi::GREETING_BYTES;
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::{Channel, Session};
use serde::{Deserialize, Serialize};

use crate::tables::HANDLE_BYTES;

/// Names this protocol and its version.
pub const PROTOCOL_ID: [u8; 8] = *b"ncclnet2";
/// Room for a refusal with the NCCL plugin's last warning.
const LONGEST: usize = 1 << 20;

/// In the order in which they are sent. Bytes go as words, since `serde` has arrays of up to 32.
#[derive(Deserialize, Serialize)]
pub enum Message {
    /// From the end that connects.
    Greeting([u64; GREETING_BYTES / 8]),
    /// From the end that accepts, which now listens for this one connection.
    Handle([u64; HANDLE_BYTES / 8]),
    /// From the end that accepts, once it has.
    Accepted,
    /// Instead of either of those two, with the reason.
    Refusal(String),
    /// From either end as it disconnects, with the number of messages that it has completed.
    Goodbye(u64),
}

pub struct Control(pub Channel);

impl Control {
    pub fn new(session: Session) -> Self {
        Self(Channel::new(session, LONGEST))
    }

    pub fn send(&mut self, message: &Message) {
        self.0
            .send(&postcard::to_stdvec(message).expect("it is plain data"));
    }

    pub fn receive(&mut self) -> Result<Option<Message>> {
        let Some(bytes) = self.0.receive()? else {
            return Ok(None);
        };
        postcard::from_bytes(&bytes)
            .map(Some)
            .map_err(|_| self.violation())
    }

    /// Whether the other end has gone, for a caller that expects no more messages but a goodbye.
    pub fn has_closed(&mut self) -> bool {
        !matches!(self.receive(), Ok(None)) && !self.0.was_reset()
    }

    pub fn violation(&self) -> Error {
        let peer = self.0.peer();
        Error::peer_lost(format_args!("{peer} does not keep to the protocol"))
    }
}
