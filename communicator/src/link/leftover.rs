//! A producer's connection that outlives an abort, until the chunks of finished calls are out.

use std::sync::Arc;

use anyccl_plugin_api::abi::Completion;

use super::End;
use super::flow::Flow;

pub(crate) struct Leftover {
    /// Dropped before `end`, whose memory the plugin uses.
    pub(super) flow: Flow,
    pub(super) end: Arc<End>,
    /// Whether the end's chunks are good, and stay so. Otherwise only completed sends are awaited.
    pub(super) may_send: bool,
}

impl Leftover {
    /// Moves what can be moved now. Returns whether there is a reason to call it again.
    pub fn advance(&mut self) -> bool {
        if self.may_send && self.end.has_unsent() {
            return self.flow.send(&self.end, &|| false).is_ok();
        }
        let connection = &mut self.flow.connection;
        connection.is_drained() == Ok(false)
            && connection.test(&mut [Completion::default()]).is_ok()
    }
}
