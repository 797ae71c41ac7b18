//! The accepting end. Its caller receives; the reactor only hands it new lines.

use std::io::{ErrorKind, IoSliceMut};
use std::net::SocketAddr;
use std::time::Duration;

use anyccl_plugin_api::abi::Wakeup;
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::Instant;

use crate::fault::{Break, Fault, Path};
use crate::frame::Checksum;
use crate::inbox::{Inbox, Reach, Stop};
use crate::line::{Line, probe_interval, sender_probing};
use crate::wire::{Finding, Hello, Note, Purpose};

/// An orderly close means that the sender has left, unless a proxy has made it of a reset.
const AFTER_CLOSE: Duration = Duration::from_millis(250);
/// What a sender may need to get through, once the path is back and it knows of the break.
const TO_CALL_AGAIN: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(crate) struct Receiver {
    pub(crate) inbox: Inbox,
    /// After one, no buffer is touched again.
    pub(crate) failure: Option<Error>,
    peer: SocketAddr,
    path: Path,
    patience: Duration,
    data: Option<Line>,
    /// Whether the last data line brought damaged bytes. It stays open to show that the sender's
    /// host is still there, however long its process takes to call again.
    is_damaged: bool,
    /// When the last line broke, how long the next may take, and what to report after that.
    broken: Option<(Instant, Duration, Error)>,
    acknowledgements: Option<Line>,
    /// The serial numbers of the latest lines for acknowledgements and for data.
    serials: [Option<u64>; 2],
}

impl Receiver {
    /// `line` is the first that is heard of the connection, and has yet to be adopted.
    pub(crate) fn new(hello: &Hello, line: &Line, patience: Duration) -> Self {
        let mut receiver = Self {
            inbox: Inbox::new(Checksum::new(&hello.id, line.is_encrypted())),
            failure: None,
            peer: line.peer,
            path: path_of(line),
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

    /// Takes a new line of this connection.
    pub(crate) fn adopt(&mut self, hello: &Hello, mut line: Line) {
        if self.failure.is_some() {
            return dismiss(line);
        }
        let latest = &mut self.serials[usize::from(hello.purpose != Purpose::Acknowledgements)];
        if Some(hello.serial) <= *latest {
            return;
        }
        *latest = Some(hello.serial);
        if hello.purpose == Purpose::Acknowledgements {
            self.acknowledgements = Some(line);
            return self.acknowledge();
        }
        let finding = match self.salvage() {
            Ok(finding) => finding,
            Err(error) => {
                self.fail(error);
                return dismiss(line);
            }
        };
        if let Purpose::GiveUp(fault) = hello.purpose {
            return self.fail_after(Duration::ZERO, fault.error(self.path));
        }
        let resume = Note::Resume(self.inbox.rewind(), finding);
        if hello.serial > 0 && line.say_note(resume).is_err() {
            return self.await_next("it broke again as it resumed");
        }
        // Having just spoken, the kernel would hold its own acknowledgements back for an answer.
        let _ = line.socket().set_tcp_quickack(true);
        (self.peer, self.path) = (line.peer, path_of(&line));
        (self.data, self.is_damaged) = (Some(line), false);
    }

    pub(crate) fn advance(&mut self) {
        if self.failure.is_some() {
            return;
        }
        let outcome = self
            .read(Reach::OneMessage)
            .and_then(|()| self.check_deadline());
        if self.inbox.tally.take_due() {
            self.acknowledge();
        }
        if let Err(error) = outcome {
            self.fail(error);
        }
    }

    pub(crate) fn wakeup(&self) -> Wakeup {
        match &self.data {
            _ if !self.inbox.completed.is_empty() => Wakeup::POLLED,
            Some(line) if self.inbox.is_idle() => line.wakeup(0),
            Some(line) if !self.inbox.has_early() => line.wakeup(libc::POLLIN),
            _ => Wakeup::POLLED,
        }
    }

    pub(crate) fn fail(&mut self, error: Error) {
        let message = format!("cannot receive from {}: {error}", self.peer);
        self.failure
            .get_or_insert(Error::new(error.status, message));
        self.data.take().into_iter().for_each(dismiss);
        self.acknowledgements = None;
    }

    /// The sender makes another line if this one is dropped.
    fn acknowledge(&mut self) {
        let note = Note::Delivered(self.inbox.delivered);
        self.acknowledgements
            .take_if(|line| line.say_note(note).is_err());
    }

    fn read(&mut self, reach: Reach) -> Result<()> {
        let source = |parts: &mut [IoSliceMut<'_>]| match &mut self.data {
            Some(line) if self.is_damaged => line.discard().map(|()| 0),
            Some(line) => line.read(parts),
            None => Ok(0),
        };
        match self.inbox.advance(reach, source) {
            Ok(()) => {}
            Err(Stop::Break(cause)) => self.note_break(cause),
            Err(Stop::Failed(error)) => return Err(error),
        }
        Ok(())
    }

    /// Empties and drops the data line. Its sender may be calling to learn that those bytes are
    /// sound, so that it can leave before a buffer is posted for them.
    fn salvage(&mut self) -> Result<Finding> {
        let had_unread = self.data.as_ref().is_some_and(Line::has_unread);
        self.read(Reach::All)?;
        self.data = None;
        Ok(match had_unread || self.inbox.is_full() {
            _ if self.is_damaged => Finding::Damage,
            true => Finding::Unread,
            false => Finding::Nothing,
        })
    }

    fn note_break(&mut self, cause: Break) {
        use ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        match cause {
            Break::Damaged => {
                self.is_damaged = true;
                self.inbox.rewind();
                // A line that is broken shows so when it is read.
                let _ = self.data.as_mut().map(|line| line.say_note(Note::Damaged));
            }
            Break::Closed => self.lose_line(AFTER_CLOSE, "it closed the connection"),
            // The kernel's probes have gone unanswered for longer than the patience.
            Break::Broken(error)
                if matches!(
                    error.kind(),
                    TimedOut | HostUnreachable | NetworkUnreachable
                ) =>
            {
                // The sender may be about to call on another address.
                let time = sender_probing(self.patience).0 + TO_CALL_AGAIN;
                let cause = format!("it has been out of reach for over {:?}", self.patience);
                self.lose_line(time, &cause);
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
        self.lose_line(time, &cause);
    }

    fn lose_line(&mut self, time: Duration, cause: &str) {
        let message = match self.is_damaged {
            true => format!("{cause}; {}", Fault::Damage.error(self.path)),
            false => cause.into(),
        };
        self.fail_after(time, Error::peer_lost(message));
    }

    /// Drops the data line. Unless another comes in that time, the next message fails.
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
        self.data.take().into_iter().for_each(dismiss);
    }
}

/// Spares the sender from calling again to learn that this end has left.
pub(crate) fn dismiss(mut line: Line) {
    let _ = line.say_note(Note::Gone);
}

fn path_of(line: &Line) -> Path {
    Path {
        from: line.peer.ip(),
        to: line.own_address(),
    }
}
