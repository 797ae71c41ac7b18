//! The `tcp` net plugin: messages over authenticated TCP connections that resume after a break.
//!
//! Bytes move inside `test`, so that messages posted together share a system call. To fill a fast
//! link the core runs several connections side by side, as many as the port's `streams` says. One
//! thread answers handshakes and mends connections. `docs/tcp.md` has the options.

mod backlog;
mod connection;
mod estimate;
mod inbox;
mod interface;
mod keeper;
mod line;
mod listener;
mod receiver;
mod records;
mod sender;
mod wire;

use std::path::Path;
use std::ptr::NonNull;

use anyccl_plugin_api::abi::{Address, Completion, Credentials, Greeting, PortProperties, Wakeup};
use anyccl_plugin_api::{Host, Messages, Net, Result, export_net};
use anyccl_socket::{Door, Endpoint, Network, Pass};
use parking_lot::Mutex;

pub use connection::Connection;
use estimate::Resources;
use interface::Interface;
use keeper::{Charge, Keeper, Kept};
pub use listener::Listener;
use listener::Porch;
use sender::{Caller, Sender};
use wire::MARK;

export_net!("tcp", Tcp, messages);

/// The TCP network, with a port for each allowed interface.
#[derive(Debug)]
pub struct Tcp {
    host: Host,
    /// For each port, all addresses with its own first.
    networks: Vec<Network>,
    ports: Vec<PortProperties>,
    /// Started when it is first needed.
    keeper: Mutex<Option<Keeper>>,
}

impl Tcp {
    fn keep<T: Charge>(&self, charge: T) -> Result<Kept<T>> {
        let mut slot = self.keeper.lock();
        let keeper = slot.take().filter(|keeper| !keeper.is_inherited());
        let keeper = keeper.map_or_else(Keeper::start, Ok)?;
        Ok(slot.insert(keeper).keep(charge))
    }
}

impl Net for Tcp {
    type Listener = Listener;
    type Connection = Connection;

    fn open(host: &Host) -> Result<Self> {
        let (network, resources) = (Network::of(host)?, Resources::of(host)?);
        let interfaces = Interface::list(&network, Path::new("/sys/class/net"));
        let networks = interfaces.iter().map(|each| network.preferring(&each.name));
        Ok(Self {
            host: host.clone(),
            networks: networks.collect(),
            ports: interfaces.iter().map(|each| resources.port(each)).collect(),
            keeper: Mutex::default(),
        })
    }

    fn ports(&self) -> &[PortProperties] {
        &self.ports
    }

    fn listen(&self, port: usize, credentials: &Credentials) -> Result<(Listener, Address)> {
        let network = &self.networks[port];
        let (door, endpoint) = Door::open(network, &Pass::of(MARK, credentials))?;
        let porch = self.keep(Porch::new(door, network.patience))?;
        Ok((Listener::new(porch), Address::from(&endpoint)))
    }

    /// The routing table picks the source address: forcing the port's own would get packets
    /// dropped wherever the route to the peer leaves by another interface.
    fn connect(
        &self,
        port: usize,
        credentials: &Credentials,
        address: &Address,
        greeting: &Greeting,
    ) -> Result<Connection> {
        let (host, network) = (self.host.clone(), self.networks[port].clone());
        let (pass, endpoint) = (
            Pass::of(MARK, credentials),
            Endpoint::from_bytes(&address.bytes)?,
        );
        let caller = Caller::new(host, network, pass, endpoint, *greeting)?;
        Ok(Connection::sending(self.keep(Sender::new(caller))?))
    }

    fn established(&self, connection: &mut Connection) -> Result<bool> {
        connection.established()
    }

    fn accept(&self, listener: &mut Listener) -> Result<Option<(Connection, Greeting)>> {
        listener.accept()
    }
}

impl Messages for Tcp {
    type Region = ();
    const TAKES_UNREGISTERED: bool = true;

    unsafe fn register_memory(&self, _: &mut Connection, _: NonNull<[u8]>) -> Result<()> {
        Ok(())
    }

    unsafe fn isend(
        &self,
        connection: &mut Connection,
        message: NonNull<[u8]>,
        _region: Option<&()>,
        tag: u64,
    ) -> Result<bool> {
        // SAFETY: the caller keeps the message valid until it completes.
        unsafe { connection.send(message, tag) }
    }

    unsafe fn irecv(
        &self,
        connection: &mut Connection,
        buffer: NonNull<[u8]>,
        _region: Option<&()>,
    ) -> Result<bool> {
        // SAFETY: the caller leaves the buffer to us until it completes.
        unsafe { connection.receive(buffer) }
    }

    fn test(&self, connection: &mut Connection, completions: &mut [Completion]) -> Result<usize> {
        connection.test(completions)
    }

    fn drained(&self, connection: &mut Connection) -> Result<bool> {
        Ok(connection.is_drained())
    }

    fn wakeup(&self, connection: &mut Connection) -> Result<Wakeup> {
        Ok(connection.wakeup())
    }
}
