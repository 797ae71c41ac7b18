use std::collections::{BTreeMap, BTreeSet};

use anyccl_planner::{Executor, PortModel, Rank, RouteKind};
use anyccl_topology::{Attachment, Topology, Wire};

/// With more hosts than this, one host stands for all that are like it.
const MOST_HOSTS_DRAWN: usize = 8;

/// A drawing in Graphviz's language: each host with its ranks and ports, and the networks.
pub fn graphviz(topology: &Topology) -> String {
    let hosts = topology.hosts();
    let networks = &topology.graph().networks;
    let mut kinds = BTreeMap::new();
    for (host, ranks) in hosts.iter().enumerate() {
        let apart = (hosts.len() <= MOST_HOSTS_DRAWN || !networks.is_empty()).then_some(host);
        let appearance = Vec::from_iter(ranks.iter().map(|&rank| appearance(topology, rank)));
        kinds.entry((apart, appearance)).or_insert((host, 0)).1 += 1;
    }
    let drawn: BTreeMap<usize, u32> = kinds.into_values().collect();

    let mut lines = vec!["graph topology {".to_string(), "  node [shape=box];".into()];
    let mut outside = BTreeSet::new();
    for (host, count) in drawn {
        let ranks = &hosts[host];
        let mut label = topology.member(ranks[0]).host.clone();
        if count > 1 {
            label += &format!(" and {} more like it", count - 1);
        }
        lines.push(format!("  subgraph cluster_{host} {{"));
        lines.push(format!("    label={};", quoted(&label)));
        for statement in draw_host(topology, ranks, &mut outside) {
            lines.push(format!("    {statement};"));
        }
        lines.push("  }".into());
    }
    outside.extend(draw_networks(topology, &hosts));
    lines.extend(outside.iter().map(|line| format!("  {line};")));
    lines.join("\n") + "\n}\n"
}

/// The statements inside a host. Those that lead out of it go to `outside`.
fn draw_host(topology: &Topology, ranks: &[Rank], outside: &mut BTreeSet<String>) -> Vec<String> {
    let mut nodes = BTreeSet::new();
    let mut edges = Vec::new();
    for &rank in ranks {
        let member = topology.member(rank);
        let placement = topology.placement(rank);
        let device = &member.device;
        let mut label = format!("{rank}\n{} {}", device.plugin, device.id);
        if placement.executor == Executor::Basic {
            label += "\nbasic executor";
        }
        nodes.insert(format!("rank{} [label={}]", rank.0, quoted(&label)));
        let joined = |&&other: &&Rank| {
            other != rank && topology.route(rank, other).kind == RouteKind::Device
        };
        if let Some(&other) = ranks.iter().find(joined) {
            let fabric = rank.min(other).0;
            nodes.insert(format!(
                "fabric{fabric} [shape=diamond, label=\"device memory\"]"
            ));
            edges.push(format!("rank{} -- fabric{fabric}", rank.0));
        }
        let numbers = placement.ports.iter().zip(&placement.networks);
        for (port, (number, network)) in member.ports.iter().zip(numbers) {
            if (topology.graph().networks.iter()).any(|each| each.transport == port.transport) {
                nodes.insert(format!("host{} [shape=point]", placement.host));
                edges.push(format!("rank{} -- host{}", rank.0, placement.host));
                continue;
            }
            let label = quoted(&format!("{} {}{}", port.transport, port.name, speed(port)));
            nodes.insert(format!("port{number} [shape=ellipse, label={label}]"));
            edges.push(format!("rank{} -- port{number}", rank.0));
            if !port.local {
                let label = quoted(format!("{} {}", port.transport, port.domain).trim_end());
                outside.insert(format!("network{network} [shape=hexagon, label={label}]"));
                outside.insert(format!("port{number} -- network{network}"));
            }
        }
    }
    nodes.into_iter().chain(edges).collect()
}

/// A cable is an edge between two hosts. A switch is a node, and has one more for each site.
fn draw_networks(topology: &Topology, hosts: &[Vec<Rank>]) -> Vec<String> {
    let label = |name: &str, wire: Wire| format!("{name} {} MB/s", wire.speed as f64 / 1e6);
    let host = |port: &Attachment| {
        let mut names = hosts.iter().map(|ranks| &topology.member(ranks[0]).host);
        let number = names.position(|name| *name == port.host);
        number.map_or_else(|| quoted(&port.host), |number| format!("host{number}"))
    };
    let mut lines = Vec::new();
    for (index, network) in topology.graph().networks.iter().enumerate() {
        let transport = &network.transport;
        if let ([a, b], []) = (&network.ports[..], &network.uplinks[..]) {
            let ends = [a, b].map(|port| label(&port.name, port.wire)).join("\n");
            let text = quoted(&format!("{transport} cable {index}\n{ends}"));
            lines.push(format!("{} -- {} [label={text}]", host(a), host(b)));
            continue;
        }
        let switch = format!("switch{index}");
        lines.push(format!(
            "{switch} [shape=hexagon, label={}]",
            quoted(transport)
        ));
        for (site, &wire) in network.uplinks.iter().enumerate() {
            let text = quoted(&label("uplink", wire));
            lines.push(format!(
                "{switch}_{site} [shape=hexagon, label=\"site {site}\"]"
            ));
            lines.push(format!("{switch}_{site} -- {switch} [label={text}]"));
        }
        for port in &network.ports {
            let site = (!network.uplinks.is_empty()).then(|| format!("_{}", port.site));
            let (site, text) = (
                site.unwrap_or_default(),
                quoted(&label(&port.name, port.wire)),
            );
            lines.push(format!("{} -- {switch}{site} [label={text}]", host(port)));
        }
    }
    lines
}

/// What the drawing shows of a rank, apart from names.
fn appearance(topology: &Topology, rank: Rank) -> String {
    let member = topology.member(rank);
    let device = &member.device;
    let executor = topology.executor(rank);
    let mut appearance = format!("{} {} {executor:?}", device.plugin, device.reaches.len());
    for port in &member.ports {
        let domain = if port.local { "" } else { &port.domain };
        appearance += &format!(" {} {domain} {}", port.transport, speed(port));
    }
    appearance
}

fn speed(port: &PortModel) -> String {
    match port.mapped {
        true => String::new(),
        false => format!("\n{} GB/s", port.speed as f64 / 1e9),
    }
}

fn quoted(text: &str) -> String {
    let escaped = text.replace('\\', "\\\\").replace('"', "\\\"");
    format!("\"{}\"", escaped.replace('\n', "\\n"))
}
