//! One socket of a connection, with the keys of its session.

use std::io::{ErrorKind, IoSlice, IoSliceMut, Read};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use anyccl_plugin_api::abi::Wakeup;
use anyccl_socket::{Cipher, RECORD_OVERHEAD, Session, Stream, would_block};
use serde::de::DeserializeOwned;
use socket2::TcpKeepalive;

use crate::fault::Break;
use crate::meter::{Meter, Totals};
use crate::records::Records;
use crate::wire::{HELLO_BYTES, Hello, LARGE_BYTES, REPLY_BYTES, Reply, encode};

/// Hellos and replies are always encrypted. The stream is encrypted if the session says so.
#[derive(Debug)]
pub(crate) struct Socket {
    pub(crate) stream: Stream,
    pub(crate) peer: SocketAddr,
    cipher: Cipher,
    /// The start of a hello or a reply.
    received: Vec<u8>,
    records: Option<Records>,
    meter: Meter,
    short_writes: u64,
    /// Whether the next write is to tell the meter if its packets have to wait.
    looks_for_queue: bool,
}

impl Socket {
    pub(crate) fn new(session: Session, (interval, probes): Probing) -> Self {
        // All works without these options, so a refusal is ignored.
        let keepalive = TcpKeepalive::new().with_time(interval);
        let keepalive = keepalive.with_interval(interval).with_retries(probes);
        let _ = session.socket.set_tcp_keepalive(&keepalive);
        // Loopback has no delay to cover, and data that queues there drops out of the cache before
        // it is read. On any other path the kernel sizes the buffer, since it knows the round trip.
        if session.peer.ip().is_loopback() {
            let _ = session.socket.set_send_buffer_size(256 << 10);
        }
        Self {
            stream: session.socket,
            peer: session.peer,
            cipher: session.cipher,
            received: Vec::new(),
            records: session.encrypt.then(Records::default),
            meter: Meter::default(),
            short_writes: 0,
            looks_for_queue: false,
        }
    }

    pub(crate) fn send_hello(&mut self, hello: Hello) -> Result<(), Break> {
        self.send_message(&encode::<HELLO_BYTES>(hello))
    }

    pub(crate) fn send_reply(&mut self, reply: Reply) -> Result<(), Break> {
        self.send_message(&encode::<REPLY_BYTES>(reply))
    }

    /// Reads the hello, and nothing after it.
    pub(crate) fn receive_hello(&mut self) -> Result<Option<Hello>, Break> {
        const BYTES: usize = HELLO_BYTES + RECORD_OVERHEAD;
        self.fill(&mut [0; BYTES][self.received.len()..])?;
        if self.received.len() < BYTES {
            return Ok(None);
        }
        self.take_message::<_, HELLO_BYTES>().map(Some)
    }

    /// The last reply that has come since the last call, which outdates those before it.
    pub(crate) fn receive_reply(&mut self) -> Result<Option<Reply>, Break> {
        const BYTES: usize = REPLY_BYTES + RECORD_OVERHEAD;
        self.fill(&mut [0; 16 * BYTES])?;
        let mut last = None;
        while self.received.len() >= BYTES {
            last = Some(self.take_message::<_, REPLY_BYTES>()?);
        }
        Ok(last)
    }

