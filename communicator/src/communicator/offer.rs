//! Which ranks could share a vendor's library.

use std::collections::{BTreeMap, BTreeSet};

use anyccl_plugin_api::abi::{ROLE_NCCL_ADAPTER, ROLE_RDMA};
use anyccl_settings::VendorMode;
use serde::{Deserialize, Serialize};

use crate::planner::Topology;
use crate::{Device, Rank, Runtime};

/// What a rank whose device plugin can drive a vendor's library tells the others at start-up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Offer {
    /// Whether the user has turned the library off, and whether it is to overrule the cost model.
    pub is_off: bool,
    pub is_forced: bool,
    /// As [`Settings::forces_own_algorithms`](crate::Settings::forces_own_algorithms).
    pub forces_algorithms: bool,
    /// The host that the library was told it is on, or empty.
    pub alias: String,
    pub reach: Reach,
}

/// The other hosts with which a rank would share the library.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Reach {
    None,
    /// Those that it reaches by one of these transports.
    Fabric(Vec<String>),
    All,
}

/// A host joins a group if it reaches so many of the group's hosts, which keeps the search linear.
const MOST_HOSTS_TRIED: usize = 32;

impl Offer {
    /// `None` means that the device's plugin drives no library.
    pub fn of(runtime: &Runtime, device: &Device) -> Option<Self> {
        let settings = runtime.settings();
        Some(Self {
            alias: device.context().vendor_alias()?,
            is_off: settings.vendor == VendorMode::Off,
            is_forced: settings.vendor == VendorMode::Always,
            forces_algorithms: settings.forces_own_algorithms(),
            reach: match settings.vendor_across_hosts {
                // The library would send in the clear.
                _ if settings.encrypt => Reach::None,
                Some(false) => Reach::None,
                Some(true) => Reach::All,
                // Over TCP anyccl is the faster, and compresses.
                None => Reach::Fabric(runtime.plugins_with(ROLE_RDMA | ROLE_NCCL_ADAPTER)),
            },
        })
    }

    fn reaches_by(&self, transport: &str) -> bool {
        match &self.reach {
            Reach::None => false,
            Reach::Fabric(transports) => transports.iter().any(|each| each == transport),
            Reach::All => true,
        }
    }
}

/// Each set of ranks with one device plugin, on two or more hosts, that could share a library.
pub(super) fn across_hosts(topology: &Topology, offers: &[Option<Offer>]) -> Vec<Vec<Rank>> {
    let mut groups: Vec<Vec<Vec<(Rank, &Offer)>>> = Vec::new();
    let hosts = by_host(topology, offers).into_iter();
    let hosts = hosts.filter(|host| host.iter().all(|(_, offer)| offer.reach != Reach::None));
    for host in hosts.filter(|host| objection(topology, host).is_none()) {
        let plugin = |host: &[(Rank, &Offer)]| &topology.member(host[0].0).device.plugin;
        let is_joined = |other: &Vec<(Rank, &Offer)>| {
            let transport = || topology.route(host[0].0, other[0].0).transport;
            let mut offers = host.iter().chain(other).map(|&(_, offer)| offer);
            plugin(&host) == plugin(other) && offers.all(|offer| offer.reaches_by(transport()))
        };
        let mut earlier = groups.iter_mut();
        match earlier.find(|group| group.iter().take(MOST_HOSTS_TRIED).all(is_joined)) {
            Some(group) => group.push(host),
            None => groups.push(vec![host]),
        }
    }
    let groups = groups.into_iter().filter(|hosts| hosts.len() > 1);
    let ranks = groups.map(|hosts| BTreeSet::from_iter(hosts.iter().flatten().map(|each| each.0)));
    ranks.map(Vec::from_iter).collect()
}

/// Each set of two or more ranks with one host and device plugin that all make an offer, and why
/// its library must not even be loaded, if so. `offers` has an entry for each rank.
pub(super) fn within_hosts(
    topology: &Topology,
    offers: &[Option<Offer>],
) -> Vec<(Vec<Rank>, Option<String>)> {
    let groups = by_host(topology, offers).into_iter();
    let groups = groups.filter(|members| members.len() > 1);
    let judged = groups.map(|members| {
        let ranks = members.iter().map(|&(rank, _)| rank).collect();
        (ranks, objection(topology, &members))
    });
    judged.collect()
}

