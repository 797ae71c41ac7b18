//! Messages over RDMA verbs: all of the `ib` and `roce` net plugins but their names.
//!
//! A *port* here is a usable port of a NIC. What the core calls a port is a *bundle* of them. A
//! connection has several *paths*, each a reliable queue pair between a port of either end. The
//! receiver *offers* each buffer that it posts. The sender cuts a message into *stripes*, and
//! writes each into that buffer over one path. A header with an immediate value follows it.
//! `docs/cluster/rdma.md` lists the options.

pub mod adapter;
mod bundle;
mod connection;
mod context;
mod ends;
mod flow;
mod flush;
mod handshake;
mod libibverbs;
mod listener;
mod memlock;
mod memory;
mod monitor;
mod options;
mod pairing;
mod path;
mod port;
mod receiver;
mod region;
mod revival;
mod routing;
mod sender;
mod wire;

use std::ptr::NonNull;
use std::sync::Arc;

use anyccl_plugin_api::abi::{
    Address, Completion, Credentials, DeviceRange, Greeting, PortProperties, Wakeup,
};
use anyccl_plugin_api::{Direct, Error, Fence, Host, Messages, Net, Regions, Resends, Result};
use anyccl_socket::{Dial, Endpoint, Instant, Network, PreSharedKey, Reactor, Spawned};

use adapter::{Adapter, Memory};
use bundle::Bundle;
pub use connection::Connection;
use connection::Stage;
use context::Context;
use handshake::{Connecting, PROTOCOL_ID};
pub use listener::Listener;
use monitor::PortMonitor;
use options::Options;
pub use region::Region;

/// The `ib` plugin.
pub type InfiniBand = Rdma<false>;
/// The `roce` plugin.
pub type Roce = Rdma<true>;

impl<const IS_ETHERNET: bool> anyccl_plugin_api::Options for Rdma<IS_ETHERNET> {
    const OPTIONS: &[anyccl_plugin_api::PluginOption] = options::DECLARED;
    const ALIASES: &std::ffi::CStr = c"IB";
    const ROLES: u32 = anyccl_plugin_api::abi::ROLE_RDMA;
}

/// The RDMA network of one link layer.
pub struct Rdma<const IS_ETHERNET: bool> {
    context: Arc<Context>,
    properties: Vec<PortProperties>,
    bundles: Vec<Bundle>,
    _monitor: Spawned<PortMonitor>,
    _reactor: Reactor,
}

impl<const IS_ETHERNET: bool> Rdma<IS_ETHERNET> {
    /// Like [`Net::open`], on these devices. An error says why a device could not be opened.
    pub fn on(host: &Host, adapters: Vec<Result<Box<dyn Adapter>, String>>) -> Result<Self> {
        let has_device = adapters.iter().any(Result::is_ok);
        let options = Options::of(host, IS_ETHERNET).map_err(|error| match has_device {
            true => error,
            false => Error::unavailable(format!("no RDMA device opens; besides, {error}")),
        })?;
        let ports = port::discover(adapters, &options, host)?;
        memlock::check(&ports[0].nic)?;
        let (properties, bundles) = bundle::bundle(&ports).into_iter().unzip();
        let network = Network::of(host)?;
        let reactor = Reactor::start("anyccl-rdma")?;
        let context = Arc::new(Context {
            ports,
            options,
            network,
            host: host.clone(),
            spawner: reactor.spawner().clone(),
            start: Instant::now(),
            dead_ports: Default::default(),
            faults: Default::default(),
            warned: Default::default(),
        });
        let monitor = context.spawner.spawn(PortMonitor::new(context.clone()));
        Ok(Self {
            context,
            properties,
            bundles,
            _monitor: monitor,
            _reactor: reactor,
        })
    }
}

impl<const IS_ETHERNET: bool> Net for Rdma<IS_ETHERNET> {
    type Listener = Listener;
    type Connection = Connection;

    fn open(host: &Host) -> Result<Self> {
        memlock::raise();
        Self::on(host, libibverbs::adapters())
    }

    fn ports(&self) -> &[PortProperties] {
        &self.properties
    }

    fn listen(&self, port: usize, credentials: &Credentials) -> Result<(Listener, Address)> {
        let psk = PreSharedKey::of(PROTOCOL_ID, credentials);
        let (socket, endpoint) = anyccl_socket::Listener::bind(&self.context.network, &psk)?;
        let listener = Listener::new(&self.context, self.bundles[port].clone(), socket);
        Ok((listener, Address::from(&endpoint)))
    }

