use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyccl_plugin_api::abi::STATUS_PEER_LOST;
use anyccl_plugin_api::{Error, Result};
use rustix::event::PollFlags;
use socket2::{Domain, TcpKeepalive};

use crate::handshake::{Initiator, ListenerId, NO_DESCRIPTOR, Response, WRONG_KEY, receive, send};
use crate::listener::is_vacant;
use crate::stream::unacknowledged_bytes;
use crate::{
    Endpoint, Instant, Key, Network, PreSharedKey, RelayRequest, Session, Stream, connect_stream,
    explain, open_stream,
};

/// The head start that each address has on the next.
const STAGGER: Duration = Duration::from_millis(100);
/// The pause before an address that was out of reach is tried again.
const RETRY_AFTER: Duration = Duration::from_millis(50);
/// The kernel would double its pauses, and so notice late that a cut has healed.
const RESTART_AFTER: Duration = Duration::from_secs(2);
/// The head start that the last address has on the relay.
const BEFORE_RELAY: Duration = Duration::from_millis(400);
/// The pause before the relay is asked again, since it then dials many addresses.
const RETRY_RELAY_AFTER: Duration = Duration::from_millis(500);
/// A damaged byte makes the right listener look like a stranger's, but not this often in a row.
const STRANGE_ANSWERS: u32 = 3;

/// An attempt to connect to a [`Listener`](crate::Listener). It tries the endpoint's addresses,
/// best first and side by side, and takes the first at which that very listener answers.
/// While none of them takes a connection, it also tries the network's relay.
///
/// It fails at once if the listener is surely gone, and after the network's patience if no address
/// can be reached. For a listener that is reached, but whose owner has yet to accept, it waits
/// without limit. A lack of descriptors at either end is an error too, but not a lost peer.
///
/// A firewall's refusal looks like that of a closed port. So a refusal is tried again, unless the
/// port is this host's and nobody listens there, or the dialer has
/// [evidence](Self::believe_refusals).
#[derive(Debug)]
pub struct Dial {
    psk: PreSharedKey,
    id: ListenerId,
    attempts: Vec<Attempt>,
    relay: Option<Attempt>,
    /// Whether the first address is known to lead to the listener's host.
    first_is_proved: bool,
    believes_refusals: bool,
    patience: Duration,
    /// When the listener's host was last known to be in reach, or else when dialing began.
    reached: Instant,
}

#[derive(Debug)]
struct Attempt {
    address: SocketAddr,
    stage: Stage,
    /// Why it last failed.
    problem: Option<String>,
    /// Whether this host has the address too, as every host has a container bridge's.
    is_own: bool,
    /// How often it has failed in a row without connecting.
    misses: u32,
    /// Whether its last try was refused, by the host or by a firewall.
    was_refused: bool,
    /// How often in a row a listener has answered that does not have the key.
    strange_answers: u32,
    /// The MTU to keep to, if it is not the route's.
    mtu: Option<u32>,
    /// Whether the last answer came from the right listener, which has another key.
    has_wrong_key: bool,
    /// If the address is a relay's entrance: its key, and the listener to ask for.
    beyond: Option<(Key, Endpoint)>,
    /// Whether that entrance has answered [`RelayRequest::LATER`].
    is_behind_nat: bool,
}

#[derive(Debug)]
enum Stage {
    Due(Instant),
    Connecting(Stream, Instant),
    Requested(Stream, Initiator, Vec<u8>, Instant),
    /// There is surely no listener there, or another one.
    Refused,
}

impl Dial {
    /// Nothing is sent until the first [`advance`](Self::advance).
    pub fn new(network: &Network, psk: &PreSharedKey, endpoint: &Endpoint) -> Self {
        let now = Instant::now();
        let attempt = |address, delay| Attempt {
            address,
            stage: Stage::Due(now + delay),
            problem: None,
            is_own: false,
            misses: 0,
            was_refused: false,
            strange_answers: 0,
            mtu: None,
            has_wrong_key: false,
            beyond: None,
            is_behind_nat: false,
        };
        let attempts = (0..)
            .zip(&endpoint.addresses)
            .map(|(place, &address)| Attempt {
                is_own: network.interfaces.iter().any(|own| own.address == address),
                ..attempt(network.scoped(address, endpoint.port), place * STAGGER)
            });
        let is_far = !endpoint.addresses.iter().all(IpAddr::is_loopback);
        let last = (endpoint.addresses.len() as u32).saturating_sub(1) * STAGGER;
        let relay = network.entrance.as_ref().filter(|_| is_far);
        Self {
            psk: psk.clone(),
            id: endpoint.id,
            attempts: attempts.collect(),
            relay: relay.map(|entrance| Attempt {
                beyond: Some((entrance.key.clone(), endpoint.clone())),
                ..attempt(entrance.address, last + BEFORE_RELAY)
            }),
            first_is_proved: false,
            believes_refusals: false,
            patience: network.patience,
            reached: now,
        }
    }

