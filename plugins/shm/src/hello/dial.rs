use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::Greeting;
use anyccl_socket::{explain, send, would_block};
use socket2::{SockAddr, Socket};

use super::Protocol;

/// The progress of the connecting end, up to the last byte of its hello.
#[derive(Debug)]
pub(crate) struct Dial {
    protocol: Protocol,
    address: SockAddr,
    peer: String,
    /// `None` once it has been sent.
    hello: Option<Vec<u8>>,
}

impl Dial {
    /// Prepares to connect to `address`, which errors call `peer`.
    pub(crate) fn new(
        protocol: Protocol,
        address: SockAddr,
        peer: String,
        greeting: &Greeting,
    ) -> Result<Self> {
        Ok(Self {
            hello: Some(protocol.write(greeting)?),
            protocol,
            address,
            peer,
        })
    }

    /// Goes as far as it can without blocking, and returns whether the hello has been sent.
    pub(crate) fn advance(&mut self, socket: &Socket) -> Result<bool> {
        let failed = |error| explain(format_args!("cannot connect to {}", self.peer), error);
        if let Some(hello) = &self.hello {
            match socket.connect(&self.address) {
                // The listener's backlog is full.
                Err(error) if would_block(&error) => return Ok(false),
                outcome => outcome.map_err(failed)?,
            }
            (self.protocol.admit)(socket)?;
            send(socket, hello).map_err(failed)?;
            self.hello = None;
        }
        Ok(true)
    }
}
