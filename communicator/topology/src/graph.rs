//! The network between hosts, where it is more than one switch that joins them all.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, VecDeque};

use serde::{Deserialize, Serialize};

/// The bytes a second from which the hosts' own work counts for as much as the wire.
const FAST: u64 = 1_000_000_000;

/// What joins the hosts. A transport without a network here joins all ports of a domain.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Graph {
    /// Its switches and cables.
    pub networks: Vec<Network>,
    /// The hosts with several ports. Messages between them get enough lanes to use them all.
    pub multihomed: BTreeSet<String>,
}

/// Ports that all reach each other: a switch, or a cable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network {
    /// The name of the net plugin.
    pub transport: String,
    /// Whether its hosts pass on the traffic of pairs that share no network.
    pub relays: bool,
    /// At most one of each host.
    pub ports: Vec<Attachment>,
    /// The uplink of each site, which all traffic with other sites shares. One site needs none.
    pub uplinks: Vec<Wire>,
}

/// A host's port on a network.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    /// As in [`Member::host`](anyccl_planner::Member::host).
    pub host: String,
    /// The port's name. Networks that name the same port of a host share its speed.
    pub name: String,
    /// The index of its site's uplink.
    pub site: usize,
    /// What the port carries.
    pub wire: Wire,
}

/// A port or an uplink.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wire {
    /// Bytes a second in each direction.
    pub speed: u64,
    /// Nanoseconds that a small message takes one way.
    pub latency_ns: u32,
}

/// One way from a host to another.
#[derive(Clone, Debug, Default)]
pub(crate) struct Path<'a> {
    /// The number and the speed of each direction of a wire that it takes.
    pub wires: Vec<(usize, u64)>,
    pub latency_ns: u64,
    /// Its network and the port at which it ends, unless it is relayed.
    pub end: Option<(usize, &'a str)>,
    pub leaves_site: bool,
}

/// A graph with its hosts and wires numbered.
#[derive(Debug)]
pub(crate) struct Wiring {
    pub graph: Graph,
    /// The cluster's hosts come first, and then those that only relay.
    hosts: Vec<Vec<Stop>>,
    /// For each network, its hosts, and the number of its first uplink's wire.
    networks: Vec<(Vec<usize>, usize)>,
}

#[derive(Clone, Copy, Debug)]
struct Stop {
    network: usize,
    /// Its place among the network's ports.
    index: usize,
    wire: usize,
}

impl Graph {
    /// More hosts than this keep their order in rings and trees, and must all be on every network.
    pub const MOST_HOSTS: usize = 64;
}

impl Path<'_> {
    pub fn speed(&self) -> u64 {
        self.wires.iter().map(|wire| wire.1).min().unwrap_or(1)
    }
}

impl Wiring {
    /// `hosts` has the numbers of the cluster's hosts.
    pub fn new(graph: Graph, hosts: &HashMap<&String, usize>) -> Self {
        let mut numbers = hosts.clone();
        let mut stops = vec![Vec::new(); hosts.len()];
        let mut wires = HashMap::new();
        let mut networks = Vec::new();
        let mut count = 0;
        for (network, each) in graph.networks.iter().enumerate() {
            let mut joined = (Vec::new(), count);
            count += each.uplinks.len();
            for (index, port) in each.ports.iter().enumerate() {
                let host = *numbers.entry(&port.host).or_insert(stops.len());
                stops.resize(stops.len().max(host + 1), Vec::new());
                let name = (host, &each.transport, &port.name);
                let wire = *wires.entry(name).or_insert(count);
                count = count.max(wire + 1);
                joined.0.push(host);
                stops[host].push(Stop {
                    network,
                    index,
                    wire,
                });
            }
            networks.push(joined);
        }
        Self {
            hosts: stops,
            networks,
            graph,
        }
    }

