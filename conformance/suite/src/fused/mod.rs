//! The rules of a fused executor, and of graphs that capture it.

mod device_slots;
mod faults;
mod graphs;
mod links;
mod loans;
mod mailbox;
mod prepared;
mod relocation;
mod waiting;
mod work;

pub use work::{Arena, Work, local, pattern};
