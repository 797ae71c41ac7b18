//! One-sided calls: puts into another rank's window, and signals.
//!
//! A put must end whatever its target is doing, and no thread of ours may call a GPU's runtime. So a
//! thread of the target takes what arrives into host memory, and the target's next wait copies it
//! into the windows. A signal is all that promises a put's data, so no program can tell.

mod backlog;
mod engine;
mod mover;
mod peers;
mod pipe;
mod target;

use anyccl_planner::Rank;
pub(crate) use engine::Engine;
pub(crate) use mover::Mover;
pub(crate) use peers::{Peers, Transport};

/// Names a window to every rank of its communicator.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct WindowId(pub(crate) u64);

/// Which of a pair's counters of signals is meant. Each counts by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Counter {
    /// NCCL's `ctx`.
    pub context: u32,
    /// NCCL's `sigIdx`.
    pub index: u32,
}

/// Data for a peer's window.
#[derive(Clone, Copy, Debug)]
pub struct Put {
    /// Its address on this rank's device.
    pub source: u64,
    /// Its length.
    pub bytes: u64,
    /// The window.
    pub window: WindowId,
    /// Where in the peer's window it goes, in bytes.
    pub offset: u64,
}

/// A one-sided call.
#[derive(Clone, Debug)]
pub enum Access {
    /// Signals a rank, after a put if there is one. It ends once the source may be reused.
    Signal(Rank, Counter, Option<Put>),
    /// Takes so many signals of each of these ranks. Once it has ended, the windows hold all that
    /// those ranks put before.
    Wait(Vec<(Rank, Counter, u32)>),
}
