//! The small messages of an open connection. Each is one entry of eight words.

use anyccl_plugin_api::{Error, Result};
use bytemuck::{Pod, Zeroable, cast, cast_slice, try_pod_read_unaligned};

use crate::adapter::Remote;
use crate::path::{PathAddress, PathId};

/// The most ports that one end of a connection uses.
pub(crate) const MAX_PORTS: usize = 8;
/// How many messages a connection has pending at most.
pub(crate) const DEPTH: usize = 8;

const NO_ECE: [u64; 3] = [u64::MAX; 3];

pub(crate) type Entry = [u64; 8];
pub(crate) const ENTRY_BYTES: usize = size_of::<Entry>();

/// Follows each stripe, which is the part of a message that takes one path.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(crate) struct Header {
    /// The message's number on its connection.
    pub number: u64,
    pub tag: u64,
    pub message_bytes: u64,
    pub stripe_bytes: u64,
}

/// A buffer that the receiver has posted.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub(crate) struct Offer {
    pub number: u64,
    pub address: u64,
    pub capacity: u64,
    /// One for each of the receiver's ports.
    pub keys: [u32; MAX_PORTS],
}

/// A control message. Any of them may arrive twice.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Control {
    /// From the receiver.
    Offer(Offer),
    /// From the sender: this path has failed.
    Broken { path: PathId },
    /// From the receiver: this path brought that many stripes, and can no longer write.
    Report { path: PathId, stripes: u64 },
    /// From a receiver that disconnects: this path brought at least that many.
    Goodbye { path: PathId, stripes: u64 },
    /// From either end, to learn from its acknowledgement that the other is still there.
    Probe,
    /// From either end: it is about to end this path for good, though nothing has failed.
    Withdrawn { path: PathId },
    /// From the sender: this is its end of a path that is to replace one that has ended.
    Revive { path: PathId, address: PathAddress },
    /// From the receiver: this is its own, which is connected.
    Revived { path: PathId, address: PathAddress },
}

impl Header {
    pub fn to_entry(self) -> Entry {
        cast([self, Self::zeroed()])
    }

    pub fn from_entry(entry: Entry) -> Self {
        cast::<_, [Self; 2]>(entry)[0]
    }
}

impl Control {
    pub fn to_entry(self) -> Entry {
        match self {
            Self::Offer(offer) => {
                let mut entry = [1; _];
                entry[1..].copy_from_slice(cast_slice(&[offer]));
                entry
            }
            Self::Broken { path } => [2, path.0, 0, 0, 0, 0, 0, 0],
            Self::Report { path, stripes } => [3, path.0, stripes, 0, 0, 0, 0, 0],
            Self::Goodbye { path, stripes } => [4, path.0, stripes, 0, 0, 0, 0, 0],
            Self::Probe => [5, 0, 0, 0, 0, 0, 0, 0],
            Self::Revive { path, address } => with_address(6, path, address),
            Self::Revived { path, address } => with_address(7, path, address),
            Self::Withdrawn { path } => [8, path.0, 0, 0, 0, 0, 0, 0],
        }
    }

    pub fn from_entry(entry: Entry) -> Result<Self> {
        let [_, path, queue, address, key, ece @ ..] = entry;
        let (path, queue, key) = (PathId(path), queue as u32, key as u32);
        let headers = Remote { address, key };
        let ece = (ece != NO_ECE).then(|| ece.map(|word| word as u32));
        let address = PathAddress {
            queue,
            headers,
            ece,
        };
        Ok(match entry {
            [1, offer @ ..] => Self::Offer(cast(offer)),
            [2, ..] => Self::Broken { path },
            [3, _, stripes, ..] => Self::Report { path, stripes },
            [4, _, stripes, ..] => Self::Goodbye { path, stripes },
            [5, ..] => Self::Probe,
            [6, ..] => Self::Revive { path, address },
            [7, ..] => Self::Revived { path, address },
            [8, ..] => Self::Withdrawn { path },
            _ => return Err(violation("a control message of no known kind")),
        })
    }

    pub fn to_bytes(self) -> [u8; ENTRY_BYTES] {
        cast(self.to_entry())
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let entry = try_pod_read_unaligned(bytes);
        Self::from_entry(entry.map_err(|_| violation("a control message of the wrong length"))?)
    }
}

fn with_address(kind: u64, path: PathId, end: PathAddress) -> Entry {
    let Remote { address, key } = end.headers;
    let [a, b, c] = end.ece.map_or(NO_ECE, |ece| ece.map(u64::from));
    [kind, path.0, end.queue.into(), address, key.into(), a, b, c]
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
