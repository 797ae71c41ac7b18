//! What a step and a chunk cost. The cost model and the simulator both build on this.
//!
//! Speeds and a GPU's costs come from the members. The constants are what plugins do not report; they are rounded
//! from microbenchmarks on one host with a data-centre GPU.

use std::ops::AddAssign;
use std::time::Duration;

use crate::{Cluster, DataType, Executor, Operand, Place, PortModel, Rank, RouteKind, Step};
use ResourceKind::*;

/// A processor's bookkeeping for a step.
const HOST_STEP: f64 = 0.05e-6;
/// A processor's cache miss on each slot that a step touches.
const HOST_SLOT: f64 = 0.2e-6;
/// Its further misses on a slot of at least a page, until the prefetcher has got ahead.
const HOST_RAMP: f64 = 0.5e-6;
pub(crate) const PAGE_BYTES: u64 = 4096;
/// What its scratch memory costs beside other memory, since it stays in the core's own cache.
const HOST_SCRATCH: f64 = 0.25;
/// What one block moves to host memory, and as much back.
const FUSED_HOST_SPEED: f64 = 7e9;
/// Preparing one lane of a call.
pub const LANE_SETUP: f64 = 0.2e-6;
/// A progress thread's system calls for one chunk, at each end.
const PUMP_CHUNK: f64 = 6e-6;
/// The same for a host rank, which pumps its own links and so hands nothing over.
const HOST_PUMP_CHUNK: f64 = 4e-6;
/// What a chunk of at least a page adds to that: partial writes and reads, and its acknowledgement.
const HOST_PUMP_LONG: f64 = 2e-6;
/// A host rank polls each of its thread's pumped links between two steps.
pub(crate) const HOST_POLL: f64 = 0.2e-6;
/// What a core pumps at one end of a link, unless a stream of its port carries more.
const HOST_PUMP_SPEED: f64 = 3e9;
/// Waking a thread for a share of a call, and waiting for it. Further ones wake side by side.
const FIRST_HELPER: f64 = 20e-6;
const FURTHER_HELPER: f64 = 2e-6;
/// What a host's cores do when all are busy, against as many single ones. Most are hardware threads,
/// two to a physical core.
const BUSY_CORES: f64 = 0.6;
/// The bytes of slots that stay in a core's own cache, and what the others cost more.
const HOST_CACHE: f64 = 1.1e6;
const OUT_OF_CACHE: f64 = 0.7;
/// One pumped link alone fills a port that is no faster than this.
const SINGLE_STREAM_SPEED: f64 = 1e9;

/// The throughput that is lost when the wait for a chunk's round trip and the busiest resource
/// set the same pace, since neither is steady. It is an estimate, and favours deep pipelines.
pub(crate) const INTERFERENCE: f64 = 0.1;
/// Where both steps and chunks queue, the part of the shorter queue that passes during the longer.
/// It is fitted to the simulator.
pub(crate) const OVERLAP: f64 = 0.75;
/// The connections of a channel's lanes do not share a slow wire evenly, and one then waits for
/// another. Measured with `two-shot` against `ring` on two ranks.
pub(crate) const RIVALRY: f64 = 1.05;

/// Seconds, split by whether they grow with the size of the chunk.
#[derive(Clone, Copy, Debug, Default)]
pub struct Time {
    /// The part that does not.
    pub fixed: f64,
    /// The part that does.
    pub moving: f64,
}

/// Something that lanes compete for and that serves one at a time, numbered densely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Resource(pub usize);

#[derive(Clone, Copy)]
enum ResourceKind {
    /// A rank's thread, stream or set of blocks.
    Worker,
    /// A device on which processes take turns.
    Turns,
    /// A device's bus, from and to host memory.
    BusIn,
    BusOut,
    /// A device's way into its peers' memory.
    Fabric,
    /// A host's processor cores.
    Cores,
    /// A rank's progress threads.
    Pump,
    /// One direction of a wire of the graph.
    Wire,
    PortIn,
    PortOut,
}

const KINDS: usize = PortOut as usize + 1;

