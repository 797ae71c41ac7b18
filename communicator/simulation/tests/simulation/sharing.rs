//! Processes with several communicators of the same ranks, whose meshes share their heartbeats.

use std::sync::Arc;
use std::time::Duration;

use anyccl_control::connection::{Connections, Machine, PeerProcesses, Timeouts};
use anyccl_control::mesh::{Event, Mesh};
use anyccl_control::{Contact, ExitReason, Members, Names, Welcome};
use anyccl_planner::Rank;
use anyccl_process::Instant;
use fastrand::Rng;

use crate::network::{Cut, NEVER, Network, NodeId};
use crate::world::SETTINGS;
use crate::{for_each_seed, up_to};

const COMMUNICATORS: usize = 4;
const SECOND: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(4);
/// By then the connections that may sleep do.
const SETTLED: Duration = Duration::from_secs(6);
/// How often a mesh that rests looks at the alarms.
const LOOK_EVERY: Duration = Duration::from_millis(100);

#[test]
fn idle_communicators_have_no_sockets_and_still_deliver() {
    for_each_seed(|rng| {
        let mut job = Job::new(rng, None);
        job.run_for(SETTLED);
        job.assert_only_watchers_have_sockets();
        let mut sent = Vec::new();
        for number in 0..8 {
            let (from, other) = (job.any_node(), job.any_node());
            let to = from - from % job.size + other % job.size;
            if from != to {
                let rank = job.members[to].rank;
                job.act(from, |mesh| mesh.send_payload(rank, vec![number]));
                sent.push((from, to, number));
            }
            job.network.reset(other);
            job.run_for_up_to(2 * SECOND);
        }
        job.run_for(8 * SETTLED);
        job.payloads.sort_by_key(|&(from, to, _)| (from, to));
        sent.sort();
        assert_eq!(job.payloads, sent);
        job.assert_only_watchers_have_sockets();
        job.assert_exits(|_, _| None);
    });
}

#[test]
fn a_death_shows_in_every_communicator_long_before_the_timeout() {
    for_each_seed(|rng| {
        let mut job = Job::new(rng, None);
        job.run_for(SECOND);
        job.run_for_up_to(SETTLED);
        // The first communicator has most of the watchers.
        let victim = job.any_node() % job.size;
        let has_aborted = job.network.rng.bool();
        if has_aborted {
            job.leave(victim, ExitReason::Aborted);
            job.run_for(SECOND / 4);
            job.run_for_up_to(SECOND);
        }
        job.nodes_of(victim).for_each(|node| job.end(node));
        job.run_for(SILENCE / 2);
        job.assert_exits(|communicator, rank| match communicator {
            _ if rank != victim => None,
            0 if has_aborted => Some(ExitReason::Aborted),
            _ => Some(ExitReason::Died),
        });
    });
}

#[test]
fn children_rest_on_their_parents_sockets_outlive_it_and_still_name_a_death() {
    for_each_seed(|rng| {
        let mut job = Job::new(rng, None);
        let mut parents = Vec::from_iter(0..job.size);
        job.start_first(&parents);
        job.run_for(SETTLED);
        for node in job.size..job.meshes.len() {
            assert_eq!(job.network.connected(node), [0; 0], "node {node}");
        }
        let reason = [ExitReason::Finished, ExitReason::Aborted][job.network.rng.usize(..2)];
        job.network.rng.shuffle(&mut parents);
        for node in parents {
            job.leave(node, reason);
            job.run_for_up_to(SECOND);
        }
        job.run_for(SECOND);
        job.run_for_up_to(2 * SETTLED);
        assert!(job.meshes[..job.size].iter().all(Option::is_none));
        job.assert_exits(|_, _| None);
        let victim = job.any_node() % job.size;
        job.nodes_of(victim).for_each(|node| job.end(node));
        job.run_for(SILENCE / 2);
        job.assert_exits(|_, rank| (rank == victim).then_some(ExitReason::Died));
        assert_eq!(job.failures, []);
    });
}

#[test]
fn a_stop_or_a_cut_shows_in_every_communicator_unless_it_is_short() {
    for_each_seed(|mut rng| {
        let (is_cut, is_short) = (rng.bool(), rng.bool());
        let time = if is_short {
            up_to(&mut rng, SILENCE / 2)
        } else {
            NEVER
        };
        let cut = is_cut.then_some(Cut {
            sides: [1, !1],
            from: SETTLED,
            until: SETTLED + time,
        });
        let mut job = Job::new(rng, cut);
        job.run_for(SETTLED);
        for node in job.nodes_of(0).filter(|_| !is_cut) {
            job.network.nodes[node].stopped_until = SETTLED + time;
        }
        job.run_for(4 * SILENCE);
        if is_short {
            job.assert_only_watchers_have_sockets();
            return job.assert_exits(|_, _| None);
        }
        job.nodes_of(0).for_each(|node| job.end(node));
        let reason = if is_cut {
            ExitReason::Silent
        } else {
            ExitReason::Stopped
        };
        job.assert_exits(|_, rank| (rank == 0).then_some(reason));
    });
}

