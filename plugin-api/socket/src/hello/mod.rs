//! A connection that opens with a hello, which is the plugin's mark and then the core's greeting.
//! The accepting end never writes, so the connecting end need not wait for it. A copy of a hello
//! is as good as the original, so this suits only sockets that nobody can listen in on.

mod dial;
mod listener;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::GREETING_BYTES;
use socket2::{Domain, Socket, Type};

use crate::explain;
pub use dial::Dial;
pub use listener::{Arrival, Listener};

/// What both ends of a plugin's connections agree on.
#[derive(Clone, Copy, Debug)]
pub struct Protocol {
    /// Tells this plugin and its wire version from a stray client.
    pub mark: [u8; MARK_BYTES],
    /// Checks the other end of a connected socket, before any greeting passes.
    pub admit: fn(&Socket) -> Result<()>,
}

const MARK_BYTES: usize = 8;
const HELLO_BYTES: usize = MARK_BYTES + GREETING_BYTES;

/// Opens a stream socket that never blocks and that `exec` closes.
pub fn open(domain: Domain) -> Result<Socket> {
    Socket::new(domain, Type::STREAM.nonblocking(), None)
        .map_err(|error| explain("cannot open a socket", error))
}
