//! The boundary between the transport and libibverbs. It holds no decisions, so that everything
//! above it can be tested on a simulated fabric.

use std::io;
use std::os::fd::RawFd;
use std::path::PathBuf;

/// An open RDMA device with one protection domain. What it makes keeps it open.
pub trait Adapter: Send + Sync {
    /// Such as `mlx5_0`.
    fn name(&self) -> &str;
    /// The PCI device's real folder in sysfs, if it is one.
    fn pci_folder(&self) -> Option<PathBuf>;
    /// How many ports it has. They are numbered from one.
    fn port_count(&self) -> u8;
    /// What a port is like now.
    fn port(&self, port: u8) -> io::Result<PortState>;
    /// The entries of a port's GID table that are in use.
    fn gids(&self, port: u8) -> io::Result<Vec<Gid>>;
    /// Takes the device's next asynchronous event, without waiting.
    fn event(&self) -> Option<Event>;
    /// Pins memory, and lets the device reach it at its own addresses.
    ///
    /// # Safety
    ///
    /// The memory must stay valid while a request or a peer can reach it.
    unsafe fn register(&self, memory: Memory, access: Access) -> io::Result<Box<dyn Registration>>;
    /// Makes a queue with room for that many pending requests and receives. `pkey` is an
    /// index into the port's table of partition keys.
    fn queue(
        &self,
        port: u8,
        pkey: u16,
        requests: u32,
        receives: u32,
    ) -> io::Result<Box<dyn Queue>>;
}

/// Registered memory. Dropping it deregisters.
pub trait Registration: Send + Sync {
    /// The key for this host's requests.
    fn local_key(&self) -> u32;
    /// The key for a peer's requests.
    fn remote_key(&self) -> u32;
}

/// A reliable queue pair and its own completion queue. Once dropped, it touches no memory.
pub trait Queue: Send {
    /// The queue pair's number.
    fn number(&self) -> u32;
    /// The longest request that may be inline.
    fn inline_bytes(&self) -> u32;
    /// The vendor's options that it offers, or has agreed to.
    fn ece(&self) -> io::Result<Ece>;
    /// Keeps only those options that the other end has too. It comes before `connect`.
    fn set_ece(&mut self, ece: Ece) -> io::Result<()>;
    /// Makes it ready to receive and to send. It may block, and may be called again after
    /// [`io::ErrorKind::TimedOut`].
    fn connect(&mut self, route: &Route) -> io::Result<()>;
    /// Posts requests with one doorbell.
    ///
    /// # Safety
    ///
    /// Their memory must stay valid until they complete or the queue is dropped.
    unsafe fn post(&mut self, requests: &[Request]) -> io::Result<()>;
    /// Posts a receive.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post).
    unsafe fn post_receive(&mut self, id: u64, buffer: Span) -> io::Result<()>;
    /// Appends all completions, oldest first.
    fn poll(&mut self, completions: &mut Vec<Done>) -> io::Result<()>;
    /// Stops all traffic. What is pending then completes with an error.
    fn stop(&mut self) -> io::Result<()>;
}

/// Enhanced connection establishment: a vendor's number, its options, and a mask.
pub type Ece = [u32; 3];

/// What a device reports apart from completions.
#[derive(Clone, Debug)]
pub struct Event {
    /// libibverbs' words for it.
    pub text: String,
    /// What it means.
    pub kind: EventKind,
}

/// What an event means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// Nothing has broken.
    Notice,
    /// A port has gone down, or a completion queue has failed. Its queues fail in their own time.
    Trouble,
    /// The queue with this number has stopped, perhaps without a completion.
    QueueFailed(u32),
    /// So have all queues.
    DeviceFailed,
}

/// What `ibv_query_port` says.
#[derive(Clone, Copy, Debug)]
pub struct PortState {
    /// Whether it can carry data.
    pub is_active: bool,
    /// RoCE, or else InfiniBand.
    pub is_ethernet: bool,
    /// Whether InfiniBand packets need a global route too, as with some virtual functions.
    pub needs_gid: bool,
    /// Its address in an InfiniBand subnet.
    pub lid: u16,
    /// In bytes.
    pub mtu: u32,
    /// The most bytes in one request.
    pub longest: u32,
    /// Bytes a second.
    pub speed: u64,
}

/// An entry of a GID table.
#[derive(Clone, Copy, Debug)]
pub struct Gid {
    /// Its place in the table.
    pub index: u32,
    /// On RoCE v2, an IPv6 or IPv4-mapped address.
    pub bytes: [u8; 16],
    /// Whether its packets are UDP, which routers pass on.
    pub is_roce_v2: bool,
}

/// A range to register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// Its address, on the host or on a device.
    pub address: u64,
    /// Its size, which is not zero.
    pub bytes: u64,
    /// A dma-buf that holds it, and how far into that it starts.
    pub dma_buf: Option<(RawFd, u64)>,
    /// Whether the device's accesses may pass each other on the bus, up to a completion.
    pub is_relaxed: bool,
}

/// What the device may do with registered memory, besides reading it for this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Nothing.
    Source,
    /// Peers may write.
    Target,
    /// As `Target`, and it may be read back for a flush.
    DeviceTarget,
}

/// Registered memory of this host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    /// Where it starts.
    pub address: u64,
    /// Its size.
    pub bytes: u32,
    /// Its [`Registration::local_key`].
    pub key: u32,
}

/// Registered memory of the peer.
#[derive(Clone, Copy, Debug, Default, serde::Deserialize, serde::Serialize)]
pub struct Remote {
    /// Where it starts.
    pub address: u64,
    /// Its [`Registration::remote_key`].
    pub key: u32,
}

/// Work for a send queue.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// Comes back in its completion.
    pub id: u64,
    /// What to do.
    pub verb: Verb,
    /// This host's side.
    pub local: Span,
    /// Whether the processor copies the bytes into the request, which saves the device a read.
    pub is_inline: bool,
    /// Whether success gives a completion too.
    pub is_signalled: bool,
}

/// What a request does.
#[derive(Clone, Copy, Debug)]
pub enum Verb {
    /// Fills the peer's next receive.
    Send,
    /// Writes the peer's memory. With an immediate value it also completes the peer's next receive.
    Write(Remote, Option<u32>),
    /// Reads the peer's memory.
    Read(Remote),
}

/// A completion.
#[derive(Clone, Debug)]
pub struct Done {
    /// The id of the request or the receive.
    pub id: u64,
    /// The immediate value, if a write brought one, or what went wrong.
    pub outcome: Result<Option<u32>, String>,
}

/// The way to a peer's queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The peer's [`Queue::number`].
    pub queue: u32,
    /// The first sequence number of both directions.
    pub first_packet: u32,
    /// The peer's address in an InfiniBand subnet.
    pub lid: u16,
    /// The index of this port's GID, and the peer's GID, if packets need them.
    pub global: Option<(u8, [u8; 16])>,
    /// In bytes.
    pub mtu: u32,
    /// Only packets with a GID have one.
    pub traffic_class: u8,
    /// The InfiniBand service level, or the VLAN priority.
    pub service_level: u8,
    /// A packet is sent again after 4.096 us times 2 to this power.
    pub timeout: u8,
    /// How often.
    pub retries: u8,
}
