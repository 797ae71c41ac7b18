//! A net over Unix sockets that takes every liberty that the ABI allows, and its faults.
//!
//! A connection is established only once it is accepted. A message leaves only once its receiver
//! has posted a buffer and polled, and its send completes only once it has arrived. It takes no
//! more than `LINK_SLOTS` operations, and only registered memory. It has a thread until `close`. A
//! receive into "device" memory lands only at the second `flush`. Its "cipher" hides a payload from
//! the suite, and from nobody else.

mod connection;

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Duration;

use anyccl_plugin_api::abi::*;
use anyccl_plugin_api::{
    Direct, Error, Fence, Host, Messages, Net, Paths, Regions, Resends, Result, export_net,
};
use connection::{Connection, Posted};

use crate::Fault::*;

export_net!("awkward", Awkward, messages, direct; fence, paths, regions, resends);

struct Awkward {
    ports: [PortProperties; 1],
    /// Dropping it ends the thread.
    _thread: mpsc::Sender<()>,
}

struct Listener {
    socket: UnixListener,
    address: Address,
    credentials: Credentials,
    ungreeted: Vec<UnixStream>,
}

struct Region {
    addresses: std::ops::Range<u64>,
    is_direct: bool,
}

fn socket_address(name: &[u8]) -> SocketAddr {
    SocketAddr::from_abstract_name(&name[..64]).expect("a short name")
}

impl Net for Awkward {
    type Listener = Listener;
    type Connection = Connection;

    fn open(_: &Host) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let kept = leaks_threads.is_on().then(|| sender.clone());
        std::thread::spawn(move || (receiver.recv(), kept));
        let port = PortProperties {
            name: if bare_port.is_on() { "" } else { "socket" }.into(),
            flags: PORT_IS_LOCAL | PORT_ENCRYPTS | PORT_IS_DIRECT,
            streams: u32::from(!bare_port.is_on()),
            threads: 1,
            speed: 1 << 30,
            ..PortProperties::default()
        };
        Ok(Self {
            ports: [port],
            _thread: sender,
        })
    }

    fn ports(&self) -> &[PortProperties] {
        &self.ports
    }

    fn listen(&self, _: usize, credentials: &Credentials) -> Result<(Listener, Address)> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let number = COUNT.fetch_add(1, Relaxed);
        let name = format!("anyccl-awkward-{}-{number}", std::process::id());
        let mut bytes = Text::from(name.as_str()).bytes;
        if shows_the_key.is_on() {
            bytes[64..][..KEY_BYTES].copy_from_slice(&credentials.key);
        }
        let socket = UnixListener::bind_addr(&socket_address(&bytes)).map_err(Error::failed)?;
        socket
            .set_nonblocking(!blocks_in_accept.is_on())
            .map_err(Error::failed)?;
        let listener = Listener {
            socket,
            address: Address { bytes },
            credentials: *credentials,
            ungreeted: Vec::new(),
        };
        Ok((listener, Address { bytes }))
    }

    fn connect(
        &self,
        _: usize,
        credentials: &Credentials,
        address: &Address,
        greeting: &Greeting,
    ) -> Result<Connection> {
        if crashes_in_connect.is_on() {
            crate::crash();
        }
        let socket = UnixStream::connect_addr(&socket_address(&address.bytes));
        let socket = socket.map_err(Error::peer_lost)?;
        socket.set_nonblocking(true).map_err(Error::failed)?;
        if leaks_descriptors.is_on() {
            std::mem::forget(std::fs::File::open("/dev/null"));
        }
        Ok(Connection::new(socket, credentials, Some(greeting)))
    }

    fn established(&self, connection: &mut Connection) -> Result<bool> {
        connection.is_accepted()
    }

    fn accept(&self, listener: &mut Listener) -> Result<Option<(Connection, Greeting)>> {
        while let Ok((socket, _)) = listener.socket.accept() {
            socket.set_nonblocking(true).map_err(Error::failed)?;
            listener.ungreeted.push(socket);
        }
        let mut bytes = [0; GREETING_BYTES];
        for index in (0..listener.ungreeted.len()).rev() {
            let Ok(length) = listener.ungreeted[index].read(&mut bytes) else {
                continue;
            };
            let mut socket = listener.ungreeted.remove(index);
            if length == GREETING_BYTES && socket.write_all(&[connection::ACCEPTED]).is_ok() {
                bytes[GREETING_BYTES - 1] ^= u8::from(garbles_greeting.is_on());
                let connection = Connection::new(socket, &listener.credentials, None);
                return Ok(Some((connection, Greeting { bytes })));
            }
        }
        Ok(None)
    }
}

