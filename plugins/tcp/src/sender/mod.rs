//! The connecting end. Its caller sends; the keeper makes and mends its lines, in [`mend`].

mod mend;

use std::time::{Duration, Instant};

use anyccl_plugin_api::abi::Wakeup;
use anyccl_plugin_api::{Error, Result};

use crate::backlog::Backlog;
use crate::keeper::Bell;
use crate::line::{Break, Line};
use crate::wire::GONE;
pub(crate) use mend::Caller;

/// On one host a round trip is far shorter than a copy, and the copy would take the processor that
/// the receiver needs. So a large message is copied only if its receiver is this late.
const LOCAL_WAIT: Duration = Duration::from_millis(2);
/// On a long path the caller's few buffers cannot fill a round trip, so copies have to.
const LONGEST_REMOTE_WAIT: Duration = Duration::from_micros(200);

/// How long a sender with nothing else to do waits for an acknowledgement before it copies.
fn copy_after(is_local: bool, round_trip: Duration) -> Duration {
    match is_local {
        true => LOCAL_WAIT,
        false => LONGEST_REMOTE_WAIT.min(2 * round_trip),
    }
}

#[derive(Debug)]
pub(crate) struct Sender {
    pub(crate) backlog: Backlog,
    /// After one, no buffer is touched again.
    pub(crate) failure: Option<Error>,
    caller: Caller,
    data: Option<Line>,
    /// Whether `data` has yet to say where the stream goes on.
    is_resuming: bool,
    /// Made once it is needed, which for many connections is never.
    acknowledgements: Option<Line>,
    wants_acknowledgements: bool,
    /// Whether the keeper is looking out for a cut.
    is_watched: bool,
    /// Since when there has been nothing to do but wait for an acknowledgement.
    idle_since: Option<Instant>,
    /// Whether such a wait has run out since the last acknowledgement, so that another is no use.
    is_receiver_late: bool,
}

impl Sender {
    pub(crate) fn new(caller: Caller) -> Self {
        Self {
            backlog: Backlog::default(),
            failure: None,
            caller,
            data: None,
            is_resuming: false,
            acknowledgements: None,
            wants_acknowledgements: false,
            is_watched: false,
            idle_since: None,
            is_receiver_late: false,
        }
    }

    pub(crate) fn is_established(&self) -> bool {
        self.caller.has_reached()
    }

    /// Offers all that is posted to the kernel in one system call, and completes what it can.
    pub(crate) fn advance(&mut self, bell: &Bell) {
        if self.failure.is_none()
            && let Err(error) = self.try_advance(bell)
        {
            self.fail(error);
        }
    }

    /// Whether all completed messages are on the other host, which keeps them through a reset.
    pub(crate) fn is_drained(&self) -> bool {
        let line = self.data.as_ref().filter(|_| !self.is_resuming);
        // A socket that was reset has no peer, and its count means nothing.
        let queued = line.and_then(|line| {
            let queued = line.queued();
            line.socket().peer_addr().is_ok().then_some(queued)
        });
        !self.backlog.owes(queued.unwrap_or(u64::MAX))
    }

    pub(crate) fn wakeup(&self) -> Wakeup {
        match (&self.data, &self.acknowledgements) {
            (Some(line), _) if self.backlog.is_idle() => line.wakeup(0),
            _ if self.is_resuming => Wakeup::POLLED,
            (_, None) if self.backlog.taken().is_some() => Wakeup::POLLED,
            // The oldest message may complete while the socket stays full.
            (Some(line), _) if self.backlog.taken().is_none() => line.wakeup(libc::POLLOUT),
            (_, Some(line)) if !self.backlog.has_unsent() && !self.backlog.can_copy() => {
                line.wakeup(libc::POLLIN)
            }
            _ => Wakeup::POLLED,
        }
    }

    fn try_advance(&mut self, bell: &Bell) -> Result<()> {
        let owed = self.backlog.owes(0);
        let written = self.write(bell)?;
        self.backlog.copy_small();
        if self.backlog.tally.take_due() || self.backlog.taken().is_some() {
            self.read_acknowledgements(bell)?;
            self.backlog.copy_small();
        }
        // A large message is copied only when the caller would otherwise have nothing to send.
        let is_busy = written > 0 || !self.backlog.completed.is_empty();
        if is_busy || self.backlog.has_unsent() || !self.backlog.can_copy() {
            self.idle_since = None;
        } else if self.is_receiver_late
            || self.idle_since.get_or_insert_with(Instant::now).elapsed() > self.caller.copy_after
        {
            self.is_receiver_late = true;
            self.backlog.copy();
            self.backlog.copy_small();
        }
        // After a resumption a message can complete before it is sent again, which the keeper does.
        if !owed && self.backlog.owes(0) {
            bell.ring();
        }
        Ok(())
    }

    fn write(&mut self, bell: &Bell) -> Result<usize> {
        let is_ready = !self.is_resuming && self.backlog.has_unsent();
        let Some(line) = self.data.as_mut().filter(|_| is_ready) else {
            return Ok(0);
        };
        match self.backlog.send(|parts| line.write(parts)) {
            Ok(bytes) => {
                if !std::mem::replace(&mut self.is_watched, true) {
                    bell.ring();
                }
                Ok(bytes)
            }
            Err(_) if matches!(line.hear_offset(), Ok(Some(GONE))) => Err(self.caller.gone()),
            Err(cause) => {
                bell.ring();
                self.break_off(cause).map(|()| 0)
            }
        }
    }

    /// Says whether any had come.
    fn read_acknowledgements(&mut self, bell: &Bell) -> Result<bool> {
        match self.acknowledgements.as_mut().map(Line::hear_offset) {
            Some(Ok(None)) => {}
            Some(Ok(Some(GONE))) => return Err(self.caller.gone()),
            Some(Ok(Some(offset))) => {
                self.is_receiver_late = false;
                return self.backlog.acknowledge(offset).map(|()| true);
            }
            Some(Err(Break::Damaged(error))) => return Err(self.caller.blame(error)),
            Some(Err(_)) | None => {
                self.acknowledgements = None;
                if !std::mem::replace(&mut self.wants_acknowledgements, true) {
                    bell.ring();
                }
            }
        }
        Ok(false)
    }

    fn fail(&mut self, error: Error) {
        self.failure = Some(error);
        self.backlog.give_up();
        (self.data, self.acknowledgements) = (None, None);
        self.caller.hang_up();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_waits_two_round_trips_but_not_on_a_long_path() {
        let wait = |is_local, micros| copy_after(is_local, Duration::from_micros(micros));
        let waits = [wait(false, 40), wait(false, 30_000), wait(true, 40)];
        assert_eq!(waits, [80, 200, 2000].map(Duration::from_micros));
    }
}
