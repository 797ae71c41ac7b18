//! Lets graphs find links and scratch memory again, after a suspension has replaced them.
//!
//! A captured launch holds addresses. Beside each it gets the address of a forwarding in device
//! memory, which stays where it is. A forwarding counts only once it holds the table's random key,
//! so a capture writes nothing to the device: that could wait behind a peer's kernel.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_host::Result;
use anyccl_planner::Track;
use anyccl_plugin_api::abi::{Forwarding, MemoryKind, Relocation};
use anyccl_scheduler::{Block, EndKey, Queue, Target};
use parking_lot::Mutex;

use crate::Device;

const PAGE_ENTRIES: usize = 1024;

/// The forwardings of one queue, which must be locked for all but `bytes`.
#[derive(Default)]
pub(super) struct Relocator {
    table: Arc<Mutex<Table>>,
    /// For statistics, since `table` is held while the device allocates and copies.
    bytes: AtomicU64,
}

/// The forwardings, and the memory that they stand for. The queue's graphs keep it.
struct Table {
    key: u64,
    pages: Vec<Block>,
    indices: HashMap<Name, usize>,
    /// One for each forwarding. `None` while the queue is suspended.
    targets: Vec<Option<Target>>,
}

/// What a forwarding stands for, wherever that lies.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Name {
    End(EndKey),
    /// A track's scratch memory only grows, so its size tells the blocks apart.
    Scratch(Track, u64),
}

impl Relocator {
    /// Keeps `targets`. Returns their relocations, and the table for their graph to keep.
    pub fn add(
        &self,
        device: &Device,
        targets: impl Iterator<Item = Target>,
    ) -> Result<(Vec<Relocation>, Arc<dyn Send + Sync>)> {
        let mut table = self.table.lock();
        let relocations = targets.map(|target| table.relocation(device, target));
        let relocations = relocations.collect::<Result<_>>()?;
        self.bytes.store(table.bytes(), Relaxed);
        Ok((relocations, self.table.clone()))
    }

    /// The device memory of the table itself.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Lets go of all targets before a suspension, and of the table if no graph needs it.
    pub fn release(&self, queue: &Queue) -> Result<()> {
        let mut table = self.table.lock();
        match queue.state.has_link_graphs() {
            true => table.redirect(queue, |_| None)?,
            false => *table = Table::default(),
        }
        self.bytes.store(table.bytes(), Relaxed);
        Ok(())
    }

    /// Points the forwardings at new scratch memory, and at the ends that have been made again.
    /// Returns whether there are any, so that the progress threads must be woken.
    pub fn restore(&self, queue: &Queue) -> Result<bool> {
        let mut table = self.table.lock();
        // A track keeps the largest of its blocks, which then serves for all.
        let mut scratch = HashMap::new();
        for &name in table.indices.keys() {
            if let Name::Scratch(track, bytes) = name {
                scratch.extend(queue.scratch(track, bytes)?.map(|block| (track, block)));
            }
        }
        if table.indices.is_empty() {
            return Ok(false);
        }
        table.redirect(queue, |name| match name {
            Name::End(key) => {
                let end = queue.links.end(&key)?;
                // Waking the progress threads publishes it.
                end.captured.store(true, Relaxed);
                Some(Target::End(end))
            }
            Name::Scratch(track, _) => Some(Target::Scratch(track, scratch.get(&track)?.clone())),
        })?;
        Ok(true)
    }
}

impl Default for Table {
    fn default() -> Self {
        Self {
            key: RandomState::new().hash_one(0) | 1,
            pages: Vec::new(),
            indices: HashMap::new(),
            targets: Vec::new(),
        }
    }
}

impl Table {
    fn bytes(&self) -> u64 {
        self.pages.iter().map(|page| page.charged).sum()
    }

    /// Points every forwarding at what `find` gives, and lets go of the old memory. No graph of the
    /// queue's may be running.
    fn redirect(&mut self, queue: &Queue, find: impl Fn(Name) -> Option<Target>) -> Result<()> {
        let mut targets = Vec::from_iter(self.targets.iter().map(|_| None));
        let mut entries = vec![Forwarding::default(); targets.len()];
        for (&name, &index) in &self.indices {
            targets[index] = find(name);
            let (address, payload) = targets[index].as_ref().map_or((0, 0), addresses);
            entries[index] = Forwarding {
                key: self.key,
                address,
                payload,
            };
        }
        let stream = queue.device.context.stream()?;
        for (page, entries) in self.pages.iter().zip(entries.chunks(PAGE_ENTRIES)) {
            stream.upload(page.slice(), bytemuck::cast_slice(entries))?;
        }
        self.targets = targets;
        Ok(())
    }

    fn relocation(&mut self, device: &Device, target: Target) -> Result<Relocation> {
        let (address, _) = addresses(&target);
        let name = match &target {
            Target::End(end) => Name::End((end.key, end.direction)),
            Target::Scratch(track, block) => Name::Scratch(*track, block.allocation.bytes),
        };
        let index = self.indices.get(&name).copied();
        let index = index.unwrap_or(self.targets.len());
        if index == self.pages.len() * PAGE_ENTRIES {
            let bytes = (PAGE_ENTRIES * size_of::<Forwarding>()) as u64;
            (self.pages).push(device.arena().alloc(MemoryKind::Device, bytes)?);
        }
        if self.indices.insert(name, index).is_none() {
            self.targets.push(Some(target));
        }
        let offset = index % PAGE_ENTRIES * size_of::<Forwarding>();
        Ok(Relocation {
            address,
            bytes: match name {
                Name::End(_) => 1,
                Name::Scratch(_, bytes) => bytes,
            },
            forwarding: self.pages[index / PAGE_ENTRIES].allocation.device + offset as u64,
            key: self.key,
        })
    }
}

/// The `address` and `payload` of a target's forwarding.
fn addresses(target: &Target) -> (u64, u64) {
    match target {
        Target::End(end) => (end.on_device.control, end.on_device.payload),
        Target::Scratch(_, block) => (block.allocation.device, 0),
    }
}
