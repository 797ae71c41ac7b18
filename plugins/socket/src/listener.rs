use std::collections::{HashSet, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyccl_plugin_api::{Error, Result};
use libc::{EADDRNOTAVAIL, EAFNOSUPPORT};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Domain;

use crate::failure::broke_off;
use crate::handshake::{
    CONFIRMATION_BYTES, ListenerId, NO_DESCRIPTOR, REQUEST_BYTES, WRONG_KEY, WRONG_LISTENER,
    receive, send,
};
use crate::relay::{RELAY_PROTOCOL, listener_id};
use crate::shared_port::Sharing;
use crate::spare::Spare;
use crate::{
    Cipher, Endpoint, Instant, Network, PreSharedKey, RelayRequest, Session, Stream, accept_stream,
    explain, open_stream, random, would_block,
};

/// How many dialers are kept that have proved nothing. One more pushes the oldest out.
const MOST_STRANGERS: usize = 64;
/// Connections that sleep make handshakes for as long as a job runs.
const GENERATION: usize = 512;
/// How long an unfinished handshake is kept.
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(120);
/// A lack of descriptors often passes, so dialers are turned away only after this long.
const TURN_AWAY_AFTER: Duration = Duration::from_secs(5);

/// Listens on one port of every allowed address, and lets in only dialers that prove the key.
///
/// A handshake advances only within [`accept`](Self::accept), and its dialer waits until then.
#[derive(Debug)]
pub struct Listener {
    psk: PreSharedKey,
    id: ListenerId,
    sockets: Vec<Stream>,
    /// Oldest first.
    dialers: VecDeque<Dialer>,
    /// The latest requests that were answered, in two generations, so that a replayed one gets no
    /// response. An older one gets one, but cannot finish the handshake.
    answered: [HashSet<Vec<u8>>; 2],
    /// The last host that wanted this listener with the wrong key, and whether it had before.
    wrong_key: Option<(IpAddr, bool)>,
    /// The connections that began with a relay request, each with that. `None` refuses them.
    relayed: Option<Vec<(Stream, Vec<u8>)>>,
    takes_sessions: bool,
    /// When it first had to leave a dialer waiting, unless it has had a free descriptor since.
    blocked_since: Option<Instant>,
    spare: Arc<Spare>,
    pub(crate) sharing: Sharing,
}

#[derive(Debug)]
pub(crate) struct Dialer {
    pub(crate) socket: Stream,
    peer: SocketAddr,
    since: Instant,
    message: Vec<u8>,
    /// `None` until its request has been answered.
    cipher: Option<Cipher>,
}

impl Listener {
    /// Listens on a free port.
    pub fn bind(network: &Network, psk: &PreSharedKey) -> Result<(Self, Endpoint)> {
        let addresses: Vec<_> = network.interfaces.iter().map(|i| i.address).collect();
        let mut ports: Vec<u16> = network.ports.clone().map_or(vec![0; 64], Vec::from_iter);
        // Ranks that start together would otherwise all try the same ports.
        let first = usize::from_ne_bytes(random()?) % ports.len();
        ports.rotate_left(first);
        for port in ports {
            match listen(network, &addresses, port) {
                Ok(listening) => return Ok(Self::new(psk, new_id(network)?, listening)),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(error) => {
                    return Err(explain(format!("cannot listen on {addresses:?}"), error));
                }
            }
        }
        Err(Error::failed(match &network.ports {
            Some(ports) => format!(
                "every port from {} to {} is in use; widen ANYCCL_PORT_RANGE",
                ports.start(),
                ports.end()
            ),
            None => "no port is free; widen the sysctl net.ipv4.ip_local_port_range".into(),
        }))
    }

    /// Listens where dialers already expect it, on those of the addresses that are this host's.
    pub fn bind_at(network: &Network, psk: &PreSharedKey, endpoint: &Endpoint) -> Result<Self> {
        let listening = listen(network, &endpoint.addresses, endpoint.port)
            .map_err(|error| explain(format_args!("cannot listen on {endpoint}"), error))?;
        Ok(Self::new(psk, endpoint.id, listening).0)
    }

    /// Advances the handshakes, and takes a connection that has finished its own. Strangers are
    /// dropped, and are no error.
    ///
    /// An error is a limit of this process, such as on descriptors. The listener stays usable, but
    /// must be called again on a timer, since its sockets may stay ready. If the error lasts, the
    /// dialers are told, who alone know whether they need their connections.
    pub fn accept(&mut self) -> Result<Option<Session>> {
        let mut outcome = Ok(None);
        if let Sharing::Routed(route) = &self.sharing {
            outcome = (route.take())
                .map(|dialers| self.dialers.extend(dialers))
                .map(|()| None);
        }
        for _ in 0..self.dialers.len() {
            let dialer = self.dialers.pop_front().expect("it was counted");
            if let Some(session) = self.advance(dialer) {
                // The oldest stay in front.
                let dialers = self.dialers.make_contiguous();
                dialers.sort_by_key(|dialer| dialer.since);
                return Ok(Some(session));
            }
        }
        // Bounded, so that a flood of connections cannot keep the thread here.
        let mut index = 0;
        let mut budget = 4 * MOST_STRANGERS;
        while index < self.sockets.len() && budget > 0 {
            budget -= 1;
            let accepted = accept_stream(&self.sockets[index]);
            let has_descriptor = accepted.as_ref().err().is_none_or(would_block);
            if has_descriptor && self.blocked_since.take().is_some() {
                self.spare.refill();
            }
            match accepted {
                Ok((socket, peer)) => self.admit(socket, peer.as_socket()),
                Err(error) if would_block(&error) => index += 1,
                Err(error) if broke_off(&error) => {}
                // The kernel looks for a descriptor before it looks for a dialer.
                Err(_) if self.blocked_since.is_none() && !has_dialer(&self.sockets[index]) => {
                    index += 1;
                }
                // A stranger must not hold the descriptor that a real dialer needs.
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) && self.evict() => {}
                Err(error) => {
                    let since = *self.blocked_since.get_or_insert_with(Instant::now);
                    if since.elapsed() > TURN_AWAY_AFTER {
                        self.turn_dialers_away();
                    }
                    return Err(explain("cannot accept a connection", error));
                }
            }
        }
        outcome
    }

    /// Once [`accept`](Self::accept) has returned `None`, it has no more to do until one of these
    /// can be read, or it is [woken](Self::wake_with).
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let dialers = self.dialers.iter().map(|dialer| &dialer.socket);
        self.sockets.iter().chain(dialers).map(AsFd::as_fd)
    }

    /// On a shared port, has another thread call `wake` whenever there is more to accept. It must
    /// not block, and what has come before this call goes without it.
    pub fn wake_with(&self, wake: impl Fn() + Send + Sync + 'static) {
        if let Sharing::Routed(route) = &self.sharing {
            route.wake_with(Arc::new(wake));
        }
    }

    /// Whether its [`Ports`](crate::Ports) has put it on a port with others.
    pub fn shares_port(&self) -> bool {
        matches!(self.sharing, Sharing::Routed(_))
    }

    /// The connections that have come with a [`RelayRequest`], each with its bytes, which are yet to
    /// be verified. Until this is first called, such connections are dropped.
    pub fn take_relayed(&mut self) -> Vec<(Stream, Vec<u8>)> {
        self.relayed.replace(Vec::new()).unwrap_or_default()
    }

    /// Drops every dialer from now on, but for those that ask for a relay.
    pub fn only_relay(&mut self) {
        self.takes_sessions = false;
    }

    /// Takes sessions again, as the listener `id` with this key.
    pub fn reopen(&mut self, psk: &PreSharedKey, id: ListenerId) {
        (self.psk, self.id) = (psk.clone(), id);
        (self.takes_sessions, self.wrong_key) = (true, None);
    }

    /// The port that it listens on.
    pub fn port(&self) -> Option<u16> {
        Some(self.sockets.first()?.local_addr().ok()?.as_socket()?.port())
    }

    /// Stops listening on its other addresses.
    pub fn keep_only(&mut self, addresses: &[IpAddr]) {
        self.sockets.retain(|socket| {
            let bound = socket.local_addr().ok().and_then(|bound| bound.as_socket());
            bound.is_none_or(|bound| addresses.contains(&bound.ip()))
        });
    }

    /// A host that wanted this very listener, and has another key. One such dial may only have been
    /// damaged, so it takes two.
    pub fn peer_with_wrong_key(&self) -> Option<IpAddr> {
        let (address, is_repeated) = self.wrong_key?;
        is_repeated.then_some(address)
    }

    fn new(
        psk: &PreSharedKey,
        id: ListenerId,
        listening: Vec<(Stream, SocketAddr)>,
    ) -> (Self, Endpoint) {
        let endpoint = Endpoint {
            id,
            port: listening[0].1.port(),
            addresses: listening.iter().map(|(_, bound)| bound.ip()).collect(),
        };
        let sockets = listening.into_iter().map(|(socket, _)| socket).collect();
        (Self::on(psk, id, sockets), endpoint)
    }

    pub(crate) fn on(psk: &PreSharedKey, id: ListenerId, sockets: Vec<Stream>) -> Self {
        Self {
            psk: psk.clone(),
            id,
            sockets,
            dialers: VecDeque::new(),
            answered: Default::default(),
            wrong_key: None,
            relayed: None,
            takes_sessions: true,
            blocked_since: None,
            spare: Spare::shared(),
            sharing: Sharing::Alone,
        }
    }

    /// Tells the waiting dialers that there is no descriptor for them. Those that want another
    /// listener are only dropped, since they may yet find it at another address.
    fn turn_dialers_away(&self) {
        let is_ours = |request: &[u8]| {
            let id = request.strip_prefix(&self.psk.protocol);
            id.and_then(<[u8]>::first_chunk)
                .is_some_and(|id| match &self.sharing {
                    Sharing::Dispatches(routes) => routes.has(id),
                    _ => *id == self.id,
                })
        };
        for listening in self.sockets.iter().filter(|socket| has_dialer(socket)) {
            self.spare.lend(|| {
                let waiting = std::iter::from_fn(|| accept_stream(listening).ok());
                for (socket, _) in waiting.take(4 * MOST_STRANGERS) {
                    let mut request = Vec::new();
                    if receive(&socket, &mut request, REQUEST_BYTES).is_ok() && is_ours(&request) {
                        let _ = send(&socket, &NO_DESCRIPTOR);
                    }
                }
            });
        }
    }

    fn admit(&mut self, socket: Stream, peer: Option<SocketAddr>) {
        let Some(peer) = peer else { return };
        // This reads only the request, so it gives no session.
        self.advance(Dialer {
            socket,
            peer,
            since: Instant::now(),
            message: Vec::new(),
            cipher: None,
        });
        if self.dialers.iter().filter(|c| c.cipher.is_none()).count() > MOST_STRANGERS {
            self.evict();
        }
    }

    fn evict(&mut self) -> bool {
        let oldest = self.dialers.iter().position(|c| c.cipher.is_none());
        oldest.is_some_and(|index| self.dialers.remove(index).is_some())
    }

    /// Reads at most one message. Keeps a dialer that may still finish.
    fn advance(&mut self, mut dialer: Dialer) -> Option<Session> {
        let bytes = match dialer.cipher {
            None => REQUEST_BYTES,
            Some(_) => CONFIRMATION_BYTES,
        };
        let is_whole = dialer.message.len() >= bytes
            || receive(&dialer.socket, &mut dialer.message, bytes).ok()?;
        if let Some(mut cipher) = dialer.cipher.take_if(|_| is_whole) {
            cipher.decrypt(&dialer.message, &mut []).ok()?;
            return Some(self.psk.session(dialer.socket, dialer.peer, cipher));
        }
        if dialer.cipher.is_none() && !self.is_relayed(&dialer) {
            self.takes_sessions.then_some(())?;
            match &self.sharing {
                Sharing::Dispatches(routes) if is_whole => {
                    let id = dialer.message.strip_prefix(&self.psk.protocol)?;
                    routes.deliver(*id.first_chunk()?, dialer);
                    return None;
                }
                Sharing::Dispatches(_) => {}
                _ => self.answer(&mut dialer)?,
            }
        } else if dialer.message.len() >= REQUEST_BYTES
            && receive(&dialer.socket, &mut dialer.message, RelayRequest::BYTES).ok()?
        {
            self.relayed.as_mut()?.push((dialer.socket, dialer.message));
            return None;
        }
        if dialer.since.elapsed() < LONGEST_HANDSHAKE {
            self.dialers.push_back(dialer);
        }
        None
    }

    /// Whether all that a dialer has sent so far fits a relay request.
    fn is_relayed(&self, dialer: &Dialer) -> bool {
        self.relayed.is_some() && (dialer.message.iter().zip(RELAY_PROTOCOL)).all(|(&a, b)| a == b)
    }

    /// Checks as much of a request as has come, and answers a whole one. `None` drops the dialer.
    fn answer(&mut self, dialer: &mut Dialer) -> Option<()> {
        let request = &dialer.message;
        let differs = |start, id: &[u8]| request.iter().skip(start).zip(id).any(|(a, b)| a != b);
        let is_replayed = self.answered.iter().any(|some| some.contains(request));
        if differs(0, &self.psk.protocol) || is_replayed {
            return None;
        }
        // A dialer that is told why it is refused stops trying.
        if differs(self.psk.protocol.len(), &self.id) {
            let _ = send(&dialer.socket, &WRONG_LISTENER);
            return None;
        }
        if request.len() < REQUEST_BYTES {
            return Some(());
        }
        let Some((cipher, response)) = self.psk.respond(self.id, request).ok()? else {
            let _ = send(&dialer.socket, &WRONG_KEY);
            self.wrong_key = Some((dialer.peer.ip(), self.wrong_key.is_some()));
            return None;
        };
        if self.answered[0].len() == GENERATION {
            self.answered = [HashSet::new(), std::mem::take(&mut self.answered[0])];
        }
        self.answered[0].insert(std::mem::take(&mut dialer.message));
        dialer.cipher = Some(cipher);
        dialer.since = Instant::now();
        send(&dialer.socket, &response).ok()
    }
}

