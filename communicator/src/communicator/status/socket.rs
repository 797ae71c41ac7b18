//! The Unix socket at which a process is asked, and what passes over it.
//!
//! Its name is abstract, so it goes with its process however that ends. The name has a random part,
//! so nobody can take it first. Anyone may connect to such a socket, or make one like it, so each end
//! checks the other's user before it says or believes anything.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyccl_control::encode;
use anyccl_socket::{Stream, open_stream, random};
use anyccl_status::Question;
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr};

/// What a process says after its release: the ids of the fewest communicators that reach all
/// processes with which it shares any.
pub(super) type Reach = Vec<String>;

/// The asker's one message. The answers follow: the process's own, and then those of others.
#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub question: Question,
    /// The communicators whose other ranks are to be asked too.
    pub through: Vec<String>,
    pub patience: Duration,
}

/// A connection to a process of this user. It carries frames, each with its length in front.
pub(super) struct Connection {
    socket: Stream,
    /// By the clock that runs on while this process is stopped.
    pub deadline: Instant,
}

/// In a user namespace, every user from outside seems to be this one.
const OVERFLOW_USER: u32 = 65534;

pub(super) fn listen() -> io::Result<Stream> {
    let tag = u64::from_le_bytes(random().map_err(|error| io::Error::other(error.message))?);
    let name = format!("{}{}/{tag:016x}", prefix(), std::process::id());
    let socket = open_stream(Domain::UNIX)?;
    socket.bind(&address(&name)?)?;
    socket.listen(128)?;
    Ok(socket)
}

/// The sockets that claim to be of this user's processes, each after its process's number.
pub(super) fn list() -> io::Result<BTreeSet<(u32, String)>> {
    let table =
        std::fs::read("/proc/thread-self/net/unix").or_else(|_| std::fs::read("/proc/net/unix"))?;
    let prefix = prefix();
    let parse = |line: &str| {
        let name = line.split_whitespace().nth(7)?.strip_prefix('@')?;
        let (pid, _) = name.strip_prefix(&prefix)?.split_once('/')?;
        Some((pid.parse().ok()?, name.into()))
    };
    let table = String::from_utf8_lossy(&table);
    Ok(table.lines().filter_map(parse).collect())
}

impl Connection {
    /// It never waits, not even for a process that is stopped.
    pub fn open(name: &str, deadline: Instant) -> io::Result<Self> {
        let socket = open_stream(Domain::UNIX)?;
        socket.connect(&address(name)?)?;
        Self::new(socket, deadline)
    }

    /// Fails if the other end is another user's.
    pub fn new(socket: Stream, deadline: Instant) -> io::Result<Self> {
        let user = anyccl_process::peer_credentials(socket.as_raw_fd())?.uid;
        if user != geteuid().as_raw() || user == OVERFLOW_USER && !knows_all_users() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        socket.set_nonblocking(false)?;
        Ok(Self { socket, deadline })
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.send_frame(&encode(message))
    }

    pub fn send_frame(&mut self, frame: &[u8]) -> io::Result<()> {
        let bytes = [&(frame.len() as u64).to_le_bytes(), frame].concat();
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            self.socket.set_write_timeout(Some(self.time_left()?))?;
            match self.socket.send_with_flags(rest, libc::MSG_NOSIGNAL) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                sent => rest = &rest[sent?..],
            }
        }
        Ok(())
    }

    pub fn receive<T: for<'a> Deserialize<'a>>(&mut self) -> io::Result<T> {
        let message = postcard::from_bytes(&self.receive_frame()?);
        message.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }

    pub fn receive_frame(&mut self) -> io::Result<Vec<u8>> {
        let mut length = [0; 8];
        self.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        let mut frame = Vec::new();
        match self.take(length).read_to_end(&mut frame)? as u64 == length {
            true => Ok(frame),
            false => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    /// A socket takes a timeout under a microsecond for none.
    pub fn time_left(&self) -> io::Result<Duration> {
        let time = self.deadline.saturating_duration_since(Instant::now());
        let time = Some(time).filter(|&time| time >= Duration::from_micros(1));
        Ok(time.ok_or(io::ErrorKind::WouldBlock)?)
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket.set_read_timeout(Some(self.time_left()?))?;
        (&*self.socket).read(buffer)
    }
}

fn prefix() -> String {
    format!("anyccl-status/{}/", geteuid().as_raw())
}

fn address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{name}"))
}

fn knows_all_users() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    map.split_whitespace().eq(["0", "0", "4294967295"])
}