    /// Sends as much of the stream as the kernel takes, and returns how much. The next call must
    /// start with the rest.
    pub(crate) fn write(&mut self, parts: &mut [IoSlice<'_>]) -> Result<usize, Break> {
        let socket = &self.stream;
        let offered: usize = parts.iter().map(|part| part.len()).sum();
        let written = match &mut self.records {
            None => send(socket, parts),
            Some(records) => records.write(&mut self.cipher, parts, |bytes| {
                send(socket, &[IoSlice::new(bytes)])
            }),
        }?;
        self.short_writes += u64::from(written == offered && written < LARGE_BYTES);
        if std::mem::take(&mut self.looks_for_queue) {
            // `SK_MEMINFO_WMEM_ALLOC` counts the packets that wait for the device.
            let [.., a, b, c, d] = self.option::<12>(libc::SOL_SOCKET, libc::SO_MEMINFO);
            self.meter.note_queue([a, b, c, d] != [0; 4]);
        }
        Ok(written)
    }

    /// Reads as much of the stream as has come, and returns how much.
    pub(crate) fn read(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize, Break> {
        let socket = &self.stream;
        match &mut self.records {
            None => receive(socket, parts),
            Some(records) => records.read(&mut self.cipher, parts, |room| {
                receive(socket, &mut [IoSliceMut::new(room)])
            }),
        }
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        self.records.is_some()
    }

    pub(crate) fn has_unread(&self) -> bool {
        rustix::io::ioctl_fionread(self).is_ok_and(|bytes| bytes > 0)
    }

    /// Throws away some of what has come, to learn when the socket ends.
    #[cold]
    pub(crate) fn discard(&mut self) -> Result<(), Break> {
        receive(&self.stream, &mut [IoSliceMut::new(&mut [0; 16 << 10])]).map(drop)
    }

    /// Ends the socket with a reset, and drops what the kernel has yet to send.
    pub(crate) fn reset(self) {
        let _ = self.stream.set_linger(Some(Duration::ZERO));
    }

    pub(crate) fn own_address(&self) -> IpAddr {
        let own = self.stream.local_addr().ok().and_then(|a| a.as_socket());
        own.map_or(Ipv4Addr::UNSPECIFIED.into(), |own| own.ip())
    }

    /// The size of its largest packets, less TCP's options.
    pub(crate) fn mtu(&self) -> u32 {
        let headers = if self.peer.is_ipv4() { 40 } else { 60 };
        self.stream.tcp_mss().map_or(u32::MAX, |mss| mss + headers)
    }

    pub(crate) fn wakeup(&self, events: i16) -> Wakeup {
        let descriptor = self.stream.as_raw_fd();
        Wakeup { descriptor, events }
    }

    /// Whether the kernel repeats itself and gets no answer. A slow receiver still answers.
    pub(crate) fn is_unanswered(&self) -> bool {
        let [_, _, retransmissions, probes] = self.info();
        retransmissions > 0 || probes > 1
    }

    /// By `tcpi_unacked`. Bytes that are queued while none are in flight wait for the receiver.
    pub(crate) fn has_packets_in_flight(&self) -> bool {
        self.info::<28>()[24..] != [0; 4]
    }

    /// By `tcpi_bytes_retrans`, which is zero before Linux 4.19.
    pub(crate) fn retransmitted_bytes(&self) -> u64 {
        u64::from_ne_bytes(self.info::<216>().as_chunks().0[208 / 8])
    }

    /// The kernel's estimate, `tcpi_rtt`.
    pub(crate) fn round_trip(&self) -> Duration {
        let [.., a, b, c, d] = self.info::<72>();
        Duration::from_micros(u32::from_ne_bytes([a, b, c, d]).into())
    }

    /// The bytes a second that its path carries. Until much has moved, that is about `assumed`.
    pub(crate) fn speed(&mut self, own_address: IpAddr, assumed: u64) -> u64 {
        let info = self.info::<184>();
        let word = |at: usize| u64::from_ne_bytes(info.as_chunks().0[at / 8]);
        let shortest_round_trip = u32::from_ne_bytes(info.as_chunks().0[148 / 4]);
        let totals = Totals {
            // `tcpi_bytes_acked`, and `tcpi_busy_time` less `tcpi_rwnd_limited`.
            bytes: word(120),
            busy: Duration::from_micros(word(168).saturating_sub(word(176))),
            short_writes: self.short_writes,
        };
        let round_trip = Duration::from_micros(shortest_round_trip.into());
        let speed = self.meter.speed(totals, round_trip, assumed);
        let is_loopback = self.peer.ip().is_loopback() || self.peer.ip() == own_address;
        self.looks_for_queue = is_loopback;
        match is_loopback && !self.meter.is_shaped() {
            true => u64::MAX,
            false => speed,
        }
    }

    /// The start of `tcp_info`.
    fn info<const BYTES: usize>(&self) -> [u8; BYTES] {
        self.option(libc::SOL_TCP, libc::TCP_INFO)
    }

    /// The start of an option's value, or zeros if the kernel has none.
    fn option<const BYTES: usize>(&self, level: i32, name: i32) -> [u8; BYTES] {
        let mut info = [0; BYTES];
        let socket = self.stream.as_raw_fd();
        let mut length = info.len() as libc::socklen_t;
        let value = info.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `length` bytes.
        unsafe { libc::getsockopt(socket, level, name, value, &mut length) };
        info
    }

    /// A socket with no room for so little is as good as broken.
    fn send_message(&mut self, plaintext: &[u8]) -> Result<(), Break> {
        let record = self.cipher.encrypt_to_vec(plaintext);
        match send(&self.stream, &[IoSlice::new(&record)])? {
            sent if sent == record.len() => Ok(()),
            _ => Err(Break::Broken(ErrorKind::WriteZero.into())),
        }
    }

    fn fill(&mut self, room: &mut [u8]) -> Result<(), Break> {
        let bytes = receive(&self.stream, &mut [IoSliceMut::new(room)])?;
        self.received.extend(&room[..bytes]);
        Ok(())
    }

    fn take_message<T: DeserializeOwned, const N: usize>(&mut self) -> Result<T, Break> {
        let mut plaintext = [0; N];
        let record = self.received.drain(..N + RECORD_OVERHEAD);
        let read = self.cipher.decrypt(record.as_slice(), &mut plaintext);
        read.map_err(|_| Break::Damaged)?;
        postcard::from_bytes(&plaintext).map_err(|_| Break::Damaged)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

/// How often the kernel probes an idle socket. So an end learns of a reset that only the other end
/// saw, and of a cut that outlasts the patience.
pub(crate) fn probe_interval(patience: Duration) -> Duration {
    Duration::from_secs((patience.as_secs() / 4).clamp(1, 3600))
}

/// The time between the probes of an idle socket, and how many may go unanswered.
pub(crate) type Probing = (Duration, u32);

/// A sender only redials when its probes fail, so it probes often and gives up first.
pub(crate) fn sender_probing(patience: Duration) -> Probing {
    let interval = probe_interval(patience).min(Duration::from_secs(5));
    (interval, probes_within(patience, interval).max(2))
}

pub(crate) fn receiver_probing(patience: Duration) -> Probing {
    let interval = probe_interval(patience);
    (interval, probes_within(patience, interval) + 2)
}

fn probes_within(patience: Duration, interval: Duration) -> u32 {
    patience.div_duration_f64(interval).ceil().clamp(1.0, 100.0) as u32
}

fn send(socket: &Stream, parts: &[IoSlice<'_>]) -> Result<usize, Break> {
    match socket.send_vectored_with_flags(parts, libc::MSG_NOSIGNAL) {
        Err(error) if would_block(&error) => Ok(0),
        outcome => outcome.map_err(Break::Broken),
    }
}

fn receive(socket: &Stream, parts: &mut [IoSliceMut<'_>]) -> Result<usize, Break> {
    match (&**socket).read_vectored(parts) {
        // A write may have taken the error of a reset, but such a socket has no peer.
        Ok(0) if socket.peer_addr().is_err() => {
            Err(Break::Broken(ErrorKind::ConnectionReset.into()))
        }
        Ok(0) => Err(Break::Closed),
        Err(error) if would_block(&error) => Ok(0),
        outcome => outcome.map_err(Break::Broken),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sender_probes_often_and_gives_up_before_its_receiver() {
        for patience in [0.0, 0.5, 3.0, 20.0, 27.0, 600.0, 1e9].map(Duration::from_secs_f64) {
            let sender = sender_probing(patience);
            let receiver = receiver_probing(patience);
            assert!(sender.0 <= Duration::from_secs(5), "{patience:?}");
            assert!(
                sender.0 * (sender.1 + 1) <= receiver.0 * receiver.1,
                "{patience:?}"
            );
        }
    }
}
