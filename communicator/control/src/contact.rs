//! How a rank is reached, and what it needs to reach its neighbours.

use std::net::IpAddr;

use anyccl_socket::Endpoint;
use serde::{Deserialize, Serialize};

use crate::Rank;

/// Names a peer: the id of its listener.
pub type PeerId = [u8; 8];

/// How a rank is reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    /// Its listener.
    pub endpoint: Endpoint,
    /// What errors call its host.
    pub host: String,
    /// Its network stack.
    pub stack: Stack,
    /// Where it listens too, until it knows whether all other ranks share its stack.
    pub loopback: Option<IpAddr>,
    /// Whether it is known that other hosts cannot dial it.
    pub is_hidden: bool,
}

/// Tells whether two ranks share a network stack, and so can reach each other on loopback.
///
/// Neither hash is proof alone. Clones of a running machine have one boot id, and containers on
/// the host's network may not; addresses come and go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stack {
    /// Of the kernel's boot id and the network namespace.
    pub(crate) namespace: [u8; 4],
    pub(crate) addresses: [u8; 8],
}

/// What a rank needs to join the mesh.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Welcome {
    /// The same on all ranks. It gives the communicator a key of its own.
    pub nonce: [u8; 16],
    /// Those of the ranks 1, 2, 4, ... places after it.
    pub neighbours: Vec<Contact>,
    /// Whether all ranks share a host and its network stack, and so need only loopback.
    pub is_local: bool,
    /// The rank that relays until all ranks know each other.
    pub first: Box<Contact>,
}

impl Contact {
    pub(crate) fn has_only_loopback(&self) -> bool {
        self.endpoint.addresses.iter().all(IpAddr::is_loopback)
    }

    fn shares_loopback_with(&self, other: &Self) -> bool {
        self.stack == other.stack && self.loopback == other.loopback && self.host == other.host
    }
}

impl Stack {
    /// Whether the two are surely different stacks. They are surely one if they are equal.
    pub(crate) fn is_apart_from(&self, other: &Self) -> bool {
        self.namespace != other.namespace && self.addresses != other.addresses
    }
}

impl Welcome {
    /// Gives that of any rank, from every rank's contact.
    pub fn among(contacts: &[Contact], nonce: [u8; 16]) -> impl Fn(Rank) -> Self {
        let first = &contacts[0];
        let is_local = first.loopback.is_some()
            && contacts.iter().all(|each| each.shares_loopback_with(first));
        move |rank| {
            let neighbours = neighbours(rank, contacts.len() as u32);
            Self {
                nonce,
                first: Box::new(first.clone()),
                neighbours: Vec::from_iter(neighbours.map(|rank| contacts[rank.index()].clone())),
                is_local,
            }
        }
    }
}

/// The ranks 1, 2, 4, ... places after `rank`.
pub(crate) fn neighbours(rank: Rank, size: u32) -> impl Iterator<Item = Rank> {
    let size = u64::from(size);
    let distances = (0..).map(|round| 1 << round).take_while(move |&d| d < size);
    distances.map(move |distance| Rank(((u64::from(rank.0) + distance) % size) as u32))
}
