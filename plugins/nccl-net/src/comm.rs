//! One end of an NCCL plugin's connection, and the memory that is registered with it.
//!
//! anyccl may free a region after its connection, and NCCL only before. So the connection owns the
//! registrations, and a [`Region`] only names one.

use std::sync::{Arc, Weak};

use anyccl_plugin_api::Result;
use parking_lot::Mutex;

use crate::library::Library;
use crate::port::Port;
use crate::tables::Pointer;

/// Dropping it closes the plugin's connection.
pub struct Comm {
    pub raw: Pointer,
    pub port: Port,
    pub sends: bool,
    regions: Arc<Mutex<Vec<usize>>>,
}

/// Registered memory.
pub struct Region {
    pub(crate) raw: Pointer,
    comm: Pointer,
    port: Port,
    regions: Weak<Mutex<Vec<usize>>>,
}

// SAFETY: the plugin's pointers are only used under the NIC's lock.
unsafe impl Send for Comm {}
// SAFETY: the region's pointer reaches the plugin only under the NIC's lock.
unsafe impl Send for Region {}
// SAFETY: a shared region gives out only its pointer's value, and nothing in it changes.
unsafe impl Sync for Region {}

impl Comm {
    /// # Safety
    ///
    /// `raw` must be a new connection of that port and direction.
    pub unsafe fn new(raw: Pointer, port: Port, sends: bool) -> Self {
        Self {
            raw,
            port,
            sends,
            regions: Arc::default(),
        }
    }

    /// Takes over the registration that `register` makes, which is called with the NIC's lock.
    pub fn adopt(
        &self,
        register: impl FnOnce(&Library, Pointer) -> Result<Pointer>,
    ) -> Result<Region> {
        let _lock = self.port.nic.lock.lock();
        let raw = register(self.port.library, self.raw)?;
        self.regions.lock().push(raw as usize);
        Ok(Region {
            raw,
            comm: self.raw,
            port: self.port,
            regions: Arc::downgrade(&self.regions),
        })
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        let library = self.port.library;
        let _lock = self.port.nic.lock.lock();
        // SAFETY: all are live, and never used again. The plugin has logged any failure.
        unsafe {
            for region in self.regions.lock().drain(..) {
                let _ = library.deregister(self.raw, region as Pointer);
            }
            let _ = library.close(self.raw, self.sends);
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let Some(regions) = self.regions.upgrade() else {
            return;
        };
        let _lock = self.port.nic.lock.lock();
        let mut regions = regions.lock();
        // A plugin with a cache gives the same pointer more than once, and counts.
        if let Some(place) = regions.iter().position(|&raw| raw == self.raw as usize) {
            regions.swap_remove(place);
            // SAFETY: a connection empties the list before it closes, so both are live.
            let _ = unsafe { self.port.library.deregister(self.comm, self.raw) };
        }
    }
}
