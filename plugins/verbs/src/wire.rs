//! The small messages of an open connection. Each is one line of eight little-endian words.

use anyccl_plugin_api::{Error, Result};

use crate::rail::MOST_RAILS;

/// How many messages a connection has pending at most.
pub(crate) const DEPTH: usize = 8;

pub(crate) type Line = [u64; 8];
pub(crate) const LINE_BYTES: usize = size_of::<Line>();

/// Goes ahead of each share, which is the part of a message that takes one path.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    /// The message's number on its connection.
    pub number: u64,
    pub tag: u64,
    pub message_bytes: u64,
    pub share_bytes: u64,
}

/// A buffer that the receiver has posted.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Offer {
    pub number: u64,
    pub address: u64,
    pub capacity: u64,
    /// One for each of the receiver's rails.
    pub keys: [u32; MOST_RAILS],
}

/// Any of them may arrive twice.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Note {
    /// From the receiver.
    Offer(Offer),
    /// From the sender: this path has failed.
    Broken { path: u64 },
    /// From the receiver: this path brought that many shares, and can no longer write.
    Report { path: u64, shares: u64 },
    /// From a receiver that disconnects: this path brought at least that many.
    Farewell { path: u64, shares: u64 },
    /// From either end, to learn from its acknowledgement that the other is still there.
    Probe,
}

impl Header {
    pub fn to_line(self) -> Line {
        let (message, share) = (self.message_bytes, self.share_bytes);
        [self.number, self.tag, message, share, 0, 0, 0, 0]
    }

    pub fn from_line([number, tag, message_bytes, share_bytes, ..]: Line) -> Self {
        Self {
            number,
            tag,
            message_bytes,
            share_bytes,
        }
    }
}

impl Note {
    pub fn to_line(self) -> Line {
        match self {
            Self::Offer(offer) => {
                let key = |index: usize| u64::from(offer.keys[index]);
                let [a, b, c, d] = [0, 2, 4, 6].map(|index| key(index) | key(index + 1) << 32);
                [1, offer.number, offer.address, offer.capacity, a, b, c, d]
            }
            Self::Broken { path } => [2, path, 0, 0, 0, 0, 0, 0],
            Self::Report { path, shares } => [3, path, shares, 0, 0, 0, 0, 0],
            Self::Farewell { path, shares } => [4, path, shares, 0, 0, 0, 0, 0],
            Self::Probe => [5, 0, 0, 0, 0, 0, 0, 0],
        }
    }

    pub fn from_line(line: Line) -> Result<Self> {
        Ok(match line {
            [1, number, address, capacity, keys @ ..] => Self::Offer(Offer {
                number,
                address,
                capacity,
                keys: std::array::from_fn(|index| (keys[index / 2] >> (index % 2 * 32)) as u32),
            }),
            [2, path, ..] => Self::Broken { path },
            [3, path, shares, ..] => Self::Report { path, shares },
            [4, path, shares, ..] => Self::Farewell { path, shares },
            [5, ..] => Self::Probe,
            _ => return Err(violation("a note of no known kind")),
        })
    }

    pub fn to_bytes(self) -> Vec<u8> {
        self.to_line().map(u64::to_le_bytes).concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let words = <[_; 8]>::try_from(bytes.as_chunks().0);
        let words = words.map_err(|_| violation("a note of the wrong length"))?;
        Self::from_line(words.map(u64::from_le_bytes))
    }
}

/// The peer sent what no working peer does.
pub(crate) fn violation(what: &str) -> Error {
    Error::failed(format!("the other end broke the protocol with {what}"))
}

pub(crate) fn too_long(bytes: u64, capacity: u64) -> Error {
    Error::invalid(format!(
        "a message has {bytes} bytes, and its buffer only {capacity}"
    ))
}
