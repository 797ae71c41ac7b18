//! Tells whether two ranks share a network stack, and so can reach each other on loopback.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use super::hash;
use crate::{Result, interfaces};

/// Neither hash is proof alone. Clones of a running machine have one boot id, and containers on
/// the host's network may not; addresses come and go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stack {
    /// Of the kernel's boot id and the network namespace.
    pub namespace: [u8; 4],
    addresses: [u8; 8],
}

impl Stack {
    pub fn own() -> Result<Self> {
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |m| m.ino());
        let mut addresses = interfaces::routable()?;
        addresses.sort();
        let addresses = Vec::from_iter(addresses.iter().map(IpAddr::to_string)).join(" ");
        Ok(Self {
            namespace: hash(&[&boot, &namespace.to_le_bytes()]),
            addresses: hash(&[addresses.as_bytes()]),
        })
    }

    /// Whether the two are surely different stacks. They are surely one if they are equal.
    pub fn is_apart_from(&self, other: &Self) -> bool {
        self.namespace != other.namespace && self.addresses != other.addresses
    }
}