    /// Dials a listener that has answered at `proved` before. That address goes first, and only its
    /// refusal shows that the listener is gone.
    pub fn redial(
        network: &Network,
        psk: &PreSharedKey,
        endpoint: &Endpoint,
        proved: IpAddr,
    ) -> Self {
        let mut endpoint = endpoint.clone();
        endpoint.addresses.retain(|&address| address != proved);
        endpoint.addresses.insert(0, proved);
        Self {
            first_is_proved: true,
            ..Self::new(network, psk, &endpoint)
        }
    }

    /// Keeps the session's packets, in both directions, to `mtu` bytes. They then pass a switch
    /// that silently drops larger ones.
    #[must_use]
    pub fn with_mtu(mut self, mtu: u32) -> Self {
        for attempt in &mut self.attempts {
            attempt.mtu = Some(mtu);
        }
        self
    }

    /// Keeps to the endpoint's own addresses.
    #[must_use]
    pub fn without_relay(self) -> Self {
        Self {
            relay: None,
            ..self
        }
    }

    /// Takes a refusal to mean that the listener is gone. This is for a dialer that has seen the
    /// other end close a connection in order, which a firewall does not do.
    pub fn believe_refusals(&mut self) {
        self.believes_refusals = true;
    }

    /// Dials again, because the session that it gave was reset with this `error` before it was of
    /// any use. Fails once the patience is over.
    pub fn retry(&mut self, error: Error) -> Result<()> {
        let now = Instant::now();
        if now - self.reached > self.patience {
            return Err(error);
        }
        for attempt in &mut self.attempts {
            (attempt.stage, attempt.problem) =
                (Stage::Due(now + RETRY_AFTER), Some(error.to_string()));
        }
        Ok(())
    }

    /// Goes as far as it can without blocking. It must not be called after a session or the
    /// loss of the peer.
    pub fn advance(&mut self) -> Result<Option<Session>> {
        let now = Instant::now();
        let mut is_busy = false;
        let mut is_connected = false;
        for attempt in &mut self.attempts {
            // A head start is only for an address that may still work.
            if let Stage::Due(due) = &mut attempt.stage
                && !is_busy
                && attempt.problem.is_none()
            {
                *due = now;
            }
            if let Some(session) = attempt.advance(&self.psk, self.id, now)? {
                return Ok(Some(session));
            }
            is_busy |= matches!(attempt.stage, Stage::Connecting(..) | Stage::Requested(..));
            if let Stage::Requested(.., since) = attempt.stage {
                is_connected = true;
                // A proxy that takes each connection and then drops it must not renew the patience.
                if now - since > RESTART_AFTER && attempt.is_taken() {
                    self.reached = now;
                }
            }
        }
        if let Some(session) = self.advance_relay(is_busy, is_connected, now)? {
            return Ok(Some(session));
        }
        if self.is_refused() {
            return Err(self.failure("cannot connect"));
        }
        if !is_connected && now - self.reached > self.patience {
            return Err(self.failure(&format!("cannot connect within {:?}", self.patience)));
        }
        Ok(None)
    }

    /// Whether the listener's host has taken the connection and still answers, so that only its
    /// owner is late.
    pub fn host_answers(&self) -> bool {
        match self.first_is_proved {
            true => self.attempts[0].is_taken(),
            false => self.attempts.iter().any(Attempt::is_taken),
        }
    }

    /// Whether the host was reached, and the listener is not there. Its process has closed it or
    /// died.
    pub fn is_refused(&self) -> bool {
        let refused = |attempt: &Attempt| {
            matches!(attempt.stage, Stage::Refused) || self.believes_refusals && attempt.was_refused
        };
        let failed = |attempt: &Attempt| match attempt.stage {
            Stage::Connecting(_, since) if since.elapsed() > 5 * STAGGER => true,
            _ => refused(attempt) || attempt.misses > 0,
        };
        // This host's own refusal says nothing about another that is out of reach for a while.
        let by_peer = |attempt: &Attempt| refused(attempt) && !attempt.is_own;
        let attempts = || self.attempts.iter();
        match &self.relay {
            Some(relay) if self.believes_refusals && relay.was_refused => true,
            _ if self.first_is_proved => refused(&self.attempts[0]),
            // Two hosts behind NAT often have the same address, so the refusal may be another's.
            Some(relay) if relay.problem.is_none() => false,
            Some(relay)
                if relay.is_behind_nat && !relay.was_refused && !attempts().any(by_peer) =>
            {
                false
            }
            _ => attempts().all(refused) || attempts().any(by_peer) && attempts().all(failed),
        }
    }