impl Resource {
    /// How many use it, of so many like ranks of one host.
    pub(crate) fn users(self, ranks: f64) -> f64 {
        let is = |kind| self.0 % KINDS == kind as usize;
        match [Cores, Wire, PortIn, PortOut].into_iter().any(is) {
            true => ranks,
            false => 1.0,
        }
    }
}

impl Time {
    /// Both parts together.
    pub fn total(self) -> f64 {
        self.fixed + self.moving
    }

    pub(crate) fn times(self, factor: f64) -> Self {
        Self::new(self.fixed * factor, self.moving * factor)
    }

    pub(crate) fn max(self, other: Self) -> Self {
        Self::new(self.fixed.max(other.fixed), self.moving.max(other.moving))
    }

    fn new(fixed: f64, moving: f64) -> Self {
        Self { fixed, moving }
    }
}

impl AddAssign for Time {
    fn add_assign(&mut self, other: Self) {
        self.fixed += other.fixed;
        self.moving += other.moving;
    }
}

/// How long a step occupies its lane. What it takes of shared resources goes to `charge`.
pub fn work(
    cluster: &Cluster,
    rank: Rank,
    step: &Step,
    data_type: DataType,
    charge: &mut impl FnMut(Resource, Time),
) -> Time {
    let member = cluster.member(rank);
    let placement = cluster.placement(rank);
    let device = &member.device;
    let read = Bytes::of(cluster, rank, step.count, &step.sources, data_type);
    let written = Bytes::of(cluster, rank, step.count, &step.destinations, data_type);
    let slots = read.slots + written.slots;
    // A speed is that of a copy, which touches every byte twice.
    let copied = (read.near + read.peer + written.near + written.peer) / 2.0;
    let lanes = f64::from(device.lanes.max(1));
    let mut charge = |kind, number, time| charge(resource(kind, number), time);

    if placement.executor == Executor::Host {
        let cached = (1.0 - HOST_SCRATCH) * (read.scratch + written.scratch);
        let bytes = copied + (read.host + written.host - cached) / 2.0;
        let is_long = step.count * data_type.bytes() >= PAGE_BYTES;
        let (slot, pump) = match is_long {
            true => (HOST_SLOT + HOST_RAMP, HOST_PUMP_CHUNK + HOST_PUMP_LONG),
            false => (HOST_SLOT, HOST_PUMP_CHUNK),
        };
        let time = Time::new(
            HOST_STEP + slots * slot + (read.pumped + written.pumped) * pump,
            bytes / speed(device.lane_speed) + read.pumping + written.pumping,
        );
        let cores = cores(cluster, rank);
        charge(Worker, rank.index(), time.times(1.0 / lanes));
        charge(Cores, placement.host, time.times(1.0 / cores));
        return time;
    }
    let moving = |bytes: f64, limit: u64| Time::new(0.0, bytes / speed(limit));
    let bus_in = moving(read.host, device.host_speed);
    let bus_out = moving(written.host, device.host_speed);
    let fabric = moving(read.peer, device.peer_speed);
    charge(BusIn, placement.device, bus_in);
    charge(BusOut, placement.device, bus_out);
    charge(Fabric, placement.device, fabric);
    let in_memory = copied / speed(device.lane_speed);
    if placement.executor == Executor::Fused {
        let over_bus = read.host.max(written.host) / FUSED_HOST_SPEED;
        let time = Time::new(seconds(device.costs.fused_step), in_memory.max(over_bus));
        charge(Worker, rank.index(), time.times(1.0 / lanes));
        return time;
    }
    let slowest = bus_in.max(bus_out).max(fabric).moving;
    let slowest = slowest.max(in_memory / lanes);
    let calls = seconds(device.costs.work) + 2.0 * slots * seconds(device.costs.flags);
    let time = Time::new(calls, slowest);
    match placement.takes_turns {
        true => charge(Turns, placement.device, time),
        false => charge(Worker, rank.index(), time),
    }
    time
}

