//! Notices this host's ports going down, so that each connection need not wait for its own time-out.

use std::sync::Arc;
use std::time::Duration;

use anyccl_socket::{Instant, Task, Waker};

use crate::site::Site;

/// A query is a system call, and on RoCE it takes a lock that the whole host shares.
const PERIOD: Duration = Duration::from_secs(2);

pub(crate) struct Watch {
    site: Arc<Site>,
    queried: Instant,
    /// For each rail.
    down_since: Vec<Option<Instant>>,
}

impl Watch {
    pub fn new(site: Arc<Site>) -> Self {
        Self {
            queried: Instant::now(),
            down_since: vec![None; site.rails.len()],
            site,
        }
    }
}

impl Task for Watch {
    fn run(&mut self, _: &Waker, _: bool) -> Option<Instant> {
        // A link that only flaps keeps its paths.
        let grace = self.site.network.patience / 2;
        if self.queried.elapsed() >= PERIOD.min(grace) {
            self.queried = Instant::now();
            let mut dead = Vec::new();
            for (rail, since) in self.site.rails.iter().zip(&mut self.down_since) {
                *since = rail.is_down().then(|| since.unwrap_or(self.queried));
                if since.is_some_and(|since| since.elapsed() >= grace) {
                    dead.push(rail.address.name.clone());
                }
            }
            *self.site.dead_rails.lock() = dead;
        }
        Some(self.site.next_tick())
    }
}
