//! The connecting end. Its caller sends; the reactor opens and replaces its sockets, in
//! [`reconnect`].

mod attempt;
mod backoff;
mod dialer;
mod homing;
mod monitor;
mod paths;
mod reconnect;
mod sleep;

use anyccl_plugin_api::abi::Wakeup;
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::Instant;

use crate::backlog::{Backlog, OFFER_BYTES};
use crate::fault::{Break, Fault};
use crate::socket::Socket;
use crate::wire::{Purpose, Reply};
use anyccl_socket::Waker;
pub(crate) use attempt::Target;
pub(crate) use dialer::Dialer;
pub(crate) use paths::Paths;
use sleep::Idleness;

/// One turn makes no more writes, so that the caller's other connections get theirs.
const WRITES_PER_TURN: usize = 8;

#[derive(Debug)]
pub(crate) struct Sender {
    pub(crate) backlog: Backlog,
    /// After a failure no buffer is touched again.
    pub(crate) failure: Option<Error>,
    /// Whether the failure left data unconfirmed, with a receiver that has not said that it left.
    has_lost_data: bool,
    dialer: Dialer,
    data: Option<Socket>,
    /// Whether `data` has yet to say where the stream goes on.
    is_resuming: bool,
    /// Made once it is needed, which for many connections is never.
    acknowledgements: Option<Socket>,
    wants_acknowledgements: bool,
    /// Whether the reactor is checking whether the data moves.
    is_watched: bool,
    sample: Option<Sample>,
    /// When to ask the receiver about data that it has not acknowledged, if the socket stays quiet.
    ask_at: Option<Instant>,
    /// Whether the last attempt to ask has failed, so that only the kernel's acknowledgements are
    /// known.
    cannot_ask: bool,
    reason: Reason,
    /// Whether `data` replaced a socket whose data vanished, and has yet to carry much itself.
    follows_loss: bool,
    /// Where the stream last resumed, and whether the socket before had got it any further.
    resumed_at: u64,
    has_gained: bool,
    /// Whether a break has been logged, and its end has not.
    is_reconnecting: bool,
    /// Since when there has been nothing to do but wait for an acknowledgement.
    idle_since: Option<Instant>,
    /// Whether such a wait has run out since the last acknowledgement, so that another is no use.
    is_receiver_late: bool,
    /// What earlier sockets lost or damaged, and what the kernel sent again on them.
    resent_before: u64,
    idleness: Idleness,
}

/// What the reactor last saw of the data socket.
#[derive(Clone, Copy, Debug)]
struct Sample {
    at: Instant,
    /// The offset sent, and the bytes that the kernel still had.
    state: (u64, u64),
    is_unanswered: bool,
    /// When it was last seen to be moving or empty.
    moved_at: Instant,
}

/// Why the data socket is replaced, or last was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reason {
    Break,
    Damage,
    /// Its data does not move. The socket is kept if that changes first.
    Stall,
    /// Only the receiver can say whether its data has arrived intact.
    Doubt,
    /// It works, but is on the wrong path.
    Move,
    /// It has long been idle.
    Sleep,
}

impl Reason {
    /// The fault to blame on the path if the socket turns out to have carried nothing.
    fn fault(self) -> Fault {
        match self {
            Self::Break | Self::Move => Fault::Breaks,
            Self::Damage => Fault::Damage,
            Self::Stall | Self::Doubt | Self::Sleep => Fault::Loss,
        }
    }
}

impl Sender {
    pub(crate) fn new(dialer: Dialer) -> Self {
        Self {
            backlog: Backlog::new(dialer.checksum()),
            failure: None,
            has_lost_data: false,
            dialer,
            data: None,
            is_resuming: false,
            acknowledgements: None,
            wants_acknowledgements: false,
            is_watched: false,
            resent_before: 0,
            sample: None,
            ask_at: None,
            cannot_ask: false,
            reason: Reason::Doubt,
            follows_loss: false,
            resumed_at: 0,
            has_gained: true,
            is_reconnecting: false,
            idle_since: None,
            is_receiver_late: false,
            idleness: Idleness::default(),
        }
    }

    pub(crate) fn is_established(&self) -> bool {
        self.dialer.has_reached()
    }

    /// Offers what is posted to the kernel, and completes what it can.
    pub(crate) fn advance(&mut self, waker: &Waker) {
        if self.failure.is_none()
            && let Err(error) = self.try_advance(waker)
        {
            self.fail(error);
        }
    }

    /// Whether the receiver has confirmed every completed message. An error means that one was
    /// lost, and that the receiver may be waiting for it.
    pub(crate) fn is_drained(&mut self, waker: &Waker) -> Result<bool> {
        if let Some(error) = self.failure.as_ref().filter(|_| self.has_lost_data) {
            return Err(error.clone());
        }
        let was_dialing = self.dialer.for_data.current.is_some();
        let is_drained = self.confirm_completed();
        if !was_dialing && self.dialer.for_data.current.is_some() {
            waker.wake();
        }
        Ok(is_drained)
    }