/// How long a chunk occupies its link once it is posted, apart from [`latency`]. Nothing has to
/// move it on a mapped link, where the steps at both ends do all the work. A host rank's pumping is
/// part of its steps too.
pub fn transfer(
    cluster: &Cluster,
    from: Rank,
    to: Rank,
    channel: u16,
    bytes: u64,
    charge: &mut impl FnMut(Resource, Time),
) -> Time {
    if cluster.route(from, to).kind != RouteKind::Pumped {
        return Time::default();
    }
    let out = cluster.port_to(from, to);
    let into = cluster.port_to(to, from);
    let same_port = out.1 == into.1;
    // Loopback has no wire: its speed is that of the cores. Host ranks' steps have counted it, and
    // both ends' system calls take from it.
    // A port that one stream fills is slower than the cores, whatever it is.
    let is_host = |rank| cluster.executor(rank) == Executor::Host;
    let is_loopback = same_port && speed(out.0.speed) > SINGLE_STREAM_SPEED;
    let is_all_pumping = is_loopback && is_host(from) && is_host(to);
    let port_calls = match is_loopback {
        true => 2.0 * PUMP_CHUNK / cores(cluster, from),
        false => 0.0,
    };
    let calls = Time::new(PUMP_CHUNK, 0.0);
    let mut own = Time::default();
    let mut pumping = 0.0;
    let mut charge = |kind, number, time| charge(resource(kind, number), time);
    let path = cluster.wires(from, to, channel);
    for &(wire, limit) in path.iter().flat_map(|path| &path.wires) {
        let time = Time::new(0.0, bytes as f64 / speed(limit));
        own = own.max(time);
        charge(Wire, wire, time);
    }
    for (rank, (port, number), side) in [(from, out, PortOut), (to, into, PortIn)] {
        let stream = match path {
            Some(_) => pump_speed(port),
            None => stream_speed(port),
        };
        own.moving = own.moving.max(bytes as f64 / stream);
        // Between two users of one port, such as loopback, its directions are alike.
        let share = if same_port { 0.5 } else { 1.0 };
        if !is_all_pumping && path.is_none() {
            let moving = share * bytes as f64 / speed(port.speed);
            charge(side, number, Time::new(port_calls, moving));
        }
        if is_host(rank) {
            pumping += bytes as f64 / pump_speed(port);
            continue;
        }
        own.fixed = calls.fixed;
        let threads = f64::from(port.streams.max(1));
        let placement = cluster.placement(rank);
        // A host's ranks divide its progress threads evenly. So on loopback, each has its share of
        // the port's four ends, however idle the others are.
        let copying = match is_loopback {
            true => f64::from(placement.host_ranks) / 4.0 * bytes as f64 / speed(port.speed),
            false => 0.0,
        };
        charge(Pump, rank.index(), Time::new(PUMP_CHUNK / threads, copying));
        charge(
            Cores,
            placement.host,
            calls.times(1.0 / cores(cluster, rank)),
        );
    }
    Time::new(own.fixed, (own.moving - pumping).max(0.0))
}

/// Both directions of the port by which `rank` reaches `peer`.
pub(crate) fn port_sides(cluster: &Cluster, rank: Rank, peer: Rank) -> [Resource; 2] {
    match cluster.wires(rank, peer, 0) {
        Some(path) => [0, 1].map(|side| resource(Wire, path.wires[0].0 ^ side)),
        None => [PortIn, PortOut].map(|side| resource(side, cluster.port_to(rank, peer).1)),
    }
}

/// The time from the end of a chunk's transfer until the receiver can start on it.
pub fn latency(cluster: &Cluster, from: Rank, to: Rank, channel: u16) -> f64 {
    let nanoseconds = |rank, peer| u64::from(cluster.port_to(rank, peer).0.latency_ns);
    let nanoseconds = match cluster.wires(from, to, channel) {
        Some(path) => path.latency_ns,
        None => nanoseconds(from, to).max(nanoseconds(to, from)),
    };
    let wire = nanoseconds as f64 * 1e-9;
    match cluster.placement(to).takes_turns {
        true => wire + seconds(cluster.member(to).device.costs.switch),
        false => wire,
    }
}

/// The time until a rank's first step can start.
pub fn launch(cluster: &Cluster, rank: Rank) -> f64 {
    match cluster.executor(rank) {
        Executor::Host => 0.0,
        _ => seconds(cluster.member(rank).device.costs.launch),
    }
}

/// What it costs a call to run on so many threads of a host rank.
pub(crate) fn helpers(threads: u32) -> f64 {
    match threads {
        0 | 1 => 0.0,
        _ => FIRST_HELPER + f64::from(threads - 2) * FURTHER_HELPER,
    }
}

