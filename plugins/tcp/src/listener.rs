use std::sync::Arc;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::Greeting;
use anyccl_socket::Spawned;

use crate::accept_queue::AcceptQueue;
use crate::connection::Connection;

/// A listening port. It stays open for as long as an accepted connection may need to resume.
#[derive(Debug)]
pub struct Listener(pub(crate) Arc<Spawned<AcceptQueue>>);

impl Listener {
    pub(crate) fn accept(&self) -> Result<Option<(Connection, Greeting)>> {
        let next = self.0.task.lock().pop()?;
        Ok(next.map(|(receiver, greeting)| {
            (Connection::receiving(receiver, self.0.clone()), greeting)
        }))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.0.task.is_inherited() {
            self.0.task.lock().refuse_new();
        }
    }
}
