//! From the rates of flows to the speeds of ports, and to sites and their uplinks.

use std::collections::{BTreeMap, BTreeSet};

use anyccl_topology::{Attachment, Findings, Graph, Network, Wire};
use serde::{Deserialize, Serialize};

use super::networks::{Flow, Host, PortId, Ports, groups};

/// Above this rate a probe measures its own thread, and not the wire.
pub(super) const FASTEST: u64 = 400_000_000;
/// A shorter time is that of the hosts, and what the port reports is as good.
const SHORTEST_LATENCY_NS: u32 = 500_000;
/// Within a site, a flow gets more than this part of what its ports can carry.
const SAME_SITE: f64 = 3.0;
/// How many times as fast as they seemed the flows between sites may be taken to be.
const MARGINS: [f64; 5] = [1.0, 0.7, 1.4, 0.5, 2.0];
/// Rates within this factor count as equal. It takes the second to count as a change.
const NOISE: f64 = 1.1;
const CHANGE: f64 = 1.3;

/// The groups of a network's ports that are much faster among themselves, if there are two or more.
pub(super) type Sites = Vec<Ports>;
pub(super) type Readings = [Sites; MARGINS.len()];

/// What one flow achieved.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Sample {
    pub flow: Flow,
    pub round: u16,
    /// Bytes a second.
    pub rate: u64,
    /// Zero if it is not known.
    pub round_trip_ns: u32,
}

/// The samples of one network. Noise only ever slows a flow, so its best counts.
struct Rates<'a> {
    ports: &'a Ports,
    all: Vec<Sample>,
    /// The best of each flow.
    samples: Vec<Sample>,
    /// For each port, the lesser of the most that it sent and the most that it received.
    best: BTreeMap<PortId, u64>,
}

/// A network's sites as each of the `MARGINS` finds them. The first is the plain reading of the rates.
pub(super) fn readings(networks: &[Ports], index: usize, samples: &[Sample]) -> Readings {
    let rates = Rates::of(networks, index, samples);
    MARGINS.map(|margin| rates.sites(margin))
}

/// `sites` has those that the ranks have agreed on for each network.
pub(super) fn findings(
    transport: &str,
    hosts: &[Host],
    networks: &[Ports],
    sites: &[Sites],
    samples: &[Sample],
) -> Findings {
    let mut graphs = [Graph::default(), Graph::default()];
    let reported = |port: &PortId| hosts[port.0].ports[port.1].1;
    let cables = networks.iter().filter(|ports| ports.len() == 2).flatten();
    let cable = cables.map(|port| reported(port).speed).min();
    for (index, ports) in networks.iter().enumerate() {
        let rates = Rates::of(networks, index, samples);
        let sites = &sites[index];
        let network = |port: &dyn Fn(&PortId) -> Wire, uplink: &dyn Fn(&Ports) -> Wire| Network {
            transport: transport.into(),
            relays: true,
            ports: Vec::from_iter(ports.iter().map(|id| Attachment {
                host: hosts[id.0].name.clone(),
                name: hosts[id.0].ports[id.1].0.clone(),
                site: sites.iter().position(|site| site.contains(id)).unwrap_or(0),
                wire: port(id),
            })),
            uplinks: sites.iter().map(uplink).collect(),
        };
        // People lay cables because their switch is slower, whatever its ports report.
        let presumed = |id: &PortId| match reported(id) {
            wire if ports.len() > 2 && Some(wire.speed) == cable => slowed(wire, 4),
            wire => wire,
        };
        let measured = |id: &PortId| rates.port(id, reported(id), hosts[id.0].is_given);
        graphs[0]
            .networks
            .push(network(&presumed, &|site| slowed(presumed(&site[0]), 10)));
        graphs[1]
            .networks
            .push(network(&measured, &|site| rates.uplink(site)));
    }
    let [outline, measured] = graphs;
    Findings { outline, measured }
}

/// Whether the networks differ by more than noise. Only those of the transport that `new` has count.
pub(super) fn differ(old: &Findings, new: &Findings) -> bool {
    let speeds = |network: &Network| {
        let wires = network.ports.iter().map(|port| &port.wire);
        Vec::from_iter(wires.chain(&network.uplinks).map(|wire| wire.speed as f64))
    };
    let transport = &new.outline.networks[0].transport;
    let outline = old
        .outline
        .networks
        .iter()
        .filter(|each| each.transport == *transport);
    let pairs = old.measured.networks.iter().zip(&new.measured.networks);
    let mut pairs = pairs.flat_map(|(old, new)| speeds(old).into_iter().zip(speeds(new)));
    outline.ne(&new.outline.networks) || pairs.any(|(a, b)| a.max(b) > a.min(b) * CHANGE)
}

/// The part that concerns these hosts, if the findings have them all. Hosts that lie between stay.
pub(super) fn among(
    findings: &Findings,
    transport: &str,
    hosts: &BTreeSet<&str>,
) -> Option<Findings> {
    if findings.outline.networks[0].transport != transport || !hosts.is_subset(&hosts_of(findings))
    {
        return None;
    }
    let mut part = findings.clone();
    for graph in [&mut part.outline, &mut part.measured] {
        for network in &mut graph.networks {
            network.ports.retain(|port| hosts.contains(&*port.host));
        }
        graph.networks.retain(|network| network.ports.len() > 1);
    }
    let networks = part.outline.networks.iter();
    let edges = networks.flat_map(|each| {
        each.ports
            .iter()
            .map(|port| (&port.host, &each.ports[0].host))
    });
    let is_connected = groups(edges)
        .first()
        .is_some_and(|group| group.len() == hosts.len());
    Some(if is_connected { part } else { findings.clone() })
}

