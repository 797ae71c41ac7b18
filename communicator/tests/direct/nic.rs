//! A NIC over `tcp` that reaches device memory. What it receives for a device stays inside it until
//! a flush, which takes several calls.
//!
//! | Option | Meaning |
//! |---|---|
//! | `name` | The port's name, and its ledger's. Without it there is no port |
//! | `refuses` | Any of `dma-buf`, `peer` and `direct`; `third`, for device memory after two ranges; `once`, for the next connection's; `delivery`, to lose all that it has sent; or `writes`, to lose those to a device |
//! | `pci` | The port's PCI address |
//! | `fabric` | The port's domain |

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};

use anyccl::{Device, OwnedStream};
use anyccl_plugin_api::abi::{
    Address, Completion, Credentials, DeviceRange, Greeting, LINK_SLOTS, OPTION_LIST, OPTION_TEXT,
    PORT_IS_DIRECT, PortProperties, ROLE_RDMA, Wakeup,
};
use anyccl_plugin_api::{
    Direct, Error, Fence, Host, Messages, Net, Options, PluginOption, Result, export_net,
};
use anyccl_tcp::Tcp;
use parking_lot::Mutex;

export_net!("nic", Nic, messages, direct; fence, regions);

impl anyccl_plugin_api::Regions for Nic {}

export_net!("roce", Nic, messages, direct; options);

impl Options for Nic {
    const OPTIONS: &[PluginOption] = &[
        PluginOption::new(c"name", OPTION_TEXT, c"The port's name"),
        PluginOption::new(c"refuses", OPTION_LIST, c"What it fails at"),
        PluginOption::new(c"fabric", OPTION_TEXT, c"The port's domain"),
    ];
    const ROLES: u32 = ROLE_RDMA;
}

/// What a port has done.
#[derive(Clone, Debug, Default)]
pub struct Ledger {
    pub by_dma_buf: u32,
    pub by_address: u32,
    pub refused: u32,
    pub lent: u32,
    pub sent: u32,
    pub sent_from_device: u32,
    pub flushes: u32,
    pub regions: Vec<Range<u64>>,
    /// The memory of each send and receive.
    pub buffers: Vec<Range<u64>>,
    pub freed_while_registered: bool,
}

static LEDGERS: Mutex<BTreeMap<String, Arc<Mutex<Ledger>>>> = Mutex::new(BTreeMap::new());

pub fn ledger(name: &str) -> Ledger {
    LEDGERS.lock()[name].lock().clone()
}

/// Has a port's ledger count from now on, but for refusals.
pub fn restart(name: &str) {
    let ledger = LEDGERS.lock()[name].clone();
    let mut ledger = ledger.lock();
    *ledger = Ledger {
        refused: ledger.refused,
        regions: std::mem::take(&mut ledger.regions),
        freed_while_registered: ledger.freed_while_registered,
        ..Ledger::default()
    };
}

/// Tells every port that the allocation at `address` is being freed.
pub fn note_free(address: u64) {
    for ledger in LEDGERS.lock().values() {
        let mut ledger = ledger.lock();
        ledger.freed_while_registered |= ledger.regions.iter().any(|r| r.contains(&address));
    }
}

struct Nic {
    tcp: Tcp,
    port: [PortProperties; 1],
    refuses: String,
    device_ranges: AtomicU32,
    ledger: Arc<Mutex<Ledger>>,
}

struct Connection {
    /// Dropped before the buffers.
    tcp: <Tcp as Net>::Connection,
    /// Each pending message's buffer, and for a receive into device memory its destination.
    pending: VecDeque<(Vec<u8>, Option<u64>)>,
    has_sent: bool,
    arrived: Vec<(Vec<u8>, u64)>,
    /// How many arrivals the flush that has begun covers, and how often it has been called.
    flush: Option<(usize, u32)>,
    lent: Option<Region>,
}

struct Region {
    range: Range<u64>,
    on_device: bool,
    ledger: Arc<Mutex<Ledger>>,
}

impl Net for Nic {
    type Listener = <Tcp as Net>::Listener;
    type Connection = Connection;

