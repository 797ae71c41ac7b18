//! Which ports to try, which networks their answers show, and in what order to measure those.

use std::collections::{BTreeMap, BTreeSet};

use anyccl_topology::{Graph, Wire};
use serde::{Deserialize, Serialize};

/// A host tries the ports of so many others, so that the cost grows only with their number.
pub(super) const MOST_PROBED: usize = 15;
/// A port sends in turn to so many neighbours on either side, and to the one opposite.
const FARTHEST: usize = 3;

/// A host's number, and the index of one of its ports.
pub(super) type PortId = (usize, usize);
/// Ports that all reach each other, in the order of their hosts.
pub(super) type Ports = Vec<PortId>;

/// What a host says of itself.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Host {
    pub name: String,
    /// Each with what it reports.
    pub ports: Vec<(String, Wire)>,
    /// The one that its first rank uses unless it learns better.
    pub own_port: usize,
    /// Whether the user has given its speed.
    pub is_given: bool,
    pub is_hidden: bool,
}

/// A connection that was made.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Reached {
    pub from: PortId,
    pub to: PortId,
}

/// A stream of probes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Flow {
    pub network: usize,
    pub from: PortId,
    pub to: PortId,
}

/// Whether there may be more to the hosts' networks than one that joins them all.
pub(super) fn are_in_doubt(hosts: &[Host]) -> bool {
    hosts
        .iter()
        .any(|host| host.ports.len() > 1 || host.is_hidden)
}

/// The ports that a host tries.
pub(super) fn targets(hosts: &[Host], own: usize) -> Ports {
    let others = (1..hosts.len())
        .take(MOST_PROBED)
        .map(|step| (own + step) % hosts.len());
    Ports::from_iter(
        others.flat_map(|host| (0..hosts[host].ports.len()).map(move |port| (host, port))),
    )
}

/// The networks that the connections show. They join all hosts, if only through relays.
pub(super) fn find(hosts: &[Host], reached: &[Reached]) -> Vec<Ports> {
    let usual = || {
        vec![Ports::from_iter(
            hosts.iter().map(|host| host.own_port).enumerate(),
        )]
    };
    if reached.is_empty() && !hosts.iter().any(|host| host.is_hidden) {
        return usual();
    }
    let passes = BTreeSet::from_iter(reached.iter().map(|each| (each.from, each.to)));
    let dials = BTreeSet::from_iter(reached.iter().map(|each| (each.from.0, each.to.0)));
    // A router may lead to a host's other ports too, but their answers come by the first.
    let is_edge =
        |&&(a, b): &&(PortId, PortId)| passes.contains(&(b, a)) || !dials.contains(&(b.0, a.0));
    let edges = BTreeSet::from_iter(
        passes
            .iter()
            .filter(is_edge)
            .map(|&(a, b)| (a.min(b), a.max(b))),
    );
    let mut networks = match hosts.len() <= MOST_PROBED + 1 {
        true => cliques(&edges),
        false => components(&edges),
    };
    if hosts.len() > Graph::MOST_HOSTS {
        networks.retain(|ports| ports.len() == hosts.len());
        return if networks.is_empty() {
            usual()
        } else {
            networks
        };
    }
    // Every host reaches the rendezvous, if only at a forwarded port.
    let hub = hosts.iter().position(|host| !host.is_hidden).unwrap_or(0);
    for host in 0..hosts.len() {
        let pairs = networks.iter().flatten().zip(
            networks
                .iter()
                .flat_map(|ports| ports.iter().map(|_| ports[0])),
        );
        let joined = groups(pairs.map(|(port, first)| (port.0, first.0)));
        let is_joined = joined
            .iter()
            .any(|group| group.contains(&host) && group.contains(&hub));
        if host != hub && !is_joined {
            networks.push(
                [host.min(hub), host.max(hub)]
                    .map(|h| (h, hosts[h].own_port))
                    .into(),
            );
        }
    }
    networks
}

/// Covers the edges with sets of ports that all reach each other.
pub(super) fn cliques(edges: &BTreeSet<(PortId, PortId)>) -> Vec<Ports> {
    let all = BTreeSet::from_iter(edges.iter().flat_map(|&(a, b)| [a, b]));
    let mut cliques = Vec::<Ports>::new();
    for &(a, b) in edges {
        if cliques
            .iter()
            .any(|ports| ports.contains(&a) && ports.contains(&b))
        {
            continue;
        }
        let mut ports = vec![a, b];
        for &port in &all {
            if (ports.iter()).all(|&other| edges.contains(&(port.min(other), port.max(other)))) {
                ports.push(port);
            }
        }
        ports.sort_unstable();
        cliques.push(ports);
    }
    cliques
}

/// Where not every pair was tried, ports that are joined through others are taken to reach each other.
fn components(edges: &BTreeSet<(PortId, PortId)>) -> Vec<Ports> {
    let mut components = groups(edges.iter().copied());
    components
        .iter_mut()
        .for_each(|ports| ports.dedup_by_key(|port| port.0));
    components
}

/// The connected parts of a graph, each in order.
pub(super) fn groups<T: Copy + Ord>(edges: impl Iterator<Item = (T, T)>) -> Vec<Vec<T>> {
    let mut near = BTreeMap::<T, Vec<T>>::new();
    for (a, b) in edges {
        near.entry(a).or_default().push(b);
        near.entry(b).or_default().push(a);
    }
    let mut groups = Vec::new();
    while let Some((first, mut open)) = near.pop_first() {
        let mut group = vec![first];
        while let Some(next) = open.pop() {
            if let Some(more) = near.remove(&next) {
                group.push(next);
                open.extend(more);
            }
        }
        group.sort_unstable();
        groups.push(group);
    }
    groups
}

/// The flows that run side by side. In a round, each port sends and receives one at most.
pub(super) fn rounds(hosts: &[Host], networks: &[Ports]) -> Vec<Vec<Flow>> {
    let mut rounds = Vec::<Vec<Flow>>::new();
    for (network, ports) in networks.iter().enumerate() {
        if ports.iter().all(|port| hosts[port.0].is_given) {
            continue;
        }
        let count = ports.len();
        // Every host must meet one of its own site both ways, and many flows must cross at once.
        let near = (1..=FARTHEST.min(count - 1)).flat_map(|offset| [offset, count - offset]);
        let offsets = BTreeSet::from_iter(near.chain([count / 2]));
        let flow = |index: usize, offset| Flow {
            network,
            from: ports[index],
            to: ports[(index + offset) % count],
        };
        let turns = match count {
            // Each flow's data would queue in front of the other's acknowledgements.
            2 => vec![vec![flow(0, 1)], vec![flow(1, 1)]],
            _ => Vec::from_iter(
                offsets
                    .iter()
                    .map(|&by| (0..count).map(|at| flow(at, by)).collect()),
            ),
        };
        let uses = |flow: &Flow| {
            [flow.from, flow.to]
                .iter()
                .any(|port| ports.binary_search(port).is_ok())
        };
        for flows in turns {
            match rounds.iter_mut().find(|round| !round.iter().any(uses)) {
                Some(round) => round.extend(flows),
                None => rounds.push(flows),
            }
        }
    }
    rounds
}
