//! Notices this host's ports going down, so that each connection need not wait for its own time-out.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use anyccl_socket::Instant;
use parking_lot::Mutex;

use crate::service::Chore;
use crate::site::Site;

/// A query is a system call, and on RoCE it takes a lock that the whole host shares.
const PERIOD: Duration = Duration::from_secs(2);

pub(crate) struct Watch {
    site: Arc<Site>,
    /// When it last looked, and since when each rail has been down.
    seen: Mutex<(Instant, Vec<Option<Instant>>)>,
}

impl Watch {
    pub fn new(site: Arc<Site>) -> Self {
        let seen = Mutex::new((Instant::now(), vec![None; site.rails.len()]));
        Self { site, seen }
    }
}

impl Chore for Watch {
    fn attend(&self, _: bool) -> Option<Vec<RawFd>> {
        let (looked, down_since) = &mut *self.seen.lock();
        // A link that only flaps keeps its paths.
        let grace = self.site.network.patience / 2;
        if looked.elapsed() >= PERIOD.min(grace) {
            *looked = Instant::now();
            let mut dead = Vec::new();
            for (rail, since) in self.site.rails.iter().zip(down_since) {
                *since = rail.is_down().then(|| since.unwrap_or(*looked));
                if since.is_some_and(|since| since.elapsed() >= grace) {
                    dead.push(rail.address.name.clone());
                }
            }
            *self.site.dead_rails.lock() = dead;
        }
        Some(Vec::new())
    }
}
