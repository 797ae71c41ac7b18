//! Wraps the extension `registration`.

use anyccl_plugin_api::abi::{IpcHandle, MemoryProperties, RegistrationTable};

use crate::device::call;
use crate::{DeviceContext, Result};

impl DeviceContext {
    /// Whether its fused executor takes lent chunks.
    pub fn takes_loans(&self) -> bool {
        self.registration().is_ok()
    }

    /// Describes a range of the application's memory, which must not be empty.
    pub fn identify(&self, address: u64, bytes: u64) -> Result<MemoryProperties> {
        let table = self.registration()?;
        call!(self, table, identify(address, bytes) -> value)
    }

    /// Names the allocation that holds an identified address, and gives the offset of that.
    pub fn export_memory(&self, address: u64) -> Result<(IpcHandle, u64)> {
        let table = self.registration()?;
        let mut handle = IpcHandle { bytes: [0; _] };
        let offset = call!(self, table, export_memory(address, &mut handle) -> value)?;
        Ok((handle, offset))
    }

    fn registration(&self) -> Result<&'static RegistrationTable> {
        (self.plugin.extension()).ok_or_else(|| self.lacks("registration"))
    }
}