    fn open(host: &Host) -> Result<Self> {
        let name: Option<String> = host.setting("name")?;
        let name = name.ok_or_else(|| Error::unavailable("no port is active"))?;
        let refuses: String = host.setting("refuses")?.unwrap_or_default();
        let fabric: String = host.setting("fabric")?.unwrap_or_default();
        let tcp = Tcp::open(host)?;
        let port = PortProperties {
            name: name.as_str().into(),
            domain: fabric.as_str().into(),
            pci_address: host
                .setting::<String>("pci")?
                .unwrap_or_default()
                .as_str()
                .into(),
            flags: u32::from(!refuses.contains("direct")) * PORT_IS_DIRECT,
            speed: 2 * tcp.ports()[0].speed,
            ..tcp.ports()[0]
        };
        Ok(Self {
            tcp,
            port: [port],
            refuses,
            device_ranges: AtomicU32::new(0),
            ledger: LEDGERS.lock().entry(name).or_default().clone(),
        })
    }

    fn ports(&self) -> &[PortProperties] {
        &self.port
    }

    fn listen(&self, port: usize, key: &Credentials) -> Result<(Self::Listener, Address)> {
        self.tcp.listen(port, key)
    }

    fn connect(
        &self,
        port: usize,
        key: &Credentials,
        address: &Address,
        greeting: &Greeting,
    ) -> Result<Connection> {
        (self.tcp.connect(port, key, address, greeting)).map(Connection::new)
    }

    fn established(&self, connection: &mut Connection) -> Result<bool> {
        self.tcp.established(&mut connection.tcp)
    }

    fn accept(&self, listener: &mut Self::Listener) -> Result<Option<(Connection, Greeting)>> {
        let accepted = self.tcp.accept(listener)?;
        Ok(accepted.map(|(tcp, greeting)| (Connection::new(tcp), greeting)))
    }
}

impl Messages for Nic {
    type Region = Region;
    const TAKES_UNREGISTERED: bool = true;

    unsafe fn register_memory(&self, _: &mut Connection, memory: NonNull<[u8]>) -> Result<Region> {
        Ok(self.region(address(memory), memory.len() as u64, false))
    }

    unsafe fn isend(
        &self,
        connection: &mut Connection,
        mut message: NonNull<[u8]>,
        region: Option<&Region>,
        tag: u64,
    ) -> Result<bool> {
        if connection.is_full() {
            return Ok(false);
        }
        let given = span(message);
        let mut copy = Vec::new();
        let on_device = is_on_device(message, region);
        if on_device {
            copy.resize(message.len(), 0);
            transfer(copy.as_mut_ptr() as u64, address(message), copy.len());
            message = NonNull::from(&copy[..]);
        }
        // SAFETY: the message is the caller's, or is kept until it completes.
        let posted = unsafe { self.tcp.isend(&mut connection.tcp, message, None, tag) }?;
        if posted {
            connection.pending.push_back((copy, None));
            connection.has_sent = true;
            let mut ledger = self.ledger.lock();
            ledger.buffers.push(given);
            ledger.sent += 1;
            ledger.sent_from_device += u32::from(on_device);
        }
        Ok(posted)
    }

    unsafe fn irecv(
        &self,
        connection: &mut Connection,
        mut buffer: NonNull<[u8]>,
        region: Option<&Region>,
    ) -> Result<bool> {
        if connection.is_full() {
            return Ok(false);
        }
        let given = span(buffer);
        let mut copy = Vec::new();
        let destination = is_on_device(buffer, region).then(|| address(buffer));
        if destination.is_some() {
            copy = vec![0; buffer.len()];
            buffer = NonNull::from(&mut copy[..]);
        }
        // SAFETY: the buffer is the caller's, or is kept until it completes.
        let posted = unsafe { self.tcp.irecv(&mut connection.tcp, buffer, None) }?;
        if posted {
            connection.pending.push_back((copy, destination));
            self.ledger.lock().buffers.push(given);
        }
        Ok(posted)
    }

    fn test(&self, connection: &mut Connection, completions: &mut [Completion]) -> Result<usize> {
        if self.refuses.contains("delivery")
            && (!connection.has_sent || connection.pending.is_empty())
        {
            return self.drained(connection).map(|_| 0);
        }
        let count = self.tcp.test(&mut connection.tcp, completions)?;
        for completion in &completions[..count] {
            let (mut data, destination) = connection.pending.pop_front().unwrap();
            data.truncate(completion.bytes as usize);
            let destination = destination.filter(|_| !data.is_empty());
            connection.arrived.extend(destination.map(|to| (data, to)));
        }
        Ok(count)
    }

    fn drained(&self, connection: &mut Connection) -> Result<bool> {
        if self.refuses.contains("delivery") && connection.has_sent {
            return Err(Error::peer_lost("this NIC has lost what it sent"));
        }
        self.tcp.drained(&mut connection.tcp)
    }