    /// The paths from a host to another, in the order of their networks. `None` means that the
    /// graph says nothing of the transport.
    pub fn paths(&self, transport: &str, from: usize, to: usize) -> Option<Vec<Path<'_>>> {
        let mut networks = self.graph.networks.iter();
        let relays = networks.find(|each| each.transport == transport)?.relays;
        let mut paths = self.direct(transport, from, to);
        if paths.is_empty() && relays {
            paths.extend(self.relayed(transport, from, to));
        }
        Some(paths)
    }

    /// Whether every network joins all of the first `hosts`.
    pub fn has_only_rails(&self, hosts: usize) -> bool {
        (self.hosts[..hosts].iter()).all(|stops| stops.len() == self.networks.len())
    }

    /// Whether there is only one switch, which joins these hosts by equal, fast ports.
    pub fn is_plain(&self, hosts: usize) -> bool {
        match &self.graph.networks[..] {
            [Network { ports, uplinks, .. }] => {
                let are_equal = ports.iter().all(|port| port.wire == ports[0].wire);
                let are_fast = ports.iter().all(|port| port.wire.speed >= FAST);
                are_equal && are_fast && uplinks.is_empty() && self.has_only_rails(hosts)
            }
            _ => false,
        }
    }

    /// What a pair can count on of a path, when all hosts of its network use that at once.
    pub fn share(&self, path: &Path) -> u64 {
        let hosts = path.end.map_or(2, |end| self.networks[end.0].0.len());
        path.speed() / (hosts as u64 - 1)
    }

    fn direct(&self, transport: &str, from: usize, to: usize) -> Vec<Path<'_>> {
        let shared = self.hosts[from].iter().filter_map(|out| {
            let network = &self.graph.networks[out.network];
            let into = self.hosts[to].iter().find(|s| s.network == out.network)?;
            (network.transport == transport).then_some((network, out, into))
        });
        Vec::from_iter(shared.map(|(network, out, into)| {
            let ports = [out, into].map(|stop| &network.ports[stop.index]);
            let mut path = Path {
                end: Some((out.network, &ports[1].name)),
                leaves_site: ports[0].site != ports[1].site,
                ..Path::default()
            };
            let mut cross = |ends: [(usize, Wire); 2]| {
                let sides = (0..).zip(ends);
                (path.wires).extend(sides.map(|(side, (wire, at))| (2 * wire + side, at.speed)));
                path.latency_ns += u64::from(ends[0].1.latency_ns.max(ends[1].1.latency_ns));
            };
            cross([(out.wire, ports[0].wire), (into.wire, ports[1].wire)]);
            if ports[0].site != ports[1].site {
                let first = self.networks[out.network].1;
                cross(ports.map(|port| (first + port.site, network.uplinks[port.site])));
            }
            path
        }))
    }

    /// The path through the fewest other hosts, and among those, through the earliest.
    fn relayed(&self, transport: &str, from: usize, to: usize) -> Option<Path<'_>> {
        let mut next = HashMap::from([(to, to)]);
        let mut queue = VecDeque::from([to]);
        while !next.contains_key(&from) {
            let host = queue.pop_front()?;
            let own = self.hosts[host].iter().map(|stop| stop.network);
            let own = own.filter(|&network| self.graph.networks[network].transport == transport);
            let mut near = Vec::from_iter(own.flat_map(|network| &self.networks[network].0));
            near.sort_unstable();
            for &other in near {
                next.entry(other).or_insert_with(|| {
                    queue.push_back(other);
                    host
                });
            }
        }
        let mut whole = Path::default();
        let mut host = from;
        while host != to {
            let hops = self.direct(transport, host, next[&host]).into_iter();
            let hop = hops.min_by_key(|hop| Reverse(hop.speed()))?;
            whole.wires.extend(hop.wires);
            whole.latency_ns += hop.latency_ns;
            whole.leaves_site |= hop.leaves_site;
            host = next[&host];
        }
        Some(whole)
    }
}
