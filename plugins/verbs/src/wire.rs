//! The small messages of an open connection. Each is one line of eight words.

use anyccl_plugin_api::{Error, Result};
use bytemuck::{Pod, Zeroable, cast, cast_slice, try_pod_read_unaligned};

/// The most rails that one end of a connection uses.
pub(crate) const MOST_RAILS: usize = 8;
/// How many messages a connection has pending at most.
pub(crate) const DEPTH: usize = 8;

pub(crate) type Line = [u64; 8];
pub(crate) const LINE_BYTES: usize = size_of::<Line>();

/// Goes ahead of each share, which is the part of a message that takes one path.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(crate) struct Header {
    /// The message's number on its connection.
    pub number: u64,
    pub tag: u64,
    pub message_bytes: u64,
    pub share_bytes: u64,
}

/// A buffer that the receiver has posted.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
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
        cast([self, Self::zeroed()])
    }

    pub fn from_line(line: Line) -> Self {
        cast::<_, [Self; 2]>(line)[0]
    }
}

impl Note {
    pub fn to_line(self) -> Line {
        match self {
            Self::Offer(offer) => {
                let mut line = [1; _];
                line[1..].copy_from_slice(cast_slice(&[offer]));
                line
            }
            Self::Broken { path } => [2, path, 0, 0, 0, 0, 0, 0],
            Self::Report { path, shares } => [3, path, shares, 0, 0, 0, 0, 0],
            Self::Farewell { path, shares } => [4, path, shares, 0, 0, 0, 0, 0],
            Self::Probe => [5, 0, 0, 0, 0, 0, 0, 0],
        }
    }

    pub fn from_line(line: Line) -> Result<Self> {
        Ok(match line {
            [1, offer @ ..] => Self::Offer(cast(offer)),
            [2, path, ..] => Self::Broken { path },
            [3, path, shares, ..] => Self::Report { path, shares },
            [4, path, shares, ..] => Self::Farewell { path, shares },
            [5, ..] => Self::Probe,
            _ => return Err(violation("a note of no known kind")),
        })
    }

    pub fn to_bytes(self) -> [u8; LINE_BYTES] {
        cast(self.to_line())
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let line = try_pod_read_unaligned(bytes);
        Self::from_line(line.map_err(|_| violation("a note of the wrong length"))?)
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
