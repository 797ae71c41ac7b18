//! What follows the handshake. Hellos and replies are `postcard`, padded to a fixed size.
//!
//! A connection is a stream of [messages](crate::frame). An *offset* counts the bytes of that
//! stream, over all the sockets that have carried it. Each socket starts with a [`Hello`] from the
//! sender, and the receiver sends only a [`Reply`] now and then.
//!
//! | Socket | After the hello | From the receiver |
//! |---|---|---|
//! | Data, the first | The stream | `Damaged`; `Gone` |
//! | Data, a later one | The stream, from where the receiver says | `Resume`; then the same |
//! | Acknowledgements | | `Delivered` |
//! | The last, before a sleep | As a later one, after `Resume` | `Asleep`, or else as a later one |
//! | The last, of a sender that gives up | | |
//!
//! Acknowledgements have a socket of their own, since the kernel drops what a closed socket has
//! yet to send as soon as anything arrives on it.

use anyccl_plugin_api::abi::GREETING_BYTES;
use serde::{Deserialize, Serialize};

use crate::fault::Fault;

pub(crate) const PROTOCOL_ID: [u8; 8] = *b"anyctcp5";

/// How many operations a connection holds, from posting until they are reported.
pub(crate) const MAX_PENDING: usize = 16;
/// From this size on a message is acknowledged at once, which is cheaper than a copy of it.
pub(crate) const LARGE_BYTES: usize = 128 << 10;
/// The most that a sender keeps of completed messages. It is twice what Linux keeps by default.
pub(crate) const MOST_KEPT_BYTES: usize = 8 << 20;

/// Counts messages until an acknowledgement is worth its system calls.
#[derive(Debug, Default)]
pub(crate) struct AckCounter(usize);

impl AckCounter {
    const DUE: usize = 256 << 10;
    /// So that very small messages, too, are not kept by the ten thousand.
    const PER_MESSAGE: usize = 256;

    pub(crate) fn count(&mut self, bytes: usize) {
        self.0 += match bytes {
            LARGE_BYTES.. => Self::DUE,
            _ => bytes + Self::PER_MESSAGE,
        };
    }

    /// Starts over, if it is time.
    pub(crate) fn take_due(&mut self) -> bool {
        let is_due = self.0 >= Self::DUE;
        if is_due {
            self.0 = 0;
        }
        is_due
    }
}

/// What a receiver tells its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Reply {
    /// Messages have completed up to this offset.
    Delivered(u64),
    /// All before this offset has arrived intact, and the stream is to go on from there.
    Resume(u64, OldSocket),
    /// This socket has brought damaged bytes, and another is needed.
    Damaged,
    /// The receiving end is no more.
    Gone,
    /// Messages have completed up to this offset, nothing follows them, and the sockets are dropped.
    Asleep(u64),
}

/// What a receiver found in the socket that a new one replaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum OldSocket {
    /// It had read all that came.
    Empty,
    /// Bytes were waiting for it, so the path is not to blame for a delay.
    Unread,
    Damage,
}

/// Its kind, the longest offset, and the old socket's state.
pub(crate) const REPLY_BYTES: usize = 1 + 10 + 1;

/// A random name that the sender gives its connection.
pub(crate) type Id = [u8; 16];

/// Says which connection a new socket belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Hello {
    pub(crate) id: Id,
    /// Counts the connection's sockets from zero, since their hellos may overtake each other.
    pub(crate) serial: u64,
    pub(crate) purpose: Purpose,
    /// In halves, since `serde` has arrays of up to 32.
    pub(crate) greeting: [[u8; GREETING_BYTES / 2]; 2],
}

/// What a socket is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Purpose {
    Acknowledgements,
    Data,
    /// It only says why no more will come.
    GiveUp(Fault),
    /// Like `Data`, but the receiver drops it if it has delivered all that has come.
    Sleep,
}

/// Its id, the longest serial number, a purpose with its fault, and the greeting.
pub(crate) const HELLO_BYTES: usize = size_of::<Id>() + 10 + 2 + GREETING_BYTES;

pub(crate) fn encode<const BYTES: usize>(message: impl Serialize) -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    postcard::to_slice(&message, &mut bytes).expect("the size allows for the longest");
    bytes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn only_a_hello_is_read_as_one(id: Id, serial: u64, kind in 0u8..7, cut in 0..GREETING_BYTES) {
            let purpose = Purpose::GiveUp(Fault::Damage);
            let hello = Hello { id, serial, purpose, greeting: [[kind; _]; _] };
            let read = |bytes: &[u8]| postcard::from_bytes::<Hello>(bytes);
            prop_assert_eq!(read(&encode::<HELLO_BYTES>(hello)), Ok(hello));
            prop_assert!(read(&encode::<HELLO_BYTES>(hello)[..cut]).is_err());
            let bytes = encode::<HELLO_BYTES>((id, serial, kind));
            prop_assert_eq!(read(&bytes).is_ok(), kind < 4);
        }
    }

    #[test]
    fn the_longest_reply_fits() {
        let reply = Reply::Resume(u64::MAX, OldSocket::Damage);
        assert_eq!(
            postcard::from_bytes(&encode::<REPLY_BYTES>(reply)),
            Ok(reply)
        );
    }
}
