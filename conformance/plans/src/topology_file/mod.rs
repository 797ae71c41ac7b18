//! The topology file: a cluster described by hand, as groups of like hosts. The manual's page on
//! planning lists the fields and their defaults.

mod fields;
mod networks;

use std::collections::HashSet;

use anyccl_planner::{DeviceModel, Member, PortModel};
use anyccl_plugin_api::abi::DeviceCosts;
use anyccl_settings::json::{self, Node, Result};
use anyccl_topology::Graph;
use fields::{count, each, latency, plugin_name, speed, switch, text};
pub use networks::networks_json;

const MOST_RANKS: u64 = 1 << 17;
const MOST_RANKS_ON_A_HOST: u64 = 256;
const MOST_TRANSPORTS: usize = 16;

/// The ranks that a topology file describes, numbered host by host and device by device, and the
/// graph of its networks. It also reads what `anyccl bench --json` or `anyccl doctor --json` printed.
pub fn read_topology(bytes: &[u8]) -> Result<(Vec<Member>, Graph)> {
    json::read(bytes, |top| {
        let members = members(top)?;
        let graph = top
            .get("networks")
            .map(|list| networks::read(list, &members));
        Ok((members, graph.transpose()?.unwrap_or_default()))
    })
}

/// Only the ranks of [`read_topology`].
pub fn read_members(bytes: &[u8]) -> Result<Vec<Member>> {
    read_topology(bytes).map(|(members, _)| members)
}

fn members(top: Node) -> Result<Vec<Member>> {
    if let Some(members) = top.get("members").filter(|_| top.get("hosts").is_none()) {
        let member = |node: Node| serde_json::from_value(node.to_value());
        return each(members, |_, node| member(node).map_err(|e| node.error(e)));
    }
    top.allow_keys(&["hosts", "networks"])?;
    let hosts = top.require("hosts")?;
    let mut members = Vec::new();
    let mut names = HashSet::new();
    each(hosts, |index, group| {
        add_group(group, index, &mut names, &mut members)
    })?;
    match members.is_empty() {
        true => Err(hosts.wrong("is empty")),
        false => Ok(members),
    }
}

fn add_group(
    group: Node,
    index: usize,
    names: &mut HashSet<String>,
    members: &mut Vec<Member>,
) -> Result<()> {
    group.allow_keys(&["name", "count", "cores", "devices", "ports"])?;
    let name = match text(group, "name")? {
        "" => format!("group{index}"),
        name => name.to_owned(),
    };
    let error_at = |key, why| group.get(key).unwrap_or(group).error(why);
    if !names.insert(name.clone()) {
        let why = format!("\"name\" is taken: an earlier group is also named \"{name}\"");
        return Err(error_at("name", why));
    }
    let hosts = count(group, "count", 1)?;
    let ranks = one_host(group)?;
    if members.len() as u64 + ranks.len() as u64 * u64::from(hosts) > MOST_RANKS {
        let why = format!("\"count\" gives the cluster more than {MOST_RANKS} ranks");
        return Err(error_at("count", why));
    }
    for number in 0..hosts {
        members.extend(ranks.iter().map(|member| Member {
            host: format!("{name}-{number}"),
            ..member.clone()
        }));
    }
    Ok(())
}

/// The ranks of one host of a group, without the host's name.
fn one_host(group: Node) -> Result<Vec<Member>> {
    let cores = count(group, "cores", 32)?;
    let list = group.require("devices")?;
    let sizes = each(list, |_, node| {
        Ok(u64::from(count(node, "count", 1)?) * u64::from(count(node, "ranks", 1)?))
    })?;
    let size = sizes.into_iter().fold(0, u64::saturating_add);
    if !(1..=MOST_RANKS_ON_A_HOST).contains(&size) {
        let why = format_args!("must give from 1 to {MOST_RANKS_ON_A_HOST} ranks");
        return Err(list.wrong(why));
    }
    let mut devices = Vec::new();
    each(list, |_, node| add_devices(node, &mut devices))?;

    let ports = match group.get("ports") {
        Some(list) if list.items().len() > MOST_TRANSPORTS => {
            let why = format_args!("has more than {MOST_TRANSPORTS} entries; use \"count\"");
            return Err(list.wrong(why));
        }
        Some(list) => each(list, |_, node| port(node))?,
        None => json::read(br#"[{"transport": "shm"}, {"transport": "tcp"}]"#, |list| {
            each(list, |_, node| port(node))
        })?,
    };
    let members = (0..).zip(devices).map(|(process, device)| {
        // The host's ranks are spread evenly over the ports of each transport.
        let own = ports.iter().map(|(port, count)| PortModel {
            name: format!("{}{}", port.transport, process * u64::from(*count) / size),
            ..port.clone()
        });
        Member {
            host: String::new(),
            cores,
            process,
            device,
            ports: own.collect(),
        }
    });
    Ok(members.collect())
}

/// Adds a model for each rank on these like devices.
fn add_devices(node: Node, models: &mut Vec<DeviceModel>) -> Result<()> {
    node.allow_keys(&[
        "plugin",
        "count",
        "ranks",
        "peer_access",
        "fused",
        "lanes",
        "lane_speed",
        "host_speed",
        "peer_speed",
    ])?;
    let plugin = plugin_name(node, "plugin")?;
    let is_host = plugin == "cpu";
    let ids = (models.len()..).take(count(node, "count", 1)? as usize);
    let ids: Vec<String> = ids.map(|id| id.to_string()).collect();
    let has_peer_access = switch(node, "peer_access", true)? && !is_host;
    let model = DeviceModel {
        plugin,
        id: String::new(),
        is_host,
        fused: switch(node, "fused", true)? && !is_host,
        time_sliced: !is_host,
        reaches: if has_peer_access { ids.clone() } else { vec![] },
        lanes: count(node, "lanes", if is_host { 1 } else { 32 })?,
        lane_speed: speed(node, "lane_speed", if is_host { 8.0 } else { 40.0 })?,
        host_speed: speed(node, "host_speed", if is_host { 8.0 } else { 27.0 })?,
        peer_speed: speed(node, "peer_speed", 200.0)?,
        costs: DeviceCosts::default().into(),
    };
    let ranks = count(node, "ranks", 1)? as usize;
    for id in ids {
        let model = DeviceModel {
            id,
            ..model.clone()
        };
        models.extend(std::iter::repeat_n(model, ranks));
    }
    Ok(())
}

/// A port without its name, and how many like it a host has.
fn port(node: Node) -> Result<(PortModel, u32)> {
    node.allow_keys(&[
        "transport",
        "count",
        "domain",
        "local",
        "mapped",
        "speed",
        "latency_us",
        "streams",
    ])?;
    let transport = plugin_name(node, "transport")?;
    // Gigabytes a second, microseconds, and gigabytes a second in one stream.
    let (usual_speed, usual_latency, stream) = match transport.as_str() {
        "shm" => (8.0, 0.3, f64::INFINITY),
        "tcp" => (1.25, 25.0, 2.5),
        _ => (25.0, 3.0, 12.5),
    };
    let speed = speed(node, "speed", usual_speed)?;
    let usual_streams = (speed as f64 / 1e9 / stream).ceil() as u32;
    let model = PortModel {
        name: String::new(),
        domain: text(node, "domain")?.to_owned(),
        local: switch(node, "local", transport == "shm")?,
        mapped: switch(node, "mapped", transport == "shm")?,
        transport,
        speed,
        streams: count(node, "streams", usual_streams.max(1))?,
        latency_ns: latency(node, usual_latency)?,
    };
    Ok((model, count(node, "count", 1)?))
}
