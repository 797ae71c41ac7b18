//! The `shm` net plugin: memory that two ranks of one host both map.
//!
//! The connecting end makes an anonymous memory file and passes its descriptor over an abstract
//! Unix socket. Neither has a name in any file system, so the size of `/dev/shm` does not matter,
//! and the kernel frees both however the processes end. A mapped connection holds no descriptor.

mod connection;
mod descriptor;
mod reach;
mod segment;

use std::ptr::NonNull;

use anyccl_plugin_api::abi::{Address, Credentials, Greeting, PORT_IS_LOCAL, PortProperties, Text};
use anyccl_plugin_api::{Error, Host, Mapping, Net, Result, export_net};
use anyccl_socket::{Dial, Listener, Protocol, explain};
use rustix::rand::{GetRandomFlags, getrandom};
use socket2::{Domain, SockAddr};

pub use connection::Connection;

export_net!("shm", Shm, mapping);

/// The shared-memory network, which has one port.
#[derive(Debug)]
pub struct Shm {
    ports: [PortProperties; 1],
}

impl Net for Shm {
    type Listener = Listener;
    type Connection = Connection;

    fn open(_host: &Host) -> Result<Self> {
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
        Ok(Self { ports: [port] })
    }

    fn ports(&self) -> &[PortProperties] {
        &self.ports
    }

    fn listen(&self, _port: usize, _: &Credentials) -> Result<(Listener, Address)> {
        let mut random = [0; 16];
        getrandom(&mut random, GetRandomFlags::empty())
            .map_err(|error| explain("cannot draw a name for a socket", error))?;
        let name = format!("{NAME_PREFIX}{:032x}", u128::from_ne_bytes(random));
        let socket = anyccl_socket::open(Domain::UNIX)?;
        let listener = Listener::bind(PROTOCOL, socket, &socket_address(&name)?, &name)?;
        let bytes = Text::from(name.as_str()).bytes;
        Ok((listener, Address { bytes }))
    }

    fn connect(
        &self,
        _port: usize,
        _: &Credentials,
        address: &Address,
        greeting: &Greeting,
    ) -> Result<Connection> {
        let name = Text {
            bytes: address.bytes,
        }
        .to_string();
        let address = socket_address(&name)?;
        let dial = Dial::new(PROTOCOL, address, format!("socket @{name}"), greeting);
        Ok(Connection::dialling(
            anyccl_socket::open(Domain::UNIX)?,
            dial,
        ))
    }

    fn established(&self, connection: &mut Connection) -> Result<bool> {
        connection.established()
    }

    fn accept(&self, listener: &mut Listener) -> Result<Option<(Connection, Greeting)>> {
        let arrival = listener.accept()?;
        Ok(arrival.map(|arrival| (Connection::accepted(arrival.socket), arrival.greeting)))
    }
}

impl Mapping for Shm {
    fn map(&self, connection: &mut Connection, bytes: usize) -> Result<Option<NonNull<u8>>> {
        connection.map(bytes)
    }
}

const PROTOCOL: Protocol = Protocol {
    mark: *b"anycshm1",
    admit: reach::require_same_user,
};
const NAME_PREFIX: &str = "anyccl-shm-";

fn socket_address(name: &str) -> Result<SockAddr> {
    let address = SockAddr::unix(format!("\0{name}")).ok();
    let address = address.filter(|_| name.starts_with(NAME_PREFIX));
    address.ok_or_else(|| Error::invalid(format!("{name:?} is not the address of an shm listener")))
}
