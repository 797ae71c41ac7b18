//! The topology file: a cluster described by hand, as groups of like hosts. The manual's page on
//! planning lists the fields and their defaults.

use std::collections::HashSet;

use anyccl_planner::{DeviceModel, Member, PortModel};
use anyccl_settings::is_plugin_name;
use anyccl_settings::json::{self, Node, Result};

const MOST_RANKS: u64 = 1 << 16;
const MOST_RANKS_ON_A_HOST: u64 = 256;
const MOST_TRANSPORTS: usize = 16;
/// Every rank gets a copy of each name.
const LONGEST_NAME: usize = 64;

/// The ranks that a topology file describes, numbered host by host and device by device. It also
/// reads the `members` of what `anyccl bench --json` printed.
pub fn read_members(bytes: &[u8]) -> Result<Vec<Member>> {
    json::read(bytes, |top| {
        if let Some(members) = top.get("members").filter(|_| top.get("hosts").is_none()) {
            let member = |node: Node| serde_json::from_value(node.to_value());
            return each(members, |_, node| member(node).map_err(|e| node.error(e)));
        }
        top.allow_keys(&["hosts"])?;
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
    })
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
    let latency = value(
        node,
        "latency_us",
        usual_latency,
        "from 0 to 4,000,000",
        |text| text.parse().ok().filter(|us| (0.0..=4e6).contains(us)),
    )?;
    let usual_streams = (speed as f64 / 1e9 / stream).ceil() as u32;
    let model = PortModel {
        name: String::new(),
        domain: text(node, "domain")?.to_owned(),
        local: switch(node, "local", transport == "shm")?,
        mapped: switch(node, "mapped", transport == "shm")?,
        transport,
        speed,
        streams: count(node, "streams", usual_streams.max(1))?,
        latency_ns: (latency * 1e3) as u32,
    };
    Ok((model, count(node, "count", 1)?))
}

/// Reads the items of a list. An error says in which it lies.
fn each<T>(list: Node, mut read: impl FnMut(usize, Node) -> Result<T>) -> Result<Vec<T>> {
    let items = list.items().into_iter().enumerate().map(|(index, item)| {
        read(index, item).map_err(|error| error.within(format_args!("{}[{index}]", list.key)))
    });
    items.collect()
}

/// The value of a key, or else `default`. It must be what `wanted` describes.
fn value<T>(
    object: Node,
    key: &str,
    default: T,
    wanted: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<T> {
    let Some(node) = object.get(key) else {
        return Ok(default);
    };
    let written = node.scalar()?;
    let text = node.integer().map_or(written.to_owned(), |n| n.to_string());
    parse(&text).ok_or_else(|| node.wrong(format_args!("is {written}, but must be {wanted}")))
}

fn count(object: Node, key: &str, default: u32) -> Result<u32> {
    value(object, key, default, "a whole number, 1 or more", |text| {
        text.parse().ok().filter(|&count| count > 0)
    })
}

fn switch(object: Node, key: &str, default: bool) -> Result<bool> {
    value(object, key, default, "true or false", |text| {
        anyccl_settings::parse_switch(text).ok()
    })
}

/// Bytes a second. The default is in gigabytes a second.
fn speed(object: Node, key: &str, default: f64) -> Result<u64> {
    let wanted = "gigabytes a second, from 0.000001 to 100,000, or a speed that says whether it is \
                  in bytes or bits, such as \"500 MB/s\" or \"100 Gbit/s\"";
    let gigabytes = value(object, key, default, wanted, |text| {
        let gigabytes = text.parse().ok().or_else(|| gigabytes_with_unit(text));
        gigabytes.filter(|gigabytes| (1e-6..=1e5).contains(gigabytes))
    })?;
    Ok((gigabytes * 1e9) as u64)
}

/// A NIC's "100G" is in bits and a setting's is in bytes, so the unit must say which.
fn gigabytes_with_unit(text: &str) -> Option<f64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
    let (prefix, unit) = unit.split_at_checked(1)?;
    let power = "KMGT".find(&prefix.to_ascii_uppercase())? as i32 - 2;
    let per_byte = match unit {
        "B/s" | "Bps" | "B" => 1.0,
        "bit/s" | "bit" | "bps" => 8.0,
        "b/s" if prefix == prefix.to_ascii_uppercase() => 8.0,
        _ => return None,
    };
    let number: f64 = number.trim().parse().ok()?;
    Some(match power {
        ..0 => number / 1e3f64.powi(-power) / per_byte,
        _ => number * 1e3f64.powi(power) / per_byte,
    })
}

/// Empty if the key is absent.
fn text<'a>(object: Node<'a>, key: &str) -> Result<&'a str> {
    let Some(node) = object.get(key) else {
        return Ok("");
    };
    match node.scalar()? {
        text if text.len() <= LONGEST_NAME => Ok(text),
        _ => Err(node.wrong(format_args!("is longer than {LONGEST_NAME} bytes"))),
    }
}

fn plugin_name(object: Node, key: &str) -> Result<String> {
    let node = object.require(key)?;
    match text(object, key)? {
        name if is_plugin_name(name) => Ok(name.to_lowercase()),
        name => Err(node.wrong(format_args!(
            "is {name:?}, which is not the name of one plugin"
        ))),
    }
}
