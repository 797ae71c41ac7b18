//! Allocates rings in device memory, and registers them with their connections.

use std::sync::atomic::{Ordering, fence};

use anyccl_host::{Connection, Error, ErrorKind, Region, Result};
use anyccl_planner::Rank;
use anyccl_plugin_api::abi::{BUS_FLUSHES_BY_WRITE, FENCE_BYTES, MemoryKind};
use anyccl_scheduler::{Block, Direction};

use super::Offer;
use crate::Device;
use crate::link::Port;
use crate::link::slabs::Slabs;

/// Places the rings of one of this rank's ports.
#[derive(Default)]
pub(in crate::link) struct Placer {
    /// The way of the last ring.
    last: Option<&'static str>,
    /// Refused memory stays allocated until the device is quiet, so it does not ask again, unless
    /// the refusal was of one connection alone.
    is_refused: bool,
    slabs: Slabs,
}

/// Device memory that a connection has registered. The fields are dropped in order, and after the
/// connection.
pub(in crate::link) struct DeviceRing {
    pub region: Region,
    pub block: Block,
    /// As [`Wire::device_fence`](anyccl_proxy::Wire::device_fence).
    pub fence: Box<dyn Fn() + Send>,
    /// Why it is not registered by dma-buf.
    refusal: Option<Error>,
}

impl Placer {
    /// Returns `None` if the ring must lie in host memory.
    pub fn place(
        &mut self,
        rank: Rank,
        device: &Device,
        port: &Port,
        connection: &mut Connection,
        direction: Direction,
        bytes: u64,
    ) -> Option<DeviceRing> {
        if self.is_refused {
            return None;
        }
        let ring = self.ring(device, connection, direction, bytes);
        let (way, why) = match ring.as_ref().map(|ring| &ring.refusal) {
            Ok(None) => ("uses GPUDirect by dma-buf", String::new()),
            Ok(Some(error)) => (
                "uses GPUDirect by peer memory",
                format!("; no dma-buf: {error}"),
            ),
            Err(error) => {
                self.is_refused = error.kind() != ErrorKind::InvalidArgument;
                ("stages through pinned host memory", format!("; {error}"))
            }
        };
        if self.last.replace(way) != Some(way) {
            tracing::info!(target: "INIT", "{rank} ({device}) on {} {way}{why}", port.name());
        }
        ring.ok()
    }

    pub(super) fn ring(
        &mut self,
        device: &Device,
        connection: &mut Connection,
        direction: Direction,
        bytes: u64,
    ) -> Result<DeviceRing> {
        let bus = device.context().bus()?;
        let block = self.alloc(device, bytes)?;
        let offer = |block: &Block| {
            Offer::new(
                device.core(),
                block.allocation.device,
                block.allocation.bytes,
            )
        };
        // SAFETY: the range is the block, which every owner of the two drops after the region.
        let register = |range: &_| unsafe { connection.register_device(range) };
        let (region, refusal) = offer(&block).either_way(register)?;
        let mut lent = None;
        if direction == Direction::Consume
            && bus.flags & BUS_FLUSHES_BY_WRITE != 0
            && connection.takes_fence()
        {
            let block = lent.insert(self.alloc(device, FENCE_BYTES)?);
            // SAFETY: the ring's `fence` keeps the block, and outlives the connection.
            offer(block).either_way(|range| unsafe { connection.lend(range) })?;
        }
        let kept = (lent, device.context().clone());
        let fence = Box::new(move || {
            let _ = &kept;
            if bus.flush_register != 0 {
                // SAFETY: the register lives as long as the context.
                unsafe { (bus.flush_register as *mut u32).write_volatile(1) };
                fence(Ordering::SeqCst);
                // That fence orders only what other cores see, and this store goes to a device.
                #[cfg(target_arch = "aarch64")]
                // SAFETY: a barrier changes nothing.
                unsafe {
                    std::arch::asm!("dsb st", options(nostack, preserves_flags));
                }
            }
        });
        Ok(DeviceRing {
            region,
            block,
            fence,
            refusal,
        })
    }

    /// On some GPUs a running kernel sees another device's writes only in memory that was made to
    /// be shared.
    fn alloc(&mut self, device: &Device, bytes: u64) -> Result<Block> {
        let arena = device.arena();
        let block = match device.context().has_ipc() {
            true => self.slabs.share(arena, bytes).map(|(block, _)| block),
            false => arena.alloc(MemoryKind::Device, bytes),
        };
        block.map_err(|error| error.within("no ring"))
    }
}
