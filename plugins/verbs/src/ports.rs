//! Bundles rails into the ports that the core chooses from.
//!
//! There is a port for the rails of each PCIe switch, for those of each NUMA node, and for the
//! whole host, leaving out any that repeats a narrower one. The rails of a switch are equally far
//! from any GPU, so only their port is direct: its address is true of them all. A node's port has
//! the address of one of its rails, and the host's has none.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use anyccl_plugin_api::abi::{PORT_IS_DIRECT, PortProperties};

use crate::rail::Rail;
use crate::wire::MOST_RAILS;

/// An offer's way to the sender, and the write's way back.
const LATENCY_NS: u32 = 5_000;
/// What one connection's ring of slots keeps in flight, in bytes a second.
const STREAM_SPEED: u64 = 25_000_000_000;

/// The rails of a port, by their indices.
#[derive(Clone, Debug)]
pub(crate) struct Bundle {
    pub working: Vec<usize>,
    /// All the others, nearest first.
    pub spares: Vec<usize>,
}

/// Where a rail's NIC sits.
#[derive(Debug, Default)]
struct Place {
    address: String,
    /// The folder of the switch above it, or of the host bridge if there is no switch.
    switch: PathBuf,
    node: String,
}

/// The ports, fastest first.
pub(crate) fn bundle(rails: &[Rail]) -> Vec<(PortProperties, Bundle)> {
    let places = rails.iter().map(|rail| rail.nic.adapter.pci_folder());
    let places: Vec<_> = places.map(|folder| Place::of(folder.as_deref())).collect();
    let speed = |rail: usize| u64::from(rails[rail].address.speed) * 1_000_000;
    let mut order: Vec<_> = (0..rails.len()).collect();
    order.sort_by_key(|&rail| (Reverse(speed(rail)), rails[rail].address.fabric));
    // One domain for the whole host, since any port can fall back on any rail.
    let domain = rails[order[0]].address.fabric.to_string();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);

    let mut ports: Vec<(PortProperties, Bundle)> = Vec::new();
    for level in [Level::Switch, Level::Node, Level::Host] {
        for &first in &order {
            let level_with = |other: &usize| places[first].level_with(&places[*other]);
            let mut working = order.clone();
            working.retain(|other| level_with(other) <= level);
            // A far slower port adds little, and is likely to be on a management network.
            let fastest = speed(working[0]);
            working.retain(|&rail| 4 * speed(rail) >= fastest);
            working.truncate(MOST_RAILS);
            if ports.iter().any(|(_, known)| known.working == working) {
                continue;
            }
            let mut spares = order.clone();
            spares.retain(|rail| !working.contains(rail));
            spares.sort_by_key(|rail| (4 * speed(*rail) < fastest, level_with(rail)));
            let names: Vec<_> = working.iter().map(|&r| &*rails[r].address.name).collect();
            let total = working.iter().map(|&rail| speed(rail)).sum::<u64>();
            let properties = PortProperties {
                name: names.join("+").as_str().into(),
                pci_address: match level {
                    Level::Host => Default::default(),
                    _ => places[working[0]].address.as_str().into(),
                },
                domain: domain.as_str().into(),
                flags: u32::from(level == Level::Switch) * PORT_IS_DIRECT,
                streams: total.div_ceil(STREAM_SPEED) as u32,
                threads: rails.len().min(cores / 2).max(1) as u32,
                latency_ns: LATENCY_NS,
                speed: total,
            };
            ports.push((properties, Bundle { working, spares }));
        }
    }
    ports.sort_by_key(|(properties, _)| Reverse(properties.speed));
    ports
}

/// The least that holds two rails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Switch,
    Node,
    Host,
}

impl Place {
    fn of(folder: Option<&Path>) -> Self {
        let Some(folder) = folder else {
            return Self::default();
        };
        let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
        // Above a device lie a downstream port and its switch, or a root port and the host bridge.
        // In a virtual machine the host bridge may come at once.
        let mut above = folder.ancestors().skip(1).take(2);
        let bridge = above.clone().find(|path| name(path).starts_with("pci"));
        Self {
            address: name(folder),
            switch: bridge.or(above.nth(1)).unwrap_or(folder).to_owned(),
            node: std::fs::read_to_string(folder.join("numa_node")).unwrap_or_default(),
        }
    }

    fn level_with(&self, other: &Self) -> Level {
        match (self.node == other.node, self.switch == other.switch) {
            (true, true) => Level::Switch,
            (true, false) => Level::Node,
            (false, _) => Level::Host,
        }
    }
}
