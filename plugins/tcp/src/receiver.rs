//! The accepting end. Its caller receives; the reactor only hands it new sockets.

use std::io::{ErrorKind, IoSliceMut};
use std::net::SocketAddr;
use std::time::Duration;

use anyccl_plugin_api::abi::Wakeup;
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::Instant;

use crate::fault::{Break, Fault, Path};
use crate::frame::Checksum;
use crate::inbox::{Inbox, Reach, Stop};
use crate::socket::{Socket, probe_interval, sender_probing};
use crate::wire::{Hello, OldSocket, Purpose, Reply};

/// An orderly close means that the sender has left, unless a proxy has made it of a reset.
const AFTER_CLOSE: Duration = Duration::from_millis(250);
/// What a sender may need to get through, once the path is back and it knows of the break.
const TO_CALL_AGAIN: Duration = Duration::from_secs(3);
/// So many small messages in a row count as a steady exchange.
const DELAY_ACKS_AFTER: u32 = 32;

#[derive(Debug)]
pub(crate) struct Receiver {
    pub(crate) inbox: Inbox,
    /// After a failure no buffer is touched again.
    pub(crate) failure: Option<Error>,
    peer: SocketAddr,
    path: Path,
    patience: Duration,
    data: Option<Socket>,
    /// Whether the last data socket brought damaged bytes. It stays open to show that the sender's
    /// host is still there, however long its process takes to redial.
    is_damaged: bool,
    /// When the last socket broke, how long the next may take, and what to report after that.
    broken: Option<(Instant, Duration, Error)>,
    acknowledgements: Option<Socket>,
    /// The serial numbers of the latest sockets for acknowledgements and for data.
    serials: [Option<u64>; 2],
}

impl Receiver {
    /// `socket` is the first to arrive for the connection, and has yet to be adopted.
    pub(crate) fn new(hello: &Hello, socket: &Socket, patience: Duration) -> Self {
        let mut receiver = Self {
            inbox: Inbox::new(Checksum::new(&hello.id, socket.is_encrypted())),
            failure: None,
            peer: socket.peer,
            path: path_of(socket),
            patience,
            data: None,
            is_damaged: false,
            broken: None,
            acknowledgements: None,
            serials: [None; 2],
        };
        receiver.await_next("its first socket was lost");
        receiver
    }

    /// Takes a new socket of this connection.
    pub(crate) fn adopt(&mut self, hello: &Hello, mut socket: Socket) {
        if self.failure.is_some() {
            return send_gone(socket);
        }
        let latest = &mut self.serials[usize::from(hello.purpose != Purpose::Acknowledgements)];
        if Some(hello.serial) <= *latest {
            return;
        }
        *latest = Some(hello.serial);
        if hello.purpose == Purpose::Acknowledgements {
            self.acknowledgements = Some(socket);
            return self.acknowledge();
        }
        let old_socket = match self.drain_old_socket() {
            Ok(old_socket) => old_socket,
            Err(error) => {
                self.fail(error);
                return send_gone(socket);
            }
        };
        if let Purpose::GiveUp(fault) = hello.purpose {
            return self.fail_after(Duration::ZERO, fault.error(self.path));
        }
        if hello.purpose == Purpose::Sleep && !self.is_damaged && self.inbox.sleep() {
            // A sender that misses this dials again.
            let _ = socket.send_reply(Reply::Asleep(self.inbox.delivered));
            (self.acknowledgements, self.broken) = (None, None);
            return;
        }
        self.inbox.wake();
        let resume = Reply::Resume(self.inbox.rewind(), old_socket);
        if hello.serial > 0 && socket.send_reply(resume).is_err() {
            return self.await_next("it broke again as it resumed");
        }
        // Having just sent data, the kernel would hold its own acknowledgements back for an answer.
        let _ = socket.stream.set_tcp_quickack(true);
        (self.peer, self.path) = (socket.peer, path_of(&socket));
        (self.data, self.is_damaged) = (Some(socket), false);
    }

    pub(crate) fn advance(&mut self) {
        if self.failure.is_some() {
            return;
        }
        let outcome = self
            .read(Reach::OneMessage)
            .and_then(|()| self.check_deadline());
        if self.inbox.ack_counter.take_due() {
            self.acknowledge();
        }
        // The kernel acknowledges each small packet at once on a socket that never answers, and
        // that adds a third to an exchange. It forgets this request whenever the sender pauses.
        if self.inbox.small_in_a_row >= DELAY_ACKS_AFTER {
            self.inbox.small_in_a_row = 0;
            let _ = (self.data.as_ref()).map(|socket| socket.stream.set_tcp_quickack(false));
        }
        if let Err(error) = outcome {
            self.fail(error);
        }
    }

