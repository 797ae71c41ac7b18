//! Either end of a connection, and how it learns that the other has gone.
//!
//! Many NCCL plugins never notice that, so the socket that made the connection stays open, and is
//! checked while nothing completes.

use std::time::Duration;

use anyccl_plugin_api::abi::{Completion, STATUS_FAILED};
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::Instant;

use crate::control::{Control, Message};
use crate::handshake::Connecting;
use crate::transfer::Transfer;

/// The time between checks of the socket.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// How far apart the socket and the plugin may report one event.
const SKEW: Duration = Duration::from_millis(500);

/// Either end of a one-way connection.
#[derive(Default)]
pub struct Connection {
    connecting: Option<Box<Connecting>>,
    open: Option<Open>,
    failure: Option<Error>,
}

struct Open {
    control: Control,
    transfer: Transfer,
    checked: Instant,
    /// How many messages had completed at the last check, and for how many checks since the other
    /// end went. Time in which nobody tests must not count, since the plugin can do nothing in it.
    stalled: (u64, u32),
    /// Set once the other end has gone, with the number of its messages if it said goodbye.
    gone: Option<Option<u64>>,
    /// The plugin's error, while it may yet turn out to mean that the other end has gone.
    pending_error: Option<(Error, Instant)>,
}

impl Connection {
    pub(crate) fn connecting(connecting: Connecting) -> Self {
        Self {
            connecting: Some(Box::new(connecting)),
            ..Self::default()
        }
    }

    pub(crate) fn accepted((control, transfer): (Control, Transfer)) -> Self {
        Self {
            open: Some(Open::new(control, transfer)),
            ..Self::default()
        }
    }

    pub(crate) fn established(&mut self) -> Result<bool> {
        if let Some(mut connecting) = self.connecting.take() {
            match connecting.advance() {
                Ok(None) => self.connecting = Some(connecting),
                Ok(Some((control, transfer))) => self.open = Some(Open::new(control, transfer)),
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

    pub(crate) fn test(
        &mut self,
        completions: &mut [Completion],
        patience: Duration,
    ) -> Result<usize> {
        let mut count = 0;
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
    fn new(control: Control, transfer: Transfer) -> Self {
        Self {
            control,
            transfer,
            checked: Instant::now(),
            stalled: (0, 0),
            gone: None,
            pending_error: None,
        }
    }

    fn advance(&mut self, patience: Duration, may_check: bool) -> Result<Option<Completion>> {
        if self.transfer.is_idle() {
            return Ok(None);
        }
        if self.pending_error.is_none() {
            match self.transfer.advance() {
                Ok(None) => {}
                Err(error) if error.status == STATUS_FAILED => {
                    self.pending_error = Some((error, Instant::now()));
                }
                outcome => return outcome,
            }
        }
        if may_check && self.checked.elapsed() > CHECK_INTERVAL {
            self.check_peer(patience)?;
        }
        Ok(None)
    }

    /// Fails if there is no point in waiting.
    #[cold]
    fn check_peer(&mut self, patience: Duration) -> Result<()> {
        let now = Instant::now();
        let completed = self.transfer.completed;
        self.checked = now;
        let is_stalled = self.gone.is_some() && completed == self.stalled.0;
        self.stalled = (completed, if is_stalled { self.stalled.1 + 1 } else { 0 });
        self.gone = self.gone.or_else(|| match self.control.receive() {
            Ok(None) => None,
            Ok(Some(Message::Goodbye(count))) => Some(Some(count)),
            // A firewall may have done it, and the plugin's own connection need not have suffered.
            Err(_) if self.control.0.was_reset() => None,
            _ => Some(None),
        });
        let peer = self.control.0.peer();
        let waited = CHECK_INTERVAL * self.stalled.1;
        let lost = |how| Err(Error::peer_lost(format_args!("{peer} has gone{how}")));
        match (self.gone, &self.pending_error) {
            (Some(_), Some((error, _))) => lost(format!(": {error}")),
            (None, Some((error, since))) if now - *since > SKEW => Err(error.clone()),
            // Messages that the other end completed are still on their way.
            (Some(Some(count)), _) if completed < count && waited < patience => Ok(()),
            (Some(None), _) if waited < SKEW => Ok(()),
            (Some(_), _) => lost(String::new()),
            (None, _) => Ok(()),
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.control
            .send(&Message::Goodbye(self.transfer.completed));
    }
}
