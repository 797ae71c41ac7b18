//! Bundles NIC ports. The core sees each bundle as one port, and chooses among them.
//!
//! There is a bundle for the ports of each PCIe switch, for those of each NUMA node, and for the
//! whole host, leaving out any that repeats a narrower one. The ports of a switch are equally far
//! from any GPU, so only their bundle is direct: its address is true of them all. A node's bundle
//! has the address of one of its ports, and the host's has none.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use anyccl_plugin_api::abi::{PORT_IS_DIRECT, PortProperties};

use crate::port::Port;
use crate::wire::MAX_PORTS;

/// An offer's way to the sender, and the write's way back.
const LATENCY_NS: u32 = 5_000;
/// What one connection's ring of slots keeps in flight, in bytes a second.
const STREAM_SPEED: u64 = 25_000_000_000;

/// The ports of a bundle, by their indices.
#[derive(Clone, Debug)]
pub(crate) struct Bundle {
    pub working: Vec<usize>,
    /// All the others, nearest first, each with how far it is from the working ones.
    pub spares: Vec<(usize, Level)>,
}

/// Where a port's NIC sits.
#[derive(Debug, Default)]
struct Place {
    address: String,
    /// The folder of the switch above it, or of the host bridge if there is no switch.
    switch: PathBuf,
    node: String,
}

/// The bundles, fastest first.
pub(crate) fn bundle(ports: &[Port]) -> Vec<(PortProperties, Bundle)> {
    let places = ports.iter().map(|port| port.nic.adapter.pci_folder());
    let places: Vec<_> = places.map(|folder| Place::of(folder.as_deref())).collect();
    let speed = |port: usize| u64::from(ports[port].address.speed) * 1_000_000;
    let mut order: Vec<_> = (0..ports.len()).collect();
    order.sort_by_key(|&port| (Reverse(speed(port)), ports[port].address.fabric));
    // One domain for the whole host, since any bundle can fall back on any port.
    let domain = ports[order[0]].address.fabric.to_string();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);

    let mut bundles: Vec<(PortProperties, Bundle)> = Vec::new();
    for level in [Level::Switch, Level::Node, Level::Host] {
        for &first in &order {
            let level_with = |other: &usize| places[first].level_with(&places[*other]);
            let mut working = order.clone();
            working.retain(|other| level_with(other) <= level);
            // A far slower port adds little, and is likely to be on a management network.
            let fastest = speed(working[0]);
            working.retain(|&port| 4 * speed(port) >= fastest);
            working.truncate(MAX_PORTS);
            if bundles.iter().any(|(_, known)| known.working == working) {
                continue;
            }
            let mut spares = order.clone();
            spares.retain(|port| !working.contains(port));
            spares.sort_by_key(|port| (4 * speed(*port) < fastest, level_with(port)));
            let spares = Vec::from_iter(spares.iter().map(|port| (*port, level_with(port))));
            let names: Vec<_> = working.iter().map(|&r| &*ports[r].address.name).collect();
            let total = working.iter().map(|&port| speed(port)).sum::<u64>();
            let properties = PortProperties {
                name: names.join("+").as_str().into(),
                pci_address: match level {
                    Level::Host => Default::default(),
                    _ => places[working[0]].address.as_str().into(),
                },
                domain: domain.as_str().into(),
                flags: u32::from(level == Level::Switch) * PORT_IS_DIRECT,
                streams: total.div_ceil(STREAM_SPEED) as u32,
                threads: ports.len().min(cores / 2).max(1) as u32,
                latency_ns: LATENCY_NS,
                speed: total,
            };
            bundles.push((properties, Bundle { working, spares }));
        }
    }
    bundles.sort_by_key(|(properties, _)| Reverse(properties.speed));
    bundles
}

/// The smallest part of the host that holds both of two ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    Switch,
    Node,
    Host,
}

impl Level {
    /// The widest that a value of `NCCL_NET_GDR_LEVEL` allows.
    pub fn within(text: &str) -> Self {
        match (&*text.to_uppercase(), text.parse::<u32>()) {
            ("PHB", _) | (_, Ok(3)) => Self::Node,
            ("SYS", _) | (_, Ok(4..)) => Self::Host,
            _ => Self::Switch,
        }
    }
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
