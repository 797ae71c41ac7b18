//! The two ways in which a NIC can be given device memory.

use std::os::fd::{AsRawFd, OwnedFd};

use anyccl_host::{Error, Result};
use anyccl_plugin_api::abi::DeviceRange;
use anyccl_scheduler::Device;

/// A range of device memory, with its dma-buf if it has one.
pub(crate) struct Offer {
    address: u64,
    bytes: u64,
    exported: Result<(OwnedFd, u64)>,
}

impl Offer {
    /// Only this calls the device.
    pub fn new(device: &Device, address: u64, bytes: u64) -> Self {
        Self {
            address,
            bytes,
            exported: device.context.export(address, bytes),
        }
    }

    /// Offers the dma-buf, and else the address. It also gives the first refusal.
    pub fn either_way<T>(
        self,
        mut take: impl FnMut(&DeviceRange) -> Result<T>,
    ) -> Result<(T, Option<Error>)> {
        let mut take = |dma_buf, offset| {
            take(&DeviceRange {
                address: self.address,
                bytes: self.bytes,
                offset,
                dma_buf,
            })
        };
        let refusal = match (self.exported).and_then(|(file, at)| take(file.as_raw_fd(), at)) {
            Ok(taken) => return Ok((taken, None)),
            Err(refusal) => refusal,
        };
        match take(-1, 0) {
            Ok(taken) => Ok((taken, Some(refusal))),
            Err(error) => Err(error.within(format_args!("no dma-buf: {refusal}; no peer memory"))),
        }
    }
}