fn by_host<'a>(topology: &Topology, offers: &'a [Option<Offer>]) -> Vec<Vec<(Rank, &'a Offer)>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (rank, offer) in topology.ranks().zip(offers) {
        if let Some(offer) = offer {
            let member = topology.member(rank);
            let group = groups.entry((&member.host, &member.device.plugin));
            group.or_default().push((rank, offer));
        }
    }
    groups.into_values().collect()
}

fn objection(topology: &Topology, members: &[(Rank, &Offer)]) -> Option<String> {
    if topology.policy().reproducible {
        return Some("reproducible mode fixes the order of a reduction".into());
    }
    if members.iter().any(|(_, offer)| offer.forces_algorithms) {
        return Some("an algorithm is forced".into());
    }
    let mut devices = BTreeSet::new();
    members.iter().find_map(|&(rank, offer)| {
        if offer.is_off {
            return Some(format!("{rank} has ANYCCL_VENDOR=off"));
        }
        let is_new = devices.insert((&topology.member(rank).device.id, &offer.alias));
        (!is_new).then(|| format!("{rank} shares its device with another"))
    })
}

#[cfg(test)]
mod tests {
    use anyccl_plans::read_members;
    use anyccl_topology::Policy;

    use super::*;

    fn offer(alias: &str) -> Option<Offer> {
        Some(Offer {
            is_off: false,
            is_forced: false,
            forces_algorithms: false,
            alias: alias.into(),
            reach: Reach::Fabric(vec!["ib".into()]),
        })
    }

    /// Nothing keeps a library from running calls that differ between hosts.
    #[test]
    fn no_library_spans_hosts_unless_the_user_asks() {
        let settings = crate::Settings::from_variables([]).unwrap();
        assert_eq!(settings.vendor_across_hosts, Some(false));
    }

    #[test]
    fn hosts_share_a_library_if_they_have_one_vendor_and_one_fabric() {
        let host = |plugin, domain| {
            let ib = format!(r#"{{"transport": "ib", "domain": "{domain}"}}"#);
            let ports = format!(r#"[{{"transport": "shm"}}, {ib}, {{"transport": "tcp"}}]"#);
            format!(r#"{{"devices": [{{"plugin": "{plugin}", "count": 2}}], "ports": {ports}}}"#)
        };
        let hosts = [
            host("cuda", "one"),
            host("hip", "one"),
            host("cuda", "another"),
            host("cuda", "one"),
            host("hip", "one"),
        ];
        let file = format!(r#"{{"hosts": [{}]}}"#, hosts.join(","));
        let members = read_members(file.as_bytes()).unwrap();
        let topology = Topology::new(members, Policy::default()).unwrap();
        let mut offers = vec![offer(""); 10];
        let [cuda, hip] = [[0, 1, 6, 7], [2, 3, 8, 9]].map(|ranks| ranks.map(Rank).to_vec());
        assert_eq!(across_hosts(&topology, &offers), [cuda, hip.clone()]);
        offers[7].as_mut().unwrap().reach = Reach::None;
        assert_eq!(across_hosts(&topology, &offers), [hip]);
    }

    #[test]
    fn ranks_share_a_device_and_a_library_only_under_different_aliases() {
        let file = r#"{"hosts": [{"devices": [{"plugin": "cuda", "count": 2}]}]}"#;
        let mut members = read_members(file.as_bytes()).unwrap();
        members[1].device = members[0].device.clone();
        let topology = Topology::new(members, Policy::default()).unwrap();
        let objection = |aliases: [&str; 2]| {
            let offers = aliases.map(offer);
            within_hosts(&topology, &offers).remove(0).1
        };
        assert_eq!(objection(["one", "two"]), None);
        assert!(objection(["", ""]).unwrap().contains("shares its device"));
    }
}