    pub(crate) fn wakeup(&self) -> Wakeup {
        match (&self.data, &self.acknowledgements) {
            (Some(socket), _) if self.backlog.is_idle() => socket.wakeup(0),
            _ if self.is_resuming => Wakeup::POLLED,
            (_, None) if self.backlog.taken().is_some() => Wakeup::POLLED,
            // The oldest message may complete while the socket stays full.
            (Some(socket), _) if self.backlog.taken().is_none() => socket.wakeup(libc::POLLOUT),
            (_, Some(socket)) if !self.backlog.has_unsent() && !self.backlog.can_copy() => {
                socket.wakeup(libc::POLLIN)
            }
            _ => Wakeup::POLLED,
        }
    }

    fn try_advance(&mut self, waker: &Waker) -> Result<()> {
        let owed = self.backlog.owes(0);
        let written = self.write(waker)?;
        self.backlog.copy_small();
        if self.backlog.ack_counter.take_due() || self.backlog.taken().is_some() {
            self.read_acknowledgements(waker)?;
            self.backlog.copy_small();
        }
        // A large message is copied only when the caller would otherwise have nothing to send.
        let is_busy = written > 0 || !self.backlog.completed.is_empty();
        if is_busy || self.backlog.has_unsent() || !self.backlog.can_copy() {
            self.idle_since = None;
        } else if self.is_receiver_late
            || self.idle_since.get_or_insert_with(Instant::now).elapsed() > self.dialer.copy_after
        {
            self.is_receiver_late = true;
            self.backlog.copy();
            self.backlog.copy_small();
        }
        // After a resumption a message can complete before it is sent again, which the reactor
        // does.
        if !owed && self.backlog.owes(0) {
            waker.wake();
        }
        Ok(())
    }

    /// Writes until the socket is full, since the caller may then sleep, and returns how much.
    fn write(&mut self, waker: &Waker) -> Result<usize> {
        let mut written = 0;
        for _ in 0..WRITES_PER_TURN {
            let bytes = self.write_once(waker)?;
            written += bytes;
            if (bytes as u64) < OFFER_BYTES {
                break;
            }
        }
        Ok(written)
    }

    fn write_once(&mut self, waker: &Waker) -> Result<usize> {
        let is_ready = !self.is_resuming && self.backlog.has_unsent();
        let Some(socket) = self.data.as_mut().filter(|_| is_ready) else {
            if is_ready {
                self.wake(waker);
            }
            return Ok(0);
        };
        match self.backlog.send(|parts| socket.write(parts)) {
            Ok(bytes) => {
                if !std::mem::replace(&mut self.is_watched, true) {
                    waker.wake();
                }
                Ok(bytes)
            }
            Err(_) if matches!(socket.receive_reply(), Ok(Some(Reply::Gone))) => {
                Err(self.dialer.gone())
            }
            Err(cause) => {
                waker.wake();
                self.handle_break(cause);
                Ok(0)
            }
        }
    }

    /// Returns whether any had come.
    fn read_acknowledgements(&mut self, waker: &Waker) -> Result<bool> {
        match self.acknowledgements.as_mut().map(Socket::receive_reply) {
            Some(Ok(Some(Reply::Gone))) => return Err(self.dialer.gone()),
            Some(Ok(Some(Reply::Delivered(offset)))) => {
                self.is_receiver_late = false;
                self.dialer.for_acknowledgements.backoff.clear();
                return self.backlog.acknowledge(offset).map(|()| true);
            }
            Some(Ok(_)) => return Ok(false),
            Some(Err(Break::Damaged)) => {
                self.dialer.report_damage();
                self.dialer
                    .count_failure(Purpose::Acknowledgements, Fault::Damage);
            }
            Some(Err(_)) | None => {}
        }
        self.acknowledgements = None;
        if !std::mem::replace(&mut self.wants_acknowledgements, true) {
            waker.wake();
        }
        Ok(false)
    }

    fn fail(&mut self, error: Error) {
        self.has_lost_data = self.backlog.is_in_doubt() && error != self.dialer.gone();
        self.failure = Some(error);
        self.backlog.give_up();
        let is_stalled = self.sample.is_some_and(|sample| sample.is_unanswered);
        // An orderly close would wait behind the data, or come ahead of the reason for giving up.
        let must_reset = is_stalled || self.dialer.has_given_up();
        if let Some(socket) = self.take_data_socket().filter(|_| must_reset) {
            socket.reset();
        }
        self.acknowledgements = None;
        self.dialer.cancel();
        self.idleness.end();
    }
}
