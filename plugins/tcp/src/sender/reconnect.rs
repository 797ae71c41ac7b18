//! The reactor's side of a sender: it replaces sockets, and sends again what they lost or damaged.

use std::time::Duration;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::STATUS_PEER_LOST;
use anyccl_socket::Instant;
use rustix::event::PollFlags;

use super::monitor::SAMPLE_INTERVAL;
use super::{Reason, Sender};
use crate::fault::{Break, Fault};
use crate::socket::Socket;
use crate::wire::{OldSocket, Purpose, Reply};
use anyccl_socket::{Task, Waker};

/// The longest that an attempt may go without being advanced.
const CALL_INTERVAL: Duration = Duration::from_millis(50);
/// However long the patience, a local limit that blocks messages is reported after this long.
const LONGEST_BLOCKED: Duration = Duration::from_secs(20);

impl Task for Sender {
    fn run(&mut self, waker: &Waker, _: bool) -> Option<Instant> {
        if self.failure.is_some() {
            return None;
        }
        let outcome = self.reconnect(waker).and_then(|()| self.watch(waker));
        outcome.map_err(|error| self.fail(error)).ok()?
    }
}

impl Sender {
    /// Drops the data socket, and dials another.
    pub(super) fn handle_break(&mut self, cause: Break) {
        let (reason, text) = match &cause {
            Break::Damaged => (Reason::Damage, "it damaged data".into()),
            Break::Closed => (Reason::Break, "it was closed".into()),
            Break::Broken(error) => (Reason::Break, error.to_string()),
        };
        if reason == Reason::Damage {
            self.dialer.report_damage();
        }
        if !std::mem::replace(&mut self.is_reconnecting, true) {
            let endpoint = &self.dialer.target.destination.endpoint;
            let message = format!("the connection to {endpoint} broke: {text}");
            self.dialer.host.info(message);
        }
        self.reason = reason;
        self.abandon_sockets();
        self.dialer.for_data.start().expects_refusal = matches!(cause, Break::Closed);
    }

    /// Dials another data socket, and keeps this one meanwhile.
    pub(super) fn redial(&mut self, reason: Reason) {
        if self.dialer.for_data.current.is_none() {
            self.reason = reason;
            self.dialer.for_data.start();
        }
    }

    /// The bytes that this end or its kernel has sent again.
    pub(crate) fn resent_bytes(&self) -> u64 {
        self.resent_before + self.data.as_ref().map_or(0, Socket::retransmitted_bytes)
    }

    pub(super) fn take_data_socket(&mut self) -> Option<Socket> {
        self.resent_before = self.resent_bytes();
        self.data.take()
    }

    /// What hit the data socket has probably hit the other one too.
    fn abandon_sockets(&mut self) {
        if let Some(socket) = self.take_data_socket() {
            // An orderly close would say that this end has left.
            socket.reset();
            if self.is_resuming {
                self.dialer
                    .count_failure(Purpose::Data, self.reason.fault());
            }
        }
        (self.acknowledgements, self.sample, self.ask_at) = (None, None, None);
        self.follows_loss = false;
    }

    fn reconnect(&mut self, waker: &Waker) -> Result<()> {
        self.read_data_socket()?;
        self.check_for_stall();
        self.read_idle_acknowledgements(waker)?;
        self.sleep_if_due();
        self.ask_if_due();
        let is_first = !self.dialer.has_reached();
        let mut socket = self.dial_for_data()?;
        if socket.is_none()
            && let Some(session) = self.dial_home()
        {
            self.reason = Reason::Move;
            socket = Some(self.dialer.greet(session, Purpose::Data));
        }
        if let Some(socket) = socket {
            self.abandon_sockets();
            (self.data, self.is_resuming, self.is_watched) = (Some(socket), !is_first, true);
            self.cannot_ask = false;
        }
        if self.wants_acknowledgements {
            self.dialer.for_acknowledgements.start();
        }
        if let Some(socket) = self.dial_for_acknowledgements()? {
            waker.unwatch(&socket);
            self.dialer.blocked_since = None;
            (self.acknowledgements, self.wants_acknowledgements) = (Some(socket), false);
        }
        // Nobody calls `test` for messages that have completed.
        if self.backlog.owes(0) {
            self.write(waker)?;
        }
        Ok(())
    }

