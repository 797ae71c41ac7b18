//! Reads which network stack this thread is in.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use crate::id::hash;
use crate::{Result, Stack, interfaces};

pub(super) fn own_stack() -> Result<Stack> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |m| m.ino());
    let mut addresses = interfaces::routable()?;
    addresses.sort();
    let addresses = Vec::from_iter(addresses.iter().map(IpAddr::to_string)).join(" ");
    Ok(Stack {
        namespace: hash(&[&boot, &namespace.to_le_bytes()]),
        addresses: hash(&[addresses.as_bytes()]),
    })
}
