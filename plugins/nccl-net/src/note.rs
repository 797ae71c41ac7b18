//! What the two ends of a connection tell each other over its socket.

use anyccl_plugin_api::abi::Greeting;
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::{Channel, Session};

use crate::library::Handle;

/// Names this protocol and its version.
pub const PROTOCOL_ID: [u8; 8] = *b"ncclnet1";
const LONGEST: usize = 4096;

/// In the order in which they are sent.
pub enum Note {
    /// From the end that connects.
    Greeting(Greeting),
    /// From the end that accepts, which now listens for this one connection.
    Handle(Box<Handle>),
    /// From the end that accepts, once it has.
    Accepted,
    /// Instead of either of those two, with the reason.
    Refusal(String),
    /// From either end as it disconnects, with the number of messages that it has completed.
    Goodbye(u64),
}

pub struct Line(pub Channel);

impl Line {
    pub fn new(session: Session) -> Self {
        Self(Channel::new(session, LONGEST))
    }

    pub fn send(&mut self, note: &Note) {
        let (kind, body): (u8, &[u8]) = match note {
            Note::Greeting(greeting) => (0, &greeting.bytes),
            Note::Handle(handle) => (1, &handle.0),
            Note::Accepted => (2, &[]),
            Note::Refusal(reason) => (3, &reason.as_bytes()[..reason.len().min(LONGEST - 1)]),
            Note::Goodbye(count) => (4, &count.to_le_bytes()),
        };
        self.0.send(&[&[kind], body].concat());
    }

    pub fn receive(&mut self) -> Result<Option<Note>> {
        let Some(bytes) = self.0.receive()? else {
            return Ok(None);
        };
        let read = || {
            Some(match bytes.split_first()? {
                (0, body) => Note::Greeting(Greeting {
                    bytes: body.try_into().ok()?,
                }),
                (1, body) => Note::Handle(Box::new(Handle(body.try_into().ok()?))),
                (2, []) => Note::Accepted,
                (3, body) => Note::Refusal(String::from_utf8_lossy(body).into_owned()),
                (4, body) => Note::Goodbye(u64::from_le_bytes(body.try_into().ok()?)),
                _ => return None,
            })
        };
        read().map(Some).ok_or_else(|| self.confused())
    }

    /// Whether the other end has gone, for a caller that expects no more notes but a goodbye.
    pub fn has_closed(&mut self) -> bool {
        !matches!(self.receive(), Ok(None)) && !self.0.was_reset()
    }

    pub fn confused(&self) -> Error {
        let peer = self.0.peer();
        Error::peer_lost(format_args!("{peer} does not keep to the protocol"))
    }
}
