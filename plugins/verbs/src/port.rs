//! The ports of this host's NICs that can carry data, and how they are addressed.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::{fmt, io};

use anyccl_plugin_api::{Error, Host, Result};
use serde::{Deserialize, Serialize};

use crate::adapter::{Adapter, Gid, Queue, Route};
use crate::memlock;
use crate::memory::Nic;
use crate::options::Options;

#[derive(Clone)]
pub(crate) struct Port {
    pub nic: Arc<Nic>,
    number: u8,
    pkey: u16,
    /// Whether its queues negotiate their vendor's options.
    pub has_ece: bool,
    pub address: PortAddress,
}

/// What the other end is told about a port.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct PortAddress {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub fabric: Fabric,
    pub lid: u16,
    pub gid: [u8; 16],
    pub gid_index: u8,
    pub needs_gid: bool,
    pub mtu: u32,
    /// The most bytes in one request.
    pub longest: u32,
    /// Megabytes a second.
    pub speed: u32,
    /// Whether it carries data only once the others have died.
    pub is_spare: bool,
    /// Whether it is too far from the working ports to use the memory of a device beside those.
    pub is_far: bool,
}

/// Ports of different fabrics cannot reach each other.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) enum Fabric {
    /// An InfiniBand subnet, by its prefix.
    Subnet(u64),
    /// InfiniBand subnets that routers join, whose ports have a floating LID in their GIDs.
    Routed,
    Ipv4,
    Ipv6,
    /// RoCE v1.
    Ethernet,
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Subnet(prefix) => write!(f, "subnet {prefix:016x}"),
            Self::Routed => f.write_str("routed InfiniBand"),
            Self::Ipv4 => f.write_str("RoCE v2 over IPv4"),
            Self::Ipv6 => f.write_str("RoCE v2 over IPv6"),
            Self::Ethernet => f.write_str("RoCE v1"),
        }
    }
}

/// Finds the usable ports of one link layer, or says for each port why it is not one.
pub(crate) fn discover(
    adapters: Vec<Result<Box<dyn Adapter>, String>>,
    options: &Options,
    host: &Host,
) -> Result<Vec<Port>> {
    let mut ports = Vec::new();
    let mut reasons = Vec::new();
    for adapter in adapters {
        let nic = match adapter {
            Ok(adapter) => Arc::new(Nic::new(adapter)),
            Err(reason) => {
                reasons.push(reason);
                continue;
            }
        };
        for number in 1..=nic.adapter.port_count() {
            match Port::probe(&nic, number, options) {
                Ok(port) => ports.push(port),
                Err(reason) => reasons.push(format!("{}:{number} {reason}", nic.adapter.name())),
            }
        }
    }
    if ports.is_empty() {
        let layer = layer(options.is_ethernet);
        return Err(Error::unavailable(match reasons.is_empty() {
            true => "libibverbs finds no RDMA device".into(),
            false => format!("no {layer} port can be used: {}", reasons.join("; ")),
        }));
    }
    reasons.iter().for_each(|reason| host.info(reason));
    for Port { address, .. } in &ports {
        host.info(format_args!("{address}, MTU {}", address.mtu));
    }
    Ok(ports)
}

impl Port {
    /// The same port as it is now. A link that has flapped may have another LID or GID index.
    pub fn refreshed(&self, options: &Options) -> Result<Self, String> {
        let port = Self::at(&self.nic, self.number, options);
        port.map_err(|reason| format!("{} {reason}", self.address.name))
    }

    /// A port that cannot be queried is not known to be down.
    pub fn is_down(&self) -> bool {
        (self.nic.adapter.port(self.number)).is_ok_and(|state| !state.is_active)
    }

    /// Makes a queue with room for that many pending requests and receives.
    pub fn queue(&self, requests: u32, receives: u32) -> io::Result<Box<dyn Queue>> {
        (self.nic.adapter).queue(self.number, self.pkey, requests, receives)
    }

    fn probe(nic: &Arc<Nic>, number: u8, options: &Options) -> Result<Self, String> {
        if !options.hca.allows(nic.adapter.name(), number) {
            return Err(format!("is ruled out by NCCL_IB_HCA={}", options.hca.text));
        }
        let port = Self::at(nic, number, options)?;
        port.queue(1, 1).map_err(|error| {
            let advice = memlock::advice(&error, memlock::LEAST_BYTES);
            let partition = match options.pkey {
                0 => String::new(),
                pkey => format!(" with NCCL_IB_PKEY={pkey}, an index into its table of keys"),
            };
            format!("makes no reliable connection{partition}: {error}{advice}")
        })?;
        Ok(port)
    }

