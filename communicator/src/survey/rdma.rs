//! Finds, at start-up, the pairs of hosts between which RDMA is configured and does not pass, so that
//! they take their next transport.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyccl_host::Connection;
use anyccl_planner::{Member, Rank};
use anyccl_plugin_api::abi::Address;
use anyccl_process::{Instant, PerProcess};
use anyccl_topology::{Attachment, Network, Topology, Wire};

use super::networks::{MOST_PROBED, PortId, cliques};
use super::probe::Stream;
use crate::Result;
use crate::link::Port;

/// A probe that has not arrived for this long after the last one that did is lost.
const SILENCE: Duration = Duration::from_secs(5);
/// How long a rank works between two exchanges, at most.
const LONGEST_TURN: Duration = Duration::from_millis(50);

/// By transport and peer: whether a probe from this process has passed.
static KNOWN: PerProcess<HashMap<(String, String), bool>> = PerProcess::new();

enum Probe {
    Connecting(Connection),
    Sending(Stream),
    Done(bool),
}

/// Whether there are several hosts, and few enough to try every pair. A large job's ARP is slow at
/// first, which would look like a fault.
pub(crate) fn rdma_is_tried(topology: &Topology) -> bool {
    (2..=MOST_PROBED + 1).contains(&topology.hosts().len())
}

/// The networks of `transport`, if it fails to join some pair. `None` in an exchange means that the
/// rank is not done, and otherwise it has the ranks that it has reached.
pub(crate) fn check_rdma_paths(
    topology: &Topology,
    transport: &str,
    (rank, ports): (Rank, &mut [Port]),
    addresses: &[Vec<Address>],
    exchange: impl Fn(&Option<Vec<Rank>>) -> Result<Vec<Option<Vec<Rank>>>>,
) -> Result<Vec<Network>> {
    let firsts = Vec::from_iter(topology.hosts().iter().map(|ranks| ranks[0]));
    let pairs = firsts
        .iter()
        .flat_map(|&a| firsts.iter().map(move |&b| (a, b)));
    let pairs = Vec::from_iter(
        pairs.filter(|&(a, b)| a < b && topology.route(a, b).transport == transport),
    );
    if pairs.is_empty() {
        return Ok(Vec::new());
    }
    let index = |rank| index_of(topology.member(rank), transport);
    let key = |peer: Rank| (transport.to_owned(), topology.member(peer).host.clone());
    let mut port = index(rank).map(|index| &mut ports[index]);
    let own = pairs
        .iter()
        .filter(|pair| pair.0 == rank)
        .filter_map(|&(_, peer)| {
            let (port, address) = (port.as_ref()?, &addresses[peer.index()][index(peer)?]);
            let known = KNOWN.lock().get(&key(peer)).copied();
            let start = || {
                port.probe(address)
                    .map_or(Probe::Done(false), Probe::Connecting)
            };
            let probe = known.map_or_else(start, Probe::Done);
            Some((peer, probe))
        });
    let mut probes = Vec::from_iter(own);
    let mut receiving = Vec::new();
    let start = Instant::now();
    let mut last = start;
    let all = loop {
        let turn = Instant::now();
        while turn.elapsed() <= (start.elapsed() / 4).min(LONGEST_TURN) {
            // No link is made yet: no rank goes on before all have had the last exchange.
            while let Some(port) = &mut port
                && let Some((connection, _)) = port.listener.accept()?
            {
                receiving.push(Stream::new(connection)?);
            }
            receiving.retain_mut(|stream| stream.advance(false, 1).is_ok());
            for (_, probe) in probes
                .iter_mut()
                .filter(|each| !matches!(each.1, Probe::Done(_)))
            {
                *probe = std::mem::replace(probe, Probe::Done(false))
                    .advance(last.elapsed() > SILENCE)?;
                last = if matches!(probe, Probe::Done(true)) {
                    Instant::now()
                } else {
                    last
                };
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        let is_done = probes.iter().all(|each| matches!(each.1, Probe::Done(_)));
        let passed = probes
            .iter()
            .filter(|each| matches!(each.1, Probe::Done(true)));
        let all = exchange(&is_done.then(|| passed.map(|each| each.0).collect()))?;
        if let Some(all) = all.into_iter().collect::<Option<Vec<_>>>() {
            break all;
        }
    };
    let passes = |&(a, b): &(Rank, Rank)| all[a.index()].contains(&b);
    let mut is_news = false;
    for pair in pairs.iter().filter(|pair| pair.0 == rank || pair.1 == rank) {
        let peer = if pair.0 == rank { pair.1 } else { pair.0 };
        is_news |= KNOWN.lock().insert(key(peer), passes(pair)).is_none() && !passes(pair);
    }
    let failed = Vec::from_iter(pairs.iter().filter(|pair| !passes(pair)));
    let Some(first) = failed.first() else {
        return Ok(Vec::new());
    };
    if is_news && first.0 == rank {
        let host = |rank: Rank| &topology.member(rank).host;
        let names = Vec::from_iter(
            failed
                .iter()
                .map(|pair| format!("{} and {}", host(pair.0), host(pair.1))),
        );
        tracing::warn!(
            "{transport} does not pass between {}, so those take their next transport; check the \
             routes and switches, or set ANYCCL_REQUIRE_RDMA=1 to make this an error",
            names.join(", or ")
        );
    }
    let edges = pairs
        .iter()
        .filter(|pair| passes(pair))
        .map(|pair| ((pair.0.index(), 0), (pair.1.index(), 0)));
    Ok(networks(topology, transport, &BTreeSet::from_iter(edges)))
}

/// The plugin shows a host's NICs as one port, so each network is taken to have an equal part of it.
fn networks(
    topology: &Topology,
    transport: &str,
    edges: &BTreeSet<(PortId, PortId)>,
) -> Vec<Network> {
    let mut cliques = cliques(edges);
    // A graph with no network of a transport says nothing about it.
    cliques.resize(cliques.len().max(1), Vec::new());
    let networks = cliques.iter().enumerate().map(|(number, ports)| Network {
        transport: transport.into(),
        relays: false,
        ports: Vec::from_iter(ports.iter().filter_map(|id| {
            let member = topology.member(Rank(id.0 as u32));
            let port = &member.ports[index_of(member, transport)?];
            let parts = cliques.iter().filter(|ports| ports.contains(id)).count() as u64;
            Some(Attachment {
                host: member.host.clone(),
                name: format!("network{number}"),
                site: 0,
                wire: Wire {
                    speed: port.speed / parts,
                    latency_ns: port.latency_ns,
                },
            })
        })),
        uplinks: Vec::new(),
    });
    networks.collect()
}

fn index_of(member: &Member, transport: &str) -> Option<usize> {
    member
        .ports
        .iter()
        .position(|port| port.transport == transport)
}

impl Probe {
    /// An RDMA send completes only once it has arrived.
    fn advance(self, is_late: bool) -> Result<Self> {
        Ok(match self {
            _ if is_late => Self::Done(false),
            Self::Connecting(mut connection) => match connection.is_established() {
                Ok(true) => Self::Sending(Stream::new(connection)?),
                Ok(false) => Self::Connecting(connection),
                Err(_) => Self::Done(false),
            },
            Self::Sending(mut stream) => match stream.advance(true, 1) {
                Ok(false) => Self::Sending(stream),
                outcome => Self::Done(outcome.is_ok()),
            },
            done => done,
        })
    }
}
