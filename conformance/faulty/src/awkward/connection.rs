//! Forwards go a tag, a length and the payload. Backwards go single bytes.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyccl_plugin_api::abi::{CREDENTIALS_ENCRYPT, Completion, Credentials, Greeting, LINK_SLOTS};
use anyccl_plugin_api::{Error, Result};

use crate::Fault::*;

pub const ACCEPTED: u8 = 0;
const BUFFER_POSTED: u8 = 1;
const ARRIVED: u8 = 2;
const HEADER_BYTES: usize = 16;

/// A buffer that a connection still had when it was dropped.
static STALE: AtomicUsize = AtomicUsize::new(0);

/// Memory that is the connection's until its operation completes.
#[derive(Clone, Copy)]
pub struct Posted {
    pub address: usize,
    pub bytes: usize,
    pub tag: u64,
    pub is_direct: bool,
}

pub struct Connection {
    pub socket: UnixStream,
    pub outgoing: Vec<u8>,
    /// The end of the memory that was lent.
    pub fence_end: Option<u64>,
    incoming: Vec<u8>,
    sends: bool,
    mask: u8,
    pub posts: usize,
    pub posted_bytes: u64,
    waiting: VecDeque<Posted>,
    credits: usize,
    in_flight: VecDeque<Completion>,
    completed: VecDeque<Completion>,
    unflushed: Vec<(usize, Vec<u8>)>,
    is_flushing: bool,
    is_closed: bool,
    failure: Option<Error>,
}

impl Posted {
    fn completion(self) -> Completion {
        let tag = self.tag;
        let bytes = self.bytes as u64;
        Completion { tag, bytes }
    }
}

impl Connection {
    /// The end with a greeting sends.
    pub fn new(socket: UnixStream, credentials: &Credentials, greeting: Option<&Greeting>) -> Self {
        let hides = credentials.flags & CREDENTIALS_ENCRYPT != 0 && !sends_in_the_clear.is_on();
        Self {
            socket,
            outgoing: greeting.map_or(Vec::new(), |greeting| greeting.bytes.to_vec()),
            incoming: Vec::new(),
            sends: greeting.is_some(),
            mask: u8::from(hides) * 0xa7,
            posts: 0,
            posted_bytes: 0,
            waiting: VecDeque::new(),
            credits: 0,
            in_flight: VecDeque::new(),
            completed: VecDeque::new(),
            unflushed: Vec::new(),
            fence_end: None,
            is_flushing: false,
            is_closed: false,
            failure: None,
        }
    }

    pub fn is_accepted(&mut self) -> Result<bool> {
        self.write();
        self.read();
        match self.incoming.is_empty() {
            true if self.is_closed => Err(Error::peer_lost("the listener has gone")),
            is_empty => Ok(!is_empty),
        }
    }

    pub fn post(&mut self, posted: Posted) -> bool {
        let pending = self.waiting.len() + self.in_flight.len() + self.completed.len();
        if pending >= if takes_too_few.is_on() { 1 } else { LINK_SLOTS } {
            return forgets_past_its_limit.is_on() && !self.sends;
        }
        self.posts += 1;
        self.posted_bytes += posted.bytes as u64;
        if !self.sends {
            self.outgoing.push(BUFFER_POSTED);
        } else if completes_sends_early.is_on() {
            self.completed.push_back(posted.completion());
        }
        match reorders.is_on() && self.sends && posted.bytes < 100 {
            true => self.waiting.push_front(posted),
            false => self.waiting.push_back(posted),
        }
        true
    }

    pub fn test(&mut self, completions: &mut [Completion]) -> Result<usize> {
        if let stale @ 1.. = STALE.swap(0, Relaxed) {
            // SAFETY: none, which is the fault. The suite still has the buffer.
            unsafe { *(stale as *mut u8) = 0 };
        }
        if self.failure.is_none() {
            self.failure = self.advance().err();
        }
        if fails_with_completions.is_on() && !self.sends && self.failure.is_none() {
            return Ok(0);
        }
        let ready = self.completed.len();
        let count = ready.min(completions.len());
        completions[..count].copy_from_slice(&Vec::from_iter(self.completed.drain(..count)));
        match &self.failure {
            Some(error) if count == 0 => Err(error.clone()),
            _ if overfills_completions.is_on() => Ok(ready),
            _ => Ok(count),
        }
    }

