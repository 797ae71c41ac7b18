//! Hosts, listeners and TCP sockets, as the reactor shows them to the state machines.
//!
//! A socket delivers in order, late or not. Frames are lost when it is reset, and some come twice. A
//! cut holds frames back until it heals. Each *node* is one listener with its sockets.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyccl_control::connection::{Action, DialStatus, Input, Socket, SocketId};
use anyccl_host::Error;
use anyccl_socket::Endpoint;
use fastrand::Rng;

pub type NodeId = usize;

pub struct Network {
    pub now: Duration,
    pub rng: Rng,
    pub nodes: Vec<Node>,
    /// The longest that a frame is late, or that TCP takes to notice that a cut has healed.
    pub longest_delay: Duration,
    /// When each path between two hosts is cut.
    cuts: Vec<Cut>,
    /// The two ends of a socket have ids that differ in the lowest bit.
    ends: Vec<End>,
    agenda: BinaryHeap<Reverse<(Duration, Step)>>,
}

pub struct Node {
    pub host: usize,
    /// The first node of its process, as far as its peers can tell.
    pub process: NodeId,
    pub is_listening: bool,
    /// Its process does not run before then.
    pub stopped_until: Duration,
    /// Its process has no free descriptor before then.
    pub limited_until: Duration,
    pub inbox: Vec<Input>,
    dials: BTreeMap<NodeId, Dial>,
    wakes_at: Duration,
}

pub struct Cut {
    /// A mask of the hosts on each side.
    pub sides: [u64; 2],
    pub from: Duration,
    pub until: Duration,
}

struct Dial {
    trusts_refusals: bool,
    next_try: Duration,
}

struct End {
    node: NodeId,
    is_open: bool,
    /// What is on its way to this end, with the time at which it arrives.
    in_flight: VecDeque<(Duration, Input)>,
    frames: u32,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Arrive(SocketId),
    Dial(NodeId, NodeId),
    Wake(NodeId),
}

pub const NEVER: Duration = Duration::from_secs(1 << 30);
const LATENCY: Duration = Duration::from_millis(2);

impl Network {
    pub fn new(rng: Rng, hosts: &[usize], cuts: Vec<Cut>, longest_delay: Duration) -> Self {
        let node = |(process, &host)| Node {
            host,
            process,
            is_listening: true,
            stopped_until: Duration::ZERO,
            limited_until: Duration::ZERO,
            inbox: Vec::new(),
            dials: BTreeMap::new(),
            wakes_at: NEVER,
        };
        Self {
            now: Duration::ZERO,
            rng,
            nodes: hosts.iter().enumerate().map(node).collect(),
            longest_delay,
            cuts,
            ends: Vec::new(),
            agenda: BinaryHeap::new(),
        }
    }

    pub fn endpoint(&self, node: NodeId) -> Endpoint {
        Endpoint {
            id: (self.nodes[node].process as u64 | (node as u64) << 40).to_le_bytes(),
            port: 1 + node as u16,
            addresses: vec![self.address(node)],
        }
    }

    /// Runs until a node must be advanced, and returns it, or else until `limit`.
    pub fn next(&mut self, limit: Duration) -> Option<NodeId> {
        while self.agenda.peek().is_some_and(|next| next.0.0 <= limit) {
            let Reverse((at, step)) = self.agenda.pop()?;
            self.now = at;
            match step {
                Step::Arrive(id) => self.arrive(id),
                Step::Dial(from, to) => self.try_dial(from, to),
                Step::Wake(node) if self.nodes[node].wakes_at == at => {
                    self.nodes[node].wakes_at = NEVER;
                    match self.nodes[node].stopped_until > at {
                        true => self.wake(node, Duration::ZERO),
                        false => return Some(node),
                    }
                }
                Step::Wake(_) => {}
            }
        }
        self.now = limit;
        None
    }

