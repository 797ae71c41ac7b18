//! The connections of one listener: of a rank, or of a rendezvous.
//!
//! A connection delivers each message once and in order, whatever becomes of the sockets under it,
//! and reports when its peer is lost. Nothing here does I/O or reads a clock. The driver passes in
//! what happens on the network as [`Input`]s, and carries out the [`Action`]s.

mod io;
mod liveness;
mod peer;
mod resend;
mod sharing;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use anyccl_socket::Endpoint;
pub use io::{Action, DialStatus, Input, Socket, SocketId};
pub(crate) use io::{Cause, Event, Loss};
pub use liveness::Timeouts;
use peer::{Connection, Context};
use resend::Frame;
pub use sharing::PeerProcesses;

use crate::message::{Message, encode};
use crate::{Instant, PeerId};

/// A state machine that talks over [`Connections`], as its driver sees it.
pub trait Machine {
    /// For the driver to pass inputs to, and to take actions from.
    fn connections(&mut self) -> &mut Connections;

    /// Reacts to the inputs so far and to the time. It must be called again by the
    /// [`deadline`](Connections::deadline).
    fn advance(&mut self, now: Instant);
}

/// The connections of one listener.
pub struct Connections {
    pub(crate) context: Context,
    pub(crate) peers: BTreeMap<PeerId, Connection>,
    /// Accepted sockets that have yet to say whose they are, and when each came.
    accept_queue: BTreeMap<SocketId, (Socket, Instant)>,
    next_heartbeat: Instant,
    next_check: Instant,
}

const LONGEST_HELLO: Duration = Duration::from_secs(120);

impl Connections {
    /// `endpoint` is that of the own listener, at which peers dial back.
    pub fn new(endpoint: Endpoint, timeouts: Timeouts, now: Instant) -> Self {
        Self {
            context: Context {
                endpoint,
                timeouts,
                now,
                tolerates_silence: false,
                close_by: None,
                owners: BTreeMap::new(),
                actions: Vec::new(),
                events: VecDeque::new(),
            },
            peers: BTreeMap::new(),
            accept_queue: BTreeMap::new(),
            next_heartbeat: now,
            next_check: now,
        }
    }

    /// Takes in one input. [`Machine::advance`] must follow the last of a batch.
    pub fn handle(&mut self, input: Input, now: Instant) {
        self.context.now = now;
        let owner = |id| self.context.owners.get(&id).copied();
        match input {
            Input::Accepted(socket) => drop(self.accept_queue.insert(socket.id, (socket, now))),
            Input::Dial(peer, status) => self.with(peer, |peer, cx| peer.handle_dial(status, cx)),
            Input::Received(id, frame) => match owner(id) {
                Some(peer) => self.with(peer, |peer, cx| peer.receive(id, &frame, cx)),
                None => self.identify(id, &frame),
            },
            Input::Ended(id, was_closed) => match owner(id) {
                Some(peer) => self.with(peer, |peer, cx| peer.end(id, was_closed, cx)),
                None => self.identify(id, &[]),
            },
        }
    }

    /// What the driver has yet to do, in order.
    pub fn actions(&mut self) -> impl Iterator<Item = Action> {
        self.context.actions.drain(..)
    }

    /// When the next advance is due, even without an input. It is usually at most 100 ms after the last.
    pub fn deadline(&self) -> Instant {
        self.next_check.min(self.next_heartbeat)
    }

    /// From now on it waits, for at most `patience`, until its messages have been acknowledged.
    pub(crate) fn close(&mut self, patience: Duration) {
        self.context.close_by = Some(self.context.now + patience);
        self.next_check = self.context.now;
        self.request_acknowledgements();
    }

    /// Whether it has closed, so that the driver may drop its sockets.
    pub fn is_closed(&self) -> bool {
        let is_drained = || self.peers.values().all(Connection::is_drained);
        (self.context.close_by).is_some_and(|deadline| self.context.now >= deadline || is_drained())
    }

