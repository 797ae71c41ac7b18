//! Registered memory, and the cache that lets connections share it.
//!
//! An entry of the cache lives exactly as long as some region holds it, which is as long as the
//! caller has promised the memory. So it cannot outlive an `munmap`, and needs no hook into the
//! allocator. Only equal ranges share one: a part would keep the whole alive past its promise.
//! Device memory is not cached: there one address can name different dma-bufs.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Weak};

use anyccl_process::Pages;
use parking_lot::Mutex;

use crate::adapter::{Access, Adapter, Memory, Registration, Remote, Span};
use crate::wire::{ENTRY_BYTES, Entry};

/// An adapter and its cache.
pub(crate) struct Nic {
    pub adapter: Box<dyn Adapter>,
    cache: Mutex<Vec<Cached>>,
}

struct Cached {
    range: Range<u64>,
    access: Access,
    registration: Weak<dyn Registration>,
}

impl Nic {
    pub fn new(adapter: Box<dyn Adapter>) -> Self {
        let cache = Mutex::default();
        Self { adapter, cache }
    }

    /// # Safety
    ///
    /// The memory must stay mapped as long as the result lives.
    pub unsafe fn share(
        &self,
        memory: Memory,
        access: Access,
    ) -> io::Result<Arc<dyn Registration>> {
        let range = memory.address..memory.address + memory.bytes;
        let mut cache = self.cache.lock();
        cache.retain(|cached| cached.registration.strong_count() > 0);
        let mut fitting =
            (cache.iter()).filter(|cached| cached.access == access && cached.range == range);
        if let Some(registration) = fitting.find_map(|cached| cached.registration.upgrade()) {
            return Ok(registration);
        }
        // SAFETY: the memory stays mapped while the result lives, and the cache holds only a weak
        // reference.
        let registration = Arc::from(unsafe { self.adapter.register(memory, access) }?);
        cache.push(Cached {
            range,
            access,
            registration: Arc::downgrade(&registration),
        });
        Ok(registration)
    }
}

/// Entries of the plugin's own, which one port reaches.
pub(crate) struct Scratch {
    /// Dropped before the pages.
    _registration: Box<dyn Registration>,
    local_key: u32,
    remote_key: u32,
    pages: Pages,
    entries: usize,
}

impl Scratch {
    pub fn new(nic: &Nic, bytes: usize) -> io::Result<Self> {
        let pages = Pages::private(bytes as u64)?;
        let memory = Memory {
            address: pages.extent().0,
            bytes: bytes as u64,
            dma_buf: None,
            is_relaxed: false,
        };
        // SAFETY: the pages outlive the registration.
        let registration = unsafe { nic.adapter.register(memory, Access::Target) }?;
        Ok(Self {
            local_key: registration.local_key(),
            remote_key: registration.remote_key(),
            _registration: registration,
            pages,
            entries: bytes / ENTRY_BYTES,
        })
    }

    pub fn span(&self, entry: usize) -> Span {
        assert!(entry < self.entries);
        Span {
            address: self.pages.extent().0 + (entry * ENTRY_BYTES) as u64,
            bytes: ENTRY_BYTES as u32,
            key: self.local_key,
        }
    }

    /// The first entry, as a peer reaches it.
    pub fn remote(&self) -> Remote {
        let address = self.pages.extent().0;
        let key = self.remote_key;
        Remote { address, key }
    }

    /// Reads an entry that a completion has announced.
    pub fn read(&self, entry: usize) -> Entry {
        // SAFETY: `span` checks the bounds, and any bits are an entry.
        unsafe { (self.span(entry).address as *const Entry).read_volatile() }
    }

    pub fn write(&mut self, entry: usize, words: Entry) -> Span {
        let span = self.span(entry);
        // SAFETY: `span` checks the bounds.
        unsafe { (span.address as *mut Entry).write(words) };
        span
    }
}