    pub fn wake(&mut self, id: NodeId, after: Duration) {
        let node = &mut self.nodes[id];
        let at = (self.now + after).max(node.stopped_until);
        if at < node.wakes_at {
            node.wakes_at = at;
            self.agenda.push(Reverse((at, Step::Wake(id))));
        }
    }

    pub fn perform(&mut self, node: NodeId, action: Action) {
        let node_of = |peer| (u64::from_le_bytes(peer) >> 40) as NodeId;
        match action {
            Action::Dial(endpoint, _) => {
                let dial = Dial {
                    trusts_refusals: false,
                    next_try: NEVER,
                };
                let to = node_of(endpoint.id);
                assert!(self.nodes[node].dials.insert(to, dial).is_none());
                self.plan_dial(node, to, LATENCY);
            }
            Action::TrustRefusals(peer) => {
                if let Some(dial) = self.nodes[node].dials.get_mut(&node_of(peer)) {
                    dial.trusts_refusals = true;
                }
            }
            Action::CancelDial(peer) => drop(self.nodes[node].dials.remove(&node_of(peer))),
            Action::Send(id, frame) => {
                assert!(self.ends[id].is_open && self.ends[id].node == node);
                if self.rng.u32(..64) == 0 {
                    self.send(id, Input::Received(id ^ 1, frame.clone()));
                }
                self.send(id, Input::Received(id ^ 1, frame));
            }
            Action::Reset(id) => {
                assert!(std::mem::take(&mut self.ends[id].is_open));
                self.send(id, Input::Ended(id ^ 1, false));
            }
        }
    }

    /// Closes all of a node's descriptors, as the end of its process does too.
    pub fn close(&mut self, node: NodeId) {
        self.nodes[node].is_listening = false;
        self.nodes[node].dials.clear();
        for id in self.open_ends(node) {
            self.ends[id].is_open = false;
            // The kernel resets a socket that has unread bytes. A sentinel never has.
            match self.ends[id].frames > 2 && self.rng.u32(..8) == 0 {
                true => self.send(id, Input::Ended(id ^ 1, false)),
                false => self.send(id, Input::Ended(id ^ 1, true)),
            }
        }
    }

    /// Resets a node's sockets, as a firewall does. What is on its way is lost.
    pub fn reset(&mut self, node: NodeId) {
        for id in self.open_ends(node) {
            for id in [id, id ^ 1] {
                let is_handshake =
                    |input: &Input| matches!(input, Input::Dial(..) | Input::Accepted(_));
                self.ends[id]
                    .in_flight
                    .retain(|(_, input)| is_handshake(input));
                self.send(id ^ 1, Input::Ended(id, false));
            }
        }
    }

    /// When the path between two nodes next works.
    pub fn heals_at(&self, a: NodeId, b: NodeId) -> Duration {
        let [a, b] = [a, b].map(|node| 1u64 << (self.nodes[node].host % 64));
        let parts = |[x, y]: [u64; 2]| x & a != 0 && y & b != 0 || x & b != 0 && y & a != 0;
        let cuts = self.cuts.iter().filter(|cut| parts(cut.sides));
        let active = cuts.filter(|cut| (cut.from..cut.until).contains(&self.now));
        active.map(|cut| cut.until).max().unwrap_or(self.now)
    }

    fn address(&self, node: NodeId) -> IpAddr {
        let [high, low] = (self.nodes[node].host as u16).to_be_bytes();
        Ipv4Addr::new(198, 18, high, low).into()
    }

    /// The nodes to which one has open sockets.
    pub fn connected(&self, node: NodeId) -> Vec<NodeId> {
        let ends = self.open_ends(node).into_iter();
        ends.map(|id| self.ends[id ^ 1].node).collect()
    }

    fn open_ends(&self, node: NodeId) -> Vec<SocketId> {
        let is_its = |&id: &SocketId| self.ends[id].is_open && self.ends[id].node == node;
        (0..self.ends.len()).filter(is_its).collect()
    }

    fn delay(&mut self) -> Duration {
        self.longest_delay.mul_f32(self.rng.f32())
    }

