//! Brings a connection to the path that it should take: one that the core has chosen since, or its
//! own again after a fault has driven it to another or to a relay.

use std::net::IpAddr;
use std::time::Duration;

use anyccl_plugin_api::{Error, Result};
use anyccl_socket::{Dial, Endpoint, Instant, Network, Session};

use super::Sender;
use crate::paths::Destination;
use crate::socket::Socket;

/// How long one dial lasts, and the pause before the next. Only a busy connection dials.
const TRY_FOR: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(super) struct Homing {
    /// The addresses that it should be at. Empty until the first socket shows one.
    pub(super) home: Vec<IpAddr>,
    pub(super) dial: Option<(Dial, Instant)>,
    next: Instant,
    /// Whether it dials once even if the connection is idle.
    is_urgent: bool,
}

impl Homing {
    pub(super) fn new(home: Vec<IpAddr>) -> Self {
        Self {
            home,
            dial: None,
            next: Instant::now(),
            is_urgent: false,
        }
    }
}

impl Sender {
    pub(crate) fn steer(&mut self, destination: Destination) -> Result<()> {
        let target = &mut self.dialer.target;
        if destination.endpoint.id != target.destination.endpoint.id {
            return Err(Error::invalid("the address is that of another listener"));
        }
        self.dialer.homing = Homing {
            is_urgent: true,
            ..Homing::new(destination.wanted())
        };
        target.destination = destination;
        Ok(())
    }

    /// The data socket, unless it is relayed.
    pub(crate) fn direct_socket(&mut self) -> Option<&mut Socket> {
        self.dialer.address().and(self.data.as_mut())
    }

    /// The address of this host that the data leaves from, unless it is relayed or has no way.
    pub(crate) fn source(&self) -> Option<IpAddr> {
        (self.dialer.source()).filter(|_| self.data.is_some() || self.has_slept())
    }

    /// Gives a session on the right path, if the data socket is on another.
    pub(super) fn dial_home(&mut self) -> Option<Session> {
        let is_settled = self.data.is_some() && !self.is_resuming;
        let dialer = &mut self.dialer;
        let is_at = dialer.address();
        let (homing, target) = (&mut dialer.homing, &dialer.target);
        let endpoint = &target.destination.endpoint;
        let is_home = is_at.is_some_and(|at| homing.home.is_empty() || homing.home.contains(&at));
        if is_home || !is_settled || dialer.for_data.current.is_some() {
            homing.dial = None;
            return None;
        }
        let now = Instant::now();
        if homing.dial.is_none() && now >= homing.next && (self.is_watched || homing.is_urgent) {
            let mut endpoint = Endpoint::clone(endpoint);
            (endpoint.addresses)
                .retain(|each| homing.home.is_empty() || homing.home.contains(each));
            let network = Network {
                entrance: None,
                ..target.network.clone()
            };
            let dial = target.with_mtu(Dial::new(&network, &target.psk, &endpoint));
            (homing.dial, homing.is_urgent) = (Some((dial, now)), false);
        }
        let (dial, since) = homing.dial.as_mut()?;
        let outcome = dial.advance();
        if !matches!(outcome, Ok(None)) || now - *since > TRY_FOR {
            (homing.dial, homing.next) = (None, now + PAUSE);
        }
        outcome.ok().flatten()
    }
}
