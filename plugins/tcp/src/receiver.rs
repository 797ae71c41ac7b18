//! The accepting end. Its caller receives; the keeper only hands it new lines.

use std::collections::VecDeque;
use std::io::{ErrorKind, IoSliceMut, Read};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyccl_plugin_api::abi::Wakeup;
use anyccl_plugin_api::{Error, Result};

use crate::inbox::Inbox;
use crate::line::{Break, Line, probe_interval, sender_probing};
use crate::wire::{GONE, Hello, MOST_KEPT_BYTES};

/// An orderly close means that the sender has left, unless a proxy has made it of a reset.
const AFTER_CLOSE: Duration = Duration::from_millis(250);
/// What a sender may need to get through, once the path is back and it knows of the break.
const TO_CALL_AGAIN: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(crate) struct Receiver {
    pub(crate) inbox: Inbox,
    /// After one, no buffer is touched again.
    pub(crate) failure: Option<Error>,
    stream: Stream,
    acknowledgements: Option<Line>,
    /// The serial numbers of the latest lines for acknowledgements and for data.
    serials: [Option<u64>; 2],
}

/// The stream, whichever line it comes by.
#[derive(Debug)]
struct Stream {
    peer: SocketAddr,
    patience: Duration,
    /// What was left in lines that have been replaced. It comes first.
    stash: VecDeque<u8>,
    line: Option<Line>,
    /// How many bytes have been read from lines.
    offset: u64,
    /// When the last line broke, how long the next may take, and what to report after that.
    broken: Option<(Instant, Duration, Error)>,
}

impl Receiver {
    pub(crate) fn new(peer: SocketAddr, patience: Duration) -> Self {
        let mut stream = Stream {
            peer,
            patience,
            stash: VecDeque::new(),
            line: None,
            offset: 0,
            broken: None,
        };
        stream.await_next("its first socket was lost");
        Self {
            inbox: Inbox::new(),
            failure: None,
            stream,
            acknowledgements: None,
            serials: [None; 2],
        }
    }

    /// Takes a new line of this connection.
    pub(crate) fn adopt(&mut self, hello: &Hello, mut line: Line) {
        if self.failure.is_some() {
            return dismiss(line);
        }
        let latest = &mut self.serials[usize::from(hello.is_for_data)];
        if Some(hello.serial) <= *latest {
            return;
        }
        *latest = Some(hello.serial);
        if !hello.is_for_data {
            self.acknowledgements = Some(line);
            return self.acknowledge();
        }
        if let Err(error) = self.stream.salvage() {
            self.fail(error);
            return dismiss(line);
        }
        if hello.serial > 0 && line.say(&self.stream.offset.to_le_bytes()).is_err() {
            return self.stream.await_next("it broke again as it resumed");
        }
        // Having just spoken, the kernel would hold its own acknowledgements back for an answer.
        let _ = line.socket().set_tcp_quickack(true);
        (self.stream.peer, self.stream.line) = (line.peer, Some(line));
    }

    pub(crate) fn advance(&mut self) {
        if self.failure.is_some() {
            return;
        }
        let stream = &mut self.stream;
        let outcome = self
            .inbox
            .advance(|parts: &mut [IoSliceMut<'_>]| stream.read(parts));
        if self.inbox.tally.take_due() {
            self.acknowledge();
        }
        if let Err(error) = outcome {
            self.fail(error);
        }
    }

    pub(crate) fn wakeup(&self) -> Wakeup {
        match &self.stream.line {
            Some(line) if self.inbox.is_idle() => line.wakeup(0),
            Some(line) if self.stream.stash.is_empty() => line.wakeup(libc::POLLIN),
            _ => Wakeup::POLLED,
        }
    }

    pub(crate) fn fail(&mut self, error: Error) {
        let message = format!("cannot receive from {}: {error}", self.stream.peer);
        self.failure
            .get_or_insert(Error::new(error.status, message));
        self.stream.line.take().into_iter().for_each(dismiss);
        self.acknowledgements = None;
    }

    /// The sender makes another line if this one is dropped.
    fn acknowledge(&mut self) {
        let offset = self.inbox.delivered.to_le_bytes();
        self.acknowledgements
            .take_if(|line| line.say(&offset).is_err());
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.stream.line.take().into_iter().for_each(dismiss);
    }
}

/// Spares the sender from calling again to learn that this end has left.
pub(crate) fn dismiss(mut line: Line) {
    let _ = line.say(&GONE.to_le_bytes());
}

impl Stream {
    fn read(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize> {
        if !self.stash.is_empty() {
            let part = parts.iter_mut().find(|part| !part.is_empty());
            let bytes = part.map_or(0, |part| self.stash.read(part).unwrap_or(0));
            if self.stash.is_empty() {
                self.stash.shrink_to_fit();
            }
            return Ok(bytes);
        }
        match (&self.line, &self.broken) {
            (None, Some((since, time, error))) if since.elapsed() > *time => Err(error.clone()),
            _ => self.read_line(parts),
        }
    }

    fn read_line(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let (time, cause) = match self.line.as_mut().map_or(Ok(0), |line| line.read(parts)) {
            Ok(bytes) => {
                self.offset += bytes as u64;
                return Ok(bytes);
            }
            Err(Break::Damaged(error)) => return Err(error),
            Err(Break::Closed) => (AFTER_CLOSE, "it closed the connection".into()),
            // The kernel's probes have gone unanswered for longer than the patience.
            Err(Break::Broken(error))
                if matches!(
                    error.kind(),
                    ErrorKind::TimedOut
                        | ErrorKind::HostUnreachable
                        | ErrorKind::NetworkUnreachable
                ) =>
            {
                // The sender may be about to call on another address.
                let time = sender_probing(self.patience).0 + TO_CALL_AGAIN;
                (
                    time,
                    format!("it has been out of reach for over {:?}", self.patience),
                )
            }
            Err(Break::Broken(error)) => {
                self.await_next(&error.to_string());
                return Ok(0);
            }
        };
        self.line = None;
        self.broken = Some((Instant::now(), time, Error::peer_lost(cause)));
        Ok(0)
    }

    fn await_next(&mut self, cause: &str) {
        let patience = self.patience;
        let time = patience.saturating_add(probe_interval(patience) + TO_CALL_AGAIN);
        let message = format!("the connection did not resume within {patience:?}: {cause}");
        self.line = None;
        self.broken = Some((Instant::now(), time, Error::peer_lost(message)));
    }

    /// Empties and drops the present line. Its sender may have been told that those bytes have
    /// drained, and leave before it has sent them again. The bound covers all that it completed.
    fn salvage(&mut self) -> Result<()> {
        let mut room = Vec::new();
        while self.line.is_some() && self.stash.len() < MOST_KEPT_BYTES {
            room.resize(64 << 10, 0);
            match self.read_line(&mut [IoSliceMut::new(&mut room)])? {
                0 => break,
                bytes => self.stash.extend(&room[..bytes]),
            }
        }
        self.line = None;
        Ok(())
    }
}