    /// Whether a listener answered that does not have this key.
    pub fn met_stranger(&self) -> bool {
        self.attempts.iter().any(|each| each.strange_answers > 0)
    }

    /// Why each address has failed so far, as `to ADDRESS: PROBLEM; or to ...`.
    pub fn problems(&self) -> String {
        let each = self.attempts.iter().map(|attempt| {
            let problem = attempt.problem.as_deref().unwrap_or("no answer");
            format!("to {}: {problem}", attempt.address)
        });
        each.collect::<Vec<_>>().join("; or ")
    }

    /// Whether the very listener that is wanted answered, and has another key.
    pub fn has_wrong_key(&self) -> bool {
        self.attempts.iter().any(|attempt| attempt.has_wrong_key)
    }

    /// What to sleep on. Other addresses come due meanwhile, so sleep for 50 ms at most.
    pub fn sockets(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        (self.attempts.iter().chain(&self.relay)).filter_map(|attempt| match &attempt.stage {
            Stage::Connecting(socket, _) => Some((socket.as_fd(), PollFlags::OUT)),
            Stage::Requested(socket, ..) => Some((socket.as_fd(), PollFlags::IN)),
            Stage::Due(_) | Stage::Refused => None,
        })
    }

    /// A relay's kernel answers for any host, so it says nothing of whether the host is in reach.
    fn advance_relay(
        &mut self,
        is_busy: bool,
        is_connected: bool,
        now: Instant,
    ) -> Result<Option<Session>> {
        let Some(relay) = &mut self.relay else {
            return Ok(None);
        };
        let was_due = matches!(relay.stage, Stage::Due(due) if due > now);
        match &mut relay.stage {
            Stage::Due(_) if is_connected => return Ok(None),
            Stage::Due(due) if !is_busy && relay.problem.is_none() => *due = now,
            _ => {}
        }
        let session = relay.advance(&self.psk, self.id, now)?;
        if !was_due && let Stage::Due(due) = &mut relay.stage {
            *due = now + RETRY_RELAY_AFTER;
        }
        Ok(session.map(|session| Session {
            peer: self.attempts[0].address,
            is_relayed: true,
            ..session
        }))
    }

    fn failure(&self, what: &str) -> Error {
        Error::peer_lost(format!("{what} {}", self.problems()))
    }
}

