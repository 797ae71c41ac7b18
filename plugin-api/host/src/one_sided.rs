//! Wraps the extension `one_sided`.

use anyccl_plugin_api::abi::OneSidedTable;

use crate::device::call;
use crate::{DeviceContext, LiveStream, Result};

impl DeviceContext {
    /// Whether its streams can serve a mailbox.
    pub fn serves_mailboxes(&self) -> bool {
        self.plugin.extension::<OneSidedTable>().is_some()
    }

    /// Enqueues a call that serves a mailbox.
    ///
    /// # Safety
    ///
    /// The mailbox, the health and the ranges of each command must stay valid for as long as the
    /// call can use them.
    pub unsafe fn serve(
        &self,
        stream: LiveStream,
        mailbox: u64,
        health: u64,
        ticket: u64,
    ) -> Result<()> {
        let table = self.plugin.extension::<OneSidedTable>();
        let table = table.ok_or_else(|| self.lacks("one_sided"))?;
        call!(self, table, serve(stream.raw(), mailbox, health, ticket))
    }
}
