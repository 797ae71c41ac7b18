//! One listener with its sockets and dials. It turns their readiness into inputs, and carries out
//! actions.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use anyccl_settings::Settings;
use anyccl_socket::{
    Channel, Dial, Endpoint, Interface, Key, Listener, Network, PreSharedKey, Session, explain,
};
use polling::{Event, Events, Poller};
use rustix::event::PollFlags;

use super::thread::{ControlThread, Waker};
use crate::connection::{
    Action, Connections, DialStatus, Input, Machine, Socket, SocketId, Timeouts,
};
use crate::{Instant, PeerId, Result, relay};

pub(super) struct Reactor {
    network: Network,
    key: PreSharedKey,
    pub listener: Option<Listener>,
    /// By descriptor, which is also the key of their events.
    sockets: HashMap<SocketId, Channel>,
    dials: BTreeMap<PeerId, Dial>,
    has_new_dial: bool,
    /// Whether a limit, such as on descriptors, is waited out. Otherwise it is an error at once.
    pub outlasts_limits: bool,
    /// Whether the listener has met one, and so is tried on a timer: it would stay ready for ever.
    pub is_listener_blocked: bool,
    poller: Arc<Poller>,
    /// The high half of its keys there.
    number: u32,
    /// The keys that are ready.
    pub ready: Vec<u32>,
    /// The keys whose interest must be renewed before the next sleep.
    unarmed: Vec<usize>,
}

const PROTOCOL_ID: [u8; 8] = *b"anycctl1";
/// The keys of all descriptors of the listener, and of all dials.
const LISTENER: usize = u32::MAX as usize - 1;
const DIALS: usize = u32::MAX as usize - 2;
/// A dial has timers of its own, and so is advanced at least this often.
const WHILE_DIALLING: Duration = Duration::from_millis(20);
const WHILE_BLOCKED: Duration = Duration::from_millis(100);
const LONGEST_FRAME: usize = 64 << 20;
/// Every IP path carries packets of this size, so a wrong MTU cannot make a rank look silent.
const SMALLEST_MTU: u32 = 576;

impl Reactor {
    /// Listens on a free port, or else `at` the endpoint that others expect.
    pub fn bind(
        settings: &Settings,
        interfaces: Vec<Interface>,
        key: &Key,
        at: Option<&Endpoint>,
    ) -> Result<(Self, Connections)> {
        Self::new(settings, interfaces, key, |network, key| {
            let Some(at) = at else {
                return Ok(Listener::bind(network, key)?);
            };
            let listener = match relay::take_hub(at.port) {
                Some(mut hub) => {
                    hub.reopen(key, at.id);
                    hub
                }
                None => Listener::bind_at(network, key, at)?,
            };
            Ok((listener, at.clone()))
        })
    }

    /// Listens on a port that other communicators of the `thread` may share. `waker` is that of the
    /// task that the reactor will belong to.
    pub fn bind_among(
        settings: &Settings,
        interfaces: Vec<Interface>,
        key: &Key,
        thread: &ControlThread,
        waker: Waker,
    ) -> Result<(Self, Connections)> {
        let (reactor, connections) = Self::new(settings, interfaces, key, |network, key| {
            let start = || anyccl_socket::Reactor::start("anyccl-accept").map(Arc::new);
            Ok((thread.ports.lock()).listen(network, key, start, relay::serve)?)
        })?;
        // Its own poller goes when it moves to the thread.
        let poller = Arc::downgrade(&reactor.poller);
        let wake = move || {
            let _ = poller.upgrade().map(|poller| poller.notify());
            waker.wake();
        };
        reactor
            .listener
            .as_ref()
            .expect("it is new")
            .wake_with(wake);
        Ok((reactor, connections))
    }

    fn new(
        settings: &Settings,
        interfaces: Vec<Interface>,
        key: &Key,
        listen: impl FnOnce(&Network, &PreSharedKey) -> Result<(Listener, Endpoint)>,
    ) -> Result<(Self, Connections)> {
        let network = Network {
            interfaces,
            ports: settings.port_range.clone(),
            // The connections have timeouts of their own.
            patience: Duration::MAX,
            tag: Some(relay::tag()?),
            entrance: relay::entrance(),
        };
        let key = PreSharedKey::new(PROTOCOL_ID, key, settings.encrypt);
        let (mut listener, endpoint) = listen(&network, &key)?;
        relay::serve(&mut listener);
        let poller = Poller::new().map_err(|error| explain("cannot make an epoll set", error))?;
        let reactor = Self {
            network,
            key,
            listener: Some(listener),
            sockets: HashMap::new(),
            dials: BTreeMap::new(),
            has_new_dial: false,
            outlasts_limits: false,
            is_listener_blocked: false,
            poller: Arc::new(poller),
            number: 0,
            ready: Vec::new(),
            unarmed: vec![LISTENER],
        };
        let timeouts = Timeouts {
            silence: settings.silence_timeout,
            stopped: settings.stopped_timeout,
            crowding: 1,
        };
        let connections = Connections::new(endpoint, timeouts, Instant::now());
        Ok((reactor, connections))
    }

