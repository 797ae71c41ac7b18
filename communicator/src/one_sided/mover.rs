//! Copies between host memory and the buffers of the one-sided call that a stream has reached.
//!
//! A GPU's call serves a [`Mailbox`], whose commands copy through staging memory. A host device's
//! call only stores its ticket in `started` and waits for it in `done`, and the copies are made here.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyccl_host::LiveStream;
use anyccl_plugin_api::abi::{FLAG_RELEASED, MAILBOX_COMMANDS, Mailbox};
use anyccl_scheduler::{Block, Queue};

use super::pipe::CHUNK_BYTES;
use crate::{Device, Result};

const COMMANDS: u64 = MAILBOX_COMMANDS as u64;
/// The staging memory follows the mailbox, with a chunk for each command.
const STAGING: u64 = size_of::<Mailbox>().next_multiple_of(256) as u64;

/// The mailbox of one rank. A graph that has captured one of its calls keeps a clone.
#[derive(Clone)]
pub(crate) struct Mover {
    memory: Arc<Block>,
    is_host: bool,
    /// The commands that have been posted. On a host device, the calls that have ended.
    posted: u64,
    /// The last of those commands, which read chunks that are yet to be taken.
    reads: u64,
}

impl Mover {
    /// It calls the device, and so is a caller's work.
    pub fn new(device: &Device) -> Result<Self> {
        let is_host = device.is_host();
        let bytes = STAGING + if is_host { 0 } else { COMMANDS * CHUNK_BYTES };
        Ok(Self {
            memory: Arc::new(device.arena().alloc_host(bytes, STAGING)?),
            is_host,
            posted: 0,
            reads: 0,
        })
    }

    /// Puts a call on a stream. A host device's tickets must count up from one.
    pub fn enqueue(&self, queue: &Queue, stream: LiveStream, ticket: u64) -> Result<()> {
        let context = &queue.device.context;
        if self.is_host {
            let flag = |word| [self.memory.word(word).flag(ticket)];
            context.write_flags(stream, &flag(&self.mailbox().started))?;
            return context.wait_flags(stream, &flag(&self.mailbox().done));
        }
        let (mailbox, health) = (self.memory.allocation.device, queue.state.health_address());
        // SAFETY: both are freed only after the queue's work, and a graph keeps them. Commands name
        // only the staging memory, and what the call's maker has promised to keep.
        unsafe { context.serve(stream, mailbox, health, ticket) }
    }

    /// Starts a host device's call that is on no stream. The streams must have none before it.
    pub fn start_now(&self, ticket: u64) {
        // Publishes the caller's writes to its buffers.
        self.mailbox().started.store(ticket, Release);
    }

    /// The ticket of the next call, if its stream has reached it.
    pub(super) fn started(&self) -> Option<u64> {
        let mailbox = self.mailbox();
        // Acquires the ticket, and the stream's earlier work.
        (mailbox.started.load(Acquire) > self.posted).then(|| match self.is_host {
            true => self.posted + 1,
            false => mailbox.ticket.load(Relaxed),
        })
    }

    /// Whether `write` or `end` can be called.
    pub(super) fn has_room(&self) -> bool {
        self.is_host || self.posted < self.done() + COMMANDS
    }

    /// Whether every command has run.
    pub(super) fn is_idle(&self) -> bool {
        self.done() >= self.posted
    }

    /// Copies at most a chunk to the device.
    ///
    /// # Safety
    ///
    /// The range must lie in a window, and a wait must be running.
    pub(super) unsafe fn write(&mut self, address: u64, data: &[u8]) {
        assert!(data.len() as u64 <= CHUNK_BYTES && self.has_room());
        let staging = self.staging(self.posted);
        let to = match self.is_host {
            true => address,
            false => self.memory.allocation.host + staging,
        };
        // SAFETY: it is a window that its stream leaves alone, or the free chunk of the next command.
        unsafe { (to as *mut u8).copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        if !self.is_host {
            self.post(
                address,
                self.memory.allocation.device + staging,
                data.len() as u64,
            );
        }
    }

    /// The first chunk of `rest`, once it is in host memory. `take` must follow when it is used.
    ///
    /// # Safety
    ///
    /// `rest` must be what the running put has not taken yet.
    pub(super) unsafe fn read(&mut self, rest: Range<u64>) -> Option<&[u8]> {
        let chunk = |start: u64| CHUNK_BYTES.min(rest.end - start);
        let mut from = rest.start;
        if !self.is_host && !rest.is_empty() {
            while let start = rest.start + self.reads * CHUNK_BYTES
                && start < rest.end
                && self.reads < COMMANDS
            {
                let to = self.memory.allocation.device + self.staging(self.posted);
                self.post(to, start, chunk(start));
                self.reads += 1;
            }
            let first = self.posted - self.reads;
            if self.done() <= first {
                return None;
            }
            from = self.memory.allocation.host + self.staging(first);
        }
        Some(match chunk(rest.start) as usize {
            0 => &[],
            // SAFETY: it is the put's source, or a chunk that the device has filled.
            bytes => unsafe { std::slice::from_raw_parts(from as _, bytes) },
        })
    }

    pub(super) fn take(&mut self) {
        self.reads = self.reads.saturating_sub(1);
    }

    /// Lets the stream run on.
    pub(super) fn end(&mut self) {
        if !self.is_host {
            return self.post(0, 0, 0);
        }
        self.posted += 1;
        // Publishes the copies.
        self.mailbox().done.store(self.posted, Release);
    }

    /// Lets a host device's streams run on for good. A GPU's call sees the abort itself.
    pub(super) fn release(&self) {
        if self.is_host {
            // Publishes the failure.
            self.mailbox().done.store(FLAG_RELEASED, Release);
        }
    }

    /// On a host device, the ticket of the last call that has ended.
    pub fn done(&self) -> u64 {
        // Acquires the copies.
        self.mailbox().done.load(Acquire)
    }

    fn post(&mut self, destination: u64, source: u64, bytes: u64) {
        self.posted += 1;
        let mailbox = self.mailbox();
        let command = &mailbox.commands[((self.posted - 1) % COMMANDS) as usize];
        command.destination.store(destination, Relaxed);
        command.source.store(source, Relaxed);
        command.bytes.store(bytes, Relaxed);
        // Publishes the command, and its chunk.
        mailbox.posted.store(self.posted, Release);
    }

    fn staging(&self, position: u64) -> u64 {
        STAGING + position % COMMANDS * CHUNK_BYTES
    }

    fn mailbox(&self) -> &Mailbox {
        // SAFETY: the block starts with a zeroed mailbox in host memory, whose words are atomic.
        unsafe { &*(self.memory.allocation.host as *const Mailbox) }
    }
}
