//! Makes a sender's sockets, and keeps count of how they have fared.

use std::net::IpAddr;
use std::time::Duration;

use anyccl_plugin_api::abi::Greeting;
use anyccl_plugin_api::{Error, Host, Result};
use anyccl_socket::{Dial, Instant, Session, random};

use super::attempt::{Attempt, Target};
use super::backoff::{Backoff, Decision};
use super::homing::Homing;
use crate::fault::{Fault, Path};
use crate::frame::Checksum;
use crate::socket::{Socket, sender_probing};
use crate::wire::{Hello, Purpose};

/// On one host a round trip is far shorter than a copy, and the copy would take the processor that
/// the receiver needs. So a large message is copied only if its receiver is this late.
const LOCAL_WAIT: Duration = Duration::from_millis(2);
/// On a long path the caller's few buffers cannot fill a round trip, so copies have to.
const LONGEST_REMOTE_WAIT: Duration = Duration::from_micros(200);

/// How long a sender with nothing else to do waits for an acknowledgement before it copies.
pub(super) fn copy_after(is_local: bool, round_trip: Duration) -> Duration {
    match is_local {
        true => LOCAL_WAIT,
        false => LONGEST_REMOTE_WAIT.min(2 * round_trip),
    }
}

#[derive(Debug)]
pub(crate) struct Dialer {
    pub(super) host: Host,
    pub(super) target: Target,
    /// The hello for the next socket.
    hello: Hello,
    /// The path that the last data socket took.
    path: Option<Path>,
    is_relayed: bool,
    pub(super) homing: Homing,
    pub(super) is_local: bool,
    /// How long a large message waits for its acknowledgement before it is copied.
    pub(super) copy_after: Duration,
    pub(super) for_data: Attempts,
    pub(super) for_acknowledgements: Attempts,
    /// When messages began to wait for a socket that this host cannot open.
    pub(super) blocked_since: Option<Instant>,
    /// Why the path is given up. One last socket tells the receiver, whose rank may be the only one
    /// that waits for the data.
    final_fault: Option<Fault>,
}

/// The attempts to open one kind of socket.
#[derive(Debug, Default)]
pub(super) struct Attempts {
    pub(super) current: Option<Attempt>,
    pub(super) backoff: Backoff,
}

impl Attempts {
    /// Starts an attempt, unless one is under way.
    pub(super) fn start(&mut self) -> &mut Attempt {
        let pause = self.backoff.pause();
        self.current.get_or_insert_with(|| Attempt::after(pause))
    }
}

impl Dialer {
    pub(crate) fn new(host: Host, target: Target, greeting: Greeting) -> Result<Self> {
        let mut for_data = Attempts::default();
        for_data.start();
        Ok(Self {
            hello: Hello {
                id: random()?,
                serial: 0,
                purpose: Purpose::Data,
                greeting: bytemuck::cast(greeting.bytes),
            },
            homing: Homing::new(target.destination.wanted()),
            host,
            target,
            path: None,
            is_relayed: false,
            is_local: false,
            copy_after: Duration::ZERO,
            for_data,
            for_acknowledgements: Attempts::default(),
            blocked_since: None,
            final_fault: None,
        })
    }

    pub(super) fn checksum(&self) -> Checksum {
        Checksum::new(&self.hello.id, self.target.psk.encrypts())
    }

    pub(super) fn patience(&self) -> Duration {
        self.target.network.patience
    }

    pub(super) fn has_reached(&self) -> bool {
        self.path.is_some()
    }

    /// Where the last data socket arrived, unless it was relayed.
    pub(super) fn address(&self) -> Option<IpAddr> {
        self.path.filter(|_| !self.is_relayed).map(|path| path.to)
    }

    /// Where it left from, unless it was relayed.
    pub(super) fn source(&self) -> Option<IpAddr> {
        self.path.filter(|_| !self.is_relayed).map(|path| path.from)
    }

    pub(super) fn has_given_up(&self) -> bool {
        self.final_fault.is_some()
    }

    pub(super) fn is_dialing(&self) -> bool {
        self.for_data.current.is_some()
            || self.for_acknowledgements.current.is_some()
            || self.homing.dial.is_some()
    }

