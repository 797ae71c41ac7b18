//! The pipes of one-sided calls, and what ranks ask each other before the first of them.
//!
//! Registering a window tells no one. An origin asks for its size over the control plane before its
//! first put there, and the answer also says where to connect.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyccl_control::Members;
use anyccl_diagnosis::GRACE;
use anyccl_host::{Listener, NetContext};
use anyccl_planner::{LinkClass, LinkKey, Rank};
use anyccl_plugin_api::abi::{Address, Credentials};
use anyccl_process::Instant;
use anyccl_socket::Key;
use anyccl_topology::Topology;
use serde::{Deserialize, Serialize};

use super::WindowId;
use super::pipe::Pipe;
use crate::link::{Port, greeting};
use crate::{Error, Result};

/// One of a rank's ports. It listens for pipes only once a peer has asked.
pub(crate) struct Transport {
    net: Arc<NetContext>,
    index: u32,
    credentials: Credentials,
    listener: Option<(Listener, Address)>,
}

#[derive(Serialize, Deserialize)]
enum Message {
    /// `None` asks only for the address.
    Question(Option<WindowId>),
    /// With the window's size unless it has been deregistered, and the address.
    Answer(Option<WindowId>, Option<u64>, Vec<u8>),
}

pub(crate) struct Peers {
    members: Arc<Members>,
    topology: Arc<Topology>,
    secret: Key,
    transports: Vec<Transport>,
    pub(super) outgoing: BTreeMap<Rank, Pipe>,
    pub(super) incoming: BTreeMap<Rank, Pipe>,
    /// What this rank has asked, with each answer that has come.
    asked: BTreeMap<(Option<WindowId>, Rank), Option<Option<u64>>>,
    /// Questions about windows that this rank has yet to register.
    unanswered: Vec<(Rank, Option<WindowId>)>,
    /// The peers that have been given an address, and whose pipes have yet to arrive.
    expected: BTreeSet<Rank>,
    /// For the control plane.
    pub(super) outbox: Vec<(Rank, Vec<u8>)>,
    /// The pipes that have failed, by peer and whether they send. Their frames can still be read.
    broken: BTreeMap<(Rank, bool), (Error, Instant)>,
}

impl Transport {
    pub fn of(port: &Port) -> Self {
        Self {
            net: port.net.clone(),
            index: port.index,
            credentials: port.credentials,
            listener: None,
        }
    }
}

impl Peers {
    pub fn new(
        members: Arc<Members>,
        topology: Arc<Topology>,
        secret: &Key,
        transports: Vec<Transport>,
    ) -> Self {
        Self {
            members,
            topology,
            secret: secret.derive("one-sided", &[]),
            transports,
            outgoing: BTreeMap::new(),
            incoming: BTreeMap::new(),
            asked: BTreeMap::new(),
            unanswered: Vec::new(),
            expected: BTreeSet::new(),
            outbox: Vec::new(),
            broken: BTreeMap::new(),
        }
    }

    /// What `peer` has answered about a window, or about none. The first call asks.
    pub(super) fn answer_of(
        &mut self,
        peer: Rank,
        window: Option<WindowId>,
    ) -> Option<Option<u64>> {
        *self.asked.entry((window, peer)).or_insert_with(|| {
            self.outbox.push((peer, encode(&Message::Question(window))));
            None
        })
    }

    pub(super) fn forget(&mut self, window: WindowId) {
        self.asked.retain(|key, _| key.0 != Some(window));
    }

    pub(super) fn handle(&mut self, peer: Rank, message: &[u8]) -> Result<()> {
        let damaged = || Error::remote(format_args!("{peer} has sent a damaged message"));
        match postcard::from_bytes(message).map_err(|_| damaged())? {
            Message::Question(window) => self.unanswered.push((peer, window)),
            Message::Answer(window, bytes, address) => {
                if !self.outgoing.contains_key(&peer) {
                    let bytes = address.try_into().map_err(|_| damaged())?;
                    self.connect(peer, &Address { bytes })?;
                }
                (self.asked.entry((window, peer))).and_modify(|answer| *answer = Some(bytes));
            }
        }
        Ok(())
    }

