//! Watching jobs: the counters of this process's ranks, and the status of this host's jobs.
//!
//! While a process has a communicator, one thread samples all of its ranks, and takes questions at
//! a Unix socket. The control threads carry those to the other hosts.

mod answer;
mod client;
mod inquiries;
mod listing;
mod metrics;
mod ranks;
mod readings;
mod sampler;
mod server;
mod socket;
mod worker;

pub use anyccl_status::{
    Communicator, Counters, Detail, Evidence, Job, Joining, Member, Path, PeerWait, RankStatus,
    State, Status, Straggler, Text, VERSION, printable, prometheus, to_json,
};
pub use client::Query;
pub(super) use inquiries::Inquiries;
pub(super) use listing::Listing;
pub use ranks::counters;
pub(super) use sampler::follow_on_device;

/// Names travel in every answer.
const LONGEST_NAME: usize = 256;

impl crate::Communicator {
    /// What this rank is doing, how long it has waited, and what it has sent.
    pub fn counters(&self) -> crate::Result<Counters> {
        self.0.condition.state.check_process()?;
        Ok(readings::counters(&self.0.condition))
    }

    /// Gives it a name in the status, in metrics and in traces. Only the first 256 bytes are kept.
    pub fn set_name(&self, name: &str) {
        let condition = &self.0.condition;
        if condition.state.check_process().is_ok() {
            let name = &name[..name.floor_char_boundary(LONGEST_NAME)];
            *condition.gauges.name.lock() = Some(name.into());
        }
    }
}
