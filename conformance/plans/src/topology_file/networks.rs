//! The `networks` of a topology file: its switches, cables and sites.

use std::collections::{BTreeMap, HashSet};

use anyccl_planner::Member;
use anyccl_settings::json::{Node, Result};
use anyccl_topology::{Attachment, Graph, Network, Wire};
use serde_json::{Value, json};

use super::fields::{each, latency, plugin_name, speed, switch, text};

/// Enough for a cable between each two of 32 hosts.
const MOST_NETWORKS: usize = 512;

/// The first rank of each host.
type Hosts<'a> = BTreeMap<&'a str, &'a Member>;

pub fn read(list: Node, members: &[Member]) -> Result<Graph> {
    if list.items().len() > MOST_NETWORKS {
        return Err(list.wrong(format_args!("has more than {MOST_NETWORKS} entries")));
    }
    let hosts = Hosts::from_iter(members.iter().rev().map(|member| (&*member.host, member)));
    Ok(Graph {
        networks: each(list, |index, node| network(node, index, &hosts))?,
        ..Graph::default()
    })
}

/// A graph's networks as a topology file has them.
pub fn networks_json(graph: &Graph) -> Value {
    let with = |wire: Wire, mut value: Value| {
        value["speed"] = json!(wire.speed.max(1000) as f64 / 1e9);
        value["latency_us"] = json!(f64::from(wire.latency_ns.min(4_000_000_000)) / 1e3);
        value
    };
    let networks = graph.networks.iter().filter(|each| each.ports.len() > 1);
    let networks = networks.map(|network| {
        let site = |index: usize| (!network.uplinks.is_empty()).then(|| format!("site{index}"));
        let hosts = network.ports.iter().map(|port| {
            let named = json!({"host": port.host, "port": port.name, "site": site(port.site)});
            with(port.wire, named)
        });
        let sites = network.uplinks.iter().enumerate();
        let sites = sites.map(|(index, &wire)| with(wire, json!({"name": site(index)})));
        json!({
            "transport": network.transport,
            "relays": network.relays,
            "hosts": hosts.collect::<Value>(),
            "sites": sites.collect::<Value>(),
        })
    });
    networks.collect()
}

fn network(node: Node, index: usize, hosts: &Hosts) -> Result<Network> {
    node.allow_keys(&[
        "transport",
        "relays",
        "hosts",
        "sites",
        "speed",
        "latency_us",
    ])?;
    let transport = match node.get("transport") {
        Some(_) => plugin_name(node, "transport")?,
        None => "tcp".into(),
    };
    let mut sites = Vec::new();
    let uplinks = node.get("sites").map(|list| {
        each(list, |_, site| {
            site.allow_keys(&["name", "speed", "latency_us"])?;
            site.require("speed")?;
            let name = text(site, "name")?.to_owned();
            if sites.contains(&name) {
                return Err(site.error(format_args!("an earlier site is also named {name:?}")));
            }
            sites.push(name);
            Ok(Wire {
                speed: speed(site, "speed", 0.0)?,
                latency_ns: latency(site, 0.0)?,
            })
        })
    });
    let uplinks = uplinks.transpose()?.unwrap_or_default();

    let list = node.require("hosts")?;
    let mut seen = HashSet::new();
    let ports = each(list, |_, entry| {
        let mut port = attachment(entry, node, (&transport, &sites), hosts)?;
        if port.name.is_empty() {
            port.name = format!("network{index}");
        }
        match seen.insert(port.host.clone()) {
            true => Ok(port),
            false => Err(entry.error(format_args!("{:?} is on this network twice", port.host))),
        }
    })?;
    if ports.len() < 2 {
        return Err(list.wrong("must name two hosts or more"));
    }
    if hosts.len() > Graph::MOST_HOSTS && ports.len() < hosts.len() {
        let most = Graph::MOST_HOSTS;
        return Err(list.wrong(format_args!(
            "must name all hosts, since there are over {most}"
        )));
    }
    Ok(Network {
        relays: switch(node, "relays", transport == "tcp")?,
        transport,
        ports,
        uplinks,
    })
}

/// Reads a host's name, or an object that says more of its port.
fn attachment(
    entry: Node,
    network: Node,
    (transport, sites): (&str, &[String]),
    hosts: &Hosts,
) -> Result<Attachment> {
    let (host, name, site) = match entry.is_object() {
        true => {
            entry.allow_keys(&["host", "port", "site", "speed", "latency_us"])?;
            let host = entry.require("host")?.scalar()?;
            (host, text(entry, "port")?, text(entry, "site")?)
        }
        false => (entry.scalar()?, "", ""),
    };
    let member = hosts.get(host).ok_or_else(|| {
        let known = Vec::from_iter(hosts.keys().take(4).copied()).join(", ");
        entry.error(format_args!(
            "there is no host {host:?}; hosts have names such as {known}"
        ))
    })?;
    let port = member
        .ports
        .iter()
        .find(|port| port.transport == transport && !port.local);
    let port = port.ok_or_else(|| {
        entry.error(format_args!(
            "{host:?} has no port of {transport} that leaves the host"
        ))
    })?;
    let site = match sites.iter().position(|known| known == site) {
        Some(index) => index,
        None if sites.is_empty() && site.is_empty() => 0,
        None => {
            return Err(entry.error(format_args!(
                "{host:?} has the site {site:?}, but this network's \"sites\" are {sites:?}"
            )));
        }
    };
    let (speed, latency_ns) = (port.speed, port.latency_ns);
    let usual = wire(network, Wire { speed, latency_ns })?;
    Ok(Attachment {
        host: host.to_owned(),
        name: name.to_owned(),
        site,
        wire: if entry.is_object() {
            wire(entry, usual)?
        } else {
            usual
        },
    })
}

fn wire(object: Node, usual: Wire) -> Result<Wire> {
    Ok(Wire {
        speed: speed(object, "speed", usual.speed as f64 / 1e9)?,
        latency_ns: latency(object, f64::from(usual.latency_ns) / 1e3)?,
    })
}
