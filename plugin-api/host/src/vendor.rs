//! Wraps the table through which a device plugin drives its vendor's library.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use anyccl_plugin_api::abi::{Text, VendorCall, VendorId, VendorSuspensionTable, VendorTable};

use crate::device::{DeviceContext, call};
use crate::{Error, ErrorKind, Result};

/// One rank of a communicator of a vendor's library.
pub struct VendorCommunicator {
    /// What a `VendorCall` names it by.
    pub handle: *mut c_void,
    table: &'static VendorTable,
    context: Arc<DeviceContext>,
}

// SAFETY: the ABI lets any thread call any function of a device, several at once.
unsafe impl Send for VendorCommunicator {}
// SAFETY: the ABI lets threads share a communicator, so that one can abort it while another waits.
unsafe impl Sync for VendorCommunicator {}

impl DeviceContext {
    /// The name by which its vendor's library knows it. `None` if the plugin drives no library.
    pub fn vendor_alias(&self) -> Option<String> {
        let table = self.vendor().ok()?;
        let alias: Text = call!(self, table, alias() -> value).ok()?;
        Some(alias.to_string())
    }

    /// Gives the library's name and version.
    pub fn load_vendor(&self) -> Result<String> {
        let table = self.vendor()?;
        let name: Text = call!(self, table, load() -> value)?;
        Ok(name.to_string())
    }

    /// Changes the calling thread's current device.
    pub fn vendor_id(&self) -> Result<VendorId> {
        let table = self.vendor()?;
        let mut id = VendorId { bytes: [0; _] };
        self.make_current()?;
        call!(self, table, unique_id(&mut id)).map(|()| id)
    }

    /// Changes the calling thread's current device.
    pub fn join_vendor(
        self: Arc<Self>,
        id: &VendorId,
        rank: u32,
        size: u32,
        cancel: &AtomicU32,
    ) -> Result<VendorCommunicator> {
        let table = self.vendor()?;
        let cancel = cancel.as_ptr();
        self.make_current()?;
        Ok(VendorCommunicator {
            handle: call!(self, table, join(id, rank, size, cancel) -> value)?,
            table,
            context: self,
        })
    }

    /// Enqueues calls as one group.
    ///
    /// # Safety
    ///
    /// The calls' communicators must be live ones of this plugin, their streams must be live, and
    /// their addresses must stay valid until they have run.
    pub unsafe fn submit_to_vendor(&self, calls: &[VendorCall]) -> Result<()> {
        if calls.is_empty() {
            return Ok(());
        }
        // SAFETY: the slice has that many calls, whose handles and addresses are valid by this
        // function's contract.
        let status = unsafe { (self.vendor()?.submit)(calls.as_ptr(), calls.len()) };
        self.plugin.check(status)
    }

    fn vendor(&self) -> Result<&'static VendorTable> {
        self.optional(self.table.vendor, "a vendor's library")
    }
}

impl VendorCommunicator {
    /// Fails if the library has found a failure.
    pub fn check(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        let status = unsafe { (self.table.check)(self.handle) };
        self.context.plugin.check(status)
    }

    /// Has the library give its memory back, together with the other ranks. It changes the calling
    /// thread's current device. After an error of the kind `Unsupported`, nothing has changed.
    pub fn suspend(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        let status = unsafe { (self.suspension()?.suspend)(self.handle) };
        self.context.plugin.check(status)
    }

    /// Undoes a [`suspend`](Self::suspend) that has succeeded.
    pub fn resume(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        let status = unsafe { (self.suspension()?.resume)(self.handle) };
        self.context.plugin.check(status)
    }

    fn suspension(&self) -> Result<&'static VendorSuspensionTable> {
        self.context.make_current()?;
        let lacks = || Error::new(ErrorKind::Unsupported, "its plugin cannot suspend it");
        self.context.plugin.extension().ok_or_else(lacks)
    }

    /// Ends its work, from any thread.
    pub fn abort(&self) {
        // SAFETY: the handle lives as long as `self`.
        let status = unsafe { (self.table.abort)(self.handle) };
        if let Err(error) = self.context.plugin.check(status) {
            tracing::warn!("cannot abort the vendor's library: {error}");
        }
    }
}

impl Drop for VendorCommunicator {
    fn drop(&mut self) {
        // SAFETY: its owner has waited for its work, or has aborted it.
        unsafe { (self.table.leave)(self.handle) }
    }
}
