//! Links: one-way rings of slots between two ranks.

mod end;
pub mod protocol;
mod pump;
mod set;

// `protocol` takes these from here, so that its loom test can give it others.
use std::sync::atomic::{AtomicU64, fence};

use anyccl_plugin_api::abi::{LinkControl, Slot};
pub(crate) use end::StepFlags;
pub use end::{Direction, End, EndKey, HEADER_BYTES};
pub use protocol::SLOTS;
pub use pump::{Landing, Poll, Pump, sleep};
pub(crate) use set::Link;
pub use set::{Chunks, Links};
