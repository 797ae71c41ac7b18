//! A one-way ring of frames over any transport. Unlike a link, it lies wholly in host memory that
//! no device knows of, so any thread may make and use it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyccl_host::{Connection, Region};
use anyccl_plugin_api::abi::{Completion, LINK_SLOTS};
use anyccl_process::Pages;
use bytemuck::{Pod, Zeroable};

use crate::{Error, Result};

/// The most data in one frame.
pub(super) const CHUNK_BYTES: u64 = 128 << 10;
const SLOTS: u64 = LINK_SLOTS as u64;
const HEADER_BYTES: u64 = size_of::<Header>() as u64;
const SLOT_BYTES: u64 = 128 + CHUNK_BYTES;
/// The slots follow the counters of a mapped ring, each of which has cache lines of its own.
const COUNTER_BYTES: u64 = 128;
const RING_BYTES: u64 = 2 * COUNTER_BYTES + SLOTS * SLOT_BYTES;

/// What precedes a frame's data.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct Header {
    pub window: u64,
    pub offset: u64,
    pub bytes: u32,
    /// One in a call's last frame, which raises the counter of `context` and `index`.
    pub signals: u32,
    pub context: u32,
    pub index: u32,
}

pub(super) struct Pipe {
    /// These are dropped in order: each uses those after it.
    connection: Connection,
    ring: Ring,
    sends: bool,
    /// The frames that this end has written or read.
    position: u64,
    /// Over messages: the sends or receives that have been started, and those that have completed.
    started: u64,
    completed: u64,
}

enum Ring {
    Connecting { maps: bool },
    Mapped(u64),
    Own(Region, Pages),
}

impl Pipe {
    pub fn new(connection: Connection, maps: bool, sends: bool) -> Self {
        Self {
            connection,
            ring: Ring::Connecting { maps },
            sends,
            position: 0,
            started: 0,
            completed: 0,
        }
    }

    /// Moves what can be moved now.
    pub fn advance(&mut self) -> Result<()> {
        if let Ring::Connecting { maps } = self.ring {
            self.connect(maps)?;
        }
        let Ring::Own(region, pages) = &self.ring else {
            return Ok(());
        };
        while self.started < self.position + if self.sends { 0 } else { SLOTS } {
            let slot = slot(pages.extent().0, self.started);
            // SAFETY: the pages outlive the connection. A slot that is sent holds a frame, and none
            // is touched until its operation has completed.
            let is_started = unsafe {
                match self.sends {
                    true => {
                        let bytes = HEADER_BYTES + u64::from((*(slot as *const Header)).bytes);
                        self.connection.send(slot, bytes, Some(region), 0)
                    }
                    false => self.connection.receive(slot, SLOT_BYTES, region),
                }
            }?;
            if !is_started {
                break;
            }
            self.started += 1;
        }
        let completions = &mut [Completion::default(); LINK_SLOTS];
        self.completed += self.connection.test(completions)?.len() as u64;
        Ok(())
    }

    /// Adds a frame if there is room, and returns whether there was.
    pub fn write(&mut self, header: Header, data: &[u8]) -> bool {
        let Some((start, _)) = self.ring(1).filter(|ring| self.position < ring.1 + SLOTS) else {
            return false;
        };
        assert!(data.len() == header.bytes as usize && data.len() as u64 <= CHUNK_BYTES);
        let slot = slot(start, self.position) as *mut Header;
        // SAFETY: the slot is free, aligned, and has room for both.
        unsafe {
            slot.write(header);
            (slot.add(1).cast::<u8>()).copy_from_nonoverlapping(data.as_ptr(), data.len());
        }
        self.step(0);
        true
    }

    /// The next frame, if it has arrived.
    pub fn peek(&self) -> Option<(Header, &[u8])> {
        let (start, _) = self.ring(0).filter(|ring| self.position < ring.1)?;
        let slot = slot(start, self.position) as *const Header;
        // SAFETY: the frame has arrived, and its slot is this end's until `pop`.
        unsafe {
            let header = slot.read();
            let bytes = header.bytes.min(CHUNK_BYTES as u32) as usize;
            Some((
                header,
                std::slice::from_raw_parts(slot.add(1).cast(), bytes),
            ))
        }
    }

    /// Frees the frame that `peek` has given.
    pub fn pop(&mut self) {
        self.step(1);
    }

    /// A number that grows whenever a frame moves.
    pub fn progress(&self) -> u64 {
        self.position + self.completed
    }

    /// Whether the peer would get all frames even if this end went now.
    pub fn is_delivered(&mut self) -> bool {
        match self.ring {
            Ring::Own(..) if self.completed < self.position => false,
            Ring::Own(..) => self.connection.is_drained() != Ok(false),
            _ => true,
        }
    }

    fn connect(&mut self, maps: bool) -> Result<()> {
        if self.sends && !self.connection.is_established()? {
            return Ok(());
        }
        if maps {
            let page = rustix::param::page_size() as u64;
            if let Some(start) = self.connection.map(RING_BYTES.next_multiple_of(page))? {
                self.ring = Ring::Mapped(start);
            }
            return Ok(());
        }
        let pages = Pages::new(RING_BYTES).map_err(|error| Error::system("map memory", error))?;
        let (start, bytes) = pages.extent();
        // SAFETY: the ring drops the pages after the region.
        self.ring = Ring::Own(unsafe { self.connection.register(start, bytes) }?, pages);
        Ok(())
    }

    /// The ring's address, and how many frames the other end has written (0) or read (1).
    fn ring(&self, index: u64) -> Option<(u64, u64)> {
        match &self.ring {
            Ring::Connecting { .. } => None,
            // Acquires the other end's use of those slots.
            Ring::Mapped(start) => Some((*start, self.counter(*start, index).load(Acquire))),
            Ring::Own(_, pages) => Some((pages.extent().0, self.completed)),
        }
    }

    /// Counts a frame as written (0) or read (1).
    fn step(&mut self, index: u64) {
        self.position += 1;
        if let Ring::Mapped(start) = self.ring {
            // Publishes this end's use of the slot.
            self.counter(start, index).store(self.position, Release);
        }
    }

    fn counter(&self, mapping: u64, index: u64) -> &AtomicU64 {
        // SAFETY: the connection keeps the mapping, which starts out as zeros.
        unsafe { AtomicU64::from_ptr((mapping + index * COUNTER_BYTES) as _) }
    }
}

fn slot(ring: u64, position: u64) -> u64 {
    ring + 2 * COUNTER_BYTES + position % SLOTS * SLOT_BYTES
}
