//! What follows the handshake. Numbers are little-endian.
//!
//! A connection is a stream of messages, each a header and then its payload. An *offset* counts
//! the bytes of that stream, over all the sockets that have carried it.
//!
//! | Socket | From the sender | From the receiver |
//! |---|---|---|
//! | Data, the first | A hello, then the stream | [`GONE`], when it leaves |
//! | Data, after a break | A hello, then the stream from that offset | The offset to go on from; [`GONE`] |
//! | Acknowledgements | A hello | The offsets up to which messages are delivered |
//!
//! Acknowledgements have a socket of their own, since the kernel drops what a closed socket has
//! yet to send as soon as anything arrives on it.

use anyccl_plugin_api::abi::{Completion, GREETING_BYTES, Greeting};

pub(crate) const MARK: [u8; 8] = *b"anyctcp2";

/// How many operations a connection holds, from posting until they are reported.
pub(crate) const MAX_PENDING: usize = 16;
/// From this size on a message is acknowledged at once, which is cheaper than a copy of it.
pub(crate) const LARGE_BYTES: usize = 128 << 10;
/// The most that a sender keeps of completed messages. It is twice what Linux keeps by default.
pub(crate) const MOST_KEPT_BYTES: usize = 8 << 20;
/// In the place of an offset: the receiving end is no more.
pub(crate) const GONE: u64 = u64::MAX;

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

pub(crate) const HEADER_BYTES: usize = 16;

/// The payload's length and then the tag, each 64 bits.
pub(crate) type Header = [u8; HEADER_BYTES];

pub(crate) fn encode(message: Completion) -> Header {
    (u128::from(message.tag) << 64 | u128::from(message.bytes)).to_le_bytes()
}

pub(crate) fn decode(header: Header) -> Completion {
    let header = u128::from_le_bytes(header);
    Completion {
        tag: (header >> 64) as u64,
        bytes: header as u64,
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
    pub(crate) is_for_data: bool,
    pub(crate) greeting: Greeting,
}

pub(crate) const HELLO_BYTES: usize = size_of::<Id>() + 8 + 1 + GREETING_BYTES;

impl Hello {
    pub(crate) fn to_bytes(self) -> Vec<u8> {
        let (serial, kind) = (self.serial.to_le_bytes(), [self.is_for_data.into()]);
        [&self.id[..], &serial, &kind, &self.greeting.bytes].concat()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&id, rest) = bytes.split_first_chunk()?;
        let (&serial, rest) = rest.split_first_chunk()?;
        let (&kind, rest) = rest.split_first().filter(|(kind, _)| **kind <= 1)?;
        let bytes = rest.try_into().ok()?;
        Some(Self {
            id,
            serial: u64::from_le_bytes(serial),
            is_for_data: kind == 1,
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
        fn only_a_hello_is_read_as_one(bytes in vec(0u8..3, HELLO_BYTES - 1..=HELLO_BYTES + 1)) {
            let is_one = bytes.len() == HELLO_BYTES && bytes[24] < 2;
            let again = Hello::from_bytes(&bytes).map(Hello::to_bytes);
            prop_assert_eq!(again, is_one.then_some(bytes));
        }
    }
}