pub(crate) fn new_id(network: &Network) -> Result<ListenerId> {
    // It orders nothing.
    static COUNT: AtomicU32 = AtomicU32::new(0);
    match network.tag {
        Some(tag) => Ok(listener_id(tag, COUNT.fetch_add(1, Relaxed))),
        None => random(),
    }
}

/// Listens on one port, or with zero on any one, of at least one of the addresses.
fn listen(
    network: &Network,
    addresses: &[IpAddr],
    mut port: u16,
) -> io::Result<Vec<(Stream, SocketAddr)>> {
    let mut listening = Vec::new();
    let mut absent = None;
    for (place, &address) in addresses.iter().enumerate() {
        // Two interfaces may have one address.
        if addresses[..place].contains(&address) {
            continue;
        }
        match listen_at(network.scoped(address, port)) {
            Ok((socket, bound)) => {
                port = bound.port();
                listening.push((socket, bound));
            }
            // IPv6 is off, or the address is another host's or not yet ready.
            Err(error) if matches!(error.raw_os_error(), Some(EADDRNOTAVAIL | EAFNOSUPPORT)) => {
                absent = Some(error);
            }
            Err(error) => return Err(error),
        }
    }
    match listening.is_empty() {
        true => Err(absent.unwrap_or(io::ErrorKind::AddrNotAvailable.into())),
        false => Ok(listening),
    }
}

