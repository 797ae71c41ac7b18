//! Links: their ends, how they are made, and how those that cross a network are moved.

mod connect;
mod direct;
mod end;
mod flow;
mod greeting;
mod leftover;
mod progress;
mod protocol;
mod pump;

// For `protocol`.
use std::sync::atomic::{AtomicU64, fence};

use anyccl_plugin_api::abi::{LinkControl, Slot};

pub(crate) use connect::{Links, Port};
pub(crate) use direct::direct_ports;
pub(crate) use end::{Direction, End, EndKey, SLOTS};
pub(crate) use leftover::Leftover;
pub(crate) use progress::{Progress, sleep};
pub(crate) use pump::{Pump, Turn};
