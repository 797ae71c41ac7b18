//! Registered memory, and the cache that lets connections share it.
//!
//! An entry of the cache lives exactly as long as some region holds it, which is as long as the
//! caller has promised the memory. So it cannot outlive an `munmap`, and needs no hook into the
//! allocator. Only equal ranges share one: a part would keep the whole alive past its promise.
//! Device memory is not cached: there one address can name different dma-bufs.

use std::io;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use anyccl_plugin_api::{Error, Result};
use parking_lot::Mutex;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::adapter::{Access, Adapter, Memory, Registration, Remote, Span};
use crate::memlock;
use crate::rail::{MOST_RAILS, Rail};
use crate::wire::{LINE_BYTES, Line};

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
    unsafe fn share(&self, memory: Memory, access: Access) -> io::Result<Arc<dyn Registration>> {
        let range = memory.address..memory.address + memory.bytes;
        let mut cache = self.cache.lock();
        cache.retain(|cached| cached.registration.strong_count() > 0);
        let mut fitting =
            (cache.iter()).filter(|cached| cached.access == access && cached.range == range);
        if let Some(registration) = fitting.find_map(|cached| cached.registration.upgrade()) {
            return Ok(registration);
        }
        // SAFETY: the caller's promise.
        let registration = Arc::from(unsafe { self.adapter.register(memory, access) }?);
        cache.push(Cached {
            range,
            access,
            registration: Arc::downgrade(&registration),
        });
        Ok(registration)
    }
}

/// A spare rail of a connection that cannot serve device memory, and why.
pub(crate) type Refusal = (usize, Error);

/// Memory that is registered with every rail of one connection.
pub struct Region {
    connection: u64,
    range: Range<u64>,
    reach: Reach,
    _registrations: Vec<Arc<dyn Registration>>,
}

/// How a connection's rails reach a region.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reach {
    pub local_keys: [u32; MOST_RAILS],
    pub remote_keys: [u32; MOST_RAILS],
    pub is_on_device: bool,
}

impl Region {
    /// A spare rail may refuse device memory. It is then added to `refusals`, and has no keys.
    ///
    /// # Safety
    ///
    /// The memory must stay valid as long as the region lives.
    pub(crate) unsafe fn new(
        connection: u64,
        rails: &[Rail],
        memory: Memory,
        access: Access,
        is_on_device: bool,
        refusals: &mut Vec<Refusal>,
    ) -> Result<Self> {
        let Memory { address, bytes, .. } = memory;
        let end = address.checked_add(bytes);
        let end = end.ok_or_else(|| Error::invalid("the memory ends past the last address"))?;
        let mut reach = Reach {
            is_on_device,
            ..Reach::default()
        };
        let mut registrations = Vec::new();
        for (index, rail) in rails.iter().enumerate().filter(|_| bytes > 0) {
            // SAFETY: the caller's promise.
            let registration = unsafe {
                match is_on_device {
                    true => rail.nic.adapter.register(memory, access).map(Arc::from),
                    false => rail.nic.share(memory, access),
                }
            };
            let registration = registration.map_err(|error| {
                let what = match (is_on_device, memory.dma_buf) {
                    (true, Some(_)) => "a dma-buf",
                    (true, None) => "device memory, which takes a peer-memory driver",
                    (false, _) => "memory",
                };
                let advice = memlock::advice(&error, bytes * (rails.len() - index) as u64);
                let name = &rail.address.name;
                Error::failed(format!(
                    "{name} cannot register {bytes} bytes of {what}: {error}{advice}"
                ))
            });
            let registration: Arc<dyn Registration> = match registration {
                Err(error) if is_on_device && rail.address.is_spare => {
                    refusals.push((index, error));
                    continue;
                }
                registration => registration?,
            };
            reach.local_keys[index] = registration.local_key();
            reach.remote_keys[index] = registration.remote_key();
            registrations.push(registration);
        }
        Ok(Self {
            connection,
            range: address..end,
            reach,
            _registrations: registrations,
        })
    }

    /// Checks that a buffer may be posted to a connection.
    pub(crate) fn reach(
        this: Option<&Self>,
        connection: u64,
        at: u64,
        bytes: u64,
    ) -> Result<Reach> {
        let buffer = at..at.saturating_add(bytes);
        match this {
            _ if bytes == 0 => Ok(Reach::default()),
            Some(this) if this.connection == connection && contains(&this.range, &buffer) => {
                Ok(this.reach)
            }
            _ => Err(Error::invalid(
                "the buffer is not within a region that was registered for this connection",
            )),
        }
    }
}

/// Lines of the plugin's own, which one rail reaches.
pub(crate) struct Scratch {
    /// Dropped before the pages.
    _registration: Box<dyn Registration>,
    local_key: u32,
    remote_key: u32,
    pages: Pages,
}

impl Scratch {
    pub fn new(nic: &Nic, bytes: usize) -> io::Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the place.
        let address = unsafe { mmap_anonymous(null_mut(), bytes, protection, MapFlags::PRIVATE) }?;
        let pages = Pages(address as u64, bytes);
        let memory = Memory {
            address: pages.0,
            bytes: bytes as u64,
            dma_buf: None,
        };
        // SAFETY: the pages outlive the registration.
        let registration = unsafe { nic.adapter.register(memory, Access::Scratch) }?;
        Ok(Self {
            local_key: registration.local_key(),
            remote_key: registration.remote_key(),
            _registration: registration,
            pages,
        })
    }

    pub fn span(&self, line: usize) -> Span {
        assert!(line < self.pages.1 / LINE_BYTES);
        Span {
            address: self.pages.0 + (line * LINE_BYTES) as u64,
            bytes: LINE_BYTES as u32,
            key: self.local_key,
        }
    }

    /// The first line, as a peer reaches it.
    pub fn remote(&self) -> Remote {
        let (address, key) = (self.pages.0, self.remote_key);
        Remote { address, key }
    }

    /// Reads a line that a completion has announced.
    pub fn read(&self, line: usize) -> Line {
        // SAFETY: `span` checks the bounds, and any bits are a line.
        unsafe { (self.span(line).address as *const Line).read_volatile() }
    }

    pub fn write(&mut self, line: usize, words: Line) -> Span {
        let span = self.span(line);
        // SAFETY: `span` checks the bounds.
        unsafe { (span.address as *mut Line).write(words) };
        span
    }
}

/// A mapping's address and size.
struct Pages(u64, usize);

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        let _ = unsafe { munmap(self.0 as _, self.1) };
    }
}

fn contains(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}
