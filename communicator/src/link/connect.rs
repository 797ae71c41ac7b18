//! Makes links on first use.
//!
//! The producer connects to the consumer's listener, and names the link in its greeting. It does
//! not wait for the consumer, so a first send is no more blocking than a later one.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyccl_control::Members;
use anyccl_diagnosis::GRACE;
use anyccl_host::{Connection, Error, ErrorKind, Result};
use anyccl_memory::Arena;
use anyccl_planner::{LinkKey, Rank, RouteKind};
use anyccl_plugin_api::abi::{self, Address, LinkControl};
use anyccl_process::Instant;
use anyccl_proxy::{Pumps, Wire};
use anyccl_scheduler::{Block, Direction, End, EndKey, HEADER_BYTES, Queue, SLOTS};
use anyccl_socket::Key;

use super::Port;
use super::compress::Compression;
use super::direct::Placer;
use super::greeting;
use super::slabs::{Location, Slabs};
use crate::Device;

/// What a rank needs to make links, and the links that it is making.
pub(crate) struct LinkSetup {
    members: Arc<Members>,
    pumps: Arc<Pumps>,
    secret: Key,
    ports: Vec<Port>,
    /// Every rank's listeners, in the order of its ports.
    addresses: Vec<Vec<Address>>,
    /// For every rank's ports, whether their rings may lie in device memory.
    direct: Vec<Vec<bool>>,
    /// One for each of this rank's ports.
    placers: Vec<Placer>,
    /// The rings of device links, by peer.
    slabs: HashMap<Rank, Slabs>,
    /// Accepted, but not wanted yet.
    arrived: HashMap<LinkKey, Connection>,
    /// In the order in which they go to the progress threads, which is the same in every run.
    pending: Vec<(EndKey, Stage)>,
    pub compression: Arc<Compression>,
}

/// Gives the address at which a link should arrive, if not at its peer's own port.
type Steering<'a> = &'a dyn Fn(LinkKey) -> Option<Address>;

/// How far the making of an end has come.
enum Stage {
    Wanted,
    Connecting(Connection),
    Connected(Connection),
    /// The consumer of a device link has the mapping at this address, but not the ring's location.
    Mapped(Connection, u64),
    /// The peer seems to have gone. Its own error says why, and gets a moment to arrive first.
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

impl LinkSetup {
    pub fn new(
        members: Arc<Members>,
        pumps: Arc<Pumps>,
        secret: Key,
        ports: Vec<Port>,
        addresses: Vec<Vec<Address>>,
        direct: Vec<Vec<bool>>,
        cores: f64,
    ) -> Self {
        Self {
            members,
            pumps,
            secret,
            placers: ports.iter().map(|_| Placer::default()).collect(),
            ports,
            addresses,
            direct,
            slabs: HashMap::new(),
            arrived: HashMap::new(),
            pending: Vec::new(),
            compression: Arc::new(Compression::new(cores)),
        }
    }

    /// How many threads it takes to fill the rank's ports, which the ranks of its host share.
    pub fn progress_threads(&self, queue: &Queue) -> u32 {
        let pumped = self.ports.iter().filter(|port| !port.net.maps());
        let threads = pumped.map(|port| port.net.ports[port.index as usize].threads);
        let host = |rank| &queue.topology.member(rank).host;
        let on_host = (queue.topology.ranks()).filter(|&rank| host(rank) == host(queue.rank()));
        threads.max().unwrap_or(0) / on_host.count() as u32
    }

    /// Forgets every link, on all ranks at once. One that a peer has begun is dropped when it arrives.
    pub fn reset(&mut self) -> Result<()> {
        self.accept()?;
        self.arrived.clear();
        self.secret = self.secret.derive("reset", &[]);
        self.slabs.clear();
        self.compression.free_memory();
        self.placers.fill_with(Placer::default);
        Ok(())
    }

    /// Has `advance` make these ends.
    pub fn want(&mut self, keys: &[EndKey]) {
        (self.pending).extend(keys.iter().map(|&key| (key, Stage::Wanted)));
        (self.pending).sort_by_key(|&((link, direction), _)| (direction as u8, link));
        self.pending.dedup_by_key(|(key, _)| *key);
    }

    /// The peers of the ends that are still being made.
    pub fn awaited(&self) -> impl Iterator<Item = Rank> {
        self.pending.iter().map(|((link, _), _)| link.peer)
    }

