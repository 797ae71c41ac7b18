//! A job: its ranks, its rendezvous, their network, and the faults that befall them.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyccl_control::connection::{Connections, Machine, Timeouts};
use anyccl_control::rendezvous::{Client, Server, Target};
use anyccl_control::{Contact, JoinRequest, Members, Names, WIRE_VERSION};
use anyccl_diagnosis::{Calls, Recorder};
use anyccl_planner::Rank;
use anyccl_process::Instant;
use anyccl_settings::Settings;
use fastrand::Rng;

use crate::calls::DataPlane;
use crate::network::{Cut, NEVER, Network, NodeId};
use crate::rank::{Process, Shrink, Stage, Step, Time};

/// Everything about a run but the network's own chance.
#[derive(Debug)]
pub struct Plan {
    /// By rank.
    pub hosts: Vec<usize>,
    pub programs: Vec<Vec<Step>>,
    pub recovers: bool,
    pub shows_tags: bool,
    /// For a silent host and for a stopped process alike.
    pub silence: Duration,
    pub timeout: Duration,
    pub longest_delay: Duration,
    pub faults: Vec<(Duration, Fault)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill(Rank),
    Stop(Rank, Duration),
    Reset(Rank),
    /// Between two masks of hosts.
    Cut([u64; 2], Duration),
}

pub struct World<'a> {
    pub plan: &'a Plan,
    pub ranks: Vec<Process<'a>>,
    /// It is the last node, and runs in the process of rank 0.
    pub rendezvous: Option<Server>,
    pub network: Network,
    data: DataPlane,
    /// In reverse order.
    faults: Vec<(Duration, Fault)>,
    /// For how long each node's clock has stood still.
    paused: Vec<Duration>,
    start: (Instant, std::time::Instant),
}

/// How often the run's end is looked for.
const STRIDE: Duration = Duration::from_millis(250);
/// No wait in a run may last this long.
const FOR_EVER: Duration = Duration::from_secs(200);

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings::load().unwrap());

impl Plan {
    pub fn ranks(&self) -> impl Iterator<Item = Rank> + Clone + use<> {
        (0..self.hosts.len() as u32).map(Rank)
    }

    /// Runs until every fault has happened and `is_over` holds, and then calls `check`.
    pub fn run(&self, mut rng: Rng, is_over: impl Fn(&World) -> bool, check: impl Fn(&World)) {
        let recorders = Vec::from_iter(self.ranks().map(|rank| self.recorder(rank, rng.u64(..))));
        let mut world = World::new(self, &recorders, rng);
        while !world.faults.is_empty() || !is_over(&world) {
            assert!(world.network.now < FOR_EVER, "it never ends:\n{world:?}");
            world.run_for(STRIDE);
        }
        check(&world);
    }

    fn recorder(&self, rank: Rank, token: u64) -> Arc<Recorder> {
        let size = self.hosts.len() as u32;
        let mut settings = SETTINGS.clone();
        settings.host = format!("h{}", self.hosts[rank.index()]);
        settings.timeout = Some(self.timeout);
        let members = Arc::new(Members::new(rank, size, Names::default(), &settings));
        let calls = Calls::new(size, true);
        Arc::new(Recorder::new(members, "c".into(), token, calls))
    }
}

impl<'a> World<'a> {
    fn new(plan: &'a Plan, recorders: &'a [Arc<Recorder>], rng: Rng) -> Self {
        let cuts = plan.faults.iter().filter_map(|&(from, fault)| match fault {
            Fault::Cut(sides, time) => Some(Cut {
                sides,
                from,
                until: from + time,
            }),
            _ => None,
        });
        let hosts = [&plan.hosts[..], &plan.hosts[..1]].concat();
        let mut network = Network::new(rng, &hosts, cuts.collect(), plan.longest_delay);
        let now = Instant::now();
        let timeouts = Timeouts {
            silence: Some(plan.silence),
            stopped: Some(plan.silence),
            crowding: 1,
        };
        let connections = |node| Connections::new(network.endpoint(node), timeouts, now);
        let contacts = Vec::from_iter(plan.ranks().map(|rank| Contact {
            endpoint: network.endpoint(rank.index()),
            host: format!("h{}", hosts[rank.index()]),
            stack: Default::default(),
            loopback: None,
            is_hidden: false,
        }));
        let size = plan.hosts.len();
        let ranks = Vec::from_iter(plan.ranks().zip(recorders).map(|(rank, recorder)| {
            let contact = contacts[rank.index()].clone();
            let request = JoinRequest {
                version: WIRE_VERSION,
                build: "1".into(),
                job: None,
                rank,
                size: size as u32,
                contact: contact.clone(),
                is_host: rank == Rank(0),
            };
            let target = Target {
                endpoint: network.endpoint(size),
                needs_search: false,
                is_beyond_reach: false,
            };
            let own = connections(rank.index());
            let client = Client::new(own, request, recorder.members.clone(), target);
            let mut process = Process::new(recorder, client, contact);
            process.program = plan.programs[rank.index()].clone().into();
            process.recovers = plan.recovers;
            process
        }));
        let settings = &recorders[0].members.settings;
        let server = Server::new(connections(size), "1", settings, None, [0; _]);
        for node in 0..=size {
            let after = Duration::from_millis(network.rng.u64(..100));
            network.wake(node, after);
        }
        let mut faults = plan.faults.clone();
        faults.sort_by_key(|&(at, _)| std::cmp::Reverse(at));
        Self {
            plan,
            ranks,
            rendezvous: Some(server),
            network,
            data: DataPlane::new(contacts, plan.shows_tags),
            faults,
            paused: vec![Duration::ZERO; size + 1],
            start: (now, std::time::Instant::now()),
        }
    }

