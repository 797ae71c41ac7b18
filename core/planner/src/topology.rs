use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

use crate::allowed::Allowed;
use crate::cost::{self, Memo};
use crate::islands::Islands;
use crate::message::{self, Stripes};
use crate::rules::{MOST_RULES, Matches};
use crate::{Error, LinkClass, Member, Operation, Plan, Policy, Rank, RouteKind, Selection, Shape};

/// The most lanes that a policy may ask for.
const MOST_LANES: u32 = 256;
/// The largest chunk that a policy may ask for. A chunk's length travels in 32 bits.
const MOST_CHUNK_BYTES: u64 = 1 << 30;

/// The ranks of a communicator, what joins them, and the settings that shape its plans.
///
/// A method that takes a [`Rank`] and returns no `Result` panics if there is no such rank.
#[derive(Debug)]
pub struct Topology {
    members: Vec<Member>,
    policy: Policy,
    pub(crate) seats: Vec<Seat>,
    pub(crate) allowed: Allowed,
    pub(crate) islands: Islands,
    pub(crate) memo: Memo,
}

/// What runs a rank's plans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Executor {
    /// The calling thread runs all lanes, or shares them with helpers.
    Host,
    /// One kernel runs the lanes side by side.
    Fused,
    /// A stream runs all lanes in the order of [`stream_order`](crate::stream_order).
    Basic,
}

/// What a rank shares with others. Each thing is numbered from zero, in order of first use.
#[derive(Debug)]
pub(crate) struct Seat {
    pub host: usize,
    pub device: usize,
    /// For each of its ports, the port itself.
    pub ports: Vec<usize>,
    /// For each of its ports, the transport and domain.
    pub networks: Vec<usize>,
    /// The rules that its host matches.
    pub rules: Matches,
    pub executor: Executor,
    /// Whether it takes turns on its device with another process.
    pub takes_turns: bool,
}

