//! The transport on a simulated fabric, for what Soft-RoCE cannot show or is too slow to repeat.

mod devices;
mod fabric;
mod failover;
#[path = "../../../socket/tests/firewall/mod.rs"]
mod firewall;
mod link;
mod messages;
mod nic;
mod ports;
mod routes;
