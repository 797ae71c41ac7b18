//! Links: one-way rings of slots between two ranks, and the pumps of those that cross a network.

mod buffers;
mod compressor;
mod end;
mod flow;
mod progress;
mod protocol;
mod pump;
mod set;

// `protocol` takes these from here, so that its loom test can give it others.
use std::sync::atomic::{AtomicU64, fence};

use anyccl_plugin_api::abi::{LinkControl, Slot};
pub(crate) use buffers::Landing;
pub use compressor::{Coding, Compressor};
pub(crate) use end::StepFlags;
pub use end::{Direction, End, EndKey, HEADER_BYTES};
pub use flow::Wire;
pub(crate) use progress::Progress;
pub use protocol::SLOTS;
pub use pump::{Leftover, Pump};
pub(crate) use pump::{Poll, sleep};
pub(crate) use set::Link;
pub use set::{Chunks, Links};
