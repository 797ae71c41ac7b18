//! Opens one socket to a receiver.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyccl_plugin_api::abi::STATUS_PEER_LOST;
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::{Dial, Instant, Network, PreSharedKey, Session};

use super::paths::{Paths, Permit};
use crate::fault::{Fault, Path};
use crate::paths::Destination;

/// An attempt to reach a stopped process must not hold up those to reach others.
const LONGEST_PERMIT: Duration = Duration::from_secs(2);

/// All that it takes to connect to a receiver.
#[derive(Debug)]
pub(crate) struct Target {
    pub(crate) network: Network,
    pub(crate) psk: PreSharedKey,
    pub(crate) destination: Destination,
    pub(crate) paths: Arc<Paths>,
    /// How long the receiver's process may be stopped, while its host accepts connections.
    pub(crate) stop_patience: Duration,
}

#[derive(Debug)]
pub(super) struct Attempt {
    pub(super) dial: Option<Dial>,
    start: Instant,
    /// Whether the receiver closed the last socket, as a process does when it ends and a firewall
    /// does not. A refusal then only confirms that.
    pub(super) expects_refusal: bool,
    pub(super) permit: Option<Permit>,
}

impl Attempt {
    pub(super) fn after(pause: Duration) -> Self {
        Self {
            dial: None,
            start: Instant::now() + pause,
            expects_refusal: false,
            permit: None,
        }
    }

    /// Whether it has waited for longer than a stopped process and a cut together can explain.
    pub(super) fn is_overdue(&self, target: &Target) -> bool {
        Instant::now() > self.start + target.network.patience + target.stop_patience
    }

    /// `path` is where the receiver last answered, and `proved` that address unless a relay lay
    /// between. It must not be called after a session or an error.
    pub(super) fn advance(
        &mut self,
        target: &Target,
        path: Option<Path>,
        proved: Option<IpAddr>,
    ) -> Result<Option<Session>> {
        if Instant::now() < self.start {
            return Ok(None);
        }
        self.permit
            .take_if(|_| self.start.elapsed() > LONGEST_PERMIT);
        let dial = self.dial.get_or_insert_with(|| target.dial(proved));
        if self.expects_refusal {
            dial.believe_refusals();
        }
        let error = match dial.advance() {
            Ok(session) => return Ok(session),
            Err(error) if error.status == STATUS_PEER_LOST => error,
            Err(own) => return Err(own),
        };
        // A damaged handshake looks like the answer of another job.
        let advice = match (dial.met_stranger(), path) {
            (true, Some(_)) if self.start.elapsed() <= target.network.patience => {
                self.dial = None;
                return Ok(None);
            }
            (true, Some(path)) => format!("or {}", Fault::Damage.error(path)),
            (true, None) => "or the path there damages data".into(),
            (false, Some(path)) if !dial.is_refused() => {
                format!("check the routes and firewalls of {path}")
            }
            (false, _) => return Err(error),
        };
        Err(Error::new(error.status, format!("{error}; {advice}")))
    }
}

impl Target {
    fn dial(&self, proved: Option<IpAddr>) -> Dial {
        let endpoint = &self.destination.endpoint;
        let dial = self.with_mtu(match proved {
            Some(address) => Dial::redial(&self.network, &self.psk, endpoint, address),
            None => Dial::new(&self.network, &self.psk, endpoint),
        });
        match self.destination.may_be_relayed {
            true => dial,
            false => dial.without_relay(),
        }
    }

    pub(super) fn with_mtu(&self, dial: Dial) -> Dial {
        match self.paths.mtu(&self.destination.endpoint.addresses) {
            Some(mtu) => dial.with_mtu(mtu),
            None => dial,
        }
    }
}
