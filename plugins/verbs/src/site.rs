use std::collections::HashSet;
use std::time::Duration;

use anyccl_plugin_api::{Error, Host, Result};
use anyccl_socket::{Instant, Network, Spawner};
use parking_lot::Mutex;

use crate::options::Options;
use crate::ports::Bundle;
use crate::rail::{Rail, RailAddress};
use crate::wire::MOST_RAILS;

/// How often every task runs, to see what has come by RDMA.
const TICK: Duration = Duration::from_millis(500);

/// What all connections of a plugin have in common.
pub(crate) struct Site {
    pub rails: Vec<Rail>,
    pub options: Options,
    pub network: Network,
    pub host: Host,
    pub spawner: Spawner,
    /// When the ticks began.
    pub start: Instant,
    /// The names of the rails whose ports have been down for some time.
    pub dead_rails: Mutex<Vec<String>>,
    /// The paths whose failure has been logged.
    pub warned: Mutex<HashSet<String>>,
}

impl Site {
    /// All tasks share their ticks, so that the reactor wakes once for all.
    pub fn next_tick(&self) -> Instant {
        let ticks = self.start.elapsed().div_duration_f64(TICK) as u32;
        self.start + TICK * (ticks + 1)
    }

    /// The rails of a port that are up now. Spare ones stand in if none of its own is.
    pub fn rails_of(&self, bundle: &Bundle) -> Result<Vec<Rail>> {
        let mut reasons = Vec::new();
        let mut refresh = |&rail: &usize| {
            let rail = self.rails[rail].refreshed(&self.options);
            rail.map_err(|reason| reasons.push(reason)).ok()
        };
        let mut rails: Vec<_> = bundle.working.iter().filter_map(&mut refresh).collect();
        let working = rails.len().max(1);
        let room = (working + self.options.spares).min(MOST_RAILS) - rails.len();
        rails.extend(bundle.spares.iter().filter_map(refresh).take(room));
        for spare in rails.iter_mut().skip(working) {
            spare.address.is_spare = true;
        }
        match rails.is_empty() {
            true => Err(Error::failed(reasons.join("; "))),
            false => Ok(rails),
        }
    }

    /// Adds a spare rail in each subnet in which the peer has a working rail and `rails` has none.
    /// Where subnets are not routed to each other, that is the only way.
    pub fn add_neighbours(&self, rails: &mut Vec<Rail>, bundle: &Bundle, peers: &[RailAddress]) {
        for peer in peers.iter().filter(|peer| !peer.is_spare) {
            let is_beside = |rail: &Rail| rail.address.subnet() == peer.subnet();
            if rails.len() == MOST_RAILS || rails.iter().any(is_beside) {
                continue;
            }
            let spares = bundle.spares.iter().map(|&rail| &self.rails[rail]);
            let mut spares = spares.filter(|rail| is_beside(rail));
            if let Some(mut rail) = spares.find_map(|rail| rail.refreshed(&self.options).ok()) {
                rail.address.is_spare = true;
                rails.push(rail);
            }
        }
    }

    /// Warns once, though many connections may have such a path.
    pub fn warn_of(&self, path: String, problem: &str) {
        if self.warned.lock().insert(path.clone()) {
            self.host.warn(format_args!(
                "the RDMA path {path} has failed: {problem}; going on over the other rails"
            ));
        }
    }
}