#[test]
fn a_lack_of_descriptors_accuses_nobody_and_fails_only_what_needs_a_socket_for_long() {
    for_each_seed(|mut rng| {
        let is_short = rng.bool();
        let mut job = Job::new(rng, None);
        job.run_for(2 * SETTLED);
        let time = if is_short { SILENCE / 2 } else { 3 * SILENCE };
        for node in job.nodes_of(0) {
            job.network.nodes[node].limited_until = job.network.now + time;
        }
        // Either end may be the one that dials.
        let first = job.network.rng.usize(..COMMUNICATORS) * job.size;
        let mut ends = [first, first + 1];
        job.network.rng.shuffle(&mut ends);
        let [from, to] = ends;
        let needs_socket = !job.network.connected(from).contains(&to);
        let rank = job.members[to].rank;
        job.act(from, |mesh| mesh.send_payload(rank, vec![7]));
        job.run_for(time + SILENCE);
        assert_eq!(job.payloads, [(from, to, 7)]);
        job.assert_exits(|_, _| None);
        let failed = Vec::from_iter(job.failures.iter().map(|failure| failure.0));
        assert_eq!(
            failed,
            Vec::from_iter((needs_socket && !is_short).then_some(from))
        );
        for (_, error) in &job.failures {
            assert!(
                error.contains(&format!("cannot reach {rank}")) && error.contains("no descriptor")
            );
        }
    });
}

#[test]
fn communicators_end_in_any_order_and_lose_no_rank() {
    for_each_seed(|rng| {
        let mut job = Job::new(rng, None);
        job.run_for(SETTLED);
        let mut nodes = Vec::from_iter(0..job.meshes.len());
        job.network.rng.shuffle(&mut nodes);
        for node in nodes {
            job.leave(node, ExitReason::Finished);
            let pause = [Duration::ZERO, 3 * SECOND][job.network.rng.usize(..2)];
            job.run_for_up_to(pause);
        }
        job.run_for(2 * SILENCE);
        assert!(job.meshes.iter().all(Option::is_none));
        for members in &job.members {
            let mut lost = members.lost();
            // A rank that finishes tells only its neighbours, which here are all but the opposite one of six.
            let is_opposite = |rank: Rank| job.size == 6 && rank.0.abs_diff(members.rank.0) == 3;
            lost.retain(|exit| exit.reason != ExitReason::Vanished || !is_opposite(exit.rank));
            assert!(
                lost.is_empty(),
                "{} of {}: {lost:?}",
                members.rank,
                job.size
            );
        }
    });
}

/// Node `c * size + r` is rank `r` of communicator `c`, in process `r`.
struct Job {
    size: usize,
    network: Network,
    members: Vec<Arc<Members>>,
    meshes: Vec<Option<Mesh>>,
    /// For each node that rests, the count of alarms that it has seen.
    rests: Vec<Option<u64>>,
    processes: Vec<PeerProcesses>,
    /// From which node, to which, and what.
    payloads: Vec<(NodeId, NodeId, u8)>,
    /// What each node has failed with.
    failures: Vec<(NodeId, String)>,
    start: Instant,
}

impl Job {
    /// The first rank has a host to itself, which is the smaller part of the job.
    fn new(mut rng: Rng, cut: Option<Cut>) -> Self {
        let size = rng.usize(3..=7);
        let others = rng.usize(2..size);
        let nodes = 0..COMMUNICATORS * size;
        let host = |node: NodeId| (node % size).checked_sub(1).map_or(0, |r| 1 + r % others);
        let hosts = Vec::from_iter(nodes.clone().map(host));
        let delay = Duration::from_millis(rng.u64(..100));
        let mut network = Network::new(rng, &hosts, Vec::from_iter(cut), delay);
        for node in nodes.clone() {
            network.nodes[node].process = node % size;
            let after = up_to(&mut network.rng, LOOK_EVERY);
            network.wake(node, after);
        }
        let start = Instant::now();
        let timeouts = Timeouts {
            silence: Some(SILENCE),
            stopped: Some(SILENCE),
            crowding: 1,
        };
        let contacts = Vec::from_iter(nodes.clone().map(|node| Contact {
            endpoint: network.endpoint(node),
            host: format!("h{}", hosts[node]),
            stack: Default::default(),
            loopback: None,
            is_hidden: false,
        }));
        let each = nodes.clone().map(|node| {
            let rank = Rank((node % size) as u32);
            let members = Arc::new(Members::new(rank, size as u32, Names::default(), &SETTINGS));
            let contacts = &contacts[node - node % size..][..size];
            members.contacts.set(contacts.into()).unwrap();
            let connections = Connections::new(network.endpoint(node), timeouts, start);
            let welcome = Welcome::among(contacts, [0; _])(rank);
            (
                members.clone(),
                Some(Mesh::new(connections, members, &welcome)),
            )
        });
        let (members, meshes) = each.collect();
        Self {
            size,
            members,
            meshes,
            rests: vec![None; nodes.len()],
            processes: (0..size).map(|_| PeerProcesses::default()).collect(),
            payloads: Vec::new(),
            failures: Vec::new(),
            network,
            start,
        }
    }

