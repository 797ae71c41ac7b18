//! One end of a one-way connection. On the wire a message is its tag, its length and its bytes.

use std::collections::VecDeque;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;

use anyccl_plugin_api::abi::{Completion, GREETING_BYTES, Greeting, LINK_SLOTS, Wakeup};
use anyccl_plugin_api::{Error, Result};
use socket2::{SockAddr, Socket};

use crate::attempt;

const HEADER_BYTES: usize = 16;
const MOST_PENDING: usize = 2 * LINK_SLOTS;

/// Dropping it is `disconnect`. No thread of its own could touch a buffer after that.
pub struct Connection {
    socket: Socket,
    sends: bool,
    /// Until it has connected.
    call: Option<(SockAddr, Greeting)>,
    pending: VecDeque<Operation>,
    /// A failure is final.
    failure: Option<Error>,
}

struct Operation {
    header: [[u8; 8]; 2],
    memory: NonNull<[u8]>,
    /// How many bytes of the header, and then of the message, have crossed the socket.
    moved: usize,
}

// SAFETY: the memory is lent to the connection, whichever thread has that.
unsafe impl Send for Operation {}

impl Connection {
    pub fn sending(socket: Socket, peer: SockAddr, greeting: Greeting) -> Self {
        Self {
            sends: true,
            call: Some((peer, greeting)),
            ..Self::receiving(socket)
        }
    }

    pub fn receiving(socket: Socket) -> Self {
        Self {
            socket,
            sends: false,
            call: None,
            pending: VecDeque::new(),
            failure: None,
        }
    }

    pub fn established(&mut self) -> Result<bool> {
        if let Some((peer, greeting)) = &self.call
            && attempt("cannot connect", self.socket.connect(peer))?.is_some()
        {
            // A new socket has room for this much.
            if send(&self.socket, &greeting.bytes)? != Some(GREETING_BYTES) {
                return Err(Error::failed("cannot send the greeting"));
            }
            self.call = None;
        }
        Ok(self.call.is_none())
    }

    /// Queues a send or a receive, unless too many are pending. `test` does the work.
    ///
    /// # Safety
    ///
    /// The memory must stay valid, and be left alone, until the operation completes.
    pub unsafe fn post(&mut self, memory: NonNull<[u8]>, tag: u64) -> Result<bool> {
        let has_room = self.pending.len() < MOST_PENDING;
        self.pending.extend(has_room.then(|| Operation {
            header: [tag, memory.len() as u64].map(u64::to_le_bytes),
            memory,
            moved: 0,
        }));
        Ok(has_room)
    }

    pub fn test(&mut self, completions: &mut [Completion]) -> Result<usize> {
        let mut count = 0;
        while count < completions.len()
            && self.failure.is_none()
            && let Some(oldest) = self.pending.front_mut()
        {
            match oldest.advance(&self.socket, self.sends) {
                Ok(Some(completion)) => {
                    self.pending.pop_front();
                    completions[count] = completion;
                    count += 1;
                }
                Ok(None) => break,
                Err(error) => self.failure = Some(error),
            }
        }
        match &self.failure {
            // What completed before a failure is reported first.
            Some(error) if count == 0 => Err(error.clone()),
            _ => Ok(count),
        }
    }

    pub fn wakeup(&self) -> Wakeup {
        Wakeup {
            descriptor: self.socket.as_raw_fd(),
            events: if self.sends {
                libc::POLLOUT
            } else {
                libc::POLLIN
            },
        }
    }
}

impl Operation {
    /// Moves as much as the socket takes or has.
    fn advance(&mut self, socket: &Socket, sends: bool) -> Result<Option<Completion>> {
        loop {
            let [tag, bytes] = self.header.map(u64::from_le_bytes);
            let rest = match self.moved.checked_sub(HEADER_BYTES) {
                None => NonNull::from(&mut self.header.as_flattened_mut()[self.moved..]),
                Some(_) if bytes > self.memory.len() as u64 => {
                    let room = self.memory.len();
                    let message = format!("a message of {bytes} bytes came for a buffer of {room}");
                    return Err(Error::invalid(message));
                }
                Some(done) if done as u64 == bytes => return Ok(Some(Completion { tag, bytes })),
                Some(done) => {
                    // SAFETY: `done` is less than `bytes`, which the memory has room for.
                    let start = unsafe { self.memory.cast::<u8>().add(done) };
                    NonNull::slice_from_raw_parts(start, bytes as usize - done)
                }
            };
            // SAFETY: it is our header, or memory that is lent until this operation completes.
            let moved = unsafe {
                match sends {
                    true => send(socket, rest.as_ref()),
                    false => attempt("cannot receive", (&*socket).read(&mut *rest.as_ptr())),
                }
            };
            match moved? {
                Some(0) => return Err(Error::peer_lost("the other end has closed")),
                Some(moved) => self.moved += moved,
                None => return Ok(None),
            }
        }
    }
}

/// Without the flag, a lost peer would kill the application with `SIGPIPE`.
fn send(socket: &Socket, bytes: &[u8]) -> Result<Option<usize>> {
    attempt(
        "cannot send",
        socket.send_with_flags(bytes, libc::MSG_NOSIGNAL),
    )
}
