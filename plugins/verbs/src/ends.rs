//! The ports of a connection's two ends, between which its paths run.

use crate::adapter::Route;
use crate::options::Options;
use crate::pairing::Pairing;
use crate::path::{Path, PathAddress};
use crate::port::{Port, PortAddress};

pub(crate) struct Ends {
    pub ports: Vec<Port>,
    pub peers: Vec<PortAddress>,
    pub is_sender: bool,
    pub first_packet: u32,
}

impl Ends {
    /// Turns the sender's and the receiver's into this end's and the other's, or back.
    pub fn own_first<T>(&self, [a, b]: [T; 2]) -> [T; 2] {
        if self.is_sender { [a, b] } else { [b, a] }
    }

    /// This end's port, and the other's.
    pub fn ports_of(&self, pairing: Pairing) -> (&Port, &PortAddress) {
        let [own, peer] = self.own_first(pairing.ports);
        (&self.ports[own], &self.peers[peer])
    }

    /// The way to the other end of a path.
    pub fn route(&self, path: &Path, to: PathAddress, options: &Options) -> (Route, PathAddress) {
        let (port, peer) = self.ports_of(path.pairing);
        let mut route = (port.address).route(peer, to.queue, self.first_packet, options);
        if !self.is_sender {
            route.traffic_class = options.offer_class;
        }
        (route, to)
    }
}
