//! The plugin through its traits, over loopback.

mod breaks;
mod ends;
mod messages;
mod processes;
mod proxy;
