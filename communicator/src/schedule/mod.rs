//! Groups of calls, and how those that a vendor's library has a part in get to the scheduler.

mod group;
mod handover;
mod phases;

pub use group::{Group, Pending};
pub(crate) use phases::Pipeline;
