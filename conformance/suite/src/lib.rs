//! The rules that every plugin must keep, and the runner behind `anyccl conform`.
//!
//! # Decisions
//!
//! - A rule reaches the plugin only through its exported tables, and demands only what their
//!   comments promise.
//! - A rule is a function that panics if the plugin breaks it. It runs in a child process, which
//!   ends at the first panic, so nothing has to be cleaned up after a broken plugin.
//! - A child goes on to the next rule while all is well, since a GPU runtime takes a second to
//!   start.

mod calling;
mod channel;
mod child;
mod collectives;
mod compare;
mod declaration;
pub mod device;
mod file;
pub mod fused;
mod net;
mod options;
mod outcome;
mod output;
mod pages;
mod peer;
mod plugin;
mod report;
mod rule;
mod runner;
mod usage;
mod wait;

pub use options::Options;
pub use output::Output;
pub use runner::run;
pub use wait::eventually;
