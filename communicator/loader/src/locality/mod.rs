//! How far a NIC is from a rank, by PCIe and NUMA, and so which port the rank should take.
//!
//! Containers and virtual machines hide parts of sysfs, so what cannot be read is never an error:
//! it only makes a distance unknown.

mod bundle;
mod distance;
mod numa;
mod pci;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

pub use distance::Distance;

/// The 10 Gb/s that virtual interfaces claim whatever lies behind them, in bytes a second.
const NOMINAL_SPEED: u64 = 1_250_000_000;

/// Where a rank's data lives.
#[derive(Clone, Copy, Debug)]
pub enum Anchor<'a> {
    /// A GPU's PCI address.
    Pci(&'a str),
    /// The CPUs that a CPU rank may run on.
    Cpus(&'a [usize]),
}

/// Whether the kernel lists an RDMA device in the sysfs tree at `root`.
pub fn has_rdma_devices(root: &Path) -> bool {
    let devices = root.join("class/infiniband").read_dir();
    devices.is_ok_and(|mut devices| devices.next().is_some())
}

/// A host's sysfs tree.
#[derive(Debug)]
pub struct Sysfs {
    root: PathBuf,
    nodes: numa::Nodes,
}

impl Sysfs {
    /// Opens the tree at `root`, which is `/sys` outside tests.
    pub fn at(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            nodes: numa::Nodes::read(root),
        }
    }

    /// How far the NIC at a PCI address is. CPUs of several nodes count as the farthest of them.
    pub fn distance(&self, anchor: Anchor<'_>, nic_pci: &str) -> Distance {
        let distance = pci::Device::find(&self.root, nic_pci).and_then(|nic| match anchor {
            Anchor::Pci(address) => self.between(&pci::Device::find(&self.root, address)?, &nic),
            Anchor::Cpus(cpus) => {
                let to = nic.node?;
                let nodes = self.nodes.holding(cpus);
                nodes.map(|from| self.nodes.distance(from, to)).max()
            }
        });
        distance.unwrap_or(Distance::Unknown)
    }

    /// Picks the nearest of the fast ports, and of equally near ones the fastest. `ports` holds PCI
    /// addresses and bytes a second, and `spread`, such as the device's ordinal, breaks a tie.
    ///
    /// A port is fast if it has half the best speed. One without a PCI address may lead nowhere, so
    /// it wins only if it is listed first and no fast port has a known distance.
    pub fn nearest(
        &self,
        anchor: Anchor<'_>,
        ports: &[(String, u64)],
        spread: usize,
    ) -> Option<(usize, Distance)> {
        let (first_pci, first_speed) = ports.first()?;
        let physical = (0..).zip(ports).filter(|(_, (pci, _))| !pci.is_empty());
        // A speed above the nominal one is real, as that of a bond or VLAN over fast NICs is.
        let credible = Some(*first_speed).filter(|&speed| speed > NOMINAL_SPEED);
        let speeds = physical.clone().map(|(_, &(_, speed))| speed);
        let fast = speeds.chain(credible).max().unwrap_or_default() / 2;
        let mut candidates: Vec<_> = physical
            .filter(|(_, (_, speed))| *speed >= fast)
            .map(|(index, (pci, speed))| (index, (self.distance(anchor, pci), Reverse(*speed))))
            .collect();

        let best = candidates.iter().map(|&(_, score)| score).min();
        let first_is_as_good = first_pci.is_empty() && *first_speed >= fast;
        match best {
            Some((Distance::Unknown, _)) if first_is_as_good => Some((0, Distance::Unknown)),
            None => Some((0, Distance::Unknown)),
            Some(best) => {
                candidates.retain(|&(_, score)| score == best);
                Some((candidates[spread % candidates.len()].0, best.0))
            }
        }
    }

    fn between(&self, gpu: &pci::Device, nic: &pci::Device) -> Option<Distance> {
        let nodes = gpu.node.zip(nic.node);
        let by_node = nodes.map(|(from, to)| self.nodes.distance(from, to));
        match by_node {
            // A hypervisor may hang the devices of several nodes on one host bridge.
            Some(Distance::AcrossNumaNodes(_)) => by_node,
            _ => gpu.distance(nic).or(by_node),
        }
    }
}
