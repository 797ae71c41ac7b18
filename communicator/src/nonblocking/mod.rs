//! Communicators whose calls return before peers have done their part, as NCCL's non-blocking ones.
//!
//! An [`AsyncComm`] exists while its rank is still joining, so that it can be polled and aborted.
//! An [`AsyncGroup`] collects calls on such communicators, and runs them on a thread of its own if
//! they could wait for a peer.

mod blocking;
mod comm;
mod group;

#[doc(hidden)]
pub use blocking::without_panic;
pub use comm::AsyncComm;
pub use group::{AsyncGroup, Launched};
