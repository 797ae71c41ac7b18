//! Takes new connections, and new lines of those that it took before.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::time::Duration;

use anyccl_plugin_api::abi::Greeting;
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::Instant;
use rustix::event::PollFlags;

use crate::line::{Line, receiver_probing};
use crate::receiver::{Receiver, dismiss};
use crate::wire::{Hello, Id};
use anyccl_socket::{Shared, SharedCell, Task, Waker};

/// The pause after the listener has failed, such as for want of descriptors.
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// Such a failure often passes, so `accept` reports only one that lasts this long.
const REPORT_AFTER: Duration = Duration::from_secs(2);
/// How often unfinished handshakes are looked at, so that the listener drops the stale ones.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// A listener, and all who have come through it.
#[derive(Debug)]
pub(crate) struct AcceptQueue {
    socket: anyccl_socket::Listener,
    /// How many descriptors the listener has when nobody is calling.
    listening: usize,
    patience: Duration,
    /// They have proved the key, and their hellos are on the way.
    unnamed: Vec<Line>,
    /// Those that have ended stay, empty, so that their senders are not taken for new ones.
    known: HashMap<Id, SharedCell<Receiver>>,
    /// Not yet accepted. Nothing, once the listener is dropped.
    arrived: Option<VecDeque<(Shared<Receiver>, Greeting)>>,
    /// Why the listener lets nobody in, and since when.
    trouble: Option<(Error, Instant)>,
}

impl AcceptQueue {
    pub(crate) fn new(socket: anyccl_socket::Listener, patience: Duration) -> Self {
        Self {
            listening: socket.descriptors().count(),
            socket,
            patience,
            unnamed: Vec::new(),
            known: HashMap::new(),
            arrived: Some(VecDeque::new()),
            trouble: None,
        }
    }

    /// The oldest connection that has not been accepted.
    pub(crate) fn pop(&mut self) -> Result<Option<(Shared<Receiver>, Greeting)>> {
        let next = self.arrived.as_mut().and_then(VecDeque::pop_front);
        match &self.trouble {
            Some((error, since))
                if next.is_none() && since.elapsed() > REPORT_AFTER.min(self.patience) =>
            {
                Err(error.clone())
            }
            _ => Ok(next),
        }
    }

    /// From now on only accepted connections get new sockets.
    pub(crate) fn refuse_new(&mut self) {
        self.arrived = None;
    }

    fn let_in(&mut self) -> Result<()> {
        while let Some(session) = self.socket.accept()? {
            self.unnamed
                .push(Line::new(session, receiver_probing(self.patience)));
        }
        Ok(())
    }

    fn hear_hellos(&mut self, waker: &Waker) {
        for mut line in mem::take(&mut self.unnamed) {
            match line.hear_hello() {
                Ok(Some(hello)) => {
                    waker.unwatch(&line);
                    self.direct(&hello, line);
                }
                Ok(None) => self.unnamed.push(line),
                // Its sender calls again, if it is still there.
                Err(_) => {}
            }
        }
    }

    /// Any line may be the first that is heard of a connection, since a reset can lose a hello.
    fn direct(&mut self, hello: &Hello, line: Line) {
        if !self.known.contains_key(&hello.id) {
            let Some(arrived) = &mut self.arrived else {
                return dismiss(line);
            };
            let receiver = Shared::new(Receiver::new(hello, &line, self.patience));
            self.known.insert(hello.id, receiver.cell());
            let bytes = bytemuck::cast(hello.greeting);
            arrived.push_back((receiver, Greeting { bytes }));
        }
        match &mut *self.known[&hello.id].lock() {
            Some(receiver) => receiver.adopt(hello, line),
            None => dismiss(line),
        }
    }

    fn watch(&self, waker: &Waker) -> Result<()> {
        (self.socket.descriptors()).try_for_each(|socket| waker.watch(socket, PollFlags::IN))?;
        (self.unnamed.iter()).try_for_each(|line| waker.watch(line, PollFlags::IN))
    }
}

impl Task for AcceptQueue {
    fn run(&mut self, waker: &Waker, _: bool) -> Option<Instant> {
        let outcome = self.let_in();
        self.hear_hellos(waker);
        let now = Instant::now();
        let Err(error) = outcome.and_then(|()| self.watch(waker)) else {
            self.trouble = None;
            let has_callers = self.socket.descriptors().count() > self.listening;
            return has_callers.then_some(now + SWEEP_INTERVAL);
        };
        // A sender may be waiting for a line while nobody calls `accept`, and would for ever.
        let (error, since) = self.trouble.get_or_insert((error, now));
        if now - *since > self.patience {
            for receiver in self.known.values() {
                if let Some(receiver) = &mut *receiver.lock() {
                    receiver.fail(error.clone());
                }
            }
        }
        Some(now + RETRY_AFTER)
    }
}
