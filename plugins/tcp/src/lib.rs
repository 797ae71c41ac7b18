//! The `tcp` net plugin: messages over TCP, on IPv4 or IPv6.
//!
//! One connection is one socket, and the plugin has no threads: bytes move inside `test`, so that
//! messages posted together share a system call. To fill a fast link the core runs several
//! connections side by side, as many as the port's `streams` says.
//!
//! | Option | Meaning |
//! |---|---|
//! | `interfaces` | The ports, as `NAME=ADDRESS,NAME=ADDRESS`. The core supplies it |
//! | `streams` | Connections to run side by side. By default, enough for the link's speed |
//! | `threads` | Threads to drive a host's connections. By default, two a stream, cores allowing |

mod connection;
mod estimate;
mod interface;
mod receiver;
mod sender;
mod wire;

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::ptr::NonNull;

use anyccl_plugin_api::abi::{
    Address, Completion, Credentials, Greeting, PortProperties, Text, Wakeup,
};
use anyccl_plugin_api::{Error, Host, Messages, Net, Result, export_net};
use anyccl_socket::{Dial, Listener, explain};
use socket2::{Domain, SockAddr, Socket};

pub use connection::Connection;
use estimate::Resources;
use interface::Interface;
use wire::PROTOCOL;

export_net!("tcp", Tcp, messages);

/// The TCP network, with a port for each allowed interface.
#[derive(Debug)]
pub struct Tcp {
    interfaces: Vec<Interface>,
    ports: Vec<PortProperties>,
}

impl Net for Tcp {
    type Listener = Listener;
    type Connection = Connection;

    fn open(host: &Host) -> Result<Self> {
        let list: String = host.setting("interfaces")?.unwrap_or_default();
        let interfaces = Interface::parse_list(&list, Path::new("/sys/class/net"))?;
        let resources = Resources::of(host)?;
        let ports = interfaces.iter().map(|each| resources.port(each)).collect();
        Ok(Self { interfaces, ports })
    }

    fn ports(&self) -> &[PortProperties] {
        &self.ports
    }

    fn listen(&self, port: usize, _: &Credentials) -> Result<(Listener, Address)> {
        let interface = &self.interfaces[port];
        let name = format!("{} ({})", interface.name, interface.address);
        let address = interface.scoped(SocketAddr::new(interface.address, 0));
        let socket = anyccl_socket::open(Domain::for_address(address))?;
        defer_accept(&socket);
        let listener = Listener::bind(PROTOCOL, socket, &address.into(), &name)?;
        let bound = listener.socket().local_addr();
        let bound =
            bound.map_err(|error| explain(format_args!("cannot listen on {name}"), error))?;
        let bytes = Text::from(describe(&bound).as_str()).bytes;
        Ok((listener, Address { bytes }))
    }

    /// The routing table picks the source address: forcing the port's own would get packets
    /// dropped wherever the route to the peer leaves by another interface.
    fn connect(
        &self,
        port: usize,
        _: &Credentials,
        address: &Address,
        greeting: &Greeting,
    ) -> Result<Connection> {
        let peer = Text {
            bytes: address.bytes,
        }
        .to_string();
        let invalid = |_| Error::invalid(format!("{peer:?} is not the address of a tcp listener"));
        let address = self.interfaces[port].scoped(peer.parse().map_err(invalid)?);
        let socket = anyccl_socket::open(Domain::for_address(address))?;
        tune(&socket, address).map_err(|error| explain("cannot set a socket's options", error))?;
        let dial = Dial::new(PROTOCOL, address.into(), peer.clone(), greeting);
        Ok(Connection::dialling(socket, peer, dial))
    }

    fn established(&self, connection: &mut Connection) -> Result<bool> {
        connection.established()
    }

    fn accept(&self, listener: &mut Listener) -> Result<Option<(Connection, Greeting)>> {
        Ok(listener.accept()?.map(|arrival| {
            let connection = Connection::accepted(arrival.socket, describe(&arrival.peer));
            (connection, arrival.greeting)
        }))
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
        Ok(unsafe { connection.sender()?.post(message, tag) })
    }

    unsafe fn irecv(
        &self,
        connection: &mut Connection,
        buffer: NonNull<[u8]>,
        _region: Option<&()>,
    ) -> Result<bool> {
        // SAFETY: the caller leaves the buffer to us until it completes.
        Ok(unsafe { connection.receiver()?.post(buffer) })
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

/// Loopback has no delay to cover, and data that queues there drops out of the cache before it is
/// read. On any other path the kernel sizes the buffer, since only it knows the round trip.
fn tune(socket: &Socket, peer: SocketAddr) -> io::Result<()> {
    const LOOPBACK_SEND_BUFFER_BYTES: usize = 256 << 10;
    if peer.ip().is_loopback() {
        socket.set_send_buffer_size(LOOPBACK_SEND_BUFFER_BYTES)?;
    }
    socket.set_tcp_nodelay(true)
}

/// Has the kernel hold a connection back until its first bytes come. A burst of real peers, each
/// between its handshake and its hello, then cannot overflow the listener's room for silent ones.
/// All works without it, so a refusal is ignored.
fn defer_accept(socket: &Socket) {
    let seconds: libc::c_int = 30;
    let (value, length) = ((&raw const seconds).cast(), size_of_val(&seconds) as _);
    let socket = socket.as_raw_fd();
    // SAFETY: `value` leads to the `int` that the option takes.
    unsafe {
        libc::setsockopt(
            socket,
            libc::IPPROTO_TCP,
            libc::TCP_DEFER_ACCEPT,
            value,
            length,
        )
    };
}

/// Leaves out an IPv6 scope, which means nothing on another host.
fn describe(address: &SockAddr) -> String {
    let address = address.as_socket();
    let address = address.map(|address| SocketAddr::new(address.ip(), address.port()).to_string());
    address.unwrap_or_default()
}