    pub(super) fn dials(&self) -> impl Iterator<Item = &Dial> {
        let attempts = [&self.for_data, &self.for_acknowledgements];
        (attempts.into_iter())
            .filter_map(|attempts| attempts.current.as_ref()?.dial.as_ref())
            .chain(self.homing.dial.iter().map(|(dial, _)| dial))
    }

    pub(super) fn cancel(&mut self) {
        (self.for_data.current, self.for_acknowledgements.current) = (None, None);
        self.homing.dial = None;
    }

    pub(super) fn gone(&self) -> Error {
        Error::peer_lost(format!(
            "{} closed the connection",
            self.target.destination.endpoint
        ))
    }

    pub(super) fn report_damage(&self) {
        if let Some(path) = self.path {
            self.target.paths.report_damage(&self.host, path);
        }
    }

    /// Counts a socket that carried nothing.
    pub(super) fn count_failure(&mut self, purpose: Purpose, fault: Fault) {
        let patience = self.patience();
        let decision = self.attempts(purpose).backoff.count(fault, patience);
        match (decision, self.path) {
            (Decision::WarnAndTryAgain(fault), Some(path)) => self.host.warn(fault.error(path)),
            (Decision::GiveUp(fault), _) => {
                self.final_fault = Some(fault);
                self.for_data.start();
            }
            _ => {}
        }
    }

    /// Advances one of the attempts, and sends the hello on the socket that it gives.
    pub(super) fn advance(&mut self, purpose: Purpose) -> Result<Option<Socket>> {
        let Some(mut attempt) = self.attempts(purpose).current.take() else {
            return Ok(None);
        };
        let final_error = self.final_fault.zip(self.path);
        let final_error = final_error.map(|(fault, path)| fault.error(path));
        let session = match attempt.advance(&self.target, self.path, self.address()) {
            Ok(Some(session)) => session,
            Ok(None) if attempt.is_overdue(&self.target) => {
                self.final_fault = Some(Fault::Loss);
                return Err(final_error.unwrap_or_else(|| self.unanswered()));
            }
            Ok(None) => {
                self.attempts(purpose).current = Some(attempt);
                return Ok(None);
            }
            Err(error) => return Err(final_error.unwrap_or(error)),
        };
        let socket = self.greet(session, purpose);
        final_error.map_or(Ok(Some(socket)), Err)
    }

    /// Sends the hello on a new socket.
    pub(super) fn greet(&mut self, session: Session, purpose: Purpose) -> Socket {
        let is_relayed = session.is_relayed;
        let mut socket = Socket::new(session, sender_probing(self.patience()));
        if purpose != Purpose::Acknowledgements {
            let from = socket.own_address();
            let to = socket.peer.ip();
            let last = self.path.map(|path| (path.to, self.is_relayed));
            if last.map_or(is_relayed, |last| last != (to, is_relayed)) {
                let way = if is_relayed {
                    "through a relay".into()
                } else {
                    format!("at {to}")
                };
                let endpoint = &self.target.destination.endpoint;
                self.host
                    .info(format_args!("tcp now reaches {endpoint} {way}"));
            }
            if self.homing.home.is_empty() && !is_relayed {
                self.homing.home.push(to);
            }
            (self.path, self.is_relayed) = (Some(Path { from, to }), is_relayed);
            self.is_local = !is_relayed && (to.is_loopback() || from == to);
            self.copy_after = copy_after(self.is_local, socket.round_trip());
        }
        self.hello.purpose = self.final_fault.map_or(purpose, Purpose::GiveUp);
        // A socket that is broken already shows so when it is read.
        let _ = socket.send_hello(self.hello);
        self.hello.serial += 1;
        socket
    }

    fn unanswered(&self) -> Error {
        Error::peer_lost(format!(
            "{} has taken a connection and not answered it within {:?}; its process is stopped or \
             out of descriptors, or a proxy or firewall on the path there drops what is sent",
            self.target.destination.endpoint, self.target.stop_patience
        ))
    }

    fn attempts(&mut self, purpose: Purpose) -> &mut Attempts {
        match purpose {
            Purpose::Acknowledgements => &mut self.for_acknowledgements,
            _ => &mut self.for_data,
        }
    }
}