    /// Sends heartbeats and checks timeouts, if they are due.
    pub(crate) fn advance(&mut self, now: Instant) {
        let context = &mut self.context;
        context.now = now;
        if now >= self.next_check {
            self.next_check = now + context.timeouts.check_every();
            let is_late = |_: &_, (_, since): &mut (_, Instant)| now - *since > LONGEST_HELLO;
            for (id, _) in self.accept_queue.extract_if(.., is_late) {
                context.reset(id);
            }
            for peer in self.peers.values_mut() {
                self.next_check = self.next_check.min(peer.advance(context));
            }
        }
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + context.timeouts.heartbeat();
            for peer in self.peers.values_mut() {
                peer.beat(context);
            }
        }
    }

    /// Opens a connection, unless there is one.
    pub(crate) fn connect(&mut self, endpoint: &Endpoint) -> PeerId {
        let now = self.context.now;
        let new = || Connection::new(endpoint.clone(), now);
        self.peers.entry(endpoint.id).or_insert_with(new);
        self.next_check = now;
        endpoint.id
    }

    pub(crate) fn send(&mut self, peers: impl IntoIterator<Item = PeerId>, message: &Message) {
        let body = encode(message);
        for peer in peers {
            if let Some(peer) = self.peers.get_mut(&peer) {
                if peer.is_asleep() {
                    self.next_check = self.context.now;
                }
                peer.send(&body, &mut self.context);
            }
        }
    }

    /// Stops dialling a peer and reporting its loss. Messages still pass while a socket lasts.
    pub(crate) fn retire(&mut self, peer: PeerId) {
        if let Some(peer) = self.peers.get_mut(&peer) {
            peer.retire(&mut self.context);
        }
    }

    /// Lets a connection sleep while it is idle, if the peer does too.
    pub(crate) fn let_sleep(&mut self, peer: PeerId) {
        self.with(peer, |peer, context| peer.let_sleep(context.now));
    }

    /// Whether it sleeps, and is no neighbour's, which gossip must wake.
    pub(crate) fn is_asleep(&self, peer: PeerId) -> bool {
        (self.peers.get(&peer)).is_some_and(|peer| peer.is_asleep() && !peer.is_kept)
    }

    /// Keeps a connection awake, and makes sure that the death of a peer on another host shows at once.
    pub(crate) fn keep_sentinel(&mut self, peer: PeerId) {
        self.with(peer, Connection::keep_sentinel);
    }

    /// Notes that a peer has said that its process is about to end.
    pub(crate) fn expect_exit(&mut self, peer: PeerId) {
        self.with(peer, |peer, _| peer.is_exiting = true);
    }

    /// Whether a peer has ever answered.
    pub(crate) fn has_connected(&self, peer: PeerId) -> bool {
        self.peers.get(&peer).is_some_and(|peer| peer.has_connected)
    }

    /// Whether a peer has all that it was sent, or cannot be expected to say so.
    pub(crate) fn has_delivered(&self, id: PeerId) -> bool {
        self.peers.get(&id).is_none_or(|peer| {
            // A stopped peer finds the messages in its socket, if it has one.
            let is_stopped = self.stopped_for(id).is_some() && !peer.sockets.is_empty();
            let is_mute = !(peer.has_connected || peer.has_slept) || peer.is_exiting || is_stopped;
            peer.is_drained() || is_mute
        })
    }

    /// Has the peers acknowledge their messages now, and not with their next heartbeats.
    pub(crate) fn request_acknowledgements(&mut self) {
        for peer in self.peers.values().filter(|peer| !peer.is_drained()) {
            peer.send_heartbeat(true, &mut self.context);
        }
    }

    /// Whether a peer's host has been silent for more than half as long as it may be.
    pub(crate) fn is_suspect(&self, peer: PeerId) -> bool {
        let limit = self.context.timeouts.silence.unwrap_or(Duration::MAX);
        let silence = |peer: &Connection| peer.liveness.silent_for(self.context.now);
        let awake = self.peers.get(&peer).filter(|peer| !peer.is_asleep());
        awake.map(silence) > Some(limit / 2)
    }

    /// For how long a peer has been silent, if its host answers.
    pub(crate) fn stopped_for(&self, peer: PeerId) -> Option<Duration> {
        let Context { now, timeouts, .. } = self.context;
        let peer = self.peers.get(&peer)?;
        let time = peer.liveness.stopped_for(timeouts, now);
        time.filter(|_| peer.limit(now).is_none())
    }

    /// Whether a limit, such as on descriptors, holds up one of its dials.
    pub(crate) fn are_blocked(&self) -> bool {
        (self.peers.values()).any(|peer| peer.limit(self.context.now).is_some())
    }

    /// Hands an accepted socket to the connection that its first frame names, or else resets it.
    fn identify(&mut self, socket: SocketId, frame: &[u8]) {
        let Some((socket, _)) = self.accept_queue.remove(&socket) else {
            return;
        };
        match postcard::from_bytes(frame) {
            Ok(Frame::Hello(endpoint)) => {
                let id = endpoint.id;
                let new = || Connection::new(endpoint, self.context.now);
                self.peers.entry(id).or_insert_with(new);
                self.with(id, |peer, context| peer.add_socket(socket, context));
            }
            Ok(Frame::Sentinel(id)) if self.peers.contains_key(&id) => {
                self.with(id, |peer, context| peer.add_sentinel(socket, context));
            }
            _ => self.context.reset(socket.id),
        }
    }

    /// Changes a connection, and has it dial if it now must. Timeouts wait for `advance`, since
    /// later inputs of the batch may show that the peer is alive.
    fn with(&mut self, peer: PeerId, change: impl FnOnce(&mut Connection, &mut Context)) {
        if let Some(peer) = self.peers.get_mut(&peer) {
            change(peer, &mut self.context);
            self.next_check = self.next_check.min(peer.dial_if_needed(&mut self.context));
        }
    }
}

/// Reads bytes as a frame and as a message, for fuzzing. Returns whether they are either.
#[doc(hidden)]
pub fn parse_control_message(bytes: &[u8]) -> bool {
    let frame = postcard::from_bytes::<Frame<'_>>(bytes);
    frame.is_ok() | postcard::from_bytes::<Message>(bytes).is_ok()
}
