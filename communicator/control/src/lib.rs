//! anyccl's control plane: how ranks find each other, exchange what they need at start-up, and
//! agree that one has failed, left or died.
//!
//! The logic is state machines that do no I/O and read no clock, so that a simulation can run them:
//!
//! | Module | Does |
//! |---|---|
//! | [`connection`] | Delivers messages through resets and cuts, and notices a lost peer |
//! | [`rendezvous`] | Brings the ranks of a [`UniqueId`] together |
//! | [`mesh`] | Gossip, failure detection, all-gather and shrink among a communicator's ranks |
//!
//! A driver owns the sockets and threads. A [`Joiner`] waits at the rendezvous, and then becomes a
//! [`Control`]. The [`ControlThread`] runs its mesh, and gives the layer above a [`Turn`]. The
//! [`relay`] joins sockets that have no path between them.

mod address;
mod cancel;
pub mod connection;
mod contact;
mod driver;
mod id;
pub mod interfaces;
mod members;
pub mod mesh;
mod message;
mod names;
pub mod relay;
pub mod rendezvous;

pub use address::{configured_id, launched_id};
use anyccl_host::{Error, ErrorKind, Result};
use anyccl_planner::Rank;
use anyccl_process::Instant;
pub use cancel::Cancel;
pub use connection::parse_control_message;
pub use contact::{Contact, PeerId, Stack, Welcome};
pub use driver::{
    Aside, Control, ControlThread, FEW_COMMUNICATORS, Joiner, Turn, Waker, open_rendezvous,
};
pub use id::UniqueId;
pub use members::{Exit, ExitReason, Members};
pub use message::{JoinRequest, WIRE_VERSION, encode};
pub use names::Names;
