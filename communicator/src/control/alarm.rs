//! How other threads wake the control thread, which sleeps on its sockets.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyccl_socket::explain;
use rustix::event::{EventfdFlags, eventfd};

use crate::Result;

/// Readable from when it is rung until it is silenced.
pub(crate) struct Alarm(OwnedFd);

impl Alarm {
    pub fn new() -> Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let event = event.map_err(|error| explain("cannot make an eventfd", error))?;
        Ok(Self(event))
    }

    pub fn ring(&self) {
        // It can only fail by being rung already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        // It can only fail by being silent already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
