use std::ptr::NonNull;
use std::time::Duration;

use anyccl_plugin_api::{Error, Result};
use anyccl_socket::{Instant, Private};

use crate::descriptor;
use crate::hello::Dial;
use crate::segment::{self, Segment};

/// How long the kernel may refuse to pass on the memory's descriptor.
const PATIENCE: Duration = Duration::from_secs(20);

/// Either end of a connection: a socket until it is mapped, and only memory afterwards.
#[derive(Debug)]
pub struct Connection(State);

#[derive(Debug)]
enum State {
    /// With the time of its first try to pass the memory.
    Connecting(Private, Box<Dial>, Option<Instant>),
    Accepted(Private),
    Mapped(Segment),
    Failed(Error),
}

impl Connection {
    pub(crate) fn dialling(socket: Private, dial: Dial) -> Self {
        Self(State::Connecting(socket, Box::new(dial), None))
    }

    pub(crate) fn accepted(socket: Private) -> Self {
        Self(State::Accepted(socket))
    }

    pub(crate) fn established(&mut self) -> Result<bool> {
        match &mut self.0 {
            State::Connecting(socket, dial, _) => {
                dial.advance(socket).inspect_err(|error| self.fail(error))
            }
            State::Accepted(_) | State::Mapped(_) => Ok(true),
            State::Failed(error) => Err(error.clone()),
        }
    }

    pub(crate) fn map(&mut self, bytes: usize) -> Result<Option<NonNull<u8>>> {
        if bytes == 0 {
            return Err(Error::invalid("a mapping cannot be empty"));
        }
        if self.established()? {
            self.exchange(bytes).inspect_err(|error| self.fail(error))?;
        }
        match &self.0 {
            State::Mapped(segment) if segment.bytes() == bytes => Ok(Some(segment.start())),
            State::Mapped(segment) => Err(Error::invalid(format!(
                "cannot map {bytes} bytes: the connection's one mapping has {}",
                segment.bytes()
            ))),
            _ => Ok(None),
        }
    }

    fn exchange(&mut self, bytes: usize) -> Result<()> {
        match &mut self.0 {
            State::Connecting(socket, _, since) => {
                let can_wait = since.get_or_insert_with(Instant::now).elapsed() < PATIENCE;
                let file = segment::create(bytes)?;
                let segment = Segment::map(&file, bytes)?;
                if descriptor::send(socket, &file, can_wait)? {
                    self.0 = State::Mapped(segment);
                }
            }
            State::Accepted(socket) => {
                if let Some(file) = descriptor::receive(socket)? {
                    self.0 = State::Mapped(Segment::map(&file, bytes)?);
                }
            }
            State::Mapped(_) | State::Failed(_) => {}
        }
        Ok(())
    }

    /// Closes the socket, so that the other end does not wait for memory that will never come.
    fn fail(&mut self, error: &Error) {
        self.0 = State::Failed(error.clone());
    }
}
