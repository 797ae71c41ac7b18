//! What follows the handshake. Numbers are little-endian.
//!
//! A connection is a stream of [messages](crate::frame). An *offset* counts the bytes of that
//! stream, over all the sockets that have carried it. Each socket starts with a [`Hello`] from the
//! sender, and the receiver sends only [`Note`]s.
//!
//! | Socket | After the hello | From the receiver |
//! |---|---|---|
//! | Data, the first | The stream | `Damaged`; `Gone` |
//! | Data, a later one | The stream, from where the receiver says | `Resume`; then the same |
//! | Acknowledgements | | `Delivered` |
//! | The last, of a sender that gives up | | |
//!
//! Acknowledgements have a socket of their own, since the kernel drops what a closed socket has
//! yet to send as soon as anything arrives on it.

use anyccl_plugin_api::abi::{GREETING_BYTES, Greeting};

use crate::fault::Fault;

pub(crate) const PROTOCOL_ID: [u8; 8] = *b"anyctcp3";

/// How many operations a connection holds, from posting until they are reported.
pub(crate) const MAX_PENDING: usize = 16;
/// From this size on a message is acknowledged at once, which is cheaper than a copy of it.
pub(crate) const LARGE_BYTES: usize = 128 << 10;
/// The most that a sender keeps of completed messages. It is twice what Linux keeps by default.
pub(crate) const MOST_KEPT_BYTES: usize = 8 << 20;

/// Counts messages until an acknowledgement is worth its system calls.
#[derive(Debug, Default)]
pub(crate) struct Tally(usize);

impl Tally {
    const DUE: usize = 256 << 10;
    /// So that tiny messages, too, are not kept by the ten thousand.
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Note {
    /// Messages have completed up to this offset.
    Delivered(u64),
    /// All before this offset has arrived sound, and the stream is to go on from there.
    Resume(u64, Finding),
    /// This socket has brought damaged bytes, and another is needed.
    Damaged,
    /// The receiving end is no more.
    Gone,
}

/// What a receiver found in the socket that a new one replaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Finding {
    /// It had read all that came.
    Nothing,
    /// Bytes were waiting for it, so the path is not to blame for a delay.
    Unread,
    Damage,
}

pub(crate) const NOTE_BYTES: usize = 8 + 1;

impl Note {
    pub(crate) fn to_bytes(self) -> Vec<u8> {
        let (offset, kind) = match self {
            Self::Delivered(offset) => (offset, 0),
            Self::Resume(offset, Finding::Nothing) => (offset, 1),
            Self::Resume(offset, Finding::Unread) => (offset, 2),
            Self::Resume(offset, Finding::Damage) => (offset, 3),
            Self::Damaged => (0, 4),
            Self::Gone => (0, 5),
        };
        [&offset.to_le_bytes()[..], &[kind]].concat()
    }

    pub(crate) fn from_bytes([offset @ .., kind]: [u8; NOTE_BYTES]) -> Option<Self> {
        let offset = u64::from_le_bytes(offset);
        Some(match kind {
            0 => Self::Delivered(offset),
            1 => Self::Resume(offset, Finding::Nothing),
            2 => Self::Resume(offset, Finding::Unread),
            3 => Self::Resume(offset, Finding::Damage),
            4 => Self::Damaged,
            5 => Self::Gone,
            _ => return None,
        })
    }
}

/// A random name that the sender gives its connection.
pub(crate) type Id = [u8; 16];

/// Says which connection a new socket belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub(crate) id: Id,
    /// Counts the connection's sockets from zero, since their hellos may overtake each other.
    pub(crate) serial: u64,
    pub(crate) purpose: Purpose,
    pub(crate) greeting: Greeting,
}

/// What a socket is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Acknowledgements,
    Data,
    /// It only says why no more will come.
    GiveUp(Fault),
}

/// In the order of their numbers.
const PURPOSES: [Purpose; 5] = [
    Purpose::Acknowledgements,
    Purpose::Data,
    Purpose::GiveUp(Fault::Breaks),
    Purpose::GiveUp(Fault::Loss),
    Purpose::GiveUp(Fault::Damage),
];

pub(crate) const HELLO_BYTES: usize = size_of::<Id>() + 8 + 1 + GREETING_BYTES;

impl Hello {
    pub(crate) fn to_bytes(self) -> Vec<u8> {
        let kind = PURPOSES.iter().position(|&each| each == self.purpose);
        let (serial, kind) = (
            self.serial.to_le_bytes(),
            [kind.expect("all are listed") as u8],
        );
        [&self.id[..], &serial, &kind, &self.greeting.bytes].concat()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&id, rest) = bytes.split_first_chunk()?;
        let (&serial, rest) = rest.split_first_chunk()?;
        let (&kind, rest) = rest.split_first()?;
        let bytes = rest.try_into().ok()?;
        Some(Self {
            id,
            serial: u64::from_le_bytes(serial),
            purpose: *PURPOSES.get(usize::from(kind))?,
            greeting: Greeting { bytes },
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn only_a_hello_is_read_as_one(bytes in vec(0u8..7, HELLO_BYTES - 1..=HELLO_BYTES + 1)) {
            let is_one = bytes.len() == HELLO_BYTES && bytes[24] < 5;
            let again = Hello::from_bytes(&bytes).map(Hello::to_bytes);
            prop_assert_eq!(again, is_one.then_some(bytes));
        }
    }
}