    fn connect(
        &self,
        port: usize,
        credentials: &Credentials,
        address: &Address,
        greeting: &Greeting,
    ) -> Result<Connection> {
        let endpoint = Endpoint::from_bytes(&address.bytes)?;
        let ports = self.context.ports_of(&self.bundles[port])?;
        let psk = PreSharedKey::of(PROTOCOL_ID, credentials);
        let dial = Dial::new(&self.context.network, &psk, &endpoint);
        let stage = Stage::Connecting(Box::new(Connecting::new(dial, *greeting)?));
        Ok(Connection::new(self.context.clone(), ports, stage))
    }

    fn established(&self, connection: &mut Connection) -> Result<bool> {
        Ok(connection.flow()?.is_some())
    }

    fn accept(&self, listener: &mut Listener) -> Result<Option<(Connection, Greeting)>> {
        listener.accept()
    }
}

impl<const IS_ETHERNET: bool> Messages for Rdma<IS_ETHERNET> {
    type Region = Region;
    const TAKES_UNREGISTERED: bool = false;

    unsafe fn register_memory(
        &self,
        connection: &mut Connection,
        memory: NonNull<[u8]>,
    ) -> Result<Region> {
        let memory = Memory {
            address: memory.addr().get() as u64,
            bytes: memory.len() as u64,
            dma_buf: None,
            is_relaxed: self.context.options.is_relaxed,
        };
        // SAFETY: the caller keeps the memory as long as the region.
        unsafe { connection.register(memory, false) }
    }

    unsafe fn isend(
        &self,
        connection: &mut Connection,
        message: NonNull<[u8]>,
        region: Option<&Region>,
        tag: u64,
    ) -> Result<bool> {
        // SAFETY: the caller keeps the message valid until it completes.
        unsafe { connection.post(message, region, Some(tag)) }
    }

    unsafe fn irecv(
        &self,
        connection: &mut Connection,
        buffer: NonNull<[u8]>,
        region: Option<&Region>,
    ) -> Result<bool> {
        // SAFETY: the caller leaves the buffer to us until it completes.
        unsafe { connection.post(buffer, region, None) }
    }

    fn test(&self, connection: &mut Connection, completions: &mut [Completion]) -> Result<usize> {
        let flow = connection.flow()?;
        flow.map_or(Ok(0), |flow| flow.lock().test(completions))
    }

    fn drained(&self, _: &mut Connection) -> Result<bool> {
        Ok(true)
    }

    /// Completion queues are polled: an interrupt would cost more than a message takes.
    fn wakeup(&self, _: &mut Connection) -> Result<Wakeup> {
        Ok(Wakeup::POLLED)
    }
}

impl<const IS_ETHERNET: bool> Direct for Rdma<IS_ETHERNET> {
    unsafe fn register_device(
        &self,
        connection: &mut Connection,
        range: &DeviceRange,
    ) -> Result<Region> {
        let memory = on_device(range, self.context.options.is_relaxed);
        // SAFETY: the caller keeps the memory as long as the region.
        unsafe { connection.register(memory, true) }
    }

    unsafe fn flush(
        &self,
        connection: &mut Connection,
        message: NonNull<[u8]>,
        region: &Region,
    ) -> Result<bool> {
        connection.flush(message, region)
    }
}

impl<const IS_ETHERNET: bool> Regions for Rdma<IS_ETHERNET> {}

/// Only the stripes that a dead path lost. A NIC counts its own retries for a whole port.
impl<const IS_ETHERNET: bool> Resends for Rdma<IS_ETHERNET> {
    fn resent_bytes(&self, connection: &mut Connection) -> Result<u64> {
        let flow = connection.flow()?;
        Ok(flow.map_or(0, |flow| match &flow.lock().end {
            flow::End::Sending(sender) => sender.resent_bytes,
            flow::End::Receiving(_) => 0,
        }))
    }
}

impl<const IS_ETHERNET: bool> Fence for Rdma<IS_ETHERNET> {
    unsafe fn lend(&self, connection: &mut Connection, range: &DeviceRange) -> Result<()> {
        // SAFETY: the caller keeps the memory as long as the connection.
        unsafe { connection.lend(on_device(range, false)) }
    }
}

fn on_device(range: &DeviceRange, is_relaxed: bool) -> Memory {
    Memory {
        address: range.address,
        bytes: range.bytes,
        dma_buf: (range.dma_buf >= 0).then_some((range.dma_buf, range.offset)),
        is_relaxed,
    }
}