    /// Runs these nodes for a second before the others start.
    fn start_first(&mut self, nodes: &[NodeId]) {
        for node in (0..self.meshes.len()).filter(|node| !nodes.contains(node)) {
            self.network.nodes[node].stopped_until = SECOND;
        }
        self.run_for(SECOND);
    }

    fn any_node(&mut self) -> NodeId {
        self.network.rng.usize(..self.meshes.len())
    }

    fn nodes_of(&self, process: usize) -> impl Iterator<Item = NodeId> + use<> {
        (process..self.meshes.len()).step_by(self.size)
    }

    fn run_for_up_to(&mut self, time: Duration) {
        let time = up_to(&mut self.network.rng, time);
        self.run_for(time);
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.network.now + time;
        while let Some(node) = self.network.next(end) {
            let alarms = self.processes[node % self.size].alarms();
            match self.rests[node] == Some(alarms) && self.network.nodes[node].inbox.is_empty() {
                true => self.network.wake(node, LOOK_EVERY),
                false => self.act(node, |_| ()),
            }
        }
    }

    /// What the control thread does for one communicator, with `turn` for the layer above.
    fn act(&mut self, node: NodeId, turn: impl FnOnce(&mut Mesh)) {
        let Some(mesh) = &mut self.meshes[node] else {
            return;
        };
        let now = self.start + self.network.now;
        for input in std::mem::take(&mut self.network.nodes[node].inbox) {
            mesh.connections().handle(input, now);
        }
        mesh.advance(now);
        for event in mesh.events.drain(..) {
            match event {
                Event::Payload(from, bytes) => {
                    let from = node - node % self.size + from.index();
                    self.payloads.push((from, node, bytes[0]));
                }
                Event::LocalFailure(error) => self.failures.push((node, error.to_string())),
                Event::RemoteFailure(_) => {}
            }
        }
        turn(mesh);
        let processes = &mut self.processes[node % self.size];
        let rests = mesh.share(processes, node as u32, true);
        self.rests[node] = rests.then(|| processes.alarms());
        for action in mesh.connections().actions() {
            self.network.perform(node, action);
        }
        let pause = mesh.connections().deadline() - now;
        self.network.wake(node, pause.max(Duration::from_millis(1)));
        if mesh.connections().is_closed() {
            self.end(node);
        }
    }

    fn leave(&mut self, node: NodeId, reason: ExitReason) {
        self.act(node, |mesh| {
            mesh.announce(None, Some(reason));
            mesh.close();
        });
    }

    fn end(&mut self, node: NodeId) {
        self.network.close(node);
        self.processes[node % self.size].forget(node as u32);
        self.meshes[node] = None;
    }

    /// Each of two processes may have chosen another communicator to watch the other.
    fn assert_only_watchers_have_sockets(&self) {
        for (own, other) in (0..self.size).flat_map(|own| (0..own).map(move |other| (own, other))) {
            let leads_there = |&node: &NodeId| {
                let peers = self.network.connected(node);
                peers.iter().any(|peer| peer % self.size == other)
            };
            let count = self.nodes_of(own).filter(leads_there).count();
            assert!(count <= 2, "{count} communicators join {own} and {other}");
        }
    }

    /// Checks what every node that is left knows of each rank of its communicator.
    fn assert_exits(&self, expected: impl Fn(usize, usize) -> Option<ExitReason>) {
        for node in (0..self.meshes.len()).filter(|&node| self.meshes[node].is_some()) {
            for rank in 0..self.size {
                let exit = self.members[node].exit(Rank(rank as u32));
                assert_eq!(
                    exit.map(|exit| exit.reason),
                    expected(node / self.size, rank),
                    "node {node} of rank {rank} of {}",
                    self.size
                );
            }
        }
    }
}
