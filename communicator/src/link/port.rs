//! This rank's way into one transport.

use std::sync::Arc;

use anyccl_host::{Connection, Listener, NetContext, Result};
use anyccl_plugin_api::abi::{Address, Credentials, Greeting};

pub(crate) struct Port {
    pub net: Arc<NetContext>,
    pub index: u32,
    pub credentials: Credentials,
    pub listener: Listener,
}

impl Port {
    /// Starts a connection that is no link, but only shows that the way works.
    pub fn probe(&self, address: &Address) -> Result<Connection> {
        (self.net).connect(
            self.index,
            &self.credentials,
            address,
            &Greeting { bytes: [0; _] },
        )
    }

    /// Such as `roce port mlx5_0:1`.
    pub fn name(&self) -> String {
        let port = &self.net.ports[self.index as usize];
        format!("{} port {}", self.net.plugin.name, port.name)
    }
}
