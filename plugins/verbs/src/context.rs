use std::collections::HashSet;
use std::time::Duration;

use anyccl_plugin_api::{Error, Host, Result};
use anyccl_socket::{Instant, Network, Spawner};
use parking_lot::Mutex;

use crate::adapter::Event;
use crate::bundle::{Bundle, Level};
use crate::options::Options;
use crate::port::{Port, PortAddress};
use crate::wire::MAX_PORTS;

/// How often every task runs, to see what has come by RDMA.
const TICK: Duration = Duration::from_millis(500);

/// What all connections of a plugin have in common.
pub(crate) struct Context {
    pub ports: Vec<Port>,
    pub options: Options,
    pub network: Network,
    pub host: Host,
    pub spawner: Spawner,
    /// When the ticks began.
    pub start: Instant,
    /// The names of the ports that have been down for some time.
    pub dead_ports: Mutex<Vec<String>>,
    /// The fatal events of the last few ticks, each with its NIC's name and its time.
    pub faults: Mutex<Vec<(String, Event, Instant)>>,
    /// The paths whose failure has been logged.
    pub warned: Mutex<HashSet<String>>,
}

impl Context {
    /// All tasks share their ticks, so that the reactor wakes once for all.
    pub fn next_tick(&self) -> Instant {
        let ticks = self.start.elapsed().div_duration_f64(TICK) as u32;
        self.start + TICK * (ticks + 1)
    }

    /// The ports of a bundle that are up now. Spare ones stand in if none of its own is.
    pub fn ports_of(&self, bundle: &Bundle) -> Result<Vec<Port>> {
        let mut reasons = Vec::new();
        let mut refresh = |place| self.refreshed(place).map_err(|why| reasons.push(why)).ok();
        let working = bundle.working.iter().map(|&port| (port, Level::Switch));
        let mut ports: Vec<_> = working.filter_map(&mut refresh).collect();
        let working = ports.len().max(1);
        let room = (working + self.options.spares).min(MAX_PORTS) - ports.len();
        ports.extend(bundle.spares.iter().copied().filter_map(refresh).take(room));
        for spare in ports.iter_mut().skip(working) {
            spare.address.is_spare = true;
        }
        match ports.is_empty() {
            true => Err(Error::failed(reasons.join("; "))),
            false => Ok(ports),
        }
    }

    /// Adds a spare port in each subnet in which the peer has a working port and `ports` has none.
    /// Where subnets are not routed to each other, that is the only way.
    pub fn add_neighbours(&self, ports: &mut Vec<Port>, bundle: &Bundle, peers: &[PortAddress]) {
        for peer in peers.iter().filter(|peer| !peer.is_spare) {
            let is_beside = |port: &Port| port.address.subnet() == peer.subnet();
            if ports.len() == MAX_PORTS || ports.iter().any(is_beside) {
                continue;
            }
            let mut spares = (bundle.spares.iter()).filter(|spare| is_beside(&self.ports[spare.0]));
            if let Some(mut port) = spares.find_map(|&spare| self.refreshed(spare).ok()) {
                port.address.is_spare = true;
                ports.push(port);
            }
        }
    }

    /// A port as it is now, which is so far from the working ones.
    fn refreshed(&self, (index, level): (usize, Level)) -> Result<Port, String> {
        let mut port = self.ports[index].refreshed(&self.options)?;
        port.address.is_far = level > self.options.direct_level;
        Ok(port)
    }

    /// Says once that a path which has failed works again.
    pub fn note_return(&self, path: &str) {
        if self.warned.lock().remove(path) {
            (self.host).info(format_args!("the RDMA path {path} is in use again"));
        }
    }

    /// Warns once, though many connections may have such a path.
    pub fn warn_of(&self, path: String, problem: &str) {
        if self.warned.lock().insert(path.clone()) {
            self.host.warn(format_args!(
                "the RDMA path {path} has failed: {problem}; going on over the other ports"
            ));
        }
    }
}
