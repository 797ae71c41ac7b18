//! Takes new connections, and new sockets of those that it took before.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::time::Duration;

use anyccl_plugin_api::abi::Greeting;
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::Instant;
use rustix::event::PollFlags;

use crate::receiver::{Receiver, send_gone};
use crate::socket::{Socket, receiver_probing};
use crate::wire::{Hello, Id};
use anyccl_socket::{Shared, SharedCell, Task, Waker};

/// The pause after the listener has failed, such as for lack of descriptors.
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// Such a failure often passes, so `accept` reports only one that lasts this long.
const REPORT_AFTER: Duration = Duration::from_secs(2);
/// How often unfinished handshakes are checked, so that the listener drops the stale ones.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// A listening socket, and the connections that it has accepted.
#[derive(Debug)]
pub(crate) struct AcceptQueue {
    socket: anyccl_socket::Listener,
    /// How many descriptors the listener has when no handshake is under way.
    listening: usize,
    patience: Duration,
    /// Sockets whose peers have proved the key, and whose hellos have yet to arrive.
    awaiting_hello: Vec<Socket>,
    /// Connections that have ended keep an empty entry, so that their senders are not taken for new
    /// ones.
    known: HashMap<Id, SharedCell<Receiver>>,
    /// Not yet accepted. `None` once the listener is dropped.
    arrived: Option<VecDeque<(Shared<Receiver>, Greeting)>>,
    /// Why the listener cannot accept, and since when.
    failure: Option<(Error, Instant)>,
}

impl AcceptQueue {
    pub(crate) fn new(socket: anyccl_socket::Listener, patience: Duration) -> Self {
        Self {
            listening: socket.descriptors().count(),
            socket,
            patience,
            awaiting_hello: Vec::new(),
            known: HashMap::new(),
            arrived: Some(VecDeque::new()),
            failure: None,
        }
    }

    /// Must come before any sender knows the address.
    pub(crate) fn wake_with(&self, waker: Waker) {
        self.socket.wake_with(move || waker.wake());
    }

    /// The oldest connection that has not been accepted.
    pub(crate) fn pop(&mut self) -> Result<Option<(Shared<Receiver>, Greeting)>> {
        let next = self.arrived.as_mut().and_then(VecDeque::pop_front);
        match &self.failure {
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

    fn accept_sockets(&mut self) -> Result<()> {
        while let Some(session) = self.socket.accept()? {
            self.awaiting_hello
                .push(Socket::new(session, receiver_probing(self.patience)));
        }
        Ok(())
    }

    fn receive_hellos(&mut self, waker: &Waker) {
        for mut socket in mem::take(&mut self.awaiting_hello) {
            match socket.receive_hello() {
                Ok(Some(hello)) => {
                    waker.unwatch(&socket);
                    self.route(&hello, socket);
                }
                Ok(None) => self.awaiting_hello.push(socket),
                // Its sender redials, if it is still there.
                Err(_) => {}
            }
        }
    }

    /// Any socket may be the first to arrive for a connection, since a reset can lose a hello.
    fn route(&mut self, hello: &Hello, socket: Socket) {
        if !self.known.contains_key(&hello.id) {
            let Some(arrived) = &mut self.arrived else {
                return send_gone(socket);
            };
            let receiver = Shared::new(Receiver::new(hello, &socket, self.patience));
            self.known.insert(hello.id, receiver.cell());
            let bytes = bytemuck::cast(hello.greeting);
            arrived.push_back((receiver, Greeting { bytes }));
        }
        match &mut *self.known[&hello.id].lock() {
            Some(receiver) => receiver.adopt(hello, socket),
            None => send_gone(socket),
        }
    }

    fn watch(&self, waker: &Waker) -> Result<()> {
        (self.socket.descriptors()).try_for_each(|socket| waker.watch(socket, PollFlags::IN))?;
        (self.awaiting_hello.iter()).try_for_each(|socket| waker.watch(socket, PollFlags::IN))
    }
}

impl Task for AcceptQueue {
    fn run(&mut self, waker: &Waker, _: bool) -> Option<Instant> {
        let outcome = self.accept_sockets();
        self.receive_hellos(waker);
        let now = Instant::now();
        let Err(error) = outcome.and_then(|()| self.watch(waker)) else {
            self.failure = None;
            let has_handshakes = self.socket.descriptors().count() > self.listening;
            return has_handshakes.then_some(now + SWEEP_INTERVAL);
        };
        // The receivers go on. A sender that needs a new socket is told by the listener, and fails.
        self.failure.get_or_insert((error, now));
        Some(now + RETRY_AFTER)
    }
}
