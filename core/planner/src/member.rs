use anyccl_plugin_api::abi::DeviceCosts;
use serde::{Deserialize, Serialize};

/// What one rank tells the others at start-up. Speeds are bytes a second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// Ranks with the same host identity share a host.
    pub host: String,
    /// The processor cores that the ranks of its host have between them.
    pub cores: u32,
    /// Ranks of a host with the same number are threads of one process.
    pub process: u64,
    /// Its device.
    pub device: DeviceModel,
    /// Its port on each transport that it may use, best first.
    pub ports: Vec<PortModel>,
}

/// A rank's device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceModel {
    /// The name of the device plugin.
    pub plugin: String,
    /// Tells the devices of a host and plugin apart.
    pub id: String,
    /// Whether it is the host's processor, where threads run the lanes and pump their links.
    pub is_host: bool,
    /// Whether its plugin has a fused executor.
    pub fused: bool,
    /// Whether processes that share it take turns.
    pub time_sliced: bool,
    /// The ids of the devices whose memory it can attach, its own included.
    pub reaches: Vec<String>,
    /// How many lanes it runs side by side. On a host: how many threads, each with whole channels.
    pub lanes: u32,
    /// What one lane moves within the device's own memory.
    pub lane_speed: u64,
    /// What the device moves to host memory, and as much back.
    pub host_speed: u64,
    /// What the device reads from a peer's memory.
    pub peer_speed: u64,
    /// What its operations take.
    pub costs: Costs,
}

/// Nanoseconds, as in the plugin ABI's `DeviceCosts`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Costs {
    /// Starting work on the device.
    pub launch: u32,
    /// The driver call that copies or reduces.
    pub work: u32,
    /// A driver call that waits for a slot, or passes it on.
    pub flags: u32,
    /// A kernel's wait and fence on counters in host memory, which it does for all slots at once.
    pub fused_step: u32,
    /// The device's switch from one process to another.
    pub switch: u32,
}

impl From<DeviceCosts> for Costs {
    /// What a plugin leaves out is rounded from microbenchmarks of a data-centre GPU.
    fn from(costs: DeviceCosts) -> Self {
        let or = |given, usual| if given == 0 { usual } else { given };
        Self {
            launch: or(costs.launch_ns, 4_000),
            work: or(costs.work_ns, 4_000),
            flags: or(costs.flags_ns, 3_000),
            fused_step: or(costs.fused_step_ns, 2_500),
            switch: or(costs.switch_ns, 150_000),
        }
    }
}

/// A rank's way into one transport.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortModel {
    /// The name of the net plugin.
    pub transport: String,
    /// The port's name. Ranks of a host that name the same port share its speed.
    pub name: String,
    /// Two ports can connect only if their domains are equal.
    pub domain: String,
    /// Whether it reaches only its own host.
    pub local: bool,
    /// Whether links are mapped into both ends, instead of pumped.
    pub mapped: bool,
    /// How many busy links it takes to reach `speed` in one direction.
    pub streams: u32,
    /// Nanoseconds that a small message takes one way.
    pub latency_ns: u32,
    /// What it carries in each direction.
    pub speed: u64,
}