    /// Has a poller that it shares watch its descriptors from now on.
    pub fn move_to(&mut self, poller: Arc<Poller>, number: u32) {
        (self.poller, self.number) = (poller, number);
        self.unarmed = Vec::from_iter(self.sockets.keys().copied().chain([LISTENER]));
    }

    /// Has its dials use the relays that the process has now.
    pub fn use_relays(&mut self) {
        self.network.entrance = relay::entrance();
    }

    /// A dial that is no part of any connection, to find out whether a listener is there.
    pub fn probe(&self, endpoint: &Endpoint, patience: Duration) -> Dial {
        let network = Network {
            patience,
            ..self.network.clone()
        };
        Dial::new(&network, &self.key, endpoint)
    }

    /// Carries out a machine's actions, sleeps for at most `timeout`, and advances the machine.
    pub fn drive(&mut self, machine: &mut impl Machine, timeout: Duration) -> Result<()> {
        self.flush(machine.connections());
        let deadline = machine.connections().deadline();
        let (deadline, armed) = self.watch(deadline.min(Instant::now() + timeout));
        let mut events = Events::new();
        let slept = (self.poller).wait(&mut events, Some(deadline - Instant::now()));
        let slept = slept.map_err(|error| explain("cannot wait for the control sockets", error));
        self.ready = events.iter().map(|event| event.key as u32).collect();
        let advanced = self.advance(machine);
        armed
            .and_then(|()| slept.map(drop).map_err(Into::into))
            .and(advanced)
    }

    /// Drives a machine that is closing to its end.
    pub fn drain(&mut self, machine: &mut impl Machine) {
        while !machine.connections().is_closed() && self.drive(machine, WHILE_DIALLING).is_ok() {}
    }

    pub fn flush(&mut self, connections: &mut Connections) {
        for action in connections.actions() {
            match action {
                Action::Dial(endpoint, proved) => {
                    let dial = match proved {
                        Some(address) => Dial::redial(&self.network, &self.key, &endpoint, address),
                        None => Dial::new(&self.network, &self.key, &endpoint),
                    };
                    self.dials.insert(endpoint.id, dial.with_mtu(SMALLEST_MTU));
                    self.has_new_dial = true;
                }
                Action::TrustRefusals(peer) => {
                    if let Some(dial) = self.dials.get_mut(&peer) {
                        dial.believe_refusals();
                    }
                }
                Action::CancelDial(peer) => drop(self.dials.remove(&peer)),
                Action::Send(id, frame) => {
                    if let Some(channel) = self.sockets.get_mut(&id) {
                        channel.send(&frame);
                        self.unarmed.extend((!channel.is_flushed()).then_some(id));
                    }
                }
                Action::Reset(id) => {
                    if let Some(channel) = self.sockets.remove(&id) {
                        channel.reset();
                    }
                }
            }
        }
    }

    /// Has the poller watch its descriptors. Returns when it must advance, which is by `deadline`.
    pub fn watch(&mut self, mut deadline: Instant) -> (Instant, Result<()>) {
        if std::mem::take(&mut self.has_new_dial) {
            deadline = Instant::now();
        } else if !self.dials.is_empty() {
            deadline = deadline.min(Instant::now() + WHILE_DIALLING);
        } else if self.is_listener_blocked {
            deadline = deadline.min(Instant::now() + WHILE_BLOCKED);
        }
        let armed = self.arm();
        let armed =
            armed.map_err(|error| explain("cannot watch the control sockets", error).into());
        (deadline, armed)
    }

    /// Passes on what the last sleep found. An error is this host's own, such as a limit.
    pub fn advance(&mut self, machine: &mut impl Machine) -> Result<()> {
        let now = Instant::now();
        let mut inputs = Vec::new();
        let keys = Vec::from_iter(self.ready.drain(..).map(|key| key as usize));
        for &key in &keys {
            self.receive(key, &mut inputs);
        }
        // These come last, so that a peer's last messages are ahead of its listener's refusal.
        let shares_port = self.listener.as_ref().is_some_and(Listener::shares_port);
        let accepted = match shares_port || self.is_listener_blocked || keys.contains(&LISTENER) {
            true => self.accept(&mut inputs),
            false => Ok(()),
        };
        let dialled = self.advance_dials(&mut inputs);
        for input in inputs {
            machine.connections().handle(input, now);
        }
        machine.advance(now);
        accepted.and(dialled)
    }

