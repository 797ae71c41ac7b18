//! A queue's scratch memory.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyccl_host::Result;
use anyccl_planner::Track;
use anyccl_plugin_api::abi::MemoryKind;

use crate::memory::{Arena, Block};

/// The largest block of each user. Plans and graphs keep the smaller ones that they were given.
#[derive(Default)]
pub(crate) struct Scratch {
    largest: HashMap<User, Arc<Block>>,
    /// Every block, and whether a graph holds its address with no way to forward it.
    all: Vec<(Weak<Block>, bool)>,
}

/// Work that never runs twice at once, and so needs one block.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum User {
    Track(Track),
    Pipelines,
}

impl Scratch {
    /// A block of at least `bytes`, unless that is zero.
    pub fn reserve(&mut self, arena: &Arena, user: User, bytes: u64) -> Result<Option<Arc<Block>>> {
        if self.get(user).map_or(0, |block| block.allocation.bytes) < bytes {
            // Doubling bounds what the smaller blocks add up to.
            let bytes = bytes.max(64 << 10).next_power_of_two();
            let block = Arc::new(arena.alloc(MemoryKind::Device, bytes)?);
            self.all.retain(|(block, _)| block.strong_count() > 0);
            self.all.push((Arc::downgrade(&block), false));
            self.largest.insert(user, block);
        }
        Ok(self.get(user).filter(|_| bytes > 0))
    }

    pub fn get(&self, user: User) -> Option<Arc<Block>> {
        self.largest.get(&user).cloned()
    }

    /// Notes that a graph keeps `block` where it is.
    pub fn fix(&mut self, block: &Arc<Block>) {
        for (each, is_fixed) in &mut self.all {
            *is_fixed |= each.as_ptr() == Arc::as_ptr(block);
        }
    }

    /// Lets go of every block.
    pub fn clear(&mut self) {
        self.largest.clear();
    }

    /// The bytes of the blocks that are in use: of all, or of the fixed ones.
    pub fn bytes(&self, only_fixed: bool) -> u64 {
        let counted = self
            .all
            .iter()
            .filter(|(_, is_fixed)| *is_fixed || !only_fixed);
        counted
            .filter_map(|(block, _)| Some(block.upgrade()?.charged))
            .sum()
    }
}