    /// Answers what it can. `size` is `None` for a window that is yet to be registered.
    pub(super) fn answer(&mut self, size: impl Fn(WindowId) -> Option<Option<u64>>) -> Result<()> {
        for (peer, window) in std::mem::take(&mut self.unanswered) {
            let Some(bytes) = window.map_or(Some(None), &size) else {
                self.unanswered.push((peer, window));
                continue;
            };
            let port = self.transport(peer);
            let (_, address) = match &mut port.listener {
                Some(listener) => listener,
                none => none.insert(port.net.listen(port.index, &port.credentials)?),
            };
            let answer = Message::Answer(window, bytes, address.bytes.to_vec());
            self.outbox.push((peer, encode(&answer)));
            if !self.incoming.contains_key(&peer) {
                self.expected.insert(peer);
            }
        }
        Ok(())
    }

    /// Takes new pipes, and moves the frames of all.
    pub(super) fn advance(&mut self) -> Result<()> {
        for port in &mut self.transports {
            // A listener fails for lack of descriptors, which the pipes that are made do not need.
            while !self.expected.is_empty()
                && let Some((listener, _)) = &mut port.listener
                && let Some((connection, greeting)) = listener.accept()?
            {
                if let Some(key) = greeting::read(&self.secret, self.members.rank, &greeting) {
                    let pipe = Pipe::new(connection, port.net.maps(), false);
                    self.incoming.entry(key.peer).or_insert(pipe);
                    self.expected.remove(&key.peer);
                }
            }
        }
        for (pipes, sends) in [(&mut self.outgoing, true), (&mut self.incoming, false)] {
            for (&peer, pipe) in pipes {
                if !self.broken.contains_key(&(peer, sends))
                    && let Err(error) = pipe.advance()
                {
                    self.broken.insert((peer, sends), (error, Instant::now()));
                }
            }
        }
        // A peer that has left fails only the calls that need it, and word of that gets time to come.
        let mut broken = self.broken.iter().map(|((peer, _), why)| (*peer, why));
        match broken.find(|(peer, why)| why.1.elapsed() > 5 * GRACE && !self.has_left(*peer)) {
            Some((peer, (error, _))) => Err(error.clone().within(format_args!(
                "lost the one-sided connection with {}",
                self.members.describe(peer)
            ))),
            None => Ok(()),
        }
    }

    /// The peers that would lose frames if this rank went now.
    pub(super) fn undelivered(&mut self) -> Vec<Rank> {
        let pipes = self.outgoing.iter_mut();
        let mut peers = Vec::from_iter(pipes.filter_map(|(&peer, pipe)| {
            (self.broken.contains_key(&(peer, true)) || !pipe.is_delivered()).then_some(peer)
        }));
        peers.retain(|&peer| !self.has_left(peer));
        peers
    }

    pub(super) fn disconnect(&mut self) {
        self.outgoing.clear();
        self.incoming.clear();
        self.transports.clear();
    }

    fn has_left(&self, peer: Rank) -> bool {
        self.members.exit(peer).is_some()
    }

    fn connect(&mut self, peer: Rank, address: &Address) -> Result<()> {
        let key = LinkKey {
            peer,
            class: LinkClass(0),
            channel: 0,
        };
        let greeting = greeting::write(&self.secret, self.members.rank, key);
        let port = self.transport(peer);
        let connection = (port.net).connect(port.index, &port.credentials, address, &greeting)?;
        let pipe = Pipe::new(connection, port.net.maps(), true);
        self.outgoing.insert(peer, pipe);
        Ok(())
    }

    fn transport(&mut self, peer: Rank) -> &mut Transport {
        let name = self.topology.route(self.members.rank, peer).transport;
        let mut all = self.transports.iter_mut();
        (all.find(|port| port.net.plugin.name == name))
            .expect("a route's transport is one that both ranks have")
    }
}

fn encode(message: &Message) -> Vec<u8> {
    postcard::to_stdvec(message).expect("it is plain data")
}