    /// Sends from the end `id` to the other.
    fn send(&mut self, id: SocketId, input: Input) {
        let mut at = self.now + LATENCY;
        if self.rng.u32(..32) == 0 {
            at += self.delay();
        }
        let in_flight = &mut self.ends[id ^ 1].in_flight;
        if in_flight.is_empty() {
            self.agenda.push(Reverse((at, Step::Arrive(id ^ 1))));
        }
        in_flight.push_back((at, input));
    }

    fn arrive(&mut self, id: SocketId) {
        let node = self.ends[id].node;
        let heals_at = self.heals_at(node, self.ends[id ^ 1].node);
        if heals_at > self.now {
            let at = heals_at + self.delay();
            return self.agenda.push(Reverse((at, Step::Arrive(id))));
        }
        while let Some((_, input)) = self.ends[id].in_flight.pop_front_if(|f| f.0 <= self.now) {
            if self.ends[id].is_open {
                self.ends[id].frames += 1;
                self.deliver(node, input);
            } else if let Input::Received(..) = input {
                self.send(id, Input::Ended(id ^ 1, false));
            }
        }
        if let Some(&(at, _)) = self.ends[id].in_flight.front() {
            self.agenda.push(Reverse((at, Step::Arrive(id))));
        }
    }

    fn deliver(&mut self, node: NodeId, input: Input) {
        self.nodes[node].inbox.push(input);
        self.wake(node, Duration::ZERO);
    }

    fn plan_dial(&mut self, from: NodeId, to: NodeId, after: Duration) {
        if let Some(dial) = self.nodes[from].dials.get_mut(&to) {
            dial.next_try = self.now + after;
            self.agenda
                .push(Reverse((dial.next_try, Step::Dial(from, to))));
        }
    }

    fn try_dial(&mut self, from: NodeId, to: NodeId) {
        let dial = self.nodes[from].dials.get(&to);
        let Some(dial) = dial.filter(|dial| dial.next_try == self.now) else {
            return;
        };
        let is_remote = self.nodes[from].host != self.nodes[to].host;
        let is_cut = self.heals_at(from, to) > self.now;
        let target = &self.nodes[to];
        let is_refused = !is_cut && !target.is_listening;
        let is_stopped = [from, to]
            .iter()
            .any(|&n| self.nodes[n].stopped_until > self.now);
        let peer = self.endpoint(to).id;
        let is_limited = |node: NodeId| self.nodes[node].limited_until > self.now;
        if is_limited(from) || is_limited(to) && !(is_cut || is_refused || is_stopped) {
            let status = DialStatus::Blocked(Error::system("connect", "no descriptor"));
            self.nodes[from].inbox.push(Input::Dial(peer, status));
            return self.plan_dial(from, to, Duration::from_millis(150));
        }
        if is_refused && (dial.trusts_refusals || !is_remote) {
            self.nodes[from].dials.remove(&to);
            let status = DialStatus::Refused {
                by_stranger: false,
                detail: "refused".into(),
            };
            return self.deliver(from, Input::Dial(peer, status));
        }
        if is_cut || is_refused || is_stopped {
            let status = DialStatus::Pending {
                host_answers: !is_cut && !is_refused,
                problems: String::new(),
            };
            // It needs no turn of its own.
            self.nodes[from].inbox.push(Input::Dial(peer, status));
            let pause = Duration::from_millis(50) + if is_cut { self.delay() } else { LATENCY };
            return self.plan_dial(from, to, pause);
        }
        self.nodes[from].dials.remove(&to);
        let id = self.ends.len();
        self.ends.extend([from, to].map(|node| End {
            node,
            is_open: true,
            in_flight: VecDeque::new(),
            frames: 0,
        }));
        let [dialled, accepted] = [(id, to), (id ^ 1, from)].map(|(id, other)| Socket {
            id,
            address: self.address(other),
            is_remote,
        });
        self.deliver(from, Input::Dial(peer, DialStatus::Connected(dialled)));
        self.send(id, Input::Accepted(accepted));
    }
}
