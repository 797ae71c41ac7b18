//! Makes links on first use.
//!
//! The producer connects to the consumer's listener, and names the link in its greeting. It does
//! not wait for the consumer, so a first send is no more blocking than a later one.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyccl_host::{Connection, Listener, NetContext};
use anyccl_planner::{Executor, LinkKey, Rank, RouteKind, Topology};
use anyccl_plugin_api::abi::{self, Address, Credentials, LinkControl};
use anyccl_socket::Instant;

use super::direct::Placer;
use super::end::{HEADER_BYTES, SLOTS};
use super::flow::Wire;
use super::{Direction, End, EndKey, Progress, Pump, greeting};
use crate::communicator::{Condition, GRACE, on_host};
use crate::control::Secret;
use crate::device::{Block, Location, Slabs};
use crate::{Device, Error, ErrorKind, Result};

/// This rank's way into one transport.
pub(crate) struct Port {
    pub net: Arc<NetContext>,
    pub index: u32,
    pub credentials: Credentials,
    pub listener: Listener,
}

/// A communicator's links, and what it needs to make more.
pub(crate) struct Links {
    device: Device,
    topology: Arc<Topology>,
    condition: Arc<Condition>,
    secret: Secret,
    ports: Vec<Port>,
    /// Every rank's listeners, in the order of its ports.
    addresses: Vec<Vec<Address>>,
    /// For every rank's ports, whether their rings may lie in device memory.
    direct: Vec<Vec<bool>>,
    /// One for each of this rank's ports.
    placers: Vec<Placer>,
    /// The rings of device links, by peer.
    slabs: HashMap<Rank, Slabs>,
    pub progress: Progress,
    ends: HashMap<EndKey, (Arc<End>, Option<Arc<Pump>>)>,
    /// Accepted, but not wanted yet.
    arrived: HashMap<LinkKey, Connection>,
    pending: HashMap<EndKey, Stage>,
}

/// How far the making of an end has come.
enum Stage {
    Wanted,
    Connecting(Connection),
    Connected(Connection),
    /// The consumer of a device link has the mapping at this address, but not the ring's location.
    Mapped(Connection, u64),
    /// The peer seems to have gone. Its own news says why, and gets a moment to arrive first.
    Lost(Error, Instant),
}

/// The header of a link whose ring lies in the producer's device memory.
#[repr(C)]
struct DeviceHeader {
    control: LinkControl,
    /// Publishes `location`.
    shared: AtomicU64,
    attached: AtomicU64,
    location: Location,
}

const _: () = assert!(size_of::<DeviceHeader>() as u64 <= HEADER_BYTES);

impl Links {
    pub fn new(
        device: Device,
        topology: Arc<Topology>,
        condition: Arc<Condition>,
        secret: Secret,
        ports: Vec<Port>,
        addresses: Vec<Vec<Address>>,
        direct: Vec<Vec<bool>>,
    ) -> Self {
        let neighbours = on_host(&topology, condition.rank);
        let pumped = ports.iter().filter(|port| !port.net.maps());
        let threads = pumped.map(|port| port.net.ports[port.index as usize].threads);
        Self {
            progress: Progress::new(condition.clone(), threads.max().unwrap_or(0) / neighbours),
            device,
            topology,
            condition,
            secret,
            placers: ports.iter().map(|_| Placer::default()).collect(),
            ports,
            addresses,
            direct,
            slabs: HashMap::new(),
            ends: HashMap::new(),
            arrived: HashMap::new(),
            pending: HashMap::new(),
        }
    }

    pub fn get(&self, key: &EndKey) -> Option<&(Arc<End>, Option<Arc<Pump>>)> {
        self.ends.get(key)
    }

    /// Has `advance` make this end, unless it exists.
    pub fn want(&mut self, key: EndKey) {
        if !self.ends.contains_key(&key) {
            self.pending.entry(key).or_insert(Stage::Wanted);
        }
    }

    /// The peers of the ends that are still being made.
    pub fn awaited(&self) -> impl Iterator<Item = Rank> {
        self.pending.keys().map(|(link, _)| link.peer)
    }

    /// Takes every wanted end as far as it can go without waiting. Says whether one was finished.
    pub fn advance(&mut self) -> Result<bool> {
        if self.pending.is_empty() {
            return Ok(false);
        }
        self.accept()?;
        let mut pending: Vec<_> = self.pending.drain().collect();
        // Neighbouring links go to different progress threads, the same way in every run.
        pending.sort_by_key(|&((link, direction), _)| (direction as u8, link));
        let before = self.ends.len();
        for (key, stage) in pending {
            let was_lost = matches!(stage, Stage::Lost(..));
            let stage = match self.advance_one(key, stage) {
                Ok(stage) => stage,
                Err(error) if error.kind() == ErrorKind::Remote && !was_lost => {
                    Some(Stage::Lost(error, Instant::now()))
                }
                Err(error) => {
                    let peer = self.condition.describe(key.0.peer);
                    return Err(error.within(format_args!("cannot make a link with {peer}")));
                }
            };
            self.pending.extend(stage.map(|stage| (key, stage)));
        }
        Ok(self.ends.len() > before)
    }

