//! The topology file: a cluster described by hand, as groups of like hosts.

mod values;

use std::collections::HashSet;

use serde::Deserialize;
use values::{Fault, Speed, plugin_name, positive, short, speed};

use anyccl_planner::{DeviceModel, Member, PortModel};
use anyccl_settings::document::{self, Mistake};

const MOST_RANKS: u64 = 1 << 16;
const MOST_RANKS_ON_A_HOST: u64 = 256;
const MOST_TRANSPORTS: usize = 16;

/// A cluster as a person writes it down. `docs/cluster/planning.md` lists the fields and defaults.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TopologyFile {
    hosts: Vec<Hosts>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Hosts {
    name: Option<String>,
    #[serde(default = "one")]
    count: u32,
    cores: Option<u32>,
    devices: Vec<Devices>,
    ports: Option<Vec<Ports>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Devices {
    plugin: String,
    #[serde(default = "one")]
    count: u32,
    /// Processes on each device.
    #[serde(default = "one")]
    ranks: u32,
    peer_access: Option<bool>,
    fused: Option<bool>,
    lanes: Option<u32>,
    lane_speed: Option<Speed>,
    host_speed: Option<Speed>,
    peer_speed: Option<Speed>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Ports {
    transport: String,
    #[serde(default = "one")]
    count: u32,
    #[serde(default)]
    domain: String,
    local: Option<bool>,
    mapped: Option<bool>,
    speed: Option<Speed>,
    latency_us: Option<f64>,
    streams: Option<u32>,
}

impl TopologyFile {
    /// The ranks that a file describes, or the `members` of what `anyccl bench --json` printed.
    pub fn read(bytes: &[u8]) -> Result<Vec<Member>, Mistake> {
        let top = document::parse(bytes)?;
        if let Some(members) = top.get("members").filter(|_| top.get("hosts").is_none()) {
            return Vec::deserialize(members);
        }
        let members = Self::deserialize(&top)?.members();
        members.map_err(|fault| fault.into_mistake(Some(&top)))
    }

    /// The ranks, numbered host by host and device by device.
    pub fn into_members(self) -> Result<Vec<Member>, Mistake> {
        self.members().map_err(|fault| fault.into_mistake(None))
    }

    fn members(&self) -> Result<Vec<Member>, Fault> {
        if self.hosts.is_empty() {
            return Err(Fault::new("hosts", "is empty"));
        }
        let mut members = Vec::new();
        let mut names = HashSet::new();
        for (index, group) in self.hosts.iter().enumerate() {
            let fail = |fault: Fault| fault.within("hosts", index);
            let name = match group.name.as_deref().filter(|name| !name.is_empty()) {
                Some(name) => short("name", name).map_err(fail)?.to_owned(),
                None => format!("group{index}"),
            };
            if !names.insert(name.clone()) {
                let why = format_args!("is taken: an earlier group is also named \"{name}\"");
                return Err(fail(Fault::new("name", why)));
            }
            let ranks = group.members().map_err(fail)?;
            if members.len() as u64 + ranks.len() as u64 * u64::from(group.count) > MOST_RANKS {
                let why = format_args!("gives the cluster more than {MOST_RANKS} ranks");
                return Err(fail(Fault::new("count", why)));
            }
            for number in 0..group.count {
                members.extend(ranks.iter().map(|member| Member {
                    host: format!("{name}-{number}"),
                    ..member.clone()
                }));
            }
        }
        Ok(members)
    }
}

impl Hosts {
    /// The ranks of one of these hosts.
    fn members(&self) -> Result<Vec<Member>, Fault> {
        positive("count", self.count)?;
        let cores = positive("cores", self.cores.unwrap_or(32))?;
        let ranks = self
            .devices
            .iter()
            .map(|each| u64::from(each.count) * u64::from(each.ranks));
        if self.devices.is_empty() || ranks.fold(0, u64::saturating_add) > MOST_RANKS_ON_A_HOST {
            let why = format_args!("must give from 1 to {MOST_RANKS_ON_A_HOST} ranks");
            return Err(Fault::new("devices", why));
        }
        let mut devices = Vec::new();
        for (index, each) in self.devices.iter().enumerate() {
            let models = each.models(devices.len());
            devices.extend(models.map_err(|fault| fault.within("devices", index))?);
        }
        let usual = ["shm", "tcp"].map(|transport| Ports {
            transport: transport.into(),
            count: 1,
            ..Ports::default()
        });
        let ports = self.ports.as_deref().unwrap_or(&usual);
        if ports.len() > MOST_TRANSPORTS {
            let why = format_args!("has more than {MOST_TRANSPORTS} entries; use \"count\"");
            return Err(Fault::new("ports", why));
        }
        let size = devices.len() as u64;
        let member = |(process, device): (u64, DeviceModel)| {
            let port = |(index, each): (usize, &Ports)| {
                let nearest = process * u64::from(each.count) / size;
                each.model(nearest)
                    .map_err(|fault| fault.within("ports", index))
            };
            Ok(Member {
                host: String::new(),
                cores,
                process,
                device,
                ports: ports
                    .iter()
                    .enumerate()
                    .map(port)
                    .collect::<Result<_, _>>()?,
            })
        };
        (0..).zip(devices).map(member).collect()
    }
}

impl Devices {
    /// One for each rank. The devices are numbered from `first`.
    fn models(&self, first: usize) -> Result<Vec<DeviceModel>, Fault> {
        let plugin = plugin_name("plugin", &self.plugin)?;
        let is_host = plugin == "cpu";
        let (count, ranks) = (
            positive("count", self.count)?,
            positive("ranks", self.ranks)?,
        );
        let ids: Vec<String> = (first..first + count as usize)
            .map(|id| id.to_string())
            .collect();
        let (lanes, lane_speed, host_speed) = if is_host {
            (1, 8.0, 8.0)
        } else {
            (32, 40.0, 27.0)
        };
        let mut models = Vec::new();
        for id in &ids {
            let model = DeviceModel {
                plugin: plugin.clone(),
                id: id.clone(),
                is_host,
                fused: !is_host && self.fused.unwrap_or(true),
                time_sliced: !is_host,
                reaches: match self.peer_access.unwrap_or(true) && !is_host {
                    true => ids.clone(),
                    false => Vec::new(),
                },
                lanes: positive("lanes", self.lanes.unwrap_or(lanes))?,
                lane_speed: speed("lane_speed", self.lane_speed, lane_speed)?,
                host_speed: speed("host_speed", self.host_speed, host_speed)?,
                peer_speed: speed("peer_speed", self.peer_speed, 200.0)?,
            };
            models.extend(std::iter::repeat_n(model, ranks as usize));
        }
        Ok(models)
    }
}

impl Ports {
    fn model(&self, number: u64) -> Result<PortModel, Fault> {
        positive("count", self.count)?;
        let transport = plugin_name("transport", &self.transport)?;
        // Gigabytes a second, microseconds, and gigabytes a second in one stream.
        let (usual_speed, usual_latency, stream) = match transport.as_str() {
            "shm" => (8.0, 0.3, f64::INFINITY),
            "tcp" => (1.25, 25.0, 2.5),
            _ => (25.0, 3.0, 12.5),
        };
        let speed = speed("speed", self.speed, usual_speed)?;
        let latency = self.latency_us.unwrap_or(usual_latency);
        if !(0.0..=4e6).contains(&latency) {
            let why = format_args!("is {latency}, but must be from 0 to 4,000,000");
            return Err(Fault::new("latency_us", why));
        }
        let streams = self
            .streams
            .unwrap_or(((speed as f64 / 1e9 / stream).ceil() as u32).max(1));
        Ok(PortModel {
            name: format!("{transport}{number}"),
            domain: short("domain", &self.domain)?.to_owned(),
            local: self.local.unwrap_or(transport == "shm"),
            mapped: self.mapped.unwrap_or(transport == "shm"),
            transport,
            speed,
            streams: positive("streams", streams)?,
            latency_ns: (latency * 1e3) as u32,
        })
    }
}

fn one() -> u32 {
    1
}
