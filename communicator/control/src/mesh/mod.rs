//! One rank's share of a running communicator's control plane, without I/O or a clock.
//!
//! Each rank connects to the ranks 1, 2, 4, ... places after it. So it has O(log n) connections, an
//! all-gather takes O(log n) rounds, and gossip reaches every rank round any one that is gone. It
//! opens more only to a rank that it has a message for, and past ranks that have left. Those for a
//! message sleep while they are idle. So do the others, if the meshes of a process [share](Mesh::share).

mod all_gather;
mod detector;
mod reachability;
mod shrink;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub use all_gather::{AllGather, Gathering};
use reachability::Reachability;
pub use shrink::Shrink;

use crate::connection::{self, Connections, Machine, PeerProcesses};
use crate::contact::neighbours;
use crate::message::Message;
use crate::{Contact, Error, ExitReason, Instant, Members, PeerId, Rank, Welcome};

/// One rank's connections to the others, and the protocols that run over them.
pub struct Mesh {
    /// What has happened, until the layer above takes it.
    pub events: Vec<Event>,
    /// The layer above starts and polls this and the next two, and `advance` sends their messages.
    pub all_gather: AllGather,
    /// For a thread that runs beside the program's calls, and so cannot share their order.
    pub aside: AllGather,
    /// It works even after a failure.
    pub shrink: Shrink,
    connections: Connections,
    /// Whether more than heartbeats has come, until the driver takes that.
    pub(crate) has_news: bool,
    pub(crate) members: Arc<Members>,
    /// The time of the last advance.
    now: Instant,
    peers: BTreeMap<Rank, PeerId>,
    ranks: BTreeMap<PeerId, Rank>,
    /// The first rank after this one that has not left, and when to connect to it.
    successor: (Rank, Instant),
    /// The exits that are yet to be passed on.
    new_exits: Vec<(Rank, ExitReason)>,
    /// What the neighbours have been told of this rank.
    pub(crate) failure: Option<Error>,
    own_exit: Option<ExitReason>,
    pub(crate) is_exiting: bool,
    reachability: Reachability,
    /// Whether this rank has found that it is the one that is cut off.
    is_cut_off: bool,
    /// The neighbours that a warning has named as stopped, until they run again.
    stopped: BTreeSet<Rank>,
}

/// What the layer above must react to. It reads exits from the [`Members`].
#[derive(Debug)]
pub enum Event {
    /// Another rank has sent these bytes.
    Payload(Rank, Vec<u8>),
    /// Another rank has reported that the communicator has failed.
    RemoteFailure(Error),
    /// This rank cannot go on.
    LocalFailure(Error),
}

/// Ranks mostly leave together, and then nobody need find a way round those that were first.
const REPAIR_AFTER: Duration = Duration::from_millis(200);
/// How long a rank that has not finished waits for its last messages to arrive. An abort may close
/// two meshes, and must return within a second.
const HASTY_CLOSE: Duration = Duration::from_millis(250);

impl Mesh {
    /// `connections` are those with which the rank got its `welcome`.
    pub fn new(mut connections: Connections, members: Arc<Members>, welcome: &Welcome) -> Self {
        let now = connections.context.now;
        let Members { rank, size, .. } = *members;
        if welcome.is_local {
            connections.context.timeouts = connections.context.timeouts.on_one_host(size);
        }
        let mut mesh = Self {
            successor: (Rank((rank.0 + 1) % size), now + REPAIR_AFTER),
            reachability: Reachability::new(rank, connections.context.timeouts.longest_silence()),
            connections,
            has_news: false,
            now,
            peers: BTreeMap::new(),
            ranks: BTreeMap::new(),
            events: Vec::new(),
            new_exits: Vec::new(),
            failure: None,
            own_exit: None,
            is_exiting: false,
            is_cut_off: false,
            stopped: BTreeSet::new(),
            all_gather: AllGather::new(rank, size, Message::Gathered),
            aside: AllGather::new(rank, size, Message::GatheredAside),
            shrink: Shrink::new(members.clone()),
            members,
        };
        for (rank, contact) in neighbours(rank, size).zip(&welcome.neighbours) {
            mesh.connect(rank, contact);
        }
        mesh
    }

    /// The ranks to which it keeps connections, unless they have left.
    pub fn neighbours(&self) -> Vec<Rank> {
        let ranks = self.present().map(|(rank, _)| rank);
        Vec::from_iter(ranks.filter(|&rank| self.is_neighbour(rank) || rank == self.successor.0))
    }

    /// Sends bytes of the layer above to any rank.
    pub fn send_payload(&mut self, rank: Rank, payload: Vec<u8>) {
        let peer = self.reach(rank);
        self.connections.send(peer, &Message::Payload(payload));
    }

