//! A device's place in the PCI tree, which its path in sysfs spells out.

use std::fs;
use std::path::Path;

use super::distance::Distance;

#[derive(Debug)]
pub(super) struct Device {
    /// The host bridge, the root port, an upstream and a downstream port for each switch, and last
    /// the device. In a virtual machine the device may come straight after the host bridge.
    chain: Vec<String>,
    pub(super) node: Option<usize>,
}

impl Device {
    pub(super) fn find(sysfs: &Path, address: &str) -> Option<Self> {
        let link = sysfs.join("bus/pci/devices").join(sysfs_name(address)?);
        let folder = fs::canonicalize(link).ok()?;
        let parts = folder.iter().filter_map(|part| part.to_str());
        let chain = parts.skip_while(|part| !is_host_bridge(part));
        let node = fs::read_to_string(folder.join("numa_node")).unwrap_or_default();
        Some(Self {
            chain: chain.map(str::to_owned).collect(),
            // An unknown node reads as -1.
            node: node.trim().parse().ok(),
        })
    }

    /// `None` if the two have different host bridges.
    pub(super) fn distance(&self, other: &Self) -> Option<Distance> {
        let pairs = self.chain.iter().zip(&other.chain);
        let shared = pairs.take_while(|(ours, theirs)| ours == theirs).count();
        let below = self.chain.len().max(other.chain.len()) - shared;
        match (shared, below) {
            (0, _) => None,
            (1, _) => Some(Distance::SameHostBridge),
            // Each has only a downstream port and itself below the fork.
            (_, ..=2) => Some(Distance::SameSwitch),
            _ => Some(Distance::AcrossSwitches),
        }
    }
}

/// GPU runtimes may write an address in capitals, or with a domain of eight digits.
fn sysfs_name(address: &str) -> Option<String> {
    let (domain, rest) = address.split_once(':')?;
    let domain = u32::from_str_radix(domain, 16).ok()?;
    Some(format!("{domain:04x}:{}", rest.to_ascii_lowercase()))
}

fn is_host_bridge(name: &str) -> bool {
    name.strip_prefix("pci").and_then(sysfs_name).is_some()
}
