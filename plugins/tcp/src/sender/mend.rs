//! The reactor's side of a sender: it replaces lines, and sends again what they lost or damaged.

use std::time::Duration;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::STATUS_PEER_LOST;
use anyccl_socket::Instant;
use rustix::event::PollFlags;

use super::look::LOOK_INTERVAL;
use super::{Reason, Sender};
use crate::fault::{Break, Fault};
use crate::line::Line;
use crate::wire::{Finding, Note, Purpose};
use anyccl_socket::{Task, Waker};

/// The longest that a call may be left alone.
const CALL_INTERVAL: Duration = Duration::from_millis(50);
/// However long the patience, a limit of this host's that holds messages up is named after this.
const LONGEST_WANT: Duration = Duration::from_secs(20);

impl Task for Sender {
    fn run(&mut self, waker: &Waker, _: bool) -> Option<Instant> {
        if self.failure.is_some() {
            return None;
        }
        let outcome = self.mend(waker).and_then(|()| self.watch(waker));
        outcome.map_err(|error| self.fail(error)).ok()?
    }
}

impl Sender {
    /// Drops the data line, and calls for another.
    pub(super) fn break_off(&mut self, cause: Break) {
        let (reason, text) = match &cause {
            Break::Damaged => (Reason::Damage, "it damaged data".into()),
            Break::Closed => (Reason::Break, "it was closed".into()),
            Break::Broken(error) => (Reason::Break, error.to_string()),
        };
        if reason == Reason::Damage {
            self.caller.note_damage();
        }
        if !std::mem::replace(&mut self.is_mending, true) {
            let endpoint = &self.caller.target.endpoint;
            let message = format!("the connection to {endpoint} broke: {text}");
            self.caller.host.info(message);
        }
        self.reason = reason;
        self.abandon_lines();
        self.caller.for_data.start().expects_refusal = matches!(cause, Break::Closed);
    }

    /// Calls for another data line, and keeps this one meanwhile.
    pub(super) fn call_again(&mut self, reason: Reason) {
        if self.caller.for_data.current.is_none() {
            self.reason = reason;
            self.caller.for_data.start();
        }
    }

    /// What hit the data line has probably hit the other one too.
    fn abandon_lines(&mut self) {
        if let Some(line) = self.data.take() {
            // An orderly close would say that this end has left.
            line.reset();
            if self.is_resuming {
                self.caller.set_back(Purpose::Data, self.reason.fault());
            }
        }
        (self.acknowledgements, self.look, self.ask_at) = (None, None, None);
        self.follows_loss = false;
    }

    fn mend(&mut self, waker: &Waker) -> Result<()> {
        self.hear_data_line()?;
        self.look_for_cut();
        self.read_idle_acknowledgements(waker)?;
        self.settle_doubt();
        let is_first = !self.caller.has_reached();
        if let Some(line) = self.call_for_data()? {
            self.abandon_lines();
            (self.data, self.is_resuming, self.is_watched) = (Some(line), !is_first, true);
            self.cannot_ask = false;
        }
        if self.wants_acknowledgements {
            self.caller.for_acknowledgements.start();
        }
        if let Some(line) = self.call_for_acknowledgements()? {
            waker.unwatch(&line);
            self.caller.wanting_since = None;
            (self.acknowledgements, self.wants_acknowledgements) = (Some(line), false);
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

    fn call_for_data(&mut self) -> Result<Option<Line>> {
        let seems_sound = self.data.is_some() && !self.look.is_some_and(|look| look.is_unanswered);
        match self.caller.advance(Purpose::Data) {
            // The call was only a precaution.
            Err(_) if seems_sound && !self.caller.has_given_up() => {
                (self.look, self.cannot_ask) = (None, true);
                self.ask_later();
                Ok(None)
            }
            outcome => outcome,
        }
    }

    /// A want of descriptors often passes, and messages complete by being copied meanwhile.
    fn call_for_acknowledgements(&mut self) -> Result<Option<Line>> {
        let caller = &mut self.caller;
        let error = match caller.advance(Purpose::Acknowledgements) {
            Err(error) if error.status != STATUS_PEER_LOST => error,
            outcome => return outcome,
        };
        let is_blocked = self.backlog.taken().is_some() && !self.backlog.can_copy();
        let since = caller.wanting_since.unwrap_or_else(Instant::now);
        caller.wanting_since = is_blocked.then_some(since);
        if is_blocked && since.elapsed() > caller.patience().min(LONGEST_WANT) {
            return Err(error);
        }
        caller.for_acknowledgements.start();
        Ok(None)
    }

    fn hear_data_line(&mut self) -> Result<()> {
        match self.data.as_mut().map_or(Ok(None), Line::hear_note) {
            Ok(Some(Note::Gone)) => return Err(self.caller.gone()),
            Ok(Some(Note::Resume(offset, finding))) if self.is_resuming => {
                self.resume(offset, finding)?;
            }
            Ok(Some(Note::Damaged)) => self.break_off(Break::Damaged),
            Ok(_) => {}
            Err(cause) => self.break_off(cause),
        }
        Ok(())
    }

    /// Goes on from where the receiver says, and judges the last line by that.
    fn resume(&mut self, offset: u64, finding: Finding) -> Result<()> {
        let has_all = self.backlog.rewind(offset)?;
        self.has_gained = has_all || offset > self.resumed_at;
        self.follows_loss =
            !has_all && finding == Finding::Nothing && self.reason.fault() == Fault::Loss;
        (self.resumed_at, self.is_resuming) = (offset, false);
        let caller = &mut self.caller;
        if finding == Finding::Damage {
            caller.note_damage();
        }
        match finding {
            _ if self.has_gained => caller.for_data.setbacks.clear(),
            Finding::Unread => {}
            Finding::Damage => caller.set_back(Purpose::Data, Fault::Damage),
            Finding::Nothing => caller.set_back(Purpose::Data, self.reason.fault()),
        }
        if self.has_gained && std::mem::take(&mut self.is_mending) {
            let message = format!("the connection to {} has resumed", caller.target.endpoint);
            caller.host.info(message);
        }
        Ok(())
    }

    fn watch(&mut self, waker: &Waker) -> Result<Option<Instant>> {
        if let Some(line) = &self.data {
            let mut events = PollFlags::IN;
            events.set(PollFlags::OUT, !self.is_resuming && self.backlog.owes(0));
            waker.watch(line, events)?;
        }
        for (socket, events) in self.caller.dials().flat_map(|dial| dial.sockets()) {
            waker.watch(socket, events)?;
        }
        Ok(if self.caller.is_calling() {
            Some(Instant::now() + CALL_INTERVAL)
        } else if self.is_watched {
            Some(self.look.map_or_else(Instant::now, |look| look.at) + LOOK_INTERVAL)
        } else {
            self.ask_at
        })
    }
}