    fn wakeup(&self, connection: &mut Connection) -> Result<Wakeup> {
        self.tcp.wakeup(&mut connection.tcp)
    }
}

impl Direct for Nic {
    unsafe fn register_device(&self, _: &mut Connection, range: &DeviceRange) -> Result<Region> {
        let way = if range.dma_buf < 0 { "peer" } else { "dma-buf" };
        let earlier = self.device_ranges.fetch_add(1, Ordering::Relaxed);
        if (2..4).contains(&earlier) && self.refuses.contains("once") {
            self.ledger.lock().refused += 1;
            return Err(Error::invalid("this connection takes no device memory"));
        }
        if self.refuses.contains(way) || earlier >= 2 && self.refuses.contains("third") {
            self.ledger.lock().refused += 1;
            return Err(Error::unsupported(format!("this NIC refuses {way}")));
        }
        if range.dma_buf < 0 {
            self.ledger.lock().by_address += 1;
        } else {
            let descriptor = format!("/proc/self/fd/{}", range.dma_buf);
            std::fs::read_link(descriptor).expect("the dma-buf is open");
            self.ledger.lock().by_dma_buf += 1;
        }
        Ok(self.region(range.address, range.bytes, true))
    }

    unsafe fn flush(
        &self,
        connection: &mut Connection,
        message: NonNull<[u8]>,
        region: &Region,
    ) -> Result<bool> {
        assert!(is_on_device(message, Some(region)));
        let (count, calls) = (connection.flush).get_or_insert((connection.arrived.len(), 0));
        let (data, to) = &connection.arrived[*count - 1];
        assert_eq!((*to, data.len()), (address(message), message.len()));
        *calls += 1;
        if *calls < 5 {
            return Ok(false);
        }
        for (data, to) in connection.arrived.drain(..*count) {
            let kept = data.len() - usize::from(self.refuses.contains("writes")) * 4096;
            transfer(to, data.as_ptr() as u64, kept);
        }
        connection.flush = None;
        self.ledger.lock().flushes += 1;
        Ok(true)
    }
}

impl Fence for Nic {
    unsafe fn lend(&self, connection: &mut Connection, range: &DeviceRange) -> Result<()> {
        self.ledger.lock().lent += 1;
        connection.lent = Some(self.region(range.address, range.bytes, true));
        Ok(())
    }
}

impl Nic {
    fn region(&self, start: u64, bytes: u64, on_device: bool) -> Region {
        self.ledger.lock().regions.push(start..start + bytes);
        Region {
            range: start..start + bytes,
            on_device,
            ledger: self.ledger.clone(),
        }
    }
}

impl Connection {
    fn new(tcp: <Tcp as Net>::Connection) -> Self {
        Self {
            tcp,
            pending: VecDeque::new(),
            has_sent: false,
            arrived: Vec::new(),
            flush: None,
            lent: None,
        }
    }

    /// An odd limit, so that the two messages of a chunk are often posted apart.
    fn is_full(&self) -> bool {
        self.pending.len() > LINK_SLOTS
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        (self.ledger.lock().regions).retain(|range| *range != self.range);
    }
}

fn address(memory: NonNull<[u8]>) -> u64 {
    memory.addr().get() as u64
}

fn span(memory: NonNull<[u8]>) -> Range<u64> {
    address(memory)..address(memory) + memory.len() as u64
}

fn is_on_device(memory: NonNull<[u8]>, region: Option<&Region>) -> bool {
    region.is_some_and(|region| {
        let start = address(memory);
        let end = address(memory) + memory.len() as u64;
        assert!(region.range.start <= start && end <= region.range.end);
        region.on_device
    })
}

/// Stands in for the NIC's own access to the bus, with the device's copy engine.
pub static BUS: LazyLock<(Device, OwnedStream)> = LazyLock::new(|| {
    let device = crate::cluster::runtime(&[]).device(&crate::rings::gpu(), 0);
    let device = device.unwrap();
    let stream = device.stream().unwrap();
    (device, stream)
});

fn transfer(to: u64, from: u64, bytes: usize) {
    // SAFETY: one range is the NIC's own buffer, and the other lies in a region.
    unsafe {
        // The stand-in's streams share so few queues that a waiting kernel would hold up the copy.
        if std::env::var_os(crate::rings::ON_STAND_IN).is_some() {
            return (to as *mut u8).copy_from(from as *const u8, bytes);
        }
        BUS.0.copy(BUS.1.raw(), to, from, bytes as u64).unwrap();
    }
    BUS.1.synchronize().unwrap();
}
