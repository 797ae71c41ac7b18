//! The `shm` net plugin: memory that two ranks of one host both map.
//!
//! The connecting end makes an anonymous memory file and passes its descriptor over an abstract
//! Unix socket. Neither has a name in any file system, so the size of `/dev/shm` does not matter,
//! and the kernel frees both however the processes end. A mapped connection holds no descriptor.
//! A forked child gets neither the sockets nor the memory.

mod connection;
mod descriptor;
mod hello;
mod inbox;
mod reach;
mod segment;

use std::ptr::NonNull;

use anyccl_plugin_api::abi::{Address, Credentials, Greeting, PORT_IS_LOCAL, PortProperties, Text};
use anyccl_plugin_api::{Error, Host, Mapping, Net, Options, PluginOption, Result, export_net};
use anyccl_socket::{Reactor, random};
use socket2::SockAddr;

pub use connection::Connection;
use hello::{Dial, Protocol};
pub use inbox::Listener;

export_net!("shm", Shm, mapping; options);

impl Options for Shm {
    const OPTIONS: &[PluginOption] = &[];
}

/// The shared-memory network, which has one port.
#[derive(Debug)]
pub struct Shm {
    ports: [PortProperties; 1],
    reactor: Reactor,
    host: Host,
}

impl Net for Shm {
    type Listener = Listener;
    type Connection = Connection;

    fn open(host: &Host) -> Result<Self> {
        let port = PortProperties {
            name: "memory".into(),
            pci_address: Text::default(),
            domain: reach::domain()?.as_str().into(),
            flags: PORT_IS_LOCAL,
            streams: 1,
            threads: 1,
            latency_ns: 300,
            speed: 8_000_000_000,
        };
        Ok(Self {
            ports: [port],
            reactor: Reactor::start("anyccl-shm")?,
            host: host.clone(),
        })
    }

    fn ports(&self) -> &[PortProperties] {
        &self.ports
    }

    fn listen(&self, _port: usize, credentials: &Credentials) -> Result<(Listener, Address)> {
        let name = format!("{NAME_PREFIX}{:032x}", u128::from_ne_bytes(random()?));
        let protocol = Protocol::new(credentials, &name);
        let listener = hello::Listener::bind(protocol, &socket_address(&name)?, &name)?;
        let bytes = Text::from(name.as_str()).bytes;
        Ok((Listener::new(listener, &self.reactor), Address { bytes }))
    }

    fn connect(
        &self,
        _port: usize,
        credentials: &Credentials,
        address: &Address,
        greeting: &Greeting,
    ) -> Result<Connection> {
        let Address { bytes } = *address;
        let name = Text { bytes }.to_string();
        let address = socket_address(&name)?;
        let protocol = Protocol::new(credentials, &name);
        let dial = Dial::new(protocol, address, format!("socket @{name}"), greeting)?;
        Ok(Connection::dialing(hello::open()?, dial))
    }

    fn established(&self, connection: &mut Connection) -> Result<bool> {
        connection.established()
    }

    fn accept(&self, listener: &mut Listener) -> Result<Option<(Connection, Greeting)>> {
        listener.accept()
    }
}

impl Mapping for Shm {
    fn map(&self, connection: &mut Connection, bytes: usize) -> Result<Option<NonNull<u8>>> {
        connection.map(bytes, &self.host)
    }
}

const NAME_PREFIX: &str = "anyccl-shm-";

fn socket_address(name: &str) -> Result<SockAddr> {
    let address = SockAddr::unix(format!("\0{name}")).ok();
    let address = address.filter(|_| name.starts_with(NAME_PREFIX));
    address.ok_or_else(|| Error::invalid(format!("{name:?} is not the address of an shm listener")))
}
