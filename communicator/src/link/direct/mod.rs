//! GPUDirect: puts the ring of a pumped link in device memory, where the NIC can reach it.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use anyccl_host::{Connection, Listener, NetContext, Region, Result};
use anyccl_loader::locality::{Anchor, Distance, Sysfs};
use anyccl_planner::Rank;
use anyccl_plugin_api::abi::{Credentials, DeviceRange, MemoryKind};
use anyccl_scheduler::{Block, Device};
use anyccl_settings::Settings;

use super::slabs::Slabs;

/// This rank's way into one transport.
pub(crate) struct Port {
    pub net: Arc<NetContext>,
    pub index: u32,
    pub credentials: Credentials,
    pub listener: Listener,
}

/// Places the rings of one of this rank's ports.
#[derive(Default)]
pub(super) struct Placer {
    /// The way of the last ring. Refused memory stays allocated until the device is quiet, so
    /// after one refusal it does not ask again.
    last: Option<Way>,
    slabs: Slabs,
}

/// Device memory that a connection has registered. The region is dropped first.
pub(super) type DeviceRing = (Region, Block);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    DmaBuf,
    PeerMemory,
    Staged,
}

/// For each port, whether this rank will try to keep its rings in device memory.
pub(crate) fn direct_ports(
    settings: &Settings,
    rank: Rank,
    device: &crate::Device,
    ports: &[Port],
) -> Vec<bool> {
    let is_direct = |port: &Port| {
        if device.is_host() || !port.net.is_direct(port.index) {
            return false;
        }
        let gpu = device.properties().pci_address.to_string();
        let nic = port.net.ports[port.index as usize].pci_address.to_string();
        let distance = Sysfs::at("/sys".as_ref()).distance(Anchor::Pci(&gpu), &nic);
        let (level, name) = level(distance);
        if level > settings.direct_level {
            let why = format!("GPUDirect needs NCCL_NET_GDR_LEVEL={name} here ({distance})");
            log(rank, device.core(), port, Way::Staged, &[why]);
        }
        level <= settings.direct_level
    };
    ports.iter().map(is_direct).collect()
}

impl Placer {
    /// Returns `None` if the ring must lie in host memory.
    pub fn place(
        &mut self,
        rank: Rank,
        device: &Device,
        port: &Port,
        connection: &mut Connection,
        bytes: u64,
    ) -> Option<DeviceRing> {
        if self.last == Some(Way::Staged) {
            return None;
        }
        let mut refusals = Vec::new();
        let block = self.alloc(device, bytes);
        let block = block.inspect_err(|error| refusals.push(format!("no ring: {error}")));
        let placed = (block.ok()).and_then(|b| register(device, connection, b, &mut refusals));
        let way = placed.as_ref().map_or(Way::Staged, |&(_, way)| way);
        if self.last.replace(way) != Some(way) {
            log(rank, device, port, way, &refusals);
        }
        placed.map(|(ring, _)| ring)
    }

    /// On some GPUs a running kernel sees another device's writes only in memory that was made to
    /// be shared.
    fn alloc(&mut self, device: &Device, bytes: u64) -> Result<Block> {
        let arena = &device.arena;
        match device.context.has_ipc() {
            true => self.slabs.share(arena, bytes).map(|(block, _)| block),
            false => arena.alloc(MemoryKind::Device, bytes),
        }
    }
}

fn register(
    device: &Device,
    connection: &mut Connection,
    block: Block,
    refusals: &mut Vec<String>,
) -> Option<(DeviceRing, Way)> {
    let address = block.allocation.device;
    let bytes = block.allocation.bytes;
    let mut register = |dma_buf, offset| {
        let range = DeviceRange {
            address,
            bytes,
            offset,
            dma_buf,
        };
        // SAFETY: the range is the block, which every owner of the two drops after the region.
        unsafe { connection.register_device(&range) }
    };
    let exported = device.context.export(address, bytes);
    let (region, way) = match exported.and_then(|(file, at)| register(file.as_raw_fd(), at)) {
        Ok(region) => (region, Way::DmaBuf),
        Err(error) => {
            refusals.push(format!("no dma-buf: {error}"));
            let refuse = |error: &_| refusals.push(format!("no peer memory: {error}"));
            (register(-1, 0).inspect_err(refuse).ok()?, Way::PeerMemory)
        }
    };
    Some(((region, block), way))
}

/// The least of NCCL's levels that allows a distance, and its name.
fn level(distance: Distance) -> (u8, &'static str) {
    match distance {
        Distance::SameSwitch => (1, "PIX"),
        Distance::AcrossSwitches => (2, "PXB"),
        Distance::SameHostBridge | Distance::SameNumaNode => (3, "PHB"),
        Distance::AcrossNumaNodes(_) | Distance::Unknown => (4, "SYS"),
    }
}

fn log(rank: Rank, device: &Device, port: &Port, way: Way, reasons: &[String]) {
    let way = match way {
        Way::DmaBuf => "uses GPUDirect by dma-buf",
        Way::PeerMemory => "uses GPUDirect by peer memory",
        Way::Staged => "stages through pinned host memory",
    };
    let transport = &port.net.plugin.name;
    let name = port.net.ports[port.index as usize].name;
    let reasons: String = reasons.iter().flat_map(|reason| ["; ", reason]).collect();
    tracing::info!(target: "INIT", "{rank} ({device}) on {transport} port {name} {way}{reasons}");
}

#[cfg(test)]
mod tests {
    use super::Distance::*;
    use super::*;

    #[test]
    fn each_distance_needs_the_level_that_nccl_gives_it() {
        let needs = [
            (SameSwitch, "PIX"),
            (AcrossSwitches, "PXB"),
            (SameHostBridge, "PHB"),
            (SameNumaNode, "PHB"),
            (AcrossNumaNodes(20), "SYS"),
            (Unknown, "SYS"),
        ];
        for (distance, name) in needs {
            let settings = Settings::load_with(&[("NCCL_NET_GDR_LEVEL", name)]).unwrap();
            assert_eq!(level(distance), (settings.direct_level, name));
        }
    }
}
