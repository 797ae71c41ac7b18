//! The core keeps within the bounds that the ABI states, as plugins that record its calls see it.

mod device;
mod net;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_plugin_api::abi::*;

use crate::jobs::{self, Job};

/// The most of something that the core has asked for.
struct Peak(AtomicUsize);

impl Peak {
    const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    fn note(&self, amount: usize) {
        self.0.fetch_max(amount, Relaxed);
    }

    /// The jobs must also have asked for `at_least` that much, or they would prove nothing.
    fn assert_within(&self, what: &str, at_least: usize, bound: usize) {
        let peak = self.0.load(Relaxed);
        println!("{what}: {peak}, of {bound}");
        assert!(
            (at_least..=bound).contains(&peak),
            "{what}: {peak} is not in {at_least} to {bound}"
        );
    }
}

#[test]
fn the_core_keeps_within_a_devices_bounds() {
    for job in jobs::ALL {
        // Each rank has a context, in which it has one communicator.
        let found = job.run(|rank| ("recorder", rank), &[]);
        job.assert_same(&found, &job.expected());
    }
    device::FLAGS.assert_within("flags in a call", 32, MAX_FLAGS);
    device::OPERANDS.assert_within("operands", MAX_OPERANDS, MAX_OPERANDS);
    device::STREAMS.assert_within("streams", MAX_WAITING_STREAMS, MAX_STREAMS + 1);
    device::WAITING_STREAMS.assert_within("streams that wait", 1, MAX_WAITING_STREAMS);
    device::EVENTS.assert_within("events", 1, MAX_EVENTS);
    device::ALLOCATIONS.assert_within("allocations", 100, CONTEXT_ALLOCATIONS);
    device::MAPPINGS.assert_within("mappings", 66, CONTEXT_ALLOCATIONS);
    device::PENDING.assert_within("pending operations", 1, STREAM_DEPTH);
}

#[test]
fn the_core_keeps_within_a_nets_bounds() {
    let fewer_peers = Job {
        ranks: 16,
        ..jobs::PEERS
    };
    for job in [fewer_peers, jobs::OPERANDS, jobs::LARGE, jobs::DEEP] {
        let found = job.run(|_| ("cpu", 0), &[("ANYCCL_TRANSPORTS", "recorded-tcp")]);
        job.assert_same(&found, &job.expected());
    }
    net::MESSAGE_BYTES.assert_within("bytes in a message", 1 << 16, MAX_MESSAGE_BYTES as usize);
    net::CONNECTIONS.assert_within("connections of a listener", 15, LISTENER_CONNECTIONS);
}
