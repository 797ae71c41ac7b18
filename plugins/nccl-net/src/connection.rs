//! Either end of a connection, and how it learns that the other has gone.
//!
//! Many NCCL plugins never notice that, so the socket that made the connection stays open, and is
//! looked at while nothing completes.

use std::time::Duration;

use anyccl_plugin_api::abi::{Completion, STATUS_FAILED};
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::Instant;

use crate::meeting::Call;
use crate::note::{Line, Note};
use crate::transfer::Transfer;

/// The time between looks at the socket.
const LOOK_AFTER: Duration = Duration::from_millis(10);
/// How far apart the news of one event may come by the socket and by the plugin.
const SKEW: Duration = Duration::from_millis(500);

/// Either end of a one-way connection.
pub struct Connection {
    call: Option<Box<Call>>,
    open: Option<Open>,
    patience: Duration,
    failure: Option<Error>,
}

struct Open {
    line: Line,
    transfer: Transfer,
    looked: Instant,
    /// How many messages had completed at the last look, and for how many looks since the other end
    /// went. Time in which nobody tests must not count, since the plugin can do nothing in it.
    stalled: (u64, u32),
    /// Set once the other end has gone, with the number of its messages if it said goodbye.
    gone: Option<Option<u64>>,
    /// The plugin's error, while it may yet turn out to mean that the other end has gone.
    doubt: Option<(Error, Instant)>,
}

impl Connection {
    pub(crate) fn calling(call: Call, patience: Duration) -> Self {
        Self {
            call: Some(Box::new(call)),
            open: None,
            patience,
            failure: None,
        }
    }

    pub(crate) fn accepted(line: Line, transfer: Transfer, patience: Duration) -> Self {
        Self {
            call: None,
            open: Some(Open::new(line, transfer)),
            patience,
            failure: None,
        }
    }

    pub(crate) fn established(&mut self) -> Result<bool> {
        if let Some(mut call) = self.call.take() {
            match call.advance() {
                Ok(None) => self.call = Some(call),
                Ok(Some((line, transfer))) => self.open = Some(Open::new(line, transfer)),
                Err(error) => self.failure = Some(error),
            }
        }
        self.failure.clone().map_or(Ok(self.open.is_some()), Err)
    }

    /// Its messages, if it is established and has not failed.
    pub(crate) fn transfer(&mut self) -> Result<&mut Transfer> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.arrived()
    }

    /// Its messages even after a failure, since what arrived before that must still be flushed.
    pub(crate) fn arrived(&mut self) -> Result<&mut Transfer> {
        let open = self.open.as_mut().map(|open| &mut open.transfer);
        open.ok_or_else(|| Error::invalid("the connection is not established yet"))
    }

    pub(crate) fn test(&mut self, completions: &mut [Completion]) -> Result<usize> {
        let (patience, mut count) = (self.patience, 0);
        self.failure.clone().map_or(Ok(()), Err)?;
        let Some(open) = &mut self.open else {
            return Ok(0);
        };
        while count < completions.len() {
            match open.advance(patience, count == 0) {
                Ok(None) => break,
                Ok(Some(completion)) => completions[count] = completion,
                Err(error) => {
                    self.failure = Some(error.clone());
                    return if count > 0 { Ok(count) } else { Err(error) };
                }
            }
            count += 1;
        }
        Ok(count)
    }
}

impl Open {
    fn new(line: Line, transfer: Transfer) -> Self {
        Self {
            line,
            transfer,
            looked: Instant::now(),
            stalled: (0, 0),
            gone: None,
            doubt: None,
        }
    }

    fn advance(&mut self, patience: Duration, may_look: bool) -> Result<Option<Completion>> {
        if self.transfer.is_idle() {
            return Ok(None);
        }
        if self.doubt.is_none() {
            match self.transfer.advance() {
                Ok(None) => {}
                Err(error) if error.status == STATUS_FAILED => {
                    self.doubt = Some((error, Instant::now()));
                }
                outcome => return outcome,
            }
        }
        if may_look && self.looked.elapsed() > LOOK_AFTER {
            self.look(patience)?;
        }
        Ok(None)
    }

    /// Fails if there is no point in waiting.
    #[cold]
    fn look(&mut self, patience: Duration) -> Result<()> {
        let (now, completed) = (Instant::now(), self.transfer.completed);
        self.looked = now;
        let is_stalled = self.gone.is_some() && completed == self.stalled.0;
        self.stalled = (completed, if is_stalled { self.stalled.1 + 1 } else { 0 });
        self.gone = self.gone.or_else(|| match self.line.receive() {
            Ok(None) => None,
            Ok(Some(Note::Goodbye(count))) => Some(Some(count)),
            // A firewall may have done it, and the plugin's own connection need not have suffered.
            Err(_) if self.line.0.was_reset() => None,
            _ => Some(None),
        });
        let (peer, waited) = (self.line.0.peer(), LOOK_AFTER * self.stalled.1);
        let lost = |how| Err(Error::peer_lost(format_args!("{peer} has gone{how}")));
        match (self.gone, &self.doubt) {
            (Some(_), Some((error, _))) => lost(format!(": {error}")),
            (None, Some((error, since))) if now - *since > SKEW => Err(error.clone()),
            // What the other end completed is still on its way.
            (Some(Some(count)), _) if completed < count && waited < patience => Ok(()),
            (Some(None), _) if waited < SKEW => Ok(()),
            (Some(_), _) => lost(String::new()),
            (None, _) => Ok(()),
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.line.send(&Note::Goodbye(self.transfer.completed));
    }
}
