//! The sockets, threads and files under the state machines.

mod blocks;
mod control;
mod joiner;
mod key_file;
mod reactor;
mod rendezvous;
mod search;
mod stack;
mod thread;

pub use control::{Aside, Control, Turn};
pub use joiner::Joiner;
pub use rendezvous::open_rendezvous;
pub use thread::{ControlThread, FEW_COMMUNICATORS, Waker};
