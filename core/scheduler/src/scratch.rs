//! A queue's scratch memory.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyccl_planner::Track;

use crate::memory::Block;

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
    /// Makes `block` the one that `user` gets from now on.
    pub fn insert(&mut self, user: User, block: &Arc<Block>) {
        self.all.retain(|(block, _)| block.strong_count() > 0);
        self.all.push((Arc::downgrade(block), false));
        self.largest.insert(user, block.clone());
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
