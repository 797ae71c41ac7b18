//! GPUDirect: puts the ring of a pumped link in device memory, where the NIC can reach it.

mod offer;
mod placer;
mod trial;

use std::collections::HashMap;

use anyccl_host::NetContext;
use anyccl_loader::locality::{Anchor, Distance, Sysfs};
use anyccl_planner::Rank;
use anyccl_plugin_api::abi::BUS_COHERENT;
use anyccl_process::PerProcess;
use anyccl_settings::Settings;
pub(crate) use offer::Offer;
pub(super) use placer::Placer;

use super::Port;
use crate::Device;

/// By device and port: whether their trial has passed.
static TRIED: PerProcess<HashMap<(String, String), bool>> = PerProcess::new();

/// For each port, whether this rank will try to keep its rings in device memory.
pub(crate) fn direct_ports(
    settings: &Settings,
    rank: Rank,
    device: &Device,
    ports: &[Port],
) -> Vec<bool> {
    let is_direct = |port: &Port| {
        let Some((distance, (level, needed))) = distance(device, &port.net, port.index) else {
            return false;
        };
        let staging = format!(
            "{rank} ({device}) on {} stages through pinned host memory",
            port.name()
        );
        if level > settings.direct_level {
            tracing::info!(
                target: "INIT", "{staging}; GPUDirect needs NCCL_NET_GDR_LEVEL={needed} here ({distance})"
            );
            return false;
        }
        let key = (device.to_string(), port.name());
        if let Some(&has_passed) = TRIED.lock().get(&key) {
            return has_passed;
        }
        let outcome = trial::run(device, port);
        if let (None, Err(why)) = (TRIED.lock().insert(key, outcome.is_ok()), &outcome) {
            tracing::warn!(
                "{staging}, since a test of GPUDirect has failed: {why}; NCCL_NET_GDR_LEVEL=LOC skips it"
            );
        }
        outcome.is_ok()
    };
    ports.iter().map(is_direct).collect()
}

/// Whether the settings let a port use a device's memory.
pub(crate) fn is_near(settings: &Settings, device: &Device, net: &NetContext, port: u32) -> bool {
    distance(device, net, port).is_some_and(|(_, (level, _))| level <= settings.direct_level)
}

/// With the level that allows it. `None` if the two cannot use GPUDirect at all.
fn distance(
    device: &Device,
    net: &NetContext,
    port: u32,
) -> Option<(Distance, (u8, &'static str))> {
    if device.is_host() || !net.is_direct(port) {
        return None;
    }
    let gpu = device.properties().pci_address.to_string();
    let nic = net.ports[port as usize].pci_address.to_string();
    let distance = Sysfs::at("/sys".as_ref()).distance(Anchor::Pci(&gpu), &nic);
    let is_coherent = device.context().bus().ok()?.flags & BUS_COHERENT != 0;
    Some((distance, level(distance, is_coherent)))
}

/// A device with a coherent link to its processor has all of that one's NICs close by.
fn level(distance: Distance, is_coherent: bool) -> (u8, &'static str) {
    match is_coherent && distance <= Distance::SameNumaNode {
        true => distance.min(Distance::AcrossSwitches).level(),
        false => distance.level(),
    }
}

#[cfg(test)]
mod tests {
    use super::Distance::*;
    use super::*;

    #[test]
    fn each_distance_needs_the_level_that_nccl_gives_it() {
        let needs = [
            (SameSwitch, ["PIX", "PIX"]),
            (AcrossSwitches, ["PXB", "PXB"]),
            (SameHostBridge, ["PHB", "PXB"]),
            (SameNumaNode, ["PHB", "PXB"]),
            (AcrossNumaNodes(20), ["SYS", "SYS"]),
            (Unknown, ["SYS", "SYS"]),
        ];
        for (distance, names) in needs {
            for (name, is_coherent) in names.into_iter().zip([false, true]) {
                let settings = Settings::load_with(&[("NCCL_NET_GDR_LEVEL", name)]).unwrap();
                assert_eq!(level(distance, is_coherent), (settings.direct_level, name));
            }
        }
    }
}
