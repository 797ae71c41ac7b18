//! Addresses as people write them, and the id of a rendezvous at such an address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs};
use std::time::Duration;

use anyccl_settings::{Launch, Settings, literal, split_address};
use anyccl_socket::Endpoint;

use crate::id::{Fixed, hash, spare_port};
use crate::{Error, Instant, Result, UniqueId, interfaces};

/// How long a name may take to appear, outside Kubernetes.
const LATE_NAME: Duration = Duration::from_secs(10);
const BETWEEN_LOOKUPS: Duration = Duration::from_millis(500);

impl UniqueId {
    /// An id that every rank can make for itself from `HOST:PORT`, where rank 0 will listen.
    ///
    /// It holds no secret. Ranks prove `ANYCCL_SECRET` to each other, or else the user's key file.
    pub fn at(address: &str) -> Result<Self> {
        let (host, port) = host_and_port(address)?;
        at_host(host, port, Fixed::default(), Duration::ZERO)
    }
}

/// The id that `NCCL_COMM_ID` gives, if it is set.
pub fn configured_id(settings: &Settings) -> Option<Result<UniqueId>> {
    configured(settings, Fixed::default())
}

fn configured(settings: &Settings, fixed: Fixed) -> Option<Result<UniqueId>> {
    let id = host_and_port(settings.rendezvous.as_ref()?)
        .and_then(|(host, port)| at_host(host, port, fixed, patience(settings)));
    Some(id.map_err(|error| error.within("NCCL_COMM_ID")))
}

/// The id that each rank of a launcher's job makes for itself.
pub fn launched_id(settings: &Settings, launch: &Launch) -> Result<UniqueId> {
    let mut fixed = Fixed {
        everywhere: launch.is_on_one_host == Some(false),
        may_move: false,
    };
    if let Some(id) = configured(settings, fixed) {
        return id;
    }
    fixed.may_move = true;
    let Some(mut host) = launch.host.as_deref() else {
        return Err(Error::argument(
            "the ranks have no rendezvous address; set MASTER_ADDR=HOST or NCCL_COMM_ID=HOST:PORT \
                 on all of them, where HOST is that of rank 0, as in `mpirun -x MASTER_ADDR=HOST`",
        ));
    };
    // The port after that of PyTorch's store is one that a firewall can be told of.
    let mut port = launch.port.checked_add(1).unwrap_or(u16::MAX - 1);
    if launch.is_on_one_host == Some(true) {
        // But it is also the first that people give to their second job.
        let job = settings.job(launch.size).unwrap_or_default();
        port = spare_port(hash(&[job.as_bytes(), &port.to_le_bytes()]));
        // Whoever chooses interfaces may have put each rank in a container.
        if settings.interfaces.is_none() {
            host = "127.0.0.1";
        }
    }
    at_host(host, port, fixed, patience(settings)).map_err(|error| error.within("MASTER_ADDR"))
}

fn host_and_port(address: &str) -> Result<(&str, u16)> {
    let parts = match split_address(address) {
        (host, Some(port)) => Some((host, port)),
        // An IPv6 address without brackets, whose port looked like a part of it.
        (all, None) => all
            .rsplit_once(':')
            .filter(|part| literal(part.0).is_some()),
    };
    match parts.map(|(host, port)| (host, port.parse())) {
        Some((host, Ok(port @ 1..))) => Ok((host, port)),
        _ => Err(Error::argument(format_args!(
            "{address:?} is not a usable HOST:PORT: it must end in a port from 1 to 65535"
        ))),
    }
}

fn at_host(host: &str, port: u16, mut fixed: Fixed, patience: Duration) -> Result<UniqueId> {
    let mut addresses = resolve(host, patience)?;
    // Other hosts may get other addresses for a name. Debian maps a host's own to 127.0.1.1.
    let is_name = literal(host).is_none() && !host.to_lowercase().starts_with("localhost");
    fixed.everywhere |= is_name || addresses.iter().any(IpAddr::is_unspecified);
    for address in addresses.iter_mut().filter(|a| a.is_unspecified()) {
        *address = match address {
            IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        };
    }
    if fixed.everywhere && addresses.iter().all(IpAddr::is_loopback) {
        // The id may be handed to other hosts.
        addresses.extend(interfaces::routable()?);
    }
    let endpoint = Endpoint {
        id: [0; _],
        port,
        addresses,
    };
    Ok(UniqueId::unopened(&endpoint, fixed))
}

/// IPv4 first.
fn resolve(host: &str, patience: Duration) -> Result<Vec<IpAddr>> {
    let start = Instant::now();
    let mut has_warned = false;
    let found = loop {
        match (host, 0).to_socket_addrs() {
            Ok(found) => break found,
            Err(error) if start.elapsed() >= patience => {
                let problem = format!("cannot find the host {host:?}: {error}");
                return Err(Error::argument(problem));
            }
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!("waiting up to {patience:?} for the name {host:?}: {error}");
            }
            Err(_) => std::thread::sleep(BETWEEN_LOOKUPS),
        }
    };
    let mut found: Vec<_> = found.map(|each| each.ip().to_canonical()).collect();
    found.sort_by_key(IpAddr::is_ipv6);
    found.dedup();
    Ok(found)
}

fn patience(settings: &Settings) -> Duration {
    match settings.environment.has_late_names() {
        true => settings.start_up_timeout(),
        false => settings.start_up_timeout().min(LATE_NAME),
    }
}