    pub(crate) fn wakeup(&self) -> Wakeup {
        match &self.data {
            _ if !self.inbox.completed.is_empty() => Wakeup::POLLED,
            Some(socket) if self.inbox.is_idle() => socket.wakeup(0),
            Some(socket) if !self.inbox.has_early() => socket.wakeup(libc::POLLIN),
            _ => Wakeup::POLLED,
        }
    }

    fn fail(&mut self, error: Error) {
        let message = format!("cannot receive from {}: {error}", self.peer);
        self.failure
            .get_or_insert(Error::new(error.status, message));
        self.data.take().into_iter().for_each(send_gone);
        self.acknowledgements = None;
    }

    /// The sender makes another socket if this one is dropped.
    fn acknowledge(&mut self) {
        let reply = Reply::Delivered(self.inbox.delivered);
        self.acknowledgements
            .take_if(|socket| socket.send_reply(reply).is_err());
    }

    fn read(&mut self, reach: Reach) -> Result<()> {
        let source = |parts: &mut [IoSliceMut<'_>]| match &mut self.data {
            Some(socket) if self.is_damaged => socket.discard().map(|()| 0),
            Some(socket) => socket.read(parts),
            None => Ok(0),
        };
        match self.inbox.advance(reach, source) {
            Ok(()) => {}
            Err(Stop::Break(cause)) => self.handle_break(cause),
            Err(Stop::Failed(error)) => return Err(error),
        }
        Ok(())
    }

    /// Empties and drops the data socket. Its sender may be redialing to learn that those bytes are
    /// intact, so that it can leave before a buffer is posted for them.
    fn drain_old_socket(&mut self) -> Result<OldSocket> {
        let had_unread = self.data.as_ref().is_some_and(Socket::has_unread);
        self.read(Reach::All)?;
        self.data = None;
        Ok(match had_unread || self.inbox.is_full() {
            _ if self.is_damaged => OldSocket::Damage,
            true => OldSocket::Unread,
            false => OldSocket::Empty,
        })
    }

    fn handle_break(&mut self, cause: Break) {
        use ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        match cause {
            Break::Damaged => {
                self.is_damaged = true;
                self.inbox.rewind();
                // A socket that is broken shows so when it is read.
                let _ = self.data.as_mut().map(|s| s.send_reply(Reply::Damaged));
            }
            Break::Closed => self.lose_socket(AFTER_CLOSE, "it closed the connection"),
            // The kernel's probes have gone unanswered for longer than the patience.
            Break::Broken(error)
                if matches!(
                    error.kind(),
                    TimedOut | HostUnreachable | NetworkUnreachable
                ) =>
            {
                // The sender may be about to dial another address.
                let time = sender_probing(self.patience).0 + TO_CALL_AGAIN;
                let cause = format!("it has been out of reach for over {:?}", self.patience);
                self.lose_socket(time, &cause);
            }
            Break::Broken(error) => self.await_next(&error.to_string()),
        }
    }

    fn await_next(&mut self, cause: &str) {
        let patience = self.patience;
        let time = patience.saturating_add(probe_interval(patience) + TO_CALL_AGAIN);
        let cause = format!(
            "the connection did not resume within {patience:?}: {cause}; check the routes and \
             firewalls of {}",
            self.path
        );
        self.lose_socket(time, &cause);
    }

    fn lose_socket(&mut self, time: Duration, cause: &str) {
        let message = match self.is_damaged {
            true => format!("{cause}; {}", Fault::Damage.error(self.path)),
            false => cause.into(),
        };
        self.fail_after(time, Error::peer_lost(message));
    }

    /// Drops the data socket. Unless another comes in that time, the next message fails.
    fn fail_after(&mut self, time: Duration, error: Error) {
        (self.data, self.broken) = (None, Some((Instant::now(), time, error)));
    }

    fn check_deadline(&self) -> Result<()> {
        let is_waiting = !self.inbox.is_idle() && self.inbox.completed.is_empty();
        match (&self.data, &self.broken) {
            (None, Some((since, time, error))) if is_waiting && since.elapsed() >= *time => {
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.data.take().into_iter().for_each(send_gone);
    }
}

/// Spares the sender from redialing to learn that this end has left.
pub(crate) fn send_gone(mut socket: Socket) {
    let _ = socket.send_reply(Reply::Gone);
}

fn path_of(socket: &Socket) -> Path {
    Path {
        from: socket.peer.ip(),
        to: socket.own_address(),
    }
}
