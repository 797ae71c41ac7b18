//! The public side of windows.

use std::sync::{Arc, Weak};

use super::service::Service;
use super::{Communicator, Registration};
use crate::Result;
use crate::one_sided::WindowId;

/// Memory that other ranks can put data into, until this is dropped.
///
/// Dropping it waits for nothing. Waits that have been enqueued still write there.
#[must_use = "dropping it deregisters the window"]
pub struct Window {
    service: Weak<Service>,
    id: WindowId,
    _registration: Registration,
}

impl Communicator {
    /// Fails, with the reason, unless every rank's device can take part in one-sided calls.
    pub fn check_one_sided(&self) -> Result<()> {
        self.0.one_sided_support.clone()
    }

    /// Makes memory of this rank's device a window, and [registers](Self::register_raw) it. All ranks
    /// must make their windows in the same order, of any sizes. It waits for none of them.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until the result is dropped and the waits before that have ended.
    /// During a wait, nothing else may use a part of it that another rank may have put data into.
    pub unsafe fn window(&self, address: u64, bytes: u64) -> Result<Window> {
        self.check_one_sided()?;
        // SAFETY: the memory outlasts the result, which holds the registration.
        let registration = unsafe { self.register_raw(address, bytes) }?;
        let service = &self.0.one_sided;
        // SAFETY: dropping the result deregisters it.
        let id = unsafe { service.engine.lock().register(address..address + bytes) };
        service.wake();
        Ok(Window {
            service: Arc::downgrade(service),
            id,
            _registration: registration,
        })
    }
}

impl Window {
    /// Its name in a [`Put`](crate::Put).
    pub fn id(&self) -> WindowId {
        self.id
    }

    pub(crate) fn belongs_to(&self, comm: &Communicator) -> bool {
        self.service.as_ptr() == Arc::as_ptr(&comm.0.one_sided)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let service = self.service.upgrade();
        if let Some(service) = service.filter(|each| each.condition.state.check_process().is_ok()) {
            service.engine.lock().deregister(self.id);
        }
    }
}