    /// Tells all ranks of the communicator's first failure, and then why this rank makes no more
    /// calls. What they have been told already is left out.
    pub fn announce(&mut self, failure: Option<Error>, exit: Option<ExitReason>) {
        if let Some(failure) = failure.filter(|_| self.failure.is_none()) {
            self.gossip(&Message::Failed(failure.clone()));
            self.failure = Some(failure);
        }
        // If the cut has just healed, word of a plain abort could get ahead of the eviction.
        let exit = exit.map(|exit| match exit {
            ExitReason::Aborted if self.is_cut_off => ExitReason::Silent,
            exit => exit,
        });
        if let Some(exit) = exit.filter(|_| exit != self.own_exit) {
            self.gossip(&self.exits_message([(self.members.rank, exit)]));
            self.own_exit = Some(exit);
        }
    }

    /// Tells the neighbours that the end of this process, when it comes, is no death. Returns
    /// whether they have all heard that, so call it until they have.
    pub fn announce_process_exit(&mut self) -> bool {
        if !std::mem::replace(&mut self.is_exiting, true) {
            self.gossip(&Message::Exiting);
            self.connections.request_acknowledgements();
        }
        let mut present = self.present();
        present.all(|(_, peer)| self.connections.has_delivered(peer))
    }

    /// Shares heartbeats with the driver's other meshes, among which this one has a `number`. While
    /// the layer above `is_idle`, a connection may sleep if another leads to the same process.
    ///
    /// Returns whether the mesh *rests*. It then need not advance until it has an input or a message,
    /// the layer above has work, or the [alarms](PeerProcesses::alarms) change.
    pub fn share(&mut self, processes: &mut PeerProcesses, number: u32, is_idle: bool) -> bool {
        let is_idle = is_idle
            && self.members.contacts.get().is_some()
            && self.members.exits.lock().is_empty()
            && self.failure.is_none()
            && self.own_exit.is_none()
            && !self.is_exiting;
        for (&rank, &peer) in &self.peers {
            if self.is_neighbour(rank) {
                let exit = self.members.gone(rank).map(|exit| exit.reason);
                (self.connections).share(processes, (number, peer), exit, is_idle);
            }
        }
        is_idle && self.connections.are_all_asleep()
    }

    /// From now on it only waits for its last messages to arrive. Returns for how long the rank
    /// itself should wait for that.
    pub fn close(&mut self) -> Duration {
        let timeouts = self.connections.context.timeouts;
        let patience = match self.own_exit {
            // A rank that has finished must not be taken for dead, and so waits out a cut.
            Some(ExitReason::Finished) => timeouts.longest_silence(),
            _ => HASTY_CLOSE,
        };
        // A connection that has slept has no socket in which they could wait for a slow peer.
        let longest = timeouts
            .longest_silence()
            .max(timeouts.stopped.unwrap_or_default());
        let is_waking = self.connections.are_waking();
        (self.connections).close(if is_waking { longest } else { patience });
        patience
    }

    fn handle_events(&mut self) {
        while let Some((peer, event)) = self.connections.context.events.pop_front() {
            self.has_news = true;
            match event {
                connection::Event::Message(message) => self.handle(peer, message),
                connection::Event::Lost(loss) => self.handle_loss(peer, &loss),
                connection::Event::Blocked(error) => self.handle_limit(peer, error),
                connection::Event::Woke if self.ranks.contains_key(&peer) => self.catch_up(peer),
                connection::Event::Woke => {}
            }
        }
    }

    fn handle(&mut self, peer: PeerId, message: Message) {
        let size = self.members.size;
        let Some(&rank) = self.ranks.get(&peer) else {
            if let Message::Hello(rank, host) = message
                && rank.0 < size
            {
                self.greet(rank, peer, host);
            }
            return;
        };
        match message {
            _ if self.ignores(rank) => {}
            Message::Reports(mut reports) => {
                reports.retain(|report| report.rank.0 < size);
                self.reachability.handle(reports, self.now);
            }
            Message::CutOff if !self.is_cut_off => self.spread_exit(rank, ExitReason::Silent),
            Message::Exiting => self.connections.expect_exit(peer),
            Message::Gathered(round, values) => self.all_gather.handle(round, values),
            Message::GatheredAside(round, values) => self.aside.handle(round, values),
            Message::Exits(exits) => {
                for (rank, reason, host) in exits.into_iter().filter(|exit| exit.0.0 < size) {
                    let host = host.map(|host| (rank, host));
                    self.members.hosts.lock().extend(host);
                    self.spread_exit(rank, reason);
                }
            }
            Message::Failed(error) | Message::Refused(error) => {
                self.events.push(Event::RemoteFailure(error));
            }
            Message::Payload(payload) => self.events.push(Event::Payload(rank, payload)),
            message => self.shrink.handle(rank, message),
        }
    }

    fn connect(&mut self, rank: Rank, contact: &Contact) {
        let peer = self.connections.connect(&contact.endpoint);
        self.greet(rank, peer, contact.host.clone());
    }

    /// Takes on a connection.
    fn greet(&mut self, rank: Rank, peer: PeerId, host: String) {
        self.members.hosts.lock().insert(rank, host);
        self.peers.insert(rank, peer);
        self.ranks.insert(peer, rank);
        if !self.is_neighbour(rank) {
            self.connections.let_sleep(peer);
        }
        self.catch_up(peer);
        if self.members.gone(rank).is_some() {
            self.connections.retire(peer);
        }
    }