/// How many threads' worth a host rank gets done, however many it has, while the others work too.
pub(crate) fn most_speedup(cluster: &Cluster, rank: Rank) -> f64 {
    let ranks = f64::from(cluster.placement(rank).host_ranks);
    (BUSY_CORES * cores(cluster, rank) / ranks).max(1.0)
}

/// How many times as long a thread takes over its bytes, when it goes round this much of slots.
pub(crate) fn cache_factor(slot_bytes: f64) -> f64 {
    1.0 + OUT_OF_CACHE * (1.0 - HOST_CACHE / slot_bytes).max(0.0)
}

/// How many lanes it takes to move a long message between two ranks at full speed.
pub(crate) fn lanes_to_fill(cluster: &Cluster, a: Rank, b: Rank) -> u64 {
    let kind = cluster.route(a, b).kind;
    let wanted = |rank: Rank, other: Rank| {
        let member = cluster.member(rank);
        let port = cluster.port_to(rank, other).0;
        let (streams, limit) = match kind {
            RouteKind::Pumped => (speed(port.speed) / stream_speed(port), port.speed),
            _ => (1.0, u64::MAX),
        };
        let blocks = match (cluster.executor(rank), kind) {
            (Executor::Fused, RouteKind::Device) => member.device.lanes.into(),
            (Executor::Fused, _) => speed(member.device.host_speed.min(limit)) / FUSED_HOST_SPEED,
            (Executor::Host, _) => (member.device.lanes / (cluster.size() - 1).max(2)).into(),
            _ => 1.0,
        };
        (blocks.max(streams) + 0.9) as u64
    };
    wanted(a, b).max(wanted(b, a)).max(1)
}

/// A time that saturates instead of overflowing.
pub fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}

fn seconds(nanoseconds: u32) -> f64 {
    f64::from(nanoseconds) / 1e9
}

/// A reported speed. Zero counts as very slow.
fn speed(bytes_a_second: u64) -> f64 {
    bytes_a_second.max(1) as f64
}

fn stream_speed(port: &PortModel) -> f64 {
    let whole = speed(port.speed);
    (whole / f64::from(port.streams.max(1))).max(whole.min(SINGLE_STREAM_SPEED))
}

fn pump_speed(port: &PortModel) -> f64 {
    stream_speed(port).max(HOST_PUMP_SPEED)
}

fn cores(cluster: &Cluster, rank: Rank) -> f64 {
    cluster.member(rank).cores.max(1).into()
}

fn resource(kind: ResourceKind, number: usize) -> Resource {
    Resource(number * KINDS + kind as usize)
}

/// The bytes of a step's sources or destinations, by where they lie.
#[derive(Default)]
struct Bytes {
    /// In the rank's own device.
    near: f64,
    /// The part of that which is scratch memory.
    scratch: f64,
    /// On a link to another device, in device memory.
    peer: f64,
    /// On a link in host memory.
    host: f64,
    slots: f64,
    /// The slots on pumped links, and the seconds that a core takes to pump their bytes.
    pumped: f64,
    pumping: f64,
}

impl Bytes {
    fn of(
        cluster: &Cluster,
        rank: Rank,
        count: u64,
        operands: &[Operand],
        data_type: DataType,
    ) -> Self {
        let mut sum = Self::default();
        for operand in operands {
            let bytes = (count * operand.element_bytes(data_type)) as f64;
            let Some(link) = operand.link() else {
                sum.near += bytes;
                if let Place::Scratch(_) = operand.place {
                    sum.scratch += bytes;
                }
                continue;
            };
            sum.slots += 1.0;
            let kind = cluster.route(rank, link.peer).kind;
            if kind == RouteKind::Pumped {
                sum.pumped += 1.0;
                sum.pumping += bytes / pump_speed(cluster.port_to(rank, link.peer).0);
            }
            if kind != RouteKind::Device {
                sum.host += bytes;
            } else if cluster.placement(rank).device == cluster.placement(link.peer).device {
                sum.near += bytes;
            } else {
                sum.peer += bytes;
            }
        }
        sum
    }
}
