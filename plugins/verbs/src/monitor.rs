//! Notices this host's ports going down and its NICs failing, so that each connection need not wait
//! for its own time-out.

use std::sync::Arc;
use std::time::Duration;

use anyccl_socket::{Instant, Task, Waker};

use crate::adapter::EventKind;
use crate::context::Context;

/// A query is a system call, and on RoCE it takes a lock that the whole host shares.
const PERIOD: Duration = Duration::from_secs(2);
/// Every connection has seen a fault by then, and a new queue may get the old one's number.
const FAULT_LIFE: Duration = Duration::from_secs(2);

pub(crate) struct PortMonitor {
    context: Arc<Context>,
    queried: Instant,
    /// For each port.
    down_since: Vec<Option<Instant>>,
}

impl PortMonitor {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            queried: Instant::now(),
            down_since: vec![None; context.ports.len()],
            context,
        }
    }

    fn query_ports(&mut self) {
        // A link that only flaps keeps its paths.
        let grace = self.context.network.patience / 2;
        // The last port is never given up early.
        if self.context.ports.len() == 1 || self.queried.elapsed() < PERIOD.min(grace) {
            return;
        }
        self.queried = Instant::now();
        let mut dead = Vec::new();
        for (port, since) in self.context.ports.iter().zip(&mut self.down_since) {
            *since = port.is_down().then(|| since.unwrap_or(self.queried));
            if since.is_some_and(|since| since.elapsed() >= grace) {
                dead.push(port.address.name.clone());
            }
        }
        *self.context.dead_ports.lock() = dead;
    }

    fn take_events(&self) {
        let Context { host, faults, .. } = &*self.context;
        faults.lock().retain(|(.., at)| at.elapsed() < FAULT_LIFE);
        for adapter in self.context.ports.iter().map(|port| &port.nic.adapter) {
            while let Some(event) = adapter.event() {
                let report = format!("{} reports: {}", adapter.name(), event.text);
                match event.kind {
                    EventKind::Notice => host.info(report),
                    EventKind::Trouble => host.warn(report),
                    EventKind::QueueFailed(_) | EventKind::DeviceFailed => {
                        host.warn(report);
                        (faults.lock()).push((adapter.name().into(), event, Instant::now()));
                    }
                }
            }
        }
    }
}

impl Task for PortMonitor {
    fn run(&mut self, _: &Waker, _: bool) -> Option<Instant> {
        self.query_ports();
        self.take_events();
        Some(self.context.next_tick())
    }
}
