//! The plugin through its traits, over loopback.

mod breaks;
mod damage;
mod ends;
mod messages;
mod networks;
mod processes;
mod proxy;
mod sleep;
