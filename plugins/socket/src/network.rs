use std::ffi::CString;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use anyccl_plugin_api::{Error, Host, Result};

use crate::{Entrance, ProcessTag};

/// What the user allows of this host's IP network.
#[derive(Clone, Debug)]
pub struct Network {
    /// Best first. There is at least one, and a name may come with several addresses.
    pub interfaces: Vec<Interface>,
    /// The ports to listen on, or any.
    pub ports: Option<RangeInclusive<u16>>,
    /// How long a peer may be out of reach before it counts as lost.
    pub patience: Duration,
    /// What the ids of listeners start with, so that relays know their process.
    pub tag: Option<ProcessTag>,
    /// Where dials go that have no path of their own.
    pub entrance: Option<Entrance>,
}

/// An address of this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// Without a scope.
    pub address: IpAddr,
}

impl Network {
    /// Reads the options that the core gives every net plugin.
    pub fn of(host: &Host) -> Result<Self> {
        let interfaces: String = host.setting("interfaces")?.unwrap_or_default();
        let ports = host.setting::<String>("port_range")?.map(|text| {
            let (first, last) = text.split_once('-').unwrap_or_default();
            match (first.parse(), last.parse()) {
                (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
                _ => Err(Error::invalid(format!(
                    "option port_range is {text:?}, and not FIRST-LAST"
                ))),
            }
        });
        let seconds = host.setting("patience")?.unwrap_or(20.0);
        let patience = Duration::try_from_secs_f64(seconds)
            .map_err(|error| Error::invalid(format!("option patience is {seconds}: {error}")))?;
        let entrance = host.setting::<Entrance>("relay")?;
        Ok(Self {
            tag: entrance.as_ref().map(|entrance| entrance.tag),
            entrance,
            ..Self::parse(&interfaces, ports.transpose()?, patience)?
        })
    }

    /// Reads interfaces as `NAME=ADDRESS,NAME=ADDRESS`.
    pub fn parse(
        interfaces: &str,
        ports: Option<RangeInclusive<u16>>,
        patience: Duration,
    ) -> Result<Self> {
        if interfaces.is_empty() {
            return Err(Error::unavailable(
                "no network interface is up and allowed; check NCCL_SOCKET_IFNAME",
            ));
        }
        let interfaces = interfaces.split(',').map(|entry| {
            let (name, address) = entry.trim().split_once('=').unwrap_or_default();
            let address = address.parse().map_err(|_| {
                Error::invalid(format!(
                    "option interfaces has {entry:?} where NAME=ADDRESS belongs, such as \
                     eth0=192.0.2.1"
                ))
            })?;
            let name = name.to_owned();
            Ok(Interface { name, address })
        });
        Ok(Self {
            interfaces: interfaces.collect::<Result<_>>()?,
            ports,
            patience,
            tag: None,
            entrance: None,
        })
    }

    /// The same, with the addresses of that interface first.
    pub fn preferring(&self, name: &str) -> Self {
        let mut network = self.clone();
        network.interfaces.sort_by_key(|each| each.name != name);
        network
    }

    /// A link-local address has a meaning only together with a local interface: its own if it is
    /// this host's, or else the best one that has IPv6.
    pub(crate) fn scoped(&self, address: IpAddr, port: u16) -> SocketAddr {
        let mut scoped = SocketAddr::new(address, port);
        if let SocketAddr::V6(scoped) = &mut scoped
            && scoped.ip().is_unicast_link_local()
        {
            let usable = self.interfaces.iter().filter(|i| i.address.is_ipv6());
            let interface = usable.min_by_key(|interface| interface.address != address);
            let name = interface.and_then(|interface| CString::new(&*interface.name).ok());
            // SAFETY: the name is terminated text.
            scoped.set_scope_id(name.map_or(0, |n| unsafe { libc::if_nametoindex(n.as_ptr()) }));
        }
        scoped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_link_local_addresses_get_the_local_scope() {
        let network = Network::parse("lo=fe80::1", None, Duration::ZERO).unwrap();
        let scoped = |address: &str| network.scoped(address.parse().unwrap(), 80).to_string();
        assert_eq!(scoped("fe80::2"), "[fe80::2%1]:80");
        assert_eq!(scoped("fd00::2"), "[fd00::2]:80");
    }
}
