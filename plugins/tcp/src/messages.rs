//! The calls that move messages, which either end of a connection takes.

use std::collections::VecDeque;
use std::ptr::NonNull;

use anyccl_plugin_api::abi::{Completion, Wakeup};
use anyccl_plugin_api::{Error, Messages, Result};

use crate::receiver::Receiver;
use crate::{Connection, End, Tcp};

impl Messages for Tcp {
    type Region = ();
    const TAKES_UNREGISTERED: bool = true;

    unsafe fn register_memory(&self, _: &mut Connection, _: NonNull<[u8]>) -> Result<()> {
        Ok(())
    }

    unsafe fn isend(
        &self,
        connection: &mut Connection,
        message: NonNull<[u8]>,
        _region: Option<&()>,
        tag: u64,
    ) -> Result<bool> {
        let End::Sending(sender) = &connection.0 else {
            return Err(Error::invalid("the end that accepted cannot send"));
        };
        let mut sender = sender.task.lock();
        check(&sender.failure, &sender.backlog.completed)?;
        // SAFETY: the message stays valid until it completes or the connection is dropped, which
        // drops the backlog.
        Ok(unsafe { sender.backlog.post(message, tag) })
    }

    unsafe fn irecv(
        &self,
        connection: &mut Connection,
        buffer: NonNull<[u8]>,
        _region: Option<&()>,
    ) -> Result<bool> {
        let End::Receiving { receiver, .. } = &connection.0 else {
            return Err(Error::invalid("the end that connected cannot receive"));
        };
        let mut receiver = receiver.lock();
        check(&receiver.failure, &receiver.inbox.completed)?;
        // SAFETY: the buffer is ours until it completes or the connection is dropped, which drops
        // the inbox.
        Ok(unsafe { receiver.inbox.post(buffer) })
    }

    fn test(&self, connection: &mut Connection, completions: &mut [Completion]) -> Result<usize> {
        match &connection.0 {
            End::Sending(sender) => {
                let waker = &sender.waker;
                let sender = &mut *sender.task.lock();
                sender.advance(waker);
                report(&sender.failure, &mut sender.backlog.completed, completions)
            }
            End::Receiving { receiver, .. } => {
                let receiver = &mut *receiver.lock();
                receiver.advance();
                let Receiver { failure, inbox, .. } = receiver;
                report(failure, &mut inbox.completed, completions)
            }
        }
    }

    fn drained(&self, connection: &mut Connection) -> Result<bool> {
        match &connection.0 {
            End::Sending(sender) => sender.task.lock().is_drained(&sender.waker),
            End::Receiving { .. } => Ok(true),
        }
    }

    fn wakeup(&self, connection: &mut Connection) -> Result<Wakeup> {
        Ok(match &connection.0 {
            End::Sending(sender) => sender.task.lock().wakeup(),
            End::Receiving { receiver, .. } => receiver.lock().wakeup(),
        })
    }
}

/// Reports a failure, but only after all that completed before it.
fn check(failure: &Option<Error>, completed: &VecDeque<Completion>) -> Result<()> {
    match failure {
        Some(error) if completed.is_empty() => Err(error.clone()),
        _ => Ok(()),
    }
}

fn report(
    failure: &Option<Error>,
    completed: &mut VecDeque<Completion>,
    completions: &mut [Completion],
) -> Result<usize> {
    check(failure, completed)?;
    let count = completed.len().min(completions.len());
    for (out, completion) in completions.iter_mut().zip(completed.drain(..count)) {
        *out = completion;
    }
    Ok(count)
}
