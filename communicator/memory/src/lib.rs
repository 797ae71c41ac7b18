//! A device's memory: how it is allocated within a limit, and when it may be freed.

mod arena;
mod reclaim;

pub use arena::{Arena, MemoryLimit};
