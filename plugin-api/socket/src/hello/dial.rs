use std::io;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::Greeting;
use socket2::{SockAddr, Socket};

use super::Protocol;
use crate::{explain, would_block};

/// The progress of the connecting end, up to the last byte of its hello.
#[derive(Debug)]
pub struct Dial {
    protocol: Protocol,
    address: SockAddr,
    peer: String,
    connected: bool,
    unsent: Vec<u8>,
}

impl Dial {
    /// Prepares to connect to `address`, which errors call `peer`.
    pub fn new(protocol: Protocol, address: SockAddr, peer: String, greeting: &Greeting) -> Self {
        Self {
            protocol,
            address,
            peer,
            connected: false,
            unsent: [&protocol.mark[..], &greeting.bytes].concat(),
        }
    }

    /// Goes as far as it can without blocking, and says whether the hello has been sent.
    pub fn advance(&mut self, socket: &Socket) -> Result<bool> {
        let failed = |error| explain(format_args!("cannot connect to {}", self.peer), error);
        if !self.connected {
            if !connect(socket, &self.address).map_err(failed)? {
                return Ok(false);
            }
            (self.protocol.admit)(socket)?;
            self.connected = true;
        }
        while !self.unsent.is_empty() {
            match socket.send_with_flags(&self.unsent, libc::MSG_NOSIGNAL) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(error) if would_block(&error) => return Ok(false),
                Err(error) => return Err(failed(error)),
            }
        }
        Ok(true)
    }
}

/// Asking again both reports how a TCP handshake went and retries a Unix socket's full backlog.
fn connect(socket: &Socket, address: &SockAddr) -> io::Result<bool> {
    let Err(error) = socket.connect(address) else {
        return Ok(true);
    };
    match error.raw_os_error() {
        Some(libc::EISCONN) => Ok(true),
        Some(libc::EINPROGRESS | libc::EALREADY) => Ok(false),
        _ if would_block(&error) => Ok(false),
        _ => Err(error),
    }
}