impl Attempt {
    /// An error is a limit of one of the two processes, and would hit every address.
    fn advance(
        &mut self,
        psk: &PreSharedKey,
        id: ListenerId,
        now: Instant,
    ) -> Result<Option<Session>> {
        let error = match self.step(psk, id, now) {
            Ok(session) => return Ok(session),
            Err(error) => error,
        };
        self.stage = Stage::Due(now + RETRY_AFTER);
        if error.kind() == io::ErrorKind::ConnectionRefused {
            self.note_refusal(&error);
            return Ok(None);
        }
        (self.problem, self.was_refused) = (Some(error.to_string()), false);
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset};
        let was_reset = [BrokenPipe, ConnectionAborted, ConnectionReset].contains(&error.kind());
        let is_turned_away = error.kind() == io::ErrorKind::ResourceBusy;
        self.misses += u32::from(!was_reset && !is_turned_away);
        // Besides the network's own errors: a firewall's, and those of a family that is off here.
        let is_the_path = !is_turned_away
            && error.raw_os_error().is_none_or(|code| {
                use libc::*;
                [EPERM, EACCES, EAFNOSUPPORT, EADDRNOTAVAIL, ENETDOWN, EINVAL].contains(&code)
            });
        let error = explain(format_args!("cannot connect to {}", self.address), error);
        match is_the_path || error.status == STATUS_PEER_LOST {
            true => Ok(None),
            false => Err(error),
        }
    }

    fn note_refusal(&mut self, error: &io::Error) {
        // Only the error of `stranger` has a text of its own.
        let is_strange = error.get_ref().is_some();
        let is_sure = if is_strange {
            self.strange_answers += 1;
            self.strange_answers >= STRANGE_ANSWERS
        } else {
            (self.was_refused, self.misses) = (true, self.misses + 1);
            let is_local = self.is_own || self.address.ip().is_loopback() && self.beyond.is_none();
            is_local && is_vacant(self.address)
        };
        // A stranger's listener that has closed since is still the better explanation.
        if is_strange || self.strange_answers == 0 {
            self.problem = Some(error.to_string());
        }
        if is_sure {
            self.stage = Stage::Refused;
        }
    }

    /// Whether the other host has acknowledged the request. Probes end this stage if it goes
    /// silent.
    fn is_taken(&self) -> bool {
        matches!(&self.stage, Stage::Requested(socket, ..) if unacknowledged_bytes(socket) == 0)
    }

    fn step(
        &mut self,
        psk: &PreSharedKey,
        id: ListenerId,
        now: Instant,
    ) -> io::Result<Option<Session>> {
        loop {
            self.stage = match std::mem::replace(&mut self.stage, Stage::Refused) {
                Stage::Due(due) if due <= now => {
                    let socket = open_stream(Domain::for_address(self.address))?;
                    socket.set_tcp_nodelay(true)?;
                    if let Some(mtu) = self.mtu {
                        let headers = if self.address.is_ipv4() { 40 } else { 60 };
                        // Without it, only a path that drops large packets fails.
                        let _ = socket.set_tcp_mss(mtu.saturating_sub(headers));
                    }
                    // Notices a host that goes silent, or a listener that went away during a cut.
                    let probes = TcpKeepalive::new().with_time(RESTART_AFTER);
                    socket.set_tcp_keepalive(&probes.with_interval(RESTART_AFTER / 2))?;
                    // Probes do not cover a request that the cut itself swallows.
                    let _ = socket.set_tcp_user_timeout(Some(2 * RESTART_AFTER));
                    Stage::Connecting(socket, now)
                }
                Stage::Connecting(socket, _) if connect_stream(&socket, self.address)? => {
                    let (initiator, mut request) = psk.initiate(id).map_err(io::Error::other)?;
                    if let Some((key, endpoint)) = &self.beyond {
                        request = RelayRequest::Forward(endpoint.clone(), request).sign(key);
                    }
                    send(&socket, &request)?;
                    (self.misses, self.was_refused) = (0, false);
                    Stage::Requested(socket, initiator, Vec::new(), now)
                }
                Stage::Connecting(_, since) if now - since > RESTART_AFTER => {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                Stage::Requested(socket, initiator, mut answer, since) => {
                    if receive(&socket, &mut answer, size_of::<Response>())? {
                        if self.beyond.is_some() && answer == RelayRequest::GONE {
                            return Err(io::ErrorKind::ConnectionRefused.into());
                        }
                        // No firewall gives this answer, but only a port that the listener shared.
                        if answer == RelayRequest::GONE {
                            self.problem = Some("the listener has closed".into());
                            (self.was_refused, self.misses) = (true, 1);
                            return Ok(None);
                        }
                        if self.beyond.is_some() && answer == RelayRequest::LATER {
                            self.is_behind_nat = true;
                            return Err(io::ErrorKind::HostUnreachable.into());
                        }
                        if answer == NO_DESCRIPTOR {
                            return Err(turned_away());
                        }
                        self.has_wrong_key = answer == WRONG_KEY;
                        let mut cipher = initiator.finish(&answer).ok_or_else(stranger)?;
                        send(&socket, &cipher.encrypt_to_vec(&[]))?;
                        self.strange_answers = 0;
                        socket.set_keepalive(false)?;
                        let _ = socket.set_tcp_user_timeout(None);
                        return Ok(Some(psk.session(socket, self.address, cipher)));
                    }
                    self.stage = Stage::Requested(socket, initiator, answer, since);
                    return Ok(None);
                }
                stage => {
                    self.stage = stage;
                    return Ok(None);
                }
            };
        }
    }
}

fn turned_away() -> io::Error {
    io::Error::new(
        io::ErrorKind::ResourceBusy,
        "its process has reached its limit of open descriptors; raise it with `ulimit -n`",
    )
}

fn stranger() -> io::Error {
    io::Error::new(
        io::ErrorKind::ConnectionRefused,
        "the other end belongs to another job, differs in ANYCCL_SECRET or ANYCCL_ENCRYPT, or runs \
         another release of anyccl",
    )
}