/// Whether `one` has all the hosts of `other`.
pub(super) fn has_hosts_of(one: &Findings, other: &Findings) -> bool {
    hosts_of(other).is_subset(&hosts_of(one))
}

pub(super) fn log(graph: &Graph) {
    let megabytes = |wire: &Wire| wire.speed as f64 / 1e6;
    for network in &graph.networks {
        let ports = network.ports.iter().take(16).map(|port| {
            format!(
                "{} {} at {:.1} MB/s",
                port.host,
                port.name,
                megabytes(&port.wire)
            )
        });
        let sites = network
            .uplinks
            .iter()
            .map(|wire| format!("a site's uplink at {:.1} MB/s", megabytes(wire)));
        let parts = Vec::from_iter(ports.chain(sites)).join(", ");
        tracing::info!(target: "INIT", "found a {} network: {parts}", network.transport);
    }
}

fn hosts_of(findings: &Findings) -> BTreeSet<&str> {
    let ports = findings
        .outline
        .networks
        .iter()
        .flat_map(|each| &each.ports);
    ports.map(|port| &*port.host).collect()
}

fn slowed(wire: Wire, times: u64) -> Wire {
    Wire {
        speed: wire.speed.div_ceil(times),
        ..wire
    }
}

impl<'a> Rates<'a> {
    fn of(networks: &'a [Ports], index: usize, all: &[Sample]) -> Self {
        let mut flows = BTreeMap::<_, Sample>::new();
        let all = Vec::from_iter(
            all.iter()
                .filter(|each| each.flow.network == index)
                .copied(),
        );
        for sample in &all {
            let known = flows
                .entry((sample.flow.from, sample.flow.to))
                .or_insert(*sample);
            known.rate = known.rate.max(sample.rate).min(FASTEST);
        }
        let mut sides = BTreeMap::<_, [u64; 2]>::new();
        for sample in flows.values() {
            for (side, port) in [sample.flow.from, sample.flow.to].into_iter().enumerate() {
                let most = &mut sides.entry(port).or_default()[side];
                *most = sample.rate.max(*most);
            }
        }
        Self {
            ports: &networks[index],
            all,
            samples: flows.into_values().collect(),
            best: sides
                .into_iter()
                .map(|(port, [a, b])| (port, a.min(b)))
                .collect(),
        }
    }

    fn port(&self, id: &PortId, reported: Wire, is_given: bool) -> Wire {
        let fastest = self.best.values().copied().fold(0, u64::max);
        let rate = match self.best.get(id) {
            Some(&rate) if rate as f64 * NOISE >= fastest as f64 => fastest,
            rate => rate.copied().unwrap_or(0),
        };
        // Headers take a little of every wire, and a flow that did not move says nothing.
        let is_slower =
            (1..FASTEST).contains(&rate) && rate as f64 * CHANGE < reported.speed as f64;
        let own = self
            .all
            .iter()
            .filter(|each| each.flow.from == *id || each.flow.to == *id);
        Wire {
            speed: if is_slower && !is_given {
                rate
            } else {
                reported.speed
            },
            latency_ns: latency(own).unwrap_or(reported.latency_ns),
        }
    }

    /// What left a site in the median round.
    fn uplink(&self, site: &Ports) -> Wire {
        let leaves =
            |each: &&Sample| site.contains(&each.flow.from) && !site.contains(&each.flow.to);
        let mut rounds = BTreeMap::<_, u64>::new();
        for sample in self.all.iter().filter(leaves) {
            *rounds.entry(sample.round).or_default() += sample.rate;
        }
        let mut sums = Vec::from_iter(rounds.into_values());
        sums.sort_unstable();
        Wire {
            speed: sums.get(sums.len() / 2).map_or(1, |&sum| sum.max(1)),
            latency_ns: latency(self.all.iter().filter(leaves)).unwrap_or(0),
        }
    }

    fn sites(&self, margin: f64) -> Sites {
        let is_within = |sample: &&Sample| {
            let Flow { from, to, .. } = sample.flow;
            sample.rate as f64 * margin * SAME_SITE > self.best[&from].max(self.best[&to]) as f64
        };
        let edges = self.samples.iter().filter(is_within);
        let mut sites = groups(edges.map(|each| (each.flow.from, each.flow.to)));
        // Slow ports look alike too, but what leaves them together is no less than one carries.
        sites.retain(|site| {
            let fastest = site.iter().map(|port| self.best[port]).fold(0, u64::max);
            2.0 * margin * (self.uplink(site).speed as f64) < fastest as f64
        });
        let rest = self
            .ports
            .iter()
            .filter(|port| !sites.iter().any(|site| site.contains(port)));
        let rest = Ports::from_iter(rest.copied());
        match &mut sites[..] {
            [first, _, ..] => first.extend(rest),
            _ => sites.clear(),
        }
        sites
    }
}

/// Half of the shortest round trip, if that is long.
fn latency<'a>(samples: impl Iterator<Item = &'a Sample>) -> Option<u32> {
    let known = samples
        .map(|each| each.round_trip_ns / 2)
        .filter(|&time| time > 0);
    known.min().filter(|&time| time >= SHORTEST_LATENCY_NS)
}