    /// With a message posted, the caller may be asleep until these acknowledgements can be read.
    fn read_idle_acknowledgements(&mut self, waker: &Waker) -> Result<()> {
        if !self.is_watched && self.backlog.is_idle() {
            while self.acknowledgements.is_some() && self.read_acknowledgements(waker)? {}
            self.backlog.shrink();
        }
        Ok(())
    }

    fn dial_for_data(&mut self) -> Result<Option<Socket>> {
        let seems_sound =
            self.data.is_some() && !self.sample.is_some_and(|sample| sample.is_unanswered);
        match self.dialer.advance(self.purpose()) {
            // The attempt was only a precaution.
            Err(_) if seems_sound && !self.dialer.has_given_up() => {
                (self.sample, self.cannot_ask) = (None, true);
                self.ask_later();
                Ok(None)
            }
            outcome => outcome,
        }
    }

    /// A lack of descriptors often passes, and messages complete by being copied meanwhile.
    fn dial_for_acknowledgements(&mut self) -> Result<Option<Socket>> {
        let dialer = &mut self.dialer;
        let error = match dialer.advance(Purpose::Acknowledgements) {
            Err(error) if error.status != STATUS_PEER_LOST => error,
            outcome => return outcome,
        };
        let is_blocked = self.backlog.taken().is_some() && !self.backlog.can_copy();
        let since = dialer.blocked_since.unwrap_or_else(Instant::now);
        dialer.blocked_since = is_blocked.then_some(since);
        if is_blocked && since.elapsed() > dialer.patience().min(LONGEST_BLOCKED) {
            return Err(error);
        }
        dialer.for_acknowledgements.start();
        Ok(None)
    }

    fn read_data_socket(&mut self) -> Result<()> {
        match self.data.as_mut().map_or(Ok(None), Socket::receive_reply) {
            Ok(Some(Reply::Gone)) => return Err(self.dialer.gone()),
            Ok(Some(Reply::Resume(offset, old_socket))) if self.is_resuming => {
                self.resume(offset, old_socket)?;
            }
            Ok(Some(Reply::Asleep(offset))) if self.is_resuming => self.fall_asleep(offset)?,
            Ok(Some(Reply::Damaged)) => self.handle_break(Break::Damaged),
            Ok(_) => {}
            Err(cause) => self.handle_break(cause),
        }
        Ok(())
    }

    /// Goes on from where the receiver says, and judges the last socket by that.
    pub(super) fn resume(&mut self, offset: u64, old_socket: OldSocket) -> Result<()> {
        let sent = self.backlog.sent();
        let has_all = self.backlog.rewind(offset)?;
        self.resent_before += sent.saturating_sub(offset);
        self.has_gained = has_all || offset > self.resumed_at;
        self.follows_loss =
            !has_all && old_socket == OldSocket::Empty && self.reason.fault() == Fault::Loss;
        (self.resumed_at, self.is_resuming) = (offset, false);
        let dialer = &mut self.dialer;
        if old_socket == OldSocket::Damage {
            dialer.report_damage();
        }
        match old_socket {
            _ if self.has_gained => dialer.for_data.backoff.clear(),
            OldSocket::Unread => {}
            OldSocket::Empty if self.reason == Reason::Move => {}
            OldSocket::Damage => dialer.count_failure(Purpose::Data, Fault::Damage),
            OldSocket::Empty => dialer.count_failure(Purpose::Data, self.reason.fault()),
        }
        if self.has_gained && std::mem::take(&mut self.is_reconnecting) {
            let message = format!(
                "the connection to {} has resumed",
                dialer.target.destination.endpoint
            );
            dialer.host.info(message);
        }
        Ok(())
    }

    fn watch(&mut self, waker: &Waker) -> Result<Option<Instant>> {
        if let Some(socket) = &self.data {
            let mut events = PollFlags::IN;
            events.set(PollFlags::OUT, !self.is_resuming && self.backlog.owes(0));
            waker.watch(socket, events)?;
        }
        for (socket, events) in self.dialer.dials().flat_map(|dial| dial.sockets()) {
            waker.watch(socket, events)?;
        }
        Ok(if self.dialer.is_dialing() {
            Some(Instant::now() + CALL_INTERVAL)
        } else if self.is_watched {
            Some(self.sample.map_or_else(Instant::now, |sample| sample.at) + SAMPLE_INTERVAL)
        } else {
            self.ask_at.into_iter().chain(self.idleness.sleep_at).min()
        })
    }
}
