//! The `nccl-net` net plugin: a transport over any NCCL network plugin of version 6 to 12.
//!
//! Its one option, `library`, is `NCCL_NET_PLUGIN`. `docs/cluster/nccl-net.md` is the manual.

mod comm;
mod connection;
mod control;
mod find;
mod handshake;
mod library;
mod log;
mod port;
mod tables;
mod transfer;

use std::ptr::NonNull;

use anyccl_plugin_api::abi::{
    Address, Completion, Credentials, DeviceRange, Greeting, PortProperties, Wakeup,
};
use anyccl_plugin_api::{
    Direct, Error, Host, Messages, Net, Options, PluginOption, Result, abi, export_net,
};
use anyccl_socket::{Dial, Endpoint, Network, PreSharedKey};

pub use comm::Region;
pub use connection::Connection;
use control::PROTOCOL_ID;
use handshake::Connecting;
pub use handshake::Listener;
use port::Port;
use tables::{PTR_CUDA, PTR_DMABUF};

// The installed file is `libanyccl_nccl-net.so`, and a symbol has `_` for `-`.
export_net!("nccl_net", NcclNet, messages, direct; options, regions);

/// NCCL too registers its users' buffers with connections that are in use.
impl anyccl_plugin_api::Regions for NcclNet {}

const LIBRARY: PluginOption =
    PluginOption::new(c"library", abi::OPTION_LIBRARY, c"Overrides `NET_PLUGIN`");

impl Options for NcclNet {
    const OPTIONS: &[PluginOption] = &[LIBRARY.or_variable(c"NCCL_NET_PLUGIN")];
    const ROLES: u32 = abi::ROLE_NCCL_ADAPTER;
}

/// An NCCL plugin's network, with a port for each of its devices.
pub struct NcclNet {
    network: Network,
    ports: Vec<Port>,
    properties: Vec<PortProperties>,
}

impl Net for NcclNet {
    type Listener = Listener;
    type Connection = Connection;

    fn open(host: &Host) -> Result<Self> {
        let library = find::find(host)?;
        let ports = library.nics.iter().map(|nic| Port { library, nic });
        let mut ports: Vec<_> = ports.collect();
        ports.sort_by_key(|port| std::cmp::Reverse(port.nic.megabits));
        Ok(Self {
            network: Network::of(host)?,
            properties: ports.iter().map(Port::properties).collect(),
            ports,
        })
    }

    fn ports(&self) -> &[PortProperties] {
        &self.properties
    }

    fn listen(&self, port: usize, credentials: &Credentials) -> Result<(Listener, Address)> {
        let psk = PreSharedKey::of(PROTOCOL_ID, credentials);
        let (socket, endpoint) = anyccl_socket::Listener::bind(&self.network, &psk)?;
        Ok((Listener::new(self.ports[port], socket), (&endpoint).into()))
    }

    fn connect(
        &self,
        port: usize,
        credentials: &Credentials,
        address: &Address,
        greeting: &Greeting,
    ) -> Result<Connection> {
        let endpoint = Endpoint::from_bytes(&address.bytes)?;
        let psk = PreSharedKey::of(PROTOCOL_ID, credentials);
        let dial = Dial::new(&self.network, &psk, &endpoint);
        let connecting = Connecting::new(self.ports[port], dial, *greeting);
        Ok(Connection::connecting(connecting))
    }

    fn established(&self, connection: &mut Connection) -> Result<bool> {
        connection.established()
    }

    fn accept(&self, listener: &mut Listener) -> Result<Option<(Connection, Greeting)>> {
        let accepted = listener.accept()?;
        Ok(accepted.map(|(open, greeting)| (Connection::accepted(open), greeting)))
    }
}

impl Messages for NcclNet {
    type Region = Region;
    const TAKES_UNREGISTERED: bool = false;

    unsafe fn register_memory(
        &self,
        connection: &mut Connection,
        memory: NonNull<[u8]>,
    ) -> Result<Region> {
        let data = memory.as_ptr().cast();
        let comm = &connection.transfer()?.comm;
        // SAFETY: `adopt` holds the lock, and the caller keeps the memory.
        comm.adopt(|plugin, raw| unsafe { plugin.register(raw, data, memory.len()) })
    }

    unsafe fn isend(
        &self,
        connection: &mut Connection,
        message: NonNull<[u8]>,
        region: Option<&Region>,
        tag: u64,
    ) -> Result<bool> {
        match connection.transfer()? {
            // SAFETY: the caller keeps the message until it completes.
            transfer if transfer.comm.sends => unsafe { transfer.post(message, region, tag) },
            _ => Err(Error::invalid("the end that accepted cannot send")),
        }
    }

    unsafe fn irecv(
        &self,
        connection: &mut Connection,
        buffer: NonNull<[u8]>,
        region: Option<&Region>,
    ) -> Result<bool> {
        match connection.transfer()? {
            // SAFETY: the caller leaves the buffer to us until it completes.
            transfer if !transfer.comm.sends => unsafe { transfer.post(buffer, region, 0) },
            _ => Err(Error::invalid("the end that connected cannot receive")),
        }
    }

    fn test(&self, connection: &mut Connection, completions: &mut [Completion]) -> Result<usize> {
        connection.test(completions, self.network.patience)
    }

    /// NCCL closes a connection as soon as its sends are done, so its plugins allow that.
    fn drained(&self, _: &mut Connection) -> Result<bool> {
        Ok(true)
    }

    /// NCCL's plugins can only be polled.
    fn wakeup(&self, _: &mut Connection) -> Result<Wakeup> {
        Ok(Wakeup::POLLED)
    }
}

impl Direct for NcclNet {
    unsafe fn register_device(
        &self,
        connection: &mut Connection,
        range: &DeviceRange,
    ) -> Result<Region> {
        let comm = &connection.transfer()?.comm;
        let (kind, name) = match range.dma_buf {
            ..0 => (PTR_CUDA, "device address"),
            _ => (PTR_DMABUF, "dma-buf"),
        };
        if comm.port.nic.memory_kinds & kind == 0 {
            let message = format!("the NCCL plugin takes no {name}");
            return Err(Error::unsupported(message));
        }
        // SAFETY: `adopt` holds the lock, and the caller keeps the memory.
        comm.adopt(|plugin, raw| unsafe { plugin.register_device(raw, range) })
    }

    unsafe fn flush(
        &self,
        connection: &mut Connection,
        message: NonNull<[u8]>,
        region: &Region,
    ) -> Result<bool> {
        // SAFETY: the message was received into this region, whose memory stays valid during the
        // flush.
        unsafe { connection.arrived()?.flush(message, region) }
    }
}
