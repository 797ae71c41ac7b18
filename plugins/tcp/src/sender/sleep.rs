//! Closes the sockets of an idle connection, if the process has many such.
//!
//! The sender dials a last socket, on which the receiver confirms that it has delivered everything.
//! Both ends then *sleep*: they have no socket and no buffer. The next message resumes the stream,
//! just as after a break.

use std::time::Duration;

use anyccl_plugin_api::Result;
use anyccl_socket::{Instant, Waker};

use super::monitor::ASK_AGAIN_AFTER;
use super::paths::Permit;
use super::{Reason, Sender};
use crate::wire::{OldSocket, Purpose};

/// The wait doubles each time, so that a connection in regular use soon stops paying to resume.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(64);

#[derive(Debug)]
pub(super) struct Idleness {
    /// When to fall asleep.
    pub(super) sleep_at: Option<Instant>,
    wait: Duration,
    /// Lets it keep its sockets for as long as it is idle.
    permit: Option<Permit>,
    is_asleep: bool,
}

impl Default for Idleness {
    fn default() -> Self {
        Self {
            sleep_at: None,
            wait: SHORTEST_WAIT,
            permit: None,
            is_asleep: false,
        }
    }
}

impl Idleness {
    /// Follows the moment at which the data socket was found to be empty.
    pub(super) fn begin(&mut self) {
        self.sleep_at = Some(Instant::now() + self.wait);
    }

    pub(super) fn end(&mut self) {
        (self.sleep_at, self.permit) = (None, None);
    }
}

impl Sender {
    pub(super) fn sleep_if_due(&mut self) {
        if !self.is_idle() {
            return self.idleness.end();
        }
        let now = Instant::now();
        if self.idleness.sleep_at.take_if(|at| *at <= now).is_none() {
            return;
        }
        self.idleness.permit = self.dialer.target.paths.idle.take();
        if self.idleness.permit.is_some() {
            return;
        }
        if self.dialer.is_dialing() || self.dialer.for_data.backoff.are_recent() {
            self.idleness.begin();
        } else if self.ask(Reason::Sleep) {
            self.idleness.wait = LONGEST_WAIT.min(2 * self.idleness.wait);
        } else {
            self.idleness.sleep_at = Some(now + ASK_AGAIN_AFTER);
        }
    }

    /// What the next data socket is for. A message may have been posted since its dial began.
    pub(super) fn purpose(&self) -> Purpose {
        match self.reason == Reason::Sleep && self.is_idle() {
            true => Purpose::Sleep,
            false => Purpose::Data,
        }
    }

    /// The receiver has delivered all before `offset`, and has dropped its sockets.
    pub(super) fn fall_asleep(&mut self, offset: u64) -> Result<()> {
        self.resume(offset, OldSocket::Empty)?;
        self.backlog.acknowledge(offset)?;
        self.backlog.free();
        // The receiver's orderly close would otherwise hold one of its ports for a minute.
        if let Some(socket) = self.take_data_socket() {
            socket.reset();
        }
        (self.is_watched, self.sample, self.ask_at) = (false, None, None);
        self.idleness.is_asleep = true;
        if self.backlog.has_unsent() {
            self.dial_to_wake();
        }
        Ok(())
    }

    /// For a sender that has something to send, and no socket.
    #[cold]
    pub(super) fn wake(&mut self, waker: &Waker) {
        if self.idleness.is_asleep {
            self.dial_to_wake();
            waker.wake();
        }
    }

    /// Whether it has no socket only because it has slept.
    pub(super) fn has_slept(&self) -> bool {
        self.data.is_none() && self.reason == Reason::Sleep
    }

    fn dial_to_wake(&mut self) {
        self.idleness.is_asleep = false;
        self.dialer.for_data.start();
    }

    fn is_idle(&self) -> bool {
        self.data.is_some() && !self.is_watched && !self.is_resuming && self.backlog.is_idle()
    }
}
