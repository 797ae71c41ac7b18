use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;

use anyccl_plugin_api::abi::{Completion, Wakeup};
use anyccl_plugin_api::{Error, Result};

use crate::accept_queue::AcceptQueue;
use crate::receiver::Receiver;
use crate::sender::Sender;
use anyccl_socket::{Shared, Spawned};

/// Either end of a one-way connection. Dropping it leaves the kernel to deliver what was sent.
#[derive(Debug)]
pub struct Connection(End);

#[derive(Debug)]
enum End {
    Sending(Spawned<Sender>),
    Receiving {
        receiver: Shared<Receiver>,
        /// Where its sender redials.
        _accept_queue: Arc<Spawned<AcceptQueue>>,
    },
}

impl Connection {
    pub(crate) fn sending(sender: Spawned<Sender>) -> Self {
        Self(End::Sending(sender))
    }

    pub(crate) fn receiving(
        receiver: Shared<Receiver>,
        _accept_queue: Arc<Spawned<AcceptQueue>>,
    ) -> Self {
        Self(End::Receiving {
            receiver,
            _accept_queue,
        })
    }

    /// Once true it stays so, however soon the other end leaves. Sending then reports that.
    pub(crate) fn established(&self) -> Result<bool> {
        let End::Sending(sender) = &self.0 else {
            return Ok(true);
        };
        let sender = sender.task.lock();
        match &sender.failure {
            Some(error) if !sender.is_established() => Err(error.clone()),
            _ => Ok(sender.is_established()),
        }
    }

    /// # Safety
    ///
    /// The message must stay valid and unchanged until it completes or the connection is dropped.
    pub(crate) unsafe fn send(&self, message: NonNull<[u8]>, tag: u64) -> Result<bool> {
        let End::Sending(sender) = &self.0 else {
            return Err(Error::invalid("the end that accepted cannot send"));
        };
        let mut sender = sender.task.lock();
        check(&sender.failure, &sender.backlog.completed)?;
        // SAFETY: the message stays valid until it completes or the connection is dropped, which
        // drops the backlog.
        Ok(unsafe { sender.backlog.post(message, tag) })
    }

    /// # Safety
    ///
    /// The buffer must stay valid and otherwise unused until it completes or the connection is
    /// dropped.
    pub(crate) unsafe fn receive(&self, buffer: NonNull<[u8]>) -> Result<bool> {
        let End::Receiving { receiver, .. } = &self.0 else {
            return Err(Error::invalid("the end that connected cannot receive"));
        };
        let mut receiver = receiver.lock();
        check(&receiver.failure, &receiver.inbox.completed)?;
        // SAFETY: the buffer is ours until it completes or the connection is dropped, which drops
        // the inbox.
        Ok(unsafe { receiver.inbox.post(buffer) })
    }

    pub(crate) fn test(&self, completions: &mut [Completion]) -> Result<usize> {
        match &self.0 {
            End::Sending(sender) => {
                let waker = &sender.waker;
                let sender = &mut *sender.task.lock();
                sender.advance(waker);
                report(&sender.failure, &mut sender.backlog.completed, completions)
            }
            End::Receiving { receiver, .. } => {
                let receiver = &mut *receiver.lock();
                receiver.advance();
                report(
                    &receiver.failure,
                    &mut receiver.inbox.completed,
                    completions,
                )
            }
        }
    }

    pub(crate) fn is_drained(&self) -> Result<bool> {
        match &self.0 {
            End::Sending(sender) => sender.task.lock().is_drained(&sender.waker),
            End::Receiving { .. } => Ok(true),
        }
    }

    pub(crate) fn wakeup(&self) -> Wakeup {
        match &self.0 {
            End::Sending(sender) => sender.task.lock().wakeup(),
            End::Receiving { receiver, .. } => receiver.lock().wakeup(),
        }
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
