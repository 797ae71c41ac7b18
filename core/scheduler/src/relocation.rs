//! Lets graphs find links and scratch memory again, after a suspension has replaced them.
//!
//! A captured launch holds addresses. Beside each it gets the address of a forwarding in device
//! memory, which stays where it is. A forwarding counts only once it holds the table's random key,
//! so a capture writes nothing to the device: that could wait behind a peer's kernel.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use anyccl_host::Result;
use anyccl_planner::Track;
use anyccl_plugin_api::abi::{Forwarding, MemoryKind, Relocation};

use crate::bind::BoundPlan;
use crate::device::Device;
use crate::link::{End, EndKey};
use crate::memory::Block;

const PAGE_ENTRIES: usize = 1024;

/// The forwardings of one queue, and the memory that they stand for. Its graphs keep it.
pub(crate) struct Forwardings {
    key: u64,
    pages: Vec<Block>,
    indices: HashMap<Name, usize>,
    /// One for each forwarding. `None` while the queue is suspended.
    targets: Vec<Option<Target>>,
}

/// What a forwarding stands for, wherever that lies.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Name {
    End(EndKey),
    /// A track's scratch memory only grows, so its size tells the blocks apart.
    Scratch(Track, u64),
}

pub(crate) enum Target {
    End(Arc<End>),
    Scratch(Arc<Block>),
}

impl Forwardings {
    pub fn new() -> Self {
        Self {
            key: RandomState::new().hash_one(0) | 1,
            pages: Vec::new(),
            indices: HashMap::new(),
            targets: Vec::new(),
        }
    }

    /// Keeps all the memory of a plan, and adds its relocations to `all`.
    pub fn add(
        &mut self,
        device: &Device,
        plan: &BoundPlan,
        all: &mut Vec<Relocation>,
    ) -> Result<()> {
        for end in plan.uses.iter().map(|used| &used.link.end) {
            let name = Name::End((end.key, end.direction));
            all.push(self.relocation(device, name, Target::End(end.clone()))?);
        }
        for (lane, bound) in plan.plan.lanes.iter().zip(&plan.lanes) {
            if let Some(block) = &bound.scratch {
                let name = Name::Scratch(lane.track, block.allocation.bytes);
                all.push(self.relocation(device, name, Target::Scratch(block.clone()))?);
            }
        }
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = Name> {
        self.indices.keys().copied()
    }

    /// The device memory of the table itself.
    pub fn bytes(&self) -> u64 {
        self.pages.iter().map(|page| page.charged).sum()
    }

    /// Points every forwarding at what `find` gives, and lets go of the old memory. No graph of the
    /// queue's may be running.
    pub fn redirect(
        &mut self,
        device: &Device,
        find: impl Fn(Name) -> Option<Target>,
    ) -> Result<()> {
        let mut targets = Vec::from_iter(self.targets.iter().map(|_| None));
        let mut entries = vec![Forwarding::default(); targets.len()];
        for (&name, &index) in &self.indices {
            targets[index] = find(name);
            let (address, payload) = targets[index].as_ref().map_or((0, 0), Target::addresses);
            entries[index] = Forwarding {
                key: self.key,
                address,
                payload,
            };
        }
        let stream = device.context.stream()?;
        for (page, entries) in self.pages.iter().zip(entries.chunks(PAGE_ENTRIES)) {
            stream.upload(page.slice(), bytemuck::cast_slice(entries))?;
        }
        self.targets = targets;
        Ok(())
    }

    fn relocation(&mut self, device: &Device, name: Name, target: Target) -> Result<Relocation> {
        let (address, _) = target.addresses();
        let index = self.indices.get(&name).copied();
        let index = index.unwrap_or(self.targets.len());
        if index == self.pages.len() * PAGE_ENTRIES {
            let bytes = (PAGE_ENTRIES * size_of::<Forwarding>()) as u64;
            (self.pages).push(device.arena.alloc(MemoryKind::Device, bytes)?);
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

impl Target {
    /// The `address` and `payload` of its forwarding.
    fn addresses(&self) -> (u64, u64) {
        match self {
            Self::End(end) => (end.on_device.control, end.on_device.payload),
            Self::Scratch(block) => (block.allocation.device, 0),
        }
    }
}