    fn receive(&mut self, id: SocketId, inputs: &mut Vec<Input>) {
        let Some(channel) = self.sockets.get_mut(&id) else {
            return;
        };
        let error = loop {
            match channel.receive() {
                Ok(Some(frame)) => inputs.push(Input::Received(id, frame)),
                Ok(None) => return self.unarmed.push(id),
                Err(error) => break error,
            }
        };
        tracing::trace!(target: "BOOTSTRAP", "a control socket ended: {error}");
        inputs.push(Input::Ended(id, channel.was_closed()));
    }

    fn accept(&mut self, inputs: &mut Vec<Input>) -> Result<()> {
        while let Some(listener) = &mut self.listener {
            let accepted = listener.accept();
            relay::serve(listener);
            self.is_listener_blocked = accepted.is_err() && self.outlasts_limits;
            let socket = match accepted {
                Ok(Some(session)) => self.add(session),
                Ok(None) => break,
                Err(_) if self.is_listener_blocked => return Ok(()),
                Err(error) => {
                    self.listener = None;
                    return Err(error.into());
                }
            };
            inputs.push(Input::Accepted(socket));
            self.receive(socket.id, inputs);
        }
        self.unarmed.push(LISTENER);
        Ok(())
    }

    fn advance_dials(&mut self, inputs: &mut Vec<Input>) -> Result<()> {
        let mut outcome = Ok(());
        for (peer, mut dial) in std::mem::take(&mut self.dials) {
            let status = match dial.advance() {
                Ok(Some(session)) => DialStatus::Connected(self.add(session)),
                Err(error) if dial.is_refused() => DialStatus::Refused {
                    by_stranger: dial.met_stranger(),
                    detail: error.message,
                },
                Err(error) if self.outlasts_limits => {
                    self.dials.insert(peer, dial);
                    DialStatus::Blocked(error.into())
                }
                pending => {
                    outcome = outcome.and(pending.map(drop));
                    let status = DialStatus::Pending {
                        host_answers: dial.host_answers(),
                        problems: dial.problems(),
                    };
                    self.dials.insert(peer, dial);
                    status
                }
            };
            inputs.push(Input::Dial(peer, status));
        }
        Ok(outcome?)
    }

    fn add(&mut self, session: Session) -> Socket {
        let is_relayed = session.is_relayed;
        let channel = Channel::new(session, LONGEST_FRAME);
        // A relayed socket proves no address.
        let address = match is_relayed {
            true => Ipv4Addr::UNSPECIFIED.into(),
            false => channel.peer().ip(),
        };
        let is_own = |interface: &Interface| interface.address == address;
        let socket = Socket {
            id: channel.socket().as_raw_fd() as SocketId,
            address,
            is_remote: !address.is_loopback() && !self.network.interfaces.iter().any(is_own),
        };
        self.sockets.insert(socket.id, channel);
        self.unarmed.push(socket.id);
        socket
    }

    /// Each interest serves once. The listener and the dials also make and close descriptors.
    fn arm(&mut self) -> std::io::Result<()> {
        let arm = |descriptor: BorrowedFd<'_>, mut interest: Event| {
            interest.key |= (self.number as usize) << 32;
            self.poller.modify(descriptor, interest).or_else(|_| {
                // SAFETY: epoll forgets a descriptor when it is closed, and an event carries only a
                // key, so no event can lead to a closed one.
                unsafe { self.poller.add(&descriptor, interest) }
            })
        };
        // After an error they all stay on the list, and are armed the next time.
        for &key in &self.unarmed {
            if let Some(channel) = self.sockets.get(&key) {
                let interest = Event::new(key, true, !channel.is_flushed());
                arm(channel.socket().as_fd(), interest)?;
            } else if let Some(listener) = self.listener.as_ref().filter(|_| key == LISTENER) {
                let mut descriptors = listener.descriptors();
                descriptors.try_for_each(|each| arm(each, Event::readable(LISTENER)))?;
            }
        }
        self.unarmed.clear();
        for (descriptor, flags) in self.dials.values().flat_map(Dial::sockets) {
            let is_connecting = flags.contains(PollFlags::OUT);
            arm(descriptor, Event::new(DIALS, !is_connecting, is_connecting))?;
        }
        Ok(())
    }
}
