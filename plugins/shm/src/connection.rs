use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use anyccl_plugin_api::{Error, Host, Result};
use anyccl_socket::{Instant, Stream};
use parking_lot::Mutex;
use rustix::net::RecvFlags;

use crate::descriptor;
use crate::hello::Dial;
use crate::segment::{self, Segment};

/// How long the kernel may refuse to pass on the memory's descriptor before a warning says so.
const WARN_AFTER: Duration = Duration::from_secs(20);

const NO_ROOM: &str = "a new link goes on waiting, because this user's processes have as many \
    descriptors on their way as `ulimit -n` allows; continue any that are stopped, or raise it";

/// Either end of a connection: a socket until it is mapped, and only memory afterwards.
#[derive(Debug)]
pub struct Connection(State);

#[derive(Debug)]
enum State {
    /// With the time at which to warn that it is still waiting, or `None` once it has warned.
    Connecting(Stream, Box<Dial>, Option<Instant>),
    Accepted(Arc<Mutex<Incoming>>),
    Mapped(Segment),
    Failed(Error),
}

impl Connection {
    pub(crate) fn dialing(socket: Stream, dial: Dial) -> Self {
        let warn_at = Instant::now() + WARN_AFTER;
        Self(State::Connecting(socket, Box::new(dial), Some(warn_at)))
    }

    pub(crate) fn accepted(incoming: Arc<Mutex<Incoming>>) -> Self {
        Self(State::Accepted(incoming))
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

    pub(crate) fn map(&mut self, bytes: usize, host: &Host) -> Result<Option<NonNull<u8>>> {
        if bytes == 0 {
            return Err(Error::invalid("a mapping cannot be empty"));
        }
        if self.established()? {
            self.exchange(bytes, host)
                .inspect_err(|error| self.fail(error))?;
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

    fn exchange(&mut self, bytes: usize, host: &Host) -> Result<()> {
        let segment = match &mut self.0 {
            State::Connecting(socket, _, warn_at) => {
                let file = segment::create(bytes)?;
                let segment = Segment::map(&file)?;
                if !descriptor::send(socket, &file)? {
                    if warn_at.take_if(|at| *at < Instant::now()).is_some() {
                        host.warn(NO_ROOM);
                    }
                    return Ok(());
                }
                segment
            }
            State::Accepted(incoming) => {
                let mut incoming = incoming.lock();
                match std::mem::replace(&mut *incoming, Incoming::Taken) {
                    Incoming::Memory(segment) => segment,
                    Incoming::Socket(socket) => {
                        match descriptor::receive(&socket, RecvFlags::empty())? {
                            Some(file) => Segment::map(&file)?,
                            None => {
                                *incoming = Incoming::Socket(socket);
                                return Ok(());
                            }
                        }
                    }
                    Incoming::Taken => unreachable!("the connection is then mapped, or has failed"),
                }
            }
            State::Mapped(_) | State::Failed(_) => return Ok(()),
        };
        if segment.bytes() != bytes {
            return Err(Error::invalid(format!(
                "the peer shared {} bytes of memory where {bytes} were expected; check that both \
                 ranks have the same version and settings",
                segment.bytes()
            )));
        }
        self.0 = State::Mapped(segment);
        Ok(())
    }

    /// Closes the socket, so that the other end does not wait for memory that will never come.
    fn fail(&mut self, error: &Error) {
        self.0 = State::Failed(error.clone());
    }
}

/// An accepted connection, until its owner maps it.
#[derive(Debug)]
pub(crate) enum Incoming {
    Socket(Stream),
    Memory(Segment),
    Taken,
}

impl Incoming {
    /// Maps the memory if it has come. Returns whether it is yet to come.
    pub(crate) fn waits(&mut self) -> bool {
        let Self::Socket(socket) = self else {
            return false;
        };
        let file = descriptor::receive(socket, RecvFlags::PEEK).ok().flatten();
        let Some(segment) = file.and_then(|file| Segment::map(&file).ok()) else {
            return true;
        };
        // Closing the socket drops the descriptor that was on its way.
        *self = Self::Memory(segment);
        false
    }
}
