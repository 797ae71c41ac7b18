//! One registered buffer.

use std::fmt::Display;
use std::ops::Range;

use anyccl_plugin_api::abi::{MEMORY_IS_COHERENT, MemoryProperties};

#[derive(Clone)]
pub(super) struct Entry {
    pub number: u64,
    pub range: Range<u64>,
    pub memory: MemoryProperties,
}

impl Entry {
    pub fn is_coherent(&self) -> bool {
        self.memory.flags & MEMORY_IS_COHERENT != 0
    }
}

pub(super) fn log_copy(range: &Range<u64>, why: impl Display) {
    let address = range.start;
    tracing::info!(target: "ALLOC", "the registered buffer at {address:#x} is copied: {why}");
}
