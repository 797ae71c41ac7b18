//! The net plugin `unix`: messages between the ranks of one host, over Unix sockets.
//!
//! This file makes connections, and `connection.rs` moves their messages. No call ever waits.

mod connection;

use std::io::{self, ErrorKind, Read};
use std::ptr::NonNull;

use anyccl_plugin_api::abi::{
    ADDRESS_BYTES, Address, Completion, Credentials, GREETING_BYTES, Greeting, PORT_IS_LOCAL,
    PortProperties, Wakeup,
};
use anyccl_plugin_api::{Error, Host, Messages, Net, Options, PluginOption, Result, export_net};
use socket2::{Domain, SockAddr, Socket, Type};

use connection::Connection;

// The name must be the one in the file's name, libanyccl_unix.so.
export_net!("unix", Unix, messages; options);

// Optional. With it, `anyccl info --schema` has the option, and a misspelt one gets a warning.
impl Options for Unix {
    const OPTIONS: &[PluginOption] = &[PluginOption::integer(
        c"speed",
        c"The bytes a second that the planner is told to expect. Unset: 2000000000",
    )];
}

struct Unix {
    ports: [PortProperties; 1],
}

struct Listener {
    socket: Socket,
    /// Connections whose greeting has not all come yet, with what has.
    callers: Vec<(Socket, Vec<u8>)>,
}

impl Net for Unix {
    type Listener = Listener;
    type Connection = Connection;

    fn open(host: &Host) -> Result<Self> {
        // ANYCCL_UNIX_SPEED sets this option.
        let speed = host.setting("speed")?.unwrap_or(2_000_000_000);
        let port = PortProperties {
            name: "unix".into(),
            flags: PORT_IS_LOCAL,
            streams: 1,
            threads: 1,
            latency_ns: 5_000,
            speed,
            ..PortProperties::default()
        };
        Ok(Self { ports: [port] })
    }

    fn ports(&self) -> &[PortProperties] {
        &self.ports
    }

    /// The core checks each greeting, so a plugin may ignore the credentials.
    fn listen(&self, _port: usize, _: &Credentials) -> Result<(Listener, Address)> {
        let socket = new_socket()?;
        let bound = || {
            // With no name the kernel picks a free one, outside the file system.
            socket.bind(&SockAddr::unix("")?)?;
            socket.listen(i32::MAX)?;
            socket.local_addr()
        };
        let bound = bound().map_err(|error| explain("cannot listen", error))?;
        let name = bound.as_abstract_namespace();
        let mut bytes = [0; ADDRESS_BYTES];
        let name = name.ok_or_else(|| Error::failed("the listener got no name"))?;
        bytes[..name.len()].copy_from_slice(name);
        let callers = Vec::new();
        Ok((Listener { socket, callers }, Address { bytes }))
    }

    /// It only starts: `established` does the rest.
    fn connect(
        &self,
        _port: usize,
        _: &Credentials,
        address: &Address,
        greeting: &Greeting,
    ) -> Result<Connection> {
        let name = String::from_utf8_lossy(&address.bytes);
        let name = format!("\0{}", name.trim_end_matches('\0'));
        let peer = SockAddr::unix(name).map_err(|_| Error::invalid("this is not an address"))?;
        Ok(Connection::sending(new_socket()?, peer, *greeting))
    }

    fn established(&self, connection: &mut Connection) -> Result<bool> {
        connection.established()
    }

    fn accept(&self, listener: &mut Listener) -> Result<Option<(Connection, Greeting)>> {
        let accept = || {
            let (socket, _) = listener.socket.accept()?;
            socket.set_nonblocking(true).map(|()| socket)
        };
        while let Some(socket) = attempt("cannot accept", accept())? {
            listener.callers.push((socket, Vec::new()));
        }
        // One that is silent must not hold up the others, and one that breaks off is no error.
        listener.callers.retain_mut(|(socket, heard)| {
            let missing = (GREETING_BYTES - heard.len()) as u64;
            match socket.take(missing).read_to_end(heard) {
                Ok(_) => heard.len() == GREETING_BYTES,
                Err(error) => error.kind() == ErrorKind::WouldBlock,
            }
        });
        let has_greeted = |(_, heard): &mut (_, Vec<u8>)| heard.len() == GREETING_BYTES;
        let caller = listener.callers.extract_if(.., has_greeted).next();
        Ok(caller.map(|(socket, heard)| {
            let bytes = std::array::from_fn(|index| heard[index]);
            (Connection::receiving(socket), Greeting { bytes })
        }))
    }
}

impl Messages for Unix {
    /// Sockets need no registration. A NIC would keep its memory key here.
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
        // SAFETY: the caller keeps the message until it completes.
        unsafe { connection.post(message, tag) }
    }

    unsafe fn irecv(
        &self,
        connection: &mut Connection,
        buffer: NonNull<[u8]>,
        _region: Option<&()>,
    ) -> Result<bool> {
        // SAFETY: the caller leaves the buffer alone until it completes.
        unsafe { connection.post(buffer, 0) }
    }

    fn test(&self, connection: &mut Connection, completions: &mut [Completion]) -> Result<usize> {
        connection.test(completions)
    }

    /// What a Unix socket has taken is already with the receiver.
    fn drained(&self, _: &mut Connection) -> Result<bool> {
        Ok(true)
    }

    fn wakeup(&self, connection: &mut Connection) -> Result<Wakeup> {
        Ok(connection.wakeup())
    }
}

fn new_socket() -> Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None);
    socket.map_err(|error| explain("cannot open a socket", error))
}

/// Gives nothing if the call would have had to wait.
fn attempt<T>(action: &str, result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if [ErrorKind::WouldBlock, ErrorKind::Interrupted].contains(&error.kind()) => {
            Ok(None)
        }
        Err(error) => Err(explain(action, error)),
    }
}

/// The core treats a lost peer differently from a failure of this host.
fn explain(action: &str, error: io::Error) -> Error {
    let message = format!("{action}: {error}");
    match error.kind() {
        ErrorKind::BrokenPipe | ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => {
            Error::peer_lost(message)
        }
        _ => Error::failed(message),
    }
}