impl Paths for Awkward {
    fn address_at(&self, listener: &mut Listener, _: usize, _: u32) -> Result<Address> {
        Ok(listener.address)
    }

    fn steer(&self, connection: &mut Connection, _: &Address) -> Result<()> {
        if breaks_when_steered.is_on() {
            let _ = connection.socket.shutdown(std::net::Shutdown::Both);
        }
        Ok(())
    }

    fn describe(&self, _: &mut Connection) -> Result<PathProperties> {
        Ok(PathProperties {
            port: if invents_a_port.is_on() { 1 } else { NO_PORT },
            ..PathProperties::default()
        })
    }
}

impl Resends for Awkward {
    fn resent_bytes(&self, connection: &mut Connection) -> Result<u64> {
        Ok(match () {
            () if counts_every_send.is_on() => connection.posted_bytes,
            () if forgets_its_resends.is_on() => std::mem::take(&mut connection.posted_bytes),
            () => 0,
        })
    }
}

fn posted(memory: NonNull<[u8]>, region: Option<&Region>, tag: u64) -> Result<Posted> {
    let address = memory.addr().get();
    let bytes = memory.len();
    let holds = |region: &&Region| {
        region.addresses.start <= address as u64 && (address + bytes) as u64 <= region.addresses.end
    };
    let unregistered = || Error::invalid("the memory is not registered");
    let is_direct = region.filter(holds).ok_or_else(unregistered)?.is_direct;
    Ok(Posted {
        address,
        bytes,
        tag,
        is_direct,
    })
}

impl Messages for Awkward {
    type Region = Region;
    const TAKES_UNREGISTERED: bool = false;

    unsafe fn register_memory(
        &self,
        connection: &mut Connection,
        memory: NonNull<[u8]>,
    ) -> Result<Region> {
        if disconnects_to_register.is_on() && connection.posts > 0 {
            let _ = connection.socket.shutdown(std::net::Shutdown::Both);
        }
        let start = memory.addr().get() as u64;
        Ok(Region {
            addresses: start..start + memory.len() as u64,
            is_direct: false,
        })
    }

    unsafe fn isend(
        &self,
        connection: &mut Connection,
        message: NonNull<[u8]>,
        region: Option<&Region>,
        tag: u64,
    ) -> Result<bool> {
        if message.is_empty() && refuses_empty.is_on() {
            return Err(Error::invalid("an empty message"));
        }
        Ok(connection.post(posted(message, region, tag)?))
    }

    unsafe fn irecv(
        &self,
        connection: &mut Connection,
        buffer: NonNull<[u8]>,
        region: Option<&Region>,
    ) -> Result<bool> {
        Ok(connection.post(posted(buffer, region, 0)?))
    }

    fn test(&self, connection: &mut Connection, completions: &mut [Completion]) -> Result<usize> {
        if sleeps_in_test.is_on() {
            std::thread::sleep(Duration::from_millis(4));
        }
        connection.test(completions)
    }

    fn drained(&self, _: &mut Connection) -> Result<bool> {
        Ok(true)
    }

    fn wakeup(&self, connection: &mut Connection) -> Result<Wakeup> {
        let events = match connection.outgoing.is_empty() {
            _ if never_wakes.is_on() => 0,
            true => libc::POLLIN,
            false => libc::POLLIN | libc::POLLOUT,
        };
        let descriptor = connection.socket.as_raw_fd();
        Ok(Wakeup { descriptor, events })
    }
}

impl Regions for Awkward {}

impl Direct for Awkward {
    unsafe fn register_device(&self, _: &mut Connection, range: &DeviceRange) -> Result<Region> {
        if range.dma_buf >= 0 {
            return Err(Error::unsupported("it takes no dma-buf"));
        }
        Ok(Region {
            addresses: range.address..range.address + range.bytes,
            is_direct: true,
        })
    }

    unsafe fn flush(
        &self,
        connection: &mut Connection,
        _: NonNull<[u8]>,
        _: &Region,
    ) -> Result<bool> {
        if let Some(end) = connection.fence_end {
            // SAFETY: the byte is the last that was lent, and the suite has room after it.
            unsafe { *((end - u64::from(!overruns_the_fence.is_on())) as *mut u8) = 0 };
        }
        Ok(forgets_to_flush.is_on() || connection.flush())
    }
}

impl Fence for Awkward {
    unsafe fn lend(&self, connection: &mut Connection, range: &DeviceRange) -> Result<()> {
        connection.fence_end = Some(range.address + range.bytes);
        Ok(())
    }
}
