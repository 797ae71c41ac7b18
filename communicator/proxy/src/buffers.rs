//! The registered buffers that one connection reaches.

use std::collections::VecDeque;
use std::ops::Range;

use anyccl_host::Region;
use anyccl_scheduler::Landing;

#[derive(Default)]
pub(crate) struct Buffers {
    entries: Vec<Entry>,
    /// In order, until they are published.
    pub landings: VecDeque<Landing>,
}

struct Entry {
    /// `None` once it is deregistered.
    registration: Option<u64>,
    range: Range<u64>,
    /// `None` if the plugin has refused it.
    region: Option<Region>,
    /// The chunks before this position may need it.
    until: u64,
}

impl Buffers {
    pub fn add(&mut self, registration: u64, range: Range<u64>, region: Option<Region>) {
        self.entries.push(Entry {
            registration: Some(registration),
            range,
            region,
            until: 0,
        });
    }

    /// Keeps a registration for the chunks before `until`, and returns whether it has a region.
    pub fn keep(&mut self, registration: u64, until: u64) -> Option<bool> {
        let entry = self.find(registration)?;
        entry.until = until;
        Some(entry.region.is_some())
    }

    /// Has `release` drop it.
    pub fn deregister(&mut self, registration: u64) {
        if let Some(entry) = self.find(registration) {
            entry.registration = None;
        }
    }

    /// Drops the deregistered regions that no chunk from `position` on needs.
    #[inline]
    pub fn release(&mut self, position: u64) {
        (self.entries).retain(|entry| entry.registration.is_some() || entry.until > position);
    }

    /// A region that holds a chunk, and that stays until the chunk is done.
    pub fn region(&self, position: u64, address: u64, bytes: u64) -> Option<&Region> {
        let holds = |entry: &&Entry| {
            let Range { start, end } = entry.range;
            entry.until > position && start <= address && address + bytes <= end
        };
        (self.entries.iter().filter(holds)).find_map(|entry| entry.region.as_ref())
    }

    #[inline]
    pub fn landing(&self, position: u64) -> Option<Landing> {
        let next = (self.landings.iter()).find(|landing| landing.position >= position);
        next.filter(|landing| landing.position == position).copied()
    }

    fn find(&mut self, registration: u64) -> Option<&mut Entry> {
        (self.entries.iter_mut()).find(|entry| entry.registration == Some(registration))
    }
}