    /// Says first who this is, and then what the peer may have missed, each message after its cause.
    fn catch_up(&mut self, peer: PeerId) {
        let own = self.members.rank;
        let exits = (self.members).exits_in_order(|reason| reason != ExitReason::Unknown);
        let messages = [
            self.members.host(own).map(|host| Message::Hello(own, host)),
            Some(self.exits_message(exits.iter().map(|exit| (exit.rank, exit.reason)))),
            self.failure.clone().map(Message::Failed),
            self.own_exit.map(|exit| self.exits_message([(own, exit)])),
            self.is_exiting.then_some(Message::Exiting),
        ];
        for message in messages.iter().flatten() {
            self.connections.send([peer], message);
        }
    }

    fn is_neighbour(&self, rank: Rank) -> bool {
        let distance = rank.0.abs_diff(self.members.rank.0);
        distance.is_power_of_two() || (self.members.size - distance).is_power_of_two()
    }

    /// The connection to any other rank, which is opened if need be.
    fn reach(&mut self, rank: Rank) -> Option<PeerId> {
        if rank != self.members.rank && !self.peers.contains_key(&rank) {
            self.connect(rank, self.members.clone().contact(rank)?);
        }
        let peer = *self.peers.get(&rank)?;
        if self.connections.is_asleep(peer) {
            self.catch_up(peer);
        }
        Some(peer)
    }

    /// Sends to every neighbour, and to those that count as gone, which may be stopped or closing.
    fn gossip(&mut self, message: &Message) {
        let peers = Vec::from_iter(self.awake().map(|(_, peer)| peer));
        self.connections.send(peers, message);
    }

    fn awake(&self) -> impl Iterator<Item = (Rank, PeerId)> {
        let peers = self.peers.iter().map(|(&rank, &peer)| (rank, peer));
        peers.filter(|&(_, peer)| !self.connections.is_asleep(peer))
    }

    fn present(&self) -> impl Iterator<Item = (Rank, PeerId)> {
        self.awake()
            .filter(|&(rank, _)| self.members.gone(rank).is_none())
    }

    /// Records an exit, and has it passed on if it is new.
    fn spread_exit(&mut self, rank: Rank, reason: ExitReason) {
        // Of itself, a rank learns only that the others have evicted it.
        let is_known = rank == self.members.rank && !reason.is_eviction();
        if is_known || !self.members.record_exit(rank, reason, self.now) {
            return;
        }
        self.new_exits.push((rank, reason));
        if let Some(&peer) = self.peers.get(&rank).filter(|_| !reason.still_answers()) {
            self.connections.retire(peer);
        }
    }

    fn exits_message(&self, exits: impl IntoIterator<Item = (Rank, ExitReason)>) -> Message {
        let with_host = |(rank, reason): (Rank, ExitReason)| {
            let host = reason.is_loss().then(|| self.members.host(rank));
            (rank, reason, host.flatten())
        };
        Message::Exits(exits.into_iter().map(with_host).collect())
    }

    /// Keeps the ranks that are left in one ring, so that each is watched and hears all gossip.
    fn repair_ring(&mut self) {
        let (successor, due) = &mut self.successor;
        while *successor != self.members.rank
            && let Some(exit) = self.members.gone(*successor)
        {
            *successor = Rank((successor.0 + 1) % self.members.size);
            if !matches!(exit.reason, ExitReason::Unknown | ExitReason::Vanished) {
                *due = self.now + REPAIR_AFTER;
            }
        }
        if self.now > *due
            && let Some(peer) = self.reach(self.successor.0)
        {
            self.connections.keep_sentinel(peer);
        }
    }
}

impl Machine for Mesh {
    fn connections(&mut self) -> &mut Connections {
        &mut self.connections
    }

    fn advance(&mut self, now: Instant) {
        self.now = now;
        // The messages come first, since they may be a reason to wait longer for a silent host.
        self.handle_events();
        self.connections.context.tolerates_silence = self.reachability.is_unsettled(now);
        self.connections.advance(now);
        self.handle_events();
        if self.connections.context.close_by.is_some() {
            return;
        }
        self.exchange_reports();
        self.warn_of_stops();
        // After a failure every rank revokes, and word of that tells no one anything.
        let has_failed = self.failure.is_some();
        (self.new_exits).retain(|exit| !has_failed || exit.1 != ExitReason::Revoked);
        if !self.new_exits.is_empty() {
            let exits = std::mem::take(&mut self.new_exits);
            self.gossip(&self.exits_message(exits));
        }
        let gathered = [self.all_gather.advance(), self.aside.advance()].concat();
        for (rank, message) in gathered.into_iter().chain(self.shrink.advance(now)) {
            let peer = self.reach(rank);
            self.connections.send(peer, &message);
        }
        self.repair_ring();
    }
}
