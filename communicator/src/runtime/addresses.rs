//! Keeps a GPU's memory from a rank on the host, which would crash on it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_host::Plugin;

use crate::{Error, Result, Runtime};

/// No page holds both kinds of memory.
const PAGE_BYTES: u64 = 4096;
const REMEMBERED_PAGES: usize = 4096;

/// Checks the bare addresses that a front end is given for a rank on a host device.
pub struct HostAddresses {
    plugins: Vec<Plugin>,
    /// Pages that have passed, by a hash of their numbers. They order nothing.
    passed: Box<[AtomicU64; REMEMBERED_PAGES]>,
}

impl HostAddresses {
    /// Loads the runtime's plugins, but no GPU runtime.
    pub fn new(runtime: &Runtime) -> Self {
        let plugins = runtime.0.catalogue.loaded();
        Self {
            plugins: plugins.filter(|p| p.device().is_some()).collect(),
            passed: Box::new([const { AtomicU64::new(0) }; _]),
        }
    }

    /// Fails if `address` is in a device's own memory. The plugins are asked once for a page.
    #[inline]
    pub fn check(&self, name: &str, address: u64) -> Result<()> {
        let page = address / PAGE_BYTES;
        // Large buffers often start a multiple of the table's reach apart.
        let hash = page.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - REMEMBERED_PAGES.ilog2());
        let entry = &self.passed[hash as usize];
        if entry.load(Relaxed) != page {
            self.ask(name, address)?;
            entry.store(page, Relaxed);
        }
        Ok(())
    }

    #[cold]
    fn ask(&self, name: &str, address: u64) -> Result<()> {
        let Some(owner) = self.plugins.iter().find(|p| p.is_device_memory(address)) else {
            return Ok(());
        };
        Err(Error::argument(format_args!(
            "{name} {address:#x} is in the memory of a {0} device, but this rank is on the CPU; \
             use the GPU before making the communicator, or set ANYCCL_DEVICE={0}",
            owner.name
        )))
    }
}
