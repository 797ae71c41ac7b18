//! Registered buffers, which large calls use in place of their links' rings.
//!
//! Registering only notes the range. A link is given the buffer by the first call that could use it.

mod peers;

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use anyccl_host::Connection;
use anyccl_plugin_api::abi::{END_HAS_ANNEX, MEMORY_IS_COHERENT, MemoryProperties};
use anyccl_scheduler::{Block, Counter, End, Lender, Pump};
use parking_lot::Mutex;
pub(super) use peers::Inbox;
use peers::Peers;

use super::{Communicator, Handle};
use crate::link::Offer;
use crate::{Buffer, Element, Error, Result};

/// Keeps a buffer registered with one rank, until either is dropped.
///
/// Dropping it waits for nothing. Calls that have been enqueued still use the buffer.
#[must_use = "dropping it deregisters the buffer"]
pub struct Registration {
    comm: Weak<Handle>,
    number: u64,
    /// Keeps a [`Buffer`]'s memory.
    _memory: Option<Block>,
}

/// A rank's registrations.
#[derive(Default)]
pub(super) struct Registry {
    /// It orders nothing.
    has_entries: AtomicBool,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// How many there have been.
    count: u64,
    entries: Vec<Entry>,
    peers: Peers,
}

#[derive(Clone)]
struct Entry {
    number: u64,
    range: Range<u64>,
    memory: MemoryProperties,
}

impl Communicator {
    /// Lets large calls move data straight between `buffer` and a peer or the network. Each rank
    /// decides alone. The memory is not freed while the result lives.
    pub fn register<T: Element>(&self, buffer: &Buffer<T>) -> Result<Registration> {
        let block = buffer.block();
        // SAFETY: the registration keeps the block, and drops it after it has deregistered.
        let mut registration =
            unsafe { self.register_raw(buffer.address(), block.allocation.bytes) }?;
        registration._memory = Some(block);
        Ok(registration)
    }

    /// Like [`register`](Self::register), for any memory. Calls copy what no link can use.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until the result or the communicator is dropped.
    pub unsafe fn register_raw(&self, address: u64, bytes: u64) -> Result<Registration> {
        let comm = &self.0;
        comm.condition.state.check_process()?;
        let end = address
            .checked_add(bytes)
            .filter(|_| address != 0 || bytes == 0);
        let range = address..end.ok_or_else(|| {
            Error::argument(format_args!("there are no {bytes} bytes at {address:#x}"))
        })?;
        let mut table = comm.registry.table.lock();
        table.count += 1;
        let number = table.count;
        match comm.identify(&range) {
            Ok(memory) => table.entries.push(Entry {
                number,
                range,
                memory,
            }),
            Err(why) => comm.log_copy(&range, why),
        }
        (comm.registry.has_entries).store(!table.entries.is_empty(), Relaxed);
        Ok(Registration {
            comm: Arc::downgrade(comm),
            number,
            _memory: None,
        })
    }

    /// The part of the bytes sent and received in [`Statistics`](super::Statistics) that has stayed
    /// in this rank's registered buffers, and out of its links' rings.
    pub fn zero_copy_bytes(&self) -> u64 {
        self.0.counters[Counter::ZeroCopyBytes as usize].load(Relaxed)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let comm = self.comm.upgrade();
        if let Some(comm) = comm.filter(|comm| comm.condition.state.check_process().is_ok()) {
            comm.deregister(&mut comm.registry.table.lock(), self.number);
        }
    }
}

impl Lender for Handle {
    #[inline]
    fn has_registrations(&self) -> bool {
        self.registry.has_entries.load(Relaxed)
    }

    fn registration(&self, buffer: Range<u64>) -> Option<u64> {
        let table = &mut *self.registry.table.lock();
        let holds = |entry: &&Entry| {
            !buffer.is_empty() && entry.range.start <= buffer.start && buffer.end <= entry.range.end
        };
        let entry = table.entries.iter().rfind(holds)?.clone();
        // A NIC or a peer would use the pages that the address used to have.
        if self.identify(&entry.range) != Ok(entry.memory) {
            let address = entry.range.start;
            tracing::warn!("the buffer at {address:#x} was freed while it was registered");
            self.deregister(table, entry.number);
            return None;
        }
        Some(entry.number)
    }

    fn reach(&self, number: u64, end: &Arc<End>, pump: Option<&Pump>, until: u64) -> Option<u64> {
        let table = &mut *self.registry.table.lock();
        let entry = table.entries.iter().find(|entry| entry.number == number)?;
        let Some(pump) = pump else {
            let joins_kernels = end.on_device.flags & END_HAS_ANNEX != 0;
            return joins_kernels.then(|| table.peers.lend(self, entry, end, until))?;
        };
        if !pump.takes_regions || !entry.is_coherent() {
            return None;
        }
        let is_reached = pump.keep(number, until).or_else(|| {
            self.offer(entry, pump);
            pump.keep(number, until)
        });
        is_reached?.then_some(0)
    }
}

impl Handle {
    /// Answers what peers have said of their buffers. It is a caller's work, since it uses the device.
    #[inline]
    pub(super) fn serve_registrations(&self) {
        if self.condition.registrations.needs_caller() {
            self.registry.table.lock().peers.serve(self);
        }
    }

    fn identify(&self, range: &Range<u64>) -> Result<MemoryProperties> {
        match self.device.is_host() {
            _ if range.is_empty() => Err(Error::argument("it is empty")),
            true => Ok(MemoryProperties {
                allocation: 0,
                flags: MEMORY_IS_COHERENT,
            }),
            false => (self.device.context()).identify(range.start, range.end - range.start),
        }
    }

    fn offer(&self, entry: &Entry, pump: &Pump) {
        let (address, bytes) = (entry.range.start, entry.range.end - entry.range.start);
        let on_device =
            (!self.device.is_host()).then(|| Offer::new(self.device.core(), address, bytes));
        // SAFETY: the memory is valid until it is deregistered, which drops the region.
        let register = |connection: &mut Connection| unsafe {
            let region = match on_device {
                Some(offer) => (offer.either_way(|range| connection.register_device(range)))
                    .map(|taken| taken.0),
                None => connection.register(address, bytes),
            };
            region.map_err(|why| self.log_copy(&entry.range, why)).ok()
        };
        pump.offer(entry.number, entry.range.clone(), register);
    }

    fn deregister(&self, table: &mut Table, number: u64) {
        table.entries.retain(|entry| entry.number != number);
        (self.registry.has_entries).store(!table.entries.is_empty(), Relaxed);
        let pumps = self.queue.links.pumps();
        pumps.iter().for_each(|pump| pump.deregister(number));
        table.peers.withdraw(self, number);
    }

    fn log_copy(&self, range: &Range<u64>, why: impl std::fmt::Display) {
        let rank = self.condition.rank;
        tracing::info!(target: "ALLOC", "{rank} copies the registered buffer at {range:#x?}: {why}");
    }
}

impl Entry {
    fn is_coherent(&self) -> bool {
        self.memory.flags & MEMORY_IS_COHERENT != 0
    }
}