/// Whether nobody listens at an address of this host's. No firewall can falsify the answer. What is
/// left of a listener's connections allows the address to be reused, and so does not count.
pub(crate) fn is_vacant(address: SocketAddr) -> bool {
    let bind = || {
        let socket = open_stream(Domain::for_address(address))?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())
    };
    bind().is_ok()
}

fn has_dialer(socket: &Stream) -> bool {
    let now = Timespec::default();
    poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&now)) != Ok(0)
}

fn listen_at(address: SocketAddr) -> io::Result<(Stream, SocketAddr)> {
    let socket = open_stream(Domain::for_address(address))?;
    socket.set_reuse_address(address.port() != 0)?;
    // Accepted sockets inherit it.
    socket.set_tcp_nodelay(true)?;
    defer_accept(&socket);
    socket.bind(&address.into())?;
    // The kernel cuts the backlog down to the most that it allows.
    socket.listen(i32::MAX)?;
    // For `is_vacant`. Set any sooner, it would let two listeners be given the same free port.
    socket.set_reuse_address(true)?;
    let bound = socket.local_addr()?.as_socket().unwrap_or(address);
    Ok((socket, bound))
}

/// Has the kernel hold a connection back until its first bytes come. A real dialer then arrives
/// with its request, and never counts as a stranger. All works without it, so a refusal is ignored.
fn defer_accept(socket: &Stream) {
    let seconds: libc::c_int = 30;
    let value = (&raw const seconds).cast();
    let length = size_of_val(&seconds) as _;
    let level = libc::IPPROTO_TCP;
    let option = libc::TCP_DEFER_ACCEPT;
    // SAFETY: `value` points to the `int` that the option takes.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, value, length) };
}
