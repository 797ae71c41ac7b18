//! The rendezvous, without I/O or a clock. Every rank joins there, and once all have, each is told
//! where its neighbours listen.

mod client;
mod server;

pub use client::{Client, Target};
pub use server::{Callbacks, FixedAddress, Server};