    fn at(nic: &Arc<Nic>, number: u8, options: &Options) -> Result<Self, String> {
        let is_ethernet = options.is_ethernet;
        let unreadable = |error| format!("cannot be queried: {error}");
        let state = nic.adapter.port(number).map_err(unreadable)?;
        if state.is_ethernet != is_ethernet {
            return Err(format!("is {}", layer(state.is_ethernet)));
        }
        if !state.is_active {
            return Err(match is_ethernet {
                true => "is down: check its cable".into(),
                false => "is down: check its cable and the subnet manager".into(),
            });
        }
        let gids = nic.adapter.gids(number).map_err(unreadable)?;
        let gid = match is_ethernet {
            true => choose_gid(&gids, options)?,
            false => {
                let routable = |gid: &&Gid| gid.index == 1 && floating_lid(&gid.bytes) != 0;
                let first = gids.iter().find(|gid| gid.index == 0);
                *(gids.iter().find(routable).or(first)).ok_or("has no GID")?
            }
        };
        let ip = Ipv6Addr::from(gid.bytes);
        let address = PortAddress {
            name: format!("{}:{number}", nic.adapter.name()),
            fabric: match (is_ethernet, gid.is_roce_v2, ip.to_ipv4_mapped()) {
                (false, ..) if gid.index == 1 => Fabric::Routed,
                (false, ..) => Fabric::Subnet((ip.to_bits() >> 64) as u64),
                (true, false, _) => Fabric::Ethernet,
                (true, true, Some(_)) => Fabric::Ipv4,
                (true, true, None) => Fabric::Ipv6,
            },
            lid: state.lid,
            gid: gid.bytes,
            gid_index: gid.index as u8,
            needs_gid: is_ethernet || state.needs_gid,
            mtu: state.mtu,
            longest: state.longest,
            speed: (state.speed / 1_000_000).max(1) as u32,
            is_spare: false,
            is_far: false,
        };
        Ok(Self {
            nic: nic.clone(),
            number,
            pkey: options.pkey,
            has_ece: options.has_ece,
            address,
        })
    }
}

impl PortAddress {
    /// Whether a peer's numbers can be calculated with.
    pub fn is_sane(&self) -> bool {
        let is_an_mtu = self.mtu.is_power_of_two() && (256..=4096).contains(&self.mtu);
        is_an_mtu && self.longest >= 256 && self.speed > 0 && self.name.len() <= 80
    }

    /// A guess at the IP subnet: ports that share it surely reach each other, and others may.
    pub fn subnet(&self) -> (Fabric, u128) {
        let gid = u128::from_be_bytes(self.gid);
        let prefix = match self.fabric {
            Fabric::Ipv4 => gid >> 8,
            Fabric::Routed => gid >> 64 & 0xffff,
            _ => gid >> 64,
        };
        (self.fabric, prefix)
    }

    pub fn route(&self, to: &Self, queue: u32, first_packet: u32, options: &Options) -> Route {
        let crosses_a_router = self.fabric == Fabric::Routed && self.subnet() != to.subnet();
        let is_global = self.needs_gid || to.needs_gid || crosses_a_router;
        Route {
            queue,
            first_packet: first_packet & 0xff_ffff,
            lid: if crosses_a_router {
                floating_lid(&to.gid)
            } else {
                to.lid
            },
            global: is_global.then_some((self.gid_index, to.gid)),
            mtu: self.mtu.min(to.mtu),
            traffic_class: options.traffic_class,
            service_level: options.service_level,
            timeout: options.timeout,
            retries: options.retries,
        }
    }
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        let ip = Ipv6Addr::from(self.gid).to_canonical();
        match self.fabric {
            Fabric::Subnet(_) | Fabric::Routed => write!(f, "{name} (LID {})", self.lid),
            _ => write!(f, "{name} (GID {}, {ip})", self.gid_index),
        }
    }
}

/// The LID by which other InfiniBand subnets reach a port, or zero.
fn floating_lid(gid: &[u8; 16]) -> u16 {
    u16::from_be_bytes([gid[4], gid[5]])
}

/// Takes a RoCE v2 entry of the preferred IP version, and if it can, one whose address routers pass
/// on. Tables have gaps, and in a container or after a change of address the entry may be anywhere.
fn choose_gid(gids: &[Gid], options: &Options) -> Result<Gid, String> {
    let present = gids.iter().filter(|gid| gid.bytes != [0; 16]);
    if let Some(index) = options.gid_index {
        let indices: Vec<_> = present.clone().map(|gid| gid.index).collect();
        let found = present.copied().find(|gid| gid.index == u32::from(index));
        return found.ok_or_else(|| {
            format!("has no GID {index}, which NCCL_IB_GID_INDEX asks for, but only {indices:?}")
        });
    }
    // A route has one byte for the index.
    let candidates = present.filter(|gid| gid.is_roce_v2 && gid.index <= u32::from(u8::MAX));
    let ranked = candidates.filter_map(|gid| {
        let ip = Ipv6Addr::from(gid.bytes);
        // Every interface has such an address, whether or not it is meant for use.
        let is_usable = !ip.is_unicast_link_local();
        let ip = ip.to_canonical();
        let is_link_local = matches!(ip, IpAddr::V4(ip) if ip.is_link_local());
        let rank = (
            is_link_local,
            ip.is_ipv6() != options.prefers_ipv6,
            gid.index,
        );
        let is_in_range = options
            .address_range
            .is_none_or(|range| range.contains(&ip));
        (is_usable && is_in_range).then_some((rank, *gid))
    });
    let best = ranked.min_by_key(|&(rank, _)| rank).map(|(_, gid)| gid);
    best.ok_or_else(|| match options.address_range {
        Some(range) => format!("has no RoCE v2 GID in NCCL_IB_ADDR_RANGE={range}"),
        None => {
            "has no routable RoCE v2 GID: give its interface an IP address, or choose another GID \
                 with NCCL_IB_GID_INDEX"
                .into()
        }
    })
}

fn layer(is_ethernet: bool) -> &'static str {
    if is_ethernet { "RoCE" } else { "InfiniBand" }
}