impl Topology {
    /// Checks that every pair of ranks has a transport, and that the policy makes sense.
    pub fn new(members: Vec<Member>, policy: Policy) -> Result<Self, Error> {
        if members.is_empty() {
            return Err(Error::NoRanks);
        }
        policy.check()?;
        let mut topology = Self {
            allowed: Allowed::parse(&policy.algorithms)?,
            seats: seats(&members, &policy),
            islands: Islands::default(),
            memo: Memo::default(),
            members,
            policy,
        };
        topology.check_routes()?;
        topology.islands = Islands::find(&topology);
        Ok(topology)
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// Every rank, in order.
    pub fn ranks(&self) -> impl Iterator<Item = Rank> + Clone + use<> {
        (0..self.size()).map(Rank)
    }

    /// What `rank` told the others.
    pub fn member(&self, rank: Rank) -> &Member {
        &self.members[rank.index()]
    }

    /// The settings that shape plans.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// What runs the plans of `rank`.
    pub fn executor(&self, rank: Rank) -> Executor {
        self.seat(rank).executor
    }

    /// The size of each slot of the links of `class` between two ranks, in either direction.
    pub fn slot_bytes(&self, a: Rank, b: Rank, class: LinkClass) -> u64 {
        if class == message::CLASS {
            return Stripes::between(self, a, b).slot_bytes;
        }
        cost::room(self, crate::window::algorithm_of(class)).slot_bytes
    }

    /// Whether the links between two ranks have an annex: two kernels share device memory.
    pub fn has_annex(&self, a: Rank, b: Rank) -> bool {
        let is_fused = |rank| self.executor(rank) == Executor::Fused;
        is_fused(a) && is_fused(b) && self.route(a, b).kind == RouteKind::Device
    }

    /// The part that `rank` plays in a call.
    pub fn plan(&self, shape: &Shape, rank: Rank) -> Result<Plan, Error> {
        self.plan_among(shape, rank, Selection::default())
    }

    /// Reads a list of algorithms, as in `NCCL_ALGO`, of which one must be able to serve a
    /// collective.
    pub fn select(&self, shape: &Shape, list: &str) -> Result<Selection, Error> {
        self.check_shape(shape, None)?;
        let selection = Selection::parse(list)?;
        cost::choose_among(self, shape, selection).map(|_| selection)
    }

    /// Like [`plan`](Self::plan), with fewer algorithms to choose from.
    pub fn plan_among(
        &self,
        shape: &Shape,
        rank: Rank,
        selection: Selection,
    ) -> Result<Plan, Error> {
        self.check_shape(shape, Some(rank))?;
        if shape.operation.peer().is_some() {
            return Ok(message::plan(self, shape, rank));
        }
        let (call, cut) = cost::choose_among(self, shape, selection)?;
        Ok(call.plan(cut, rank))
    }

    /// How long the cost model expects a call to take, or zero if it has no plan.
    pub fn estimate(&self, shape: &Shape, rank: Rank) -> Duration {
        if self.check_shape(shape, Some(rank)).is_err() {
            return Duration::ZERO;
        }
        cost::duration(match shape.operation {
            Operation::Send(peer) => message::seconds(self, shape, rank, peer),
            Operation::Receive(peer) => message::seconds(self, shape, peer, rank),
            _ => cost::choose(self, shape).map_or(0.0, |(_, cut)| cut.seconds),
        })
    }

    pub(crate) fn seat(&self, rank: Rank) -> &Seat {
        &self.seats[rank.index()]
    }

    /// Checks a call that `rank` makes, or with `None`, one that all ranks make together.
    pub(crate) fn check_shape(&self, shape: &Shape, rank: Option<Rank>) -> Result<(), Error> {
        let (operation, size) = (shape.operation, self.size());
        let fail = |why: &str| Err(Error::Shape(format!("{}: {why}", operation.name())));
        let named = [rank, operation.root(), operation.peer()];
        if let Some(rank) = named.into_iter().flatten().find(|rank| rank.0 >= size) {
            return fail(&format!("there is no {rank} among {size} ranks"));
        }
        match operation.peer() {
            Some(_) if rank.is_none() => return fail("it is not a call that all ranks make"),
            Some(peer) if rank == Some(peer) => return fail("the peer must be another rank"),
            _ => {}
        }
        let (inputs, outputs) = operation.blocks(size);
        let per_element = shape.data_type.bytes() * inputs.max(outputs);
        if shape.count == 0 || shape.count > i64::MAX as u64 / per_element {
            return fail(&format!("no buffer has {} elements", shape.count));
        }
        Ok(())
    }
}

impl Policy {
    /// Checks that it makes sense, whatever the ranks are.
    pub fn check(&self) -> Result<(), Error> {
        let (lanes, rules) = (self.lanes.map(u64::from), self.rules.len() as u64);
        check_range("number of lanes", lanes, MOST_LANES.into())?;
        check_range("chunk size", self.chunk_bytes, MOST_CHUNK_BYTES)?;
        check_range("number of rules", Some(rules.max(1)), MOST_RULES as u64)?;
        Allowed::parse(&self.algorithms).map(drop)
    }
}

fn check_range(what: &str, value: Option<u64>, most: u64) -> Result<(), Error> {
    match value {
        Some(value) if !(1..=most).contains(&value) => Err(Error::Policy(format!(
            "the {what} is set to {value}, but must be from 1 to {most}"
        ))),
        _ => Ok(()),
    }
}

fn seats(members: &[Member], policy: &Policy) -> Vec<Seat> {
    let (mut hosts, mut devices) = (HashMap::new(), HashMap::new());
    let (mut ports, mut networks) = (HashMap::new(), HashMap::new());
    let mut on_device = vec![0; members.len()];
    let mut rules = HashMap::new();
    let mut in_process = HashMap::new();
    let mut seats = Vec::with_capacity(members.len());
    for member in members {
        let host = number(&mut hosts, &member.host);
        let device = number(
            &mut devices,
            (host, &member.device.plugin, &member.device.id),
        );
        on_device[device] += 1;
        *in_process.entry((device, member.process)).or_insert(0) += 1;
        let own = member.ports.iter();
        seats.push(Seat {
            host,
            device,
            ports: (own.clone())
                .map(|port| number(&mut ports, (host, &port.transport, &port.name)))
                .collect(),
            networks: own
                .map(|port| number(&mut networks, (&port.transport, &port.domain)))
                .collect(),
            rules: *(rules.entry(host)).or_insert_with(|| Matches::of(&member.host, &policy.rules)),
            executor: Executor::Host,
            takes_turns: false,
        });
    }
    for (seat, member) in seats.iter_mut().zip(members) {
        if member.device.is_host {
            continue;
        }
        let threads = in_process[&(seat.device, member.process)];
        seat.takes_turns = member.device.time_sliced && on_device[seat.device] > threads;
        // Streams of one process can share a hardware queue, where one's wait holds up the other.
        let fused = member.device.fused && (!seat.takes_turns || threads > 1);
        seat.executor = if fused {
            Executor::Fused
        } else {
            Executor::Basic
        };
    }
    seats
}

fn number<K: Hash + Eq>(known: &mut HashMap<K, usize>, key: K) -> usize {
    let next = known.len();
    *known.entry(key).or_insert(next)
}
