//! Registered buffers, which large calls use in place of their links' rings.
//!
//! Registering only notes the range. A link is given the buffer by the first call that could use it.

mod entry;
mod peers;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_host::{Connection, Error, Result};
use anyccl_memory::Arena;
use anyccl_plugin_api::abi::{MEMORY_IS_COHERENT, MemoryProperties};
use anyccl_proxy::{Pump, Pumps};
use anyccl_scheduler::{Device, End, Lender, Queue, State};
use entry::{Entry, log_copy};
use parking_lot::Mutex;
use peers::Peers;

use crate::link::Offer;
use crate::notes::Notes;

/// A rank's registrations.
pub(crate) struct Registry {
    /// It orders nothing.
    has_entries: AtomicBool,
    /// It is never held across a call of the device, since deregistering comes before an abort.
    table: Mutex<Table>,
    pub peers: Peers,
    pumps: Arc<Pumps>,
    state: Arc<State>,
    device: Arc<Device>,
}

#[derive(Default)]
struct Table {
    /// How many there have been.
    count: u64,
    entries: Vec<Entry>,
}

impl Registry {
    pub fn new(queue: &Queue, arena: Arc<Arena>, pumps: Arc<Pumps>, notes: Arc<Notes>) -> Self {
        Self {
            has_entries: AtomicBool::new(false),
            table: Mutex::default(),
            peers: Peers::new(queue, arena, notes),
            pumps,
            state: queue.state.clone(),
            device: queue.device.clone(),
        }
    }

    /// Returns the registration's number.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until it is deregistered, or the rank has ended.
    pub unsafe fn register(&self, range: Range<u64>) -> u64 {
        let memory = self.identify(&range);
        let mut table = self.table.lock();
        table.count += 1;
        let number = table.count;
        match memory {
            Ok(memory) => table.entries.push(Entry {
                number,
                range,
                memory,
            }),
            Err(why) => log_copy(&range, why),
        }
        self.has_entries.store(!table.entries.is_empty(), Relaxed);
        number
    }

    pub fn deregister(&self, number: u64) {
        if self.state.check_process().is_err() {
            return;
        }
        let mut table = self.table.lock();
        table.entries.retain(|entry| entry.number != number);
        self.has_entries.store(!table.entries.is_empty(), Relaxed);
        drop(table);
        (self.pumps.all().iter()).for_each(|pump| pump.deregister(number));
        self.peers.withdraw(number);
    }

    /// The newest that suits.
    fn find(&self, suits: impl Fn(&Entry) -> bool) -> Option<Entry> {
        (self.table.lock().entries.iter().rfind(|entry| suits(entry))).cloned()
    }

    fn identify(&self, range: &Range<u64>) -> Result<MemoryProperties> {
        match self.device.is_host {
            _ if range.is_empty() => Err(Error::argument("it is empty")),
            true => Ok(MemoryProperties {
                allocation: 0,
                flags: MEMORY_IS_COHERENT,
            }),
            false => (self.device.context).identify(range.start, range.end - range.start),
        }
    }

    fn offer(&self, entry: &Entry, pump: &Pump) {
        let (address, bytes) = (entry.range.start, entry.range.end - entry.range.start);
        let on_device = (!self.device.is_host).then(|| Offer::new(&self.device, address, bytes));
        // SAFETY: the memory is valid until it is deregistered, which drops the region.
        let register = |connection: &mut Connection| unsafe {
            let region = match on_device {
                Some(offer) => (offer.either_way(|range| connection.register_device(range)))
                    .map(|taken| taken.0),
                None => connection.register(address, bytes),
            };
            region.map_err(|why| log_copy(&entry.range, why)).ok()
        };
        pump.offer(entry.number, entry.range.clone(), register);
    }
}

impl Lender for Registry {
    #[inline]
    fn has_registrations(&self) -> bool {
        self.has_entries.load(Relaxed)
    }

    fn registration(&self, buffer: Range<u64>) -> Option<u64> {
        let entry = self.find(|Entry { range, .. }| {
            !buffer.is_empty() && range.start <= buffer.start && buffer.end <= range.end
        })?;
        // A NIC or a peer would use the pages that the address used to have.
        if self.identify(&entry.range) != Ok(entry.memory) {
            let address = entry.range.start;
            tracing::warn!("the buffer at {address:#x} was freed while it was registered");
            self.deregister(entry.number);
            return None;
        }
        Some(entry.number)
    }

    fn reach(&self, number: u64, end: &Arc<End>, until: u64) -> Option<u64> {
        let find = || self.find(|entry| entry.number == number);
        let entry = find()?;
        let shift = match self.pumps.of(end) {
            Some(pump) if pump.takes_regions && entry.is_coherent() => {
                let is_reached = pump.keep(number, until).or_else(|| {
                    self.offer(&entry, &pump);
                    pump.keep(number, until)
                });
                is_reached.and_then(|is_reached| is_reached.then_some(0))
            }
            Some(_) => None,
            None => self.peers.lend(&entry, end, until),
        };
        // Another thread has deregistered it meanwhile, and may have missed this link.
        if find().is_none() {
            self.deregister(number);
        }
        shift
    }
}