    /// Takes every wanted end as far as it can go without waiting. Returns whether one is made.
    pub fn advance(&mut self, queue: &Queue, device: &Device, steering: Steering) -> Result<bool> {
        if self.pending.is_empty() {
            return Ok(false);
        }
        self.accept()?;
        let pending = std::mem::take(&mut self.pending);
        let before = pending.len();
        for (key, stage) in pending {
            let was_lost = matches!(stage, Stage::Lost(..));
            let stage = match self.advance_one(queue, device, key, stage, steering) {
                Ok(stage) => stage,
                Err(error) if error.kind() == ErrorKind::Remote && !was_lost => {
                    Some(Stage::Lost(error, Instant::now()))
                }
                Err(error) => {
                    let peer = self.members.describe(key.0.peer);
                    return Err(error.within(format_args!("cannot make a link with {peer}")));
                }
            };
            self.pending.extend(stage.map(|stage| (key, stage)));
        }
        Ok(self.pending.len() < before)
    }

    fn accept(&mut self) -> Result<()> {
        let rank = self.members.rank;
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

    /// Returns the stage at which it has to wait, or `None` once the end is made.
    fn advance_one(
        &mut self,
        queue: &Queue,
        device: &Device,
        key: EndKey,
        mut stage: Stage,
        steering: Steering,
    ) -> Result<Option<Stage>> {
        let (link, direction) = key;
        let topology = &*queue.topology;
        let rank = queue.rank();
        let route = topology.route(rank, link.peer);
        let slot_bytes = topology.slot_bytes(rank, link.peer, link.class);
        let ring_bytes = SLOTS * slot_bytes;
        let arena = device.arena();
        let is_on_device = route.kind == RouteKind::Device;
        let mapped = with_header(if is_on_device { 0 } else { ring_bytes });

        let (header, ring, pumped) = loop {
            stage = match (stage, route.kind) {
                (Stage::Lost(error, since), _)
                    if since.elapsed() > GRACE && self.members.exit(link.peer).is_none() =>
                {
                    return Err(error);
                }
                (lost @ Stage::Lost(..), _) => return Ok(Some(lost)),
                (Stage::Wanted, _) if direction == Direction::Produce => {
                    Stage::Connecting(self.connect(queue, link, route.transport, steering(link))?)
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
                        self.pumped(queue, device, key, route.transport, connection, ring_bytes)?;
                    break (header, ring, Some(wire));
                }
                (Stage::Connected(mut connection), _) => match connection.map(mapped)? {
                    Some(host) => Stage::Mapped(connection, host),
                    None => return Ok(Some(Stage::Connected(connection))),
                },
                (Stage::Mapped(connection, host), _) => {
                    let mut ring = None;
                    if is_on_device {
                        let annex = u64::from(topology.has_annex(rank, link.peer));
                        let bytes = ring_bytes + annex * u64::from(abi::ANNEX_BYTES);
                        let slabs = self.slabs.entry(link.peer).or_default();
                        // SAFETY: the mapping is a zeroed page that the connection keeps.
                        ring =
                            match unsafe { device_ring(arena, slabs, host as _, direction, bytes) }
                            {
                                Ok(None) => return Ok(Some(Stage::Mapped(connection, host))),
                                // The memory may have gone with its owner.
                                Err(error) if direction == Direction::Consume => {
                                    return Ok(Some(Stage::Lost(error, Instant::now())));
                                }
                                made => made?,
                            };
                    }
                    // SAFETY: the connection keeps the bytes that it was asked to map.
                    break (unsafe { arena.pin(host, mapped, connection) }?, ring, None);
                }
            };
        };

        // SAFETY: every path above gives a zeroed header in host memory, and a whole ring.
        let end = Arc::new(unsafe { End::new(key, topology, rank, header, ring) });
        let pump = pumped.map(|wire| self.pumps.add(end.clone(), wire));
        queue
            .links
            .add(end, pump.transpose()?.map(|pump| pump as _));
        tracing::info!(
            target: "NET",
            "{rank}: {direction:?} end of link {}/{} with {} over {}, slots of {slot_bytes} bytes",
            link.class.0, link.channel, link.peer, route.transport,
        );
        Ok(None)
    }

    /// The header of a pumped end, its ring if that lies in device memory, and its connection.
    fn pumped(
        &mut self,
        queue: &Queue,
        device: &Device,
        (link, direction): EndKey,
        transport: &str,
        mut connection: Connection,
        ring_bytes: u64,
    ) -> Result<(Block, Option<Block>, Wire)> {
        let rank = queue.rank();
        let is_direct = |rank: Rank| self.direct[rank.index()][position(queue, rank, transport)];
        let paired = is_direct(match direction {
            Direction::Produce => link.peer,
            Direction::Consume => rank,
        });
        let own = position(queue, rank, transport);
        let ring = is_direct(rank).then(|| {
            self.placers[own].place(
                rank,
                device,
                &self.ports[own],
                &mut connection,
                direction,
                ring_bytes,
            )
        });
        let ring = ring.flatten();
        let bytes = with_header(if ring.is_some() { 0 } else { ring_bytes });
        let header = device.arena().alloc_host(bytes, HEADER_BYTES)?;
        let (device_region, device_fence, ring): (_, Box<dyn Fn() + Send>, _) = match ring {
            Some(ring) => (Some(ring.region), ring.fence, Some(ring.block)),
            None => (None, Box::new(|| ()), None),
        };
        let port = &queue.topology.member(rank).ports[own];
        let wire = Wire {
            compressor: (self.compression).for_end(&self.members.settings, port, &connection),
            connection,
            device_region,
            device_fence,
            paired,
        };
        Ok((header, ring, wire))
    }

    fn connect(
        &self,
        queue: &Queue,
        link: LinkKey,
        transport: &str,
        steered: Option<Address>,
    ) -> Result<Connection> {
        let port = &self.ports[position(queue, self.members.rank, transport)];
        let address = &self.addresses[link.peer.index()][position(queue, link.peer, transport)];
        let address = steered.as_ref().unwrap_or(address);
        let greeting = greeting::write(&self.secret, self.members.rank, link);
        port.net
            .connect(port.index, &port.credentials, address, &greeting)
    }
}

/// The peers that would lose chunks if the links ended now: those that have yet to attach this
/// device's memory, or to read it from another process, and those whose chunks have not left this
/// host.
pub(crate) fn undelivered(queue: &Queue, pumps: &Pumps) -> Vec<Rank> {
    let process = |rank| queue.topology.member(rank).process;
    let is_needed = |end: &End| {
        let header = std::ptr::from_ref(end.control()).addr();
        let header = std::ptr::with_exposed_provenance::<DeviceHeader>(header);
        // SAFETY: the header of a device link is a `DeviceHeader`, which `end` keeps mapped.
        let is_attached = unsafe { &(*header).attached }.load(Relaxed) != 0;
        end.has_untaken() && !(is_attached && process(end.key.peer) == process(queue.rank()))
    };
    let mut ends = queue.links.ends().clone();
    ends.retain(|end| {
        (end.kind, end.direction) == (RouteKind::Device, Direction::Produce) && is_needed(end)
    });
    let pumps = pumps.all().into_iter();
    let pumps = pumps.filter(|pump| pump.end.direction == Direction::Produce && !pump.is_drained());
    ends.extend(pumps.map(|pump| pump.end.clone()));
    ends.iter().map(|end| end.key.peer).collect()
}

/// Which of a rank's ports belongs to a route's transport.
fn position(queue: &Queue, rank: Rank, transport: &str) -> usize {
    let mut ports = queue.topology.member(rank).ports.iter();
    let position = ports.position(|port| port.transport == transport);
    position.expect("a route's transport is one that both ranks have")
}

/// Shares or attaches the ring of a device link. Returns `None` while the producer has not shared.
///
/// # Safety
///
/// `header` must point to the link's mapping.
unsafe fn device_ring(
    arena: &Arena,
    slabs: &mut Slabs,
    header: *mut DeviceHeader,
    direction: Direction,
    bytes: u64,
) -> Result<Option<Block>> {
    // SAFETY: the mapping has room for a `DeviceHeader`. Only the producer writes `location`, and
    // the consumer reads it only after it has acquired `shared`.
    unsafe {
        if direction == Direction::Produce {
            let (ring, location) = slabs.share(arena, bytes)?;
            (&raw mut (*header).location).write(location);
            (*header).shared.store(1, Release);
            return Ok(Some(ring));
        }
        if (*header).shared.load(Acquire) == 0 {
            return Ok(None);
        }
        let ring = slabs.attach(arena, &(*header).location, bytes)?;
        (*header).attached.store(1, Relaxed);
        Ok(Some(ring))
    }
}

/// The size of a header that a ring follows.
fn with_header(ring_bytes: u64) -> u64 {
    (HEADER_BYTES + ring_bytes).next_multiple_of(rustix::param::page_size() as u64)
}