    /// The peers that would lose chunks if the links ended now: those that have yet to attach this
    /// device's memory, and those whose chunks have not left this host.
    pub fn undelivered(&self) -> impl Iterator<Item = Rank> {
        let producers = self
            .ends
            .values()
            .filter(|(end, _)| end.direction == Direction::Produce);
        producers.filter_map(|(end, pump)| {
            let header = end.on_host(end.on_device.control) as *const DeviceHeader;
            // SAFETY: the header of a device link is a `DeviceHeader`, which `end` keeps mapped.
            let attached = || unsafe { &(*header).attached }.load(Relaxed) != 0;
            let unattached = end.kind == RouteKind::Device && !attached() && end.is_published(0);
            let undrained = pump.as_ref().is_some_and(|pump| !pump.is_drained());
            (unattached || undrained).then_some(end.key.peer)
        })
    }

    fn accept(&mut self) -> Result<()> {
        let rank = self.condition.rank;
        for port in &mut self.ports {
            while let Some((connection, greeting)) = port.listener.accept()? {
                match greeting::read(&self.secret, rank, &greeting) {
                    Some(link) => drop(self.arrived.entry(link).or_insert(connection)),
                    None => tracing::info!(target: "NET", "dropped a connection of another job"),
                }
            }
        }
        Ok(())
    }

    /// Gives the stage at which it has to wait, or nothing once the end is made.
    fn advance_one(&mut self, key: EndKey, mut stage: Stage) -> Result<Option<Stage>> {
        let (link, direction) = key;
        let (topology, rank) = (self.topology.clone(), self.condition.rank);
        let route = topology.route(rank, link.peer);
        let slot_bytes = topology.slot_bytes(rank, link.peer, link.class);
        let (device, ring_bytes) = (self.device.clone(), SLOTS * slot_bytes);
        let arena = device.arena();
        let whole = with_header(ring_bytes);
        let annexed = topology.has_annex(rank, link.peer);

        let (header, ring, pumped) = loop {
            stage = match (stage, route.kind) {
                (Stage::Lost(error, since), _)
                    if since.elapsed() > GRACE && !self.condition.has_departed(link.peer) =>
                {
                    return Err(error);
                }
                (lost @ Stage::Lost(..), _) => return Ok(Some(lost)),
                (Stage::Wanted, _) if direction == Direction::Produce => {
                    Stage::Connecting(self.connect(link, route.transport)?)
                }
                (Stage::Wanted, _) => match self.arrived.remove(&link) {
                    Some(connection) => Stage::Connected(connection),
                    None => return Ok(Some(Stage::Wanted)),
                },
                (Stage::Connecting(mut connection), _) => match connection.is_established()? {
                    true => Stage::Connected(connection),
                    false => return Ok(Some(Stage::Connecting(connection))),
                },
                (Stage::Connected(connection), RouteKind::Pumped) => {
                    let (header, ring, wire) =
                        self.pumped(key, route.transport, connection, ring_bytes)?;
                    break (header, ring, Some(wire));
                }
                (Stage::Connected(mut connection), kind) => {
                    let bytes = if kind == RouteKind::Device {
                        page_bytes()
                    } else {
                        whole
                    };
                    match connection.map(bytes)? {
                        Some(host) => Stage::Mapped(connection, host),
                        None => return Ok(Some(Stage::Connected(connection))),
                    }
                }
                (Stage::Mapped(connection, host), RouteKind::Device) => {
                    let bytes = ring_bytes + u64::from(annexed) * u64::from(abi::ANNEX_BYTES);
                    let slabs = self.slabs.entry(link.peer).or_default();
                    // SAFETY: the mapping is a zeroed page that the connection keeps.
                    let ring = unsafe { device_ring(&device, slabs, host as _, direction, bytes) };
                    let ring = match ring {
                        Ok(None) => return Ok(Some(Stage::Mapped(connection, host))),
                        // The memory may have gone with its owner.
                        Err(error) if direction == Direction::Consume => {
                            return Ok(Some(Stage::Lost(error, Instant::now())));
                        }
                        made => made?,
                    };
                    // SAFETY: this is the mapping that was asked for above.
                    break (
                        unsafe { arena.map(connection, host, page_bytes()) }?,
                        ring,
                        None,
                    );
                }
                (Stage::Mapped(connection, host), _) => {
                    // SAFETY: this is the mapping that was asked for above.
                    break (unsafe { arena.map(connection, host, whole) }?, None, None);
                }
            };
        };

        // Whether the peer's stream may publish to it directly.
        let is_fused = topology.executor(link.peer) == Executor::Fused;
        let guarded = direction == Direction::Consume && pumped.is_none() && !is_fused;
        let flags = u32::from(guarded) * abi::END_GUARDED + u32::from(annexed) * abi::END_HAS_ANNEX;
        let is_host = |rank| topology.member(rank).device.is_host;
        let hosts = is_host(rank) && is_host(link.peer);
        // SAFETY: every path above gives a zeroed header in host memory, and a whole ring.
        let end = unsafe { End::new(key, route.kind, slot_bytes, flags, hosts, header, ring) };
        let end = Arc::new(end);
        let pump = pumped.map(|wire| self.progress.adopt(end.clone(), wire));
        let pump = pump.transpose()?;
        tracing::info!(
            target: "NET",
            "{rank}: {direction:?} end of link {}/{} with {} over {}, slots of {slot_bytes} bytes",
            link.class.0, link.channel, link.peer, route.transport,
        );
        self.condition.watch_over(end.clone(), pump.as_ref());
        self.ends.insert(key, (end, pump));
        Ok(None)
    }

