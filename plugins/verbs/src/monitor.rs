//! Notices this host's ports going down, so that each connection need not wait for its own
//! time-out.

use std::sync::Arc;
use std::time::Duration;

use anyccl_socket::{Instant, Task, Waker};

use crate::context::Context;

/// A query is a system call, and on RoCE it takes a lock that the whole host shares.
const PERIOD: Duration = Duration::from_secs(2);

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
}

impl Task for PortMonitor {
    fn run(&mut self, _: &Waker, _: bool) -> Option<Instant> {
        // A link that only flaps keeps its paths.
        let grace = self.context.network.patience / 2;
        if self.queried.elapsed() >= PERIOD.min(grace) {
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
        Some(self.context.next_tick())
    }
}