    pub fn rank(&self, rank: Rank) -> &Process<'a> {
        &self.ranks[rank.index()]
    }

    /// Whether its process exists, and is not stopped for ever.
    pub fn is_alive(&self, rank: Rank) -> bool {
        !matches!(self.rank(rank).stage, Stage::Ended)
            && self.network.nodes[rank.index()].stopped_until < NEVER
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.network.now + time;
        loop {
            let fault = self.faults.pop_if(|(at, _)| *at <= end);
            while let Some(node) = self.network.next(fault.map_or(end, |(at, _)| at)) {
                self.advance(node);
            }
            match fault {
                Some((_, fault)) => self.inflict(fault),
                None => break,
            }
        }
        let is_cut = |node| self.network.heals_at(0, node) > self.network.now;
        self.data.is_cut = (0..self.ranks.len()).any(is_cut);
        self.fail_new_communicators();
    }

    /// The nodes of a rank's process.
    fn nodes_of(&self, rank: Rank) -> Vec<NodeId> {
        match rank {
            Rank(0) => vec![0, self.ranks.len()],
            _ => vec![rank.index()],
        }
    }

    fn inflict(&mut self, fault: Fault) {
        match fault {
            Fault::Kill(rank) => self
                .nodes_of(rank)
                .into_iter()
                .for_each(|node| self.end(node)),
            Fault::Stop(rank, time) => {
                for node in self.nodes_of(rank) {
                    let until = &mut self.network.nodes[node].stopped_until;
                    if *until <= self.network.now {
                        *until = self.network.now + time;
                        self.paused[node] += time.saturating_sub(Duration::from_millis(500));
                    }
                }
            }
            Fault::Reset(rank) => self.network.reset(rank.index()),
            Fault::Cut(..) => {}
        }
    }

    fn end(&mut self, node: NodeId) {
        self.network.close(node);
        match self.ranks.get_mut(node) {
            Some(process) => process.stage = Stage::Ended,
            None => self.rendezvous = None,
        }
    }

    fn machine(&mut self, node: NodeId) -> Option<&mut dyn Machine> {
        match self.ranks.get_mut(node) {
            Some(process) => process.machine(),
            None => Some(self.rendezvous.as_mut()?),
        }
    }

    /// What the drivers do in one turn.
    fn advance(&mut self, node: NodeId) {
        let run = self.network.now;
        let now = self.start.0 + (run - self.paused[node]);
        let inputs = std::mem::take(&mut self.network.nodes[node].inbox);
        let Some(machine) = self.machine(node) else {
            return;
        };
        for input in inputs {
            machine.connections().handle(input, now);
        }
        machine.advance(now);
        let call_time = self.start.1 + run;
        let is_open = match (self.ranks.get_mut(node), &mut self.rendezvous) {
            (Some(process), _) => process.take_turn(
                &mut self.data,
                Time {
                    run,
                    now,
                    call_time,
                },
            ),
            (None, Some(server)) => {
                self.network.nodes[node].is_listening = server.wants_listener();
                !server.connections().is_closed()
            }
            (None, None) => false,
        };
        if let Some(machine) = self.machine(node) {
            let actions = Vec::from_iter(machine.connections().actions());
            let pause = machine.connections().deadline() - now;
            for action in actions {
                self.network.perform(node, action);
            }
            self.network.wake(node, pause.max(Duration::from_millis(1)));
        }
        if !is_open {
            self.end(node);
        }
    }

    /// A rank that has shrunk goes on to start the new communicator. That fails if another of its
    /// ranks has been lost since or was not welcomed, and then the program shrinks again.
    fn fail_new_communicators(&mut self) {
        // It compares every pair, and a large job has only one fault, which comes before any shrink.
        if self.ranks.len() > 64 {
            return;
        }
        for rank in self.plan.ranks() {
            let Shrink::Done(excluded, welcome) = &self.rank(rank).shrink else {
                continue;
            };
            let lost = self.rank(rank).lost();
            let mut members = self.plan.ranks().filter(|rank| !excluded.contains(rank));
            let is_doomed = members.any(|member| match &self.rank(member).shrink {
                _ if lost.contains(&member) || !self.is_alive(member) => true,
                Shrink::Done(theirs, other) if other.nonce == welcome.nonce => {
                    assert_eq!(theirs, excluded, "one welcome has two memberships");
                    false
                }
                Shrink::Waiting(_) => false,
                _ => true,
            });
            if is_doomed {
                self.ranks[rank.index()].shrink = Shrink::NotBefore(self.network.now);
            }
        }
    }
}

impl std::fmt::Debug for World<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Plan {
            hosts,
            silence,
            longest_delay,
            faults,
            ..
        } = self.plan;
        writeln!(
            f,
            "at {:?}: hosts {hosts:?}, {silence:?}, {longest_delay:?}",
            self.network.now
        )?;
        writeln!(f, "faults {faults:?}")?;
        for (rank, process) in self.plan.ranks().zip(&self.ranks) {
            let exits = self
                .plan
                .ranks()
                .filter_map(|r| process.recorder.members.gone(r));
            let exits = exits.map(|exit| {
                format!(
                    "{} {:?} {:.2?}",
                    exit.rank.0,
                    exit.reason,
                    exit.at - self.start.0
                )
            });
            let shrink = match &process.shrink {
                Shrink::Done(excluded, _) => format!("Done({excluded:?})"),
                shrink => format!("{shrink:?}"),
            };
            writeln!(
                f,
                "{rank}: alive {}, {:?}, {shrink}, exits [{}], {:?}",
                self.is_alive(rank),
                process.own_exit,
                Vec::from_iter(exits).join(", "),
                process.failure.as_ref().map(ToString::to_string),
            )?;
        }
        Ok(())
    }
}