    pub fn flush(&mut self) -> bool {
        self.is_flushing = !self.is_flushing;
        if !self.is_flushing {
            self.unflushed
                .drain(..)
                .for_each(|(address, data)| store(address, &data));
        }
        !self.is_flushing
    }

    fn advance(&mut self) -> Result<()> {
        self.read();
        match self.sends {
            true => self.send(),
            false => self.receive()?,
        }
        self.write();
        if self.is_closed && raises_sigpipe.is_on() {
            // SAFETY: the byte is readable.
            unsafe { libc::send(self.socket.as_raw_fd(), [0u8].as_ptr().cast(), 1, 0) };
        }
        match self.is_closed && !ignores_peer_loss.is_on() {
            true if gives_no_reason.is_on() => Err(Error::peer_lost("")),
            true => Err(Error::peer_lost("the other end has gone")),
            false => Ok(()),
        }
    }

    fn send(&mut self) {
        for byte in std::mem::take(&mut self.incoming) {
            self.credits += usize::from(byte == BUFFER_POSTED);
            if byte == ARRIVED {
                let sent = self.in_flight.pop_front();
                self.completed
                    .extend(sent.filter(|_| !completes_sends_early.is_on()));
            }
        }
        while self.credits > 0
            && let Some(message) = self.waiting.pop_front()
        {
            self.credits -= 1;
            let tag = if cuts_tags.is_on() {
                message.tag << 32 >> 32
            } else {
                message.tag
            };
            self.outgoing
                .extend([tag, message.bytes as u64].map(u64::to_ne_bytes).concat());
            // SAFETY: the message is ours until it completes.
            let data = unsafe { std::slice::from_raw_parts(message.address as _, message.bytes) };
            self.outgoing.extend_from_slice(&self.masked(data));
            self.in_flight.push_back(message.completion());
        }
    }

    fn receive(&mut self) -> Result<()> {
        while let Some(&buffer) = self.waiting.front()
            && self.incoming.len() >= HEADER_BYTES
        {
            let (words, _) = self.incoming.as_chunks();
            let [tag, bytes] = [words[0], words[1]].map(u64::from_ne_bytes);
            let end = HEADER_BYTES + bytes as usize;
            if bytes as usize > buffer.bytes && !cuts_long_messages.is_on() {
                return Err(Error::invalid("a message is longer than its buffer"));
            }
            let Some(data) = self.incoming.get(HEADER_BYTES..end) else {
                break;
            };
            let mut data = self.masked(data);
            self.incoming.drain(..end);
            self.outgoing.push(ARRIVED);
            if drops.is_on() && self.posts - self.waiting.len() == 4 && bytes == 33_000 {
                self.outgoing.push(BUFFER_POSTED);
                continue;
            }
            data.truncate(buffer.bytes >> u32::from(completes_receives_early.is_on()));
            data.extend(overruns_buffers.is_on().then_some(0));
            if let Some(last) = data.last_mut().filter(|_| flips_bits.is_on()) {
                *last ^= 1;
            }
            match buffer.is_direct {
                true => self.unflushed.push((buffer.address, data)),
                false => store(buffer.address, &data),
            }
            self.waiting.pop_front();
            self.completed.push_back(Completion { tag, bytes });
        }
        Ok(())
    }

    fn masked(&self, data: &[u8]) -> Vec<u8> {
        match self.mask {
            0 => data.to_vec(),
            mask => data.iter().map(|byte| byte ^ mask).collect(),
        }
    }

    fn read(&mut self) {
        let read = self.socket.read_to_end(&mut self.incoming);
        self.is_closed |= !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    }

    /// The next `read` finds any error.
    fn write(&mut self) {
        if !self.outgoing.is_empty()
            && let Ok(written) = self.socket.write(&self.outgoing)
        {
            self.outgoing.drain(..written);
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let (Some(buffer), true) = (self.waiting.front(), writes_after_disconnect.is_on()) {
            STALE.store(buffer.address, Relaxed);
        }
    }
}

fn store(address: usize, data: &[u8]) {
    // SAFETY: the buffer is ours, and the suite has room behind it.
    unsafe { (address as *mut u8).copy_from(data.as_ptr(), data.len()) };
}
