//! The scheduler: from a group of calls to work on each device.
//!
//! [`Group`] collects calls, a [`Station`] binds their plans to links, and `launch` puts each
//! device's share in stream order and hands it to one of three executors. They speak the same link
//! protocol, so each rank picks its own, call by call:
//!
//! - `host` runs the lanes on the calling thread, and for a large call on a `crew` too,
//! - `fused` gives them all to the device in one launch,
//! - `basic` lowers them onto copy, reduce, write flag and wait flag.
//!
//! A group whose buffers overlap is first cut into `stages`.
//! Where a vendor's library serves an island, `handover` first takes its calls out of the group.

mod basic;
mod bound;
mod crew;
mod cursor;
mod fused;
mod group;
mod handover;
mod host;
mod launch;
mod phases;
mod stages;
mod station;
mod work;

pub use group::{Group, Pending};
pub(crate) use phases::Pipeline;
pub(crate) use station::Station;