    /// The header of a pumped end, its ring if that lies in device memory, and its connection.
    fn pumped(
        &mut self,
        (link, direction): EndKey,
        transport: &str,
        mut connection: Connection,
        ring_bytes: u64,
    ) -> Result<(Block, Option<Block>, Wire)> {
        let (rank, device) = (self.condition.rank, &self.device);
        let is_direct = |rank: Rank| self.direct[rank.index()][self.position(rank, transport)];
        let paired = is_direct(match direction {
            Direction::Produce => link.peer,
            Direction::Consume => rank,
        });
        let own = self.position(rank, transport);
        let ring = is_direct(rank).then(|| {
            self.placers[own].place(rank, device, &self.ports[own], &mut connection, ring_bytes)
        });
        let ring = ring.flatten();
        let bytes = with_header(if ring.is_some() { 0 } else { ring_bytes });
        let header = device.arena().alloc_host(bytes)?;
        // SAFETY: the block is fresh host memory of at least this size.
        unsafe { (header.allocation.host as *mut u8).write_bytes(0, HEADER_BYTES as usize) };
        let (device_region, ring) = ring.map(|ring| (ring.region, ring.block)).unzip();
        let wire = Wire {
            connection,
            device_region,
            paired,
        };
        Ok((header, ring, wire))
    }

    /// Which of a rank's ports belongs to a route's transport.
    fn position(&self, rank: Rank, transport: &str) -> usize {
        let mut ports = self.topology.member(rank).ports.iter();
        let position = ports.position(|port| port.transport == transport);
        position.expect("a route's transport is one that both ranks have")
    }

    fn connect(&self, link: LinkKey, transport: &str) -> Result<Connection> {
        let port = &self.ports[self.position(self.condition.rank, transport)];
        let address = &self.addresses[link.peer.index()][self.position(link.peer, transport)];
        let greeting = greeting::write(&self.secret, self.condition.rank, link);
        port.net
            .connect(port.index, &port.credentials, address, &greeting)
    }
}

/// Shares or attaches the ring of a device link. Gives nothing while the producer has not shared.
///
/// # Safety
///
/// `header` must point to the link's mapping.
unsafe fn device_ring(
    device: &Device,
    slabs: &mut Slabs,
    header: *mut DeviceHeader,
    direction: Direction,
    bytes: u64,
) -> Result<Option<Block>> {
    // SAFETY: the caller's promise. Only the producer writes `location`, before it sets `shared`.
    unsafe {
        if direction == Direction::Produce {
            let (ring, location) = slabs.share(device.arena(), bytes)?;
            (&raw mut (*header).location).write(location);
            (*header).shared.store(1, Release);
            return Ok(Some(ring));
        }
        if (*header).shared.load(Acquire) == 0 {
            return Ok(None);
        }
        let ring = slabs.attach(device.arena(), &(*header).location, bytes)?;
        (*header).attached.store(1, Relaxed);
        Ok(Some(ring))
    }
}

/// The size of a header that a ring follows.
fn with_header(ring_bytes: u64) -> u64 {
    (HEADER_BYTES + ring_bytes).next_multiple_of(page_bytes())
}

fn page_bytes() -> u64 {
    (rustix::param::page_size() as u64).max(HEADER_BYTES)
}
