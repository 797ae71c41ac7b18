//! Stream sockets that never block, and that neither `fork` nor `exec` hands on.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use anyccl_process::CloseOnFork;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::would_block;

/// A non-blocking stream socket of this process alone.
pub type Stream = CloseOnFork<Socket>;

/// Opens a socket.
pub fn open_stream(domain: Domain) -> io::Result<Stream> {
    Stream::make(|| Socket::new(domain, Type::STREAM.nonblocking(), None))
}

/// Starts or goes on to connect, and returns whether that is done.
pub fn connect_stream(socket: &Stream, address: SocketAddr) -> io::Result<bool> {
    // Asking again reports how the kernel's handshake went.
    match socket.connect(&address.into()) {
        Ok(()) => {}
        Err(error) => match error.raw_os_error() {
            Some(libc::EISCONN) => {}
            Some(libc::EINPROGRESS | libc::EALREADY) => return Ok(false),
            _ if would_block(&error) => return Ok(false),
            _ => return Err(error),
        },
    }
    // With nobody listening, a socket that is given the same port connects to itself.
    match socket.local_addr()?.as_socket() == Some(address) {
        true => Err(io::ErrorKind::ConnectionRefused.into()),
        false => Ok(true),
    }
}

/// Takes a connection that waits at a listening socket.
pub fn accept_stream(listener: &Stream) -> io::Result<(Stream, SockAddr)> {
    let mut address = None;
    let stream = Stream::make(|| {
        let (socket, peer) = listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
        address = Some(peer);
        io::Result::Ok(socket)
    })?;
    Ok((stream, address.expect("`make` has succeeded")))
}

/// How many bytes the other host's kernel has yet to acknowledge.
pub fn unacknowledged_bytes(socket: &Stream) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes as u64
}
