//! Sets links up: the connections, and where their rings lie.

mod coders;
mod compress;
mod connect;
mod direct;
pub(crate) mod greeting;
mod port;
mod slabs;

pub(crate) use compress::Compression;
pub(crate) use connect::{LinkSetup, undelivered};
pub(crate) use direct::{Offer, direct_ports, is_near};
pub(crate) use port::Port;
