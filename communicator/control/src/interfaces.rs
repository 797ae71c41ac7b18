//! Which IP interfaces a rank uses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyccl_socket::Interface;

use crate::{Error, Result};
use anyccl_settings::{NameFilter, Settings};

/// The allowed interfaces, best first, each with one address of each allowed family. There is at least one.
pub fn usable(settings: &Settings) -> Result<Vec<Interface>> {
    let found = all()?;
    let chosen = choose(&found, settings.interfaces.as_ref(), settings.ipv6);
    if chosen.is_empty() {
        let filter = settings.interfaces.as_ref().map_or("", |filter| &filter.0);
        return Err(Error::argument(format_args!(
            "no IP interface fits NCCL_SOCKET_IFNAME={filter} and NCCL_SOCKET_FAMILY; host {} has {}",
            settings.host,
            describe(&found),
        )));
    }
    Ok(chosen)
}

/// Every address of every interface that is up.
pub(crate) fn all() -> Result<Vec<Interface>> {
    let found = if_addrs::get_if_addrs().map_err(|e| Error::system("list the IP interfaces", e))?;
    let found = found.into_iter().filter(if_addrs::Interface::is_oper_up);
    let found = found.map(|interface| Interface {
        address: interface.ip(),
        name: interface.name,
    });
    Ok(found.collect())
}

/// This host's addresses but for loopback and link-local ones, IPv4 first.
pub(crate) fn routable() -> Result<Vec<IpAddr>> {
    let mut addresses: Vec<_> = all()?.into_iter().map(|each| each.address).collect();
    addresses.retain(|address| match address {
        IpAddr::V4(address) => !address.is_loopback(),
        IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
    });
    addresses.sort_by_key(IpAddr::is_ipv6);
    Ok(addresses)
}

/// What ranks use that all share one network stack.
pub fn loopback(settings: &Settings) -> Interface {
    Interface {
        name: "lo".into(),
        address: match settings.ipv6 {
            Some(true) => Ipv6Addr::LOCALHOST.into(),
            _ => Ipv4Addr::LOCALHOST.into(),
        },
    }
}

/// `NAME=ADDRESS,NAME=ADDRESS`, as net plugins get it.
pub fn describe(interfaces: &[Interface]) -> String {
    let pair = |each: &Interface| format!("{}={}", each.name, each.address);
    Vec::from_iter(interfaces.iter().map(pair)).join(",")
}

fn choose(found: &[Interface], filter: Option<&NameFilter>, ipv6: Option<bool>) -> Vec<Interface> {
    // Without a filter, NCCL's order of preference: the first that matches anything.
    let defaults =
        ["ib", "^docker,lo,virbr", "docker", "lo", "virbr"].map(|list| NameFilter(list.into()));
    let filters = filter.map_or(&defaults[..], std::slice::from_ref);
    let families = ipv6.map_or(vec![false, true], |ipv6| vec![ipv6]);
    for filter in filters {
        let mut chosen: Vec<Interface> = Vec::new();
        for &ipv6 in &families {
            let known = chosen.len();
            for interface in found {
                let fits = filter.allows(&interface.name) && interface.address.is_ipv6() == ipv6;
                let is_new = chosen[known..].iter().all(|old| old.name != interface.name);
                chosen.extend((fits && is_new).then(|| interface.clone()));
            }
        }
        // Every address costs a socket in each listener, and one is enough within a host.
        let first_loopback = chosen.iter().find(|i| i.address.is_loopback()).cloned();
        chosen.retain(|interface| !interface.address.is_loopback());
        chosen.extend(first_loopback);
        if !chosen.is_empty() {
            return chosen;
        }
    }
    Vec::new()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn real_interfaces_beat_virtual_ones_unless_the_user_chooses() {
        let found = [
            ("lo", "127.0.0.1"),
            ("lo", "::1"),
            ("docker0", "192.0.2.1"),
            ("eth0", "2001:db8::1"),
            ("eth0", "198.51.100.1"),
        ];
        let found = found.map(|(name, address)| Interface {
            name: name.into(),
            address: address.parse().unwrap(),
        });
        let chosen = |filter: Option<&str>, ipv6| {
            let filter = filter.map(|filter| NameFilter(filter.into()));
            describe(&choose(&found, filter.as_ref(), ipv6))
        };
        assert_eq!(chosen(None, None), "eth0=198.51.100.1,eth0=2001:db8::1");
        assert_eq!(chosen(None, Some(true)), "eth0=2001:db8::1");
        assert_eq!(chosen(Some("lo"), None), "lo=127.0.0.1");
        assert_eq!(
            chosen(Some("^docker"), None),
            "eth0=198.51.100.1,eth0=2001:db8::1,lo=127.0.0.1"
        );
        assert_eq!(chosen(Some("wlan"), None), "");
    }
}
