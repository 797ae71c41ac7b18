//! Finds out what joins the hosts, and how fast.
//!
//! A *survey* runs on a thread of each rank, so it needs none of the program's own threads. The
//! [`gate`] says when, and holds collectives back meanwhile. The first rank of each host makes the
//! probes, and all ranks draw the same conclusions from what those report.

mod admission;
mod gate;
mod infer;
mod networks;
mod probe;
mod protocol;
mod rdma;
mod record;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyccl_control::{Aside, Members};
use anyccl_host::NetContext;
use anyccl_planner::{LinkKey, Member, Rank};
use anyccl_plugin_api::abi::{Address, Credentials};
use anyccl_proxy::Pumps;
use anyccl_scheduler::{Links, State};
use anyccl_socket::Key;
use anyccl_topology::Topology;
use gate::Gate;
use parking_lot::{Condvar, Mutex};
pub(crate) use rdma::{check_rdma_paths, rdma_is_tried};
use serde::{Deserialize, Serialize};

use crate::link::Port;
use crate::{Error, Result, Settings};

/// One rank's part in the surveys of a communicator.
pub(crate) struct Surveyor {
    topology: Arc<Topology>,
    members: Arc<Members>,
    state: Arc<State>,
    links: Arc<Links>,
    pumps: Arc<Pumps>,
    aside: Aside,
    net: Arc<NetContext>,
    /// This rank's own port, and what its connections are given.
    port: (u32, Credentials),
    secret: Key,
    /// Where this rank's links can be made to arrive, by the name of the port.
    own_addresses: Vec<(String, Vec<u8>)>,
    /// Those of all ranks, once a survey has found several paths.
    addresses: Mutex<HashMap<(Rank, String), Address>>,
    gate: Mutex<Gate>,
    /// Notified when the gate may have opened.
    changed: Condvar,
    thread: Mutex<Option<JoinHandle<()>>>,
    /// Fails the communicator on every rank, and returns its first failure.
    fail: Box<dyn Fn(Error) -> Error + Send + Sync>,
}

/// What a rank says at start-up of its transport with the extension `paths`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ability {
    transport: String,
    has_several_ports: bool,
}

impl Ability {
    pub fn of(settings: &Settings, ports: &[Port]) -> Option<Self> {
        let port = ports.iter().find(|port| port.net.has_paths());
        port.filter(|_| settings.measure).map(|port| Self {
            transport: port.net.plugin.name.clone(),
            has_several_ports: port.net.ports.len() > 1,
        })
    }

    /// The transport that all ranks can survey, if there is one.
    pub fn common(all: &[Option<Self>]) -> Option<&str> {
        let transport = &all[0].as_ref()?.transport;
        let has_it = |each: &Option<Self>| each.as_ref().is_some_and(|a| a.transport == *transport);
        all.iter().all(has_it).then_some(transport)
    }

    /// The hosts that have several ports.
    pub fn multihomed(all: &[Option<Self>], members: &[Member]) -> BTreeSet<String> {
        let abilities = all.iter().flatten().filter(|_| Self::common(all).is_some());
        let several = abilities
            .zip(members)
            .filter(|(each, _)| each.has_several_ports);
        several.map(|(_, member)| member.host.clone()).collect()
    }
}

impl Surveyor {
    /// `None`, on all ranks alike, means that no two hosts use the transport.
    pub fn new(
        topology: &Arc<Topology>,
        (members, links, pumps, state): (Arc<Members>, Arc<Links>, Arc<Pumps>, Arc<State>),
        aside: Aside,
        port: &mut Port,
        secret: &Key,
        fail: Box<dyn Fn(Error) -> Error + Send + Sync>,
    ) -> Option<Arc<Self>> {
        let transport = &port.net.plugin.name;
        let firsts = Vec::from_iter(topology.hosts().iter().map(|ranks| ranks[0]));
        let pairs =
            (1..firsts.len()).flat_map(|a| (0..a.min(networks::MOST_PROBED)).map(move |b| (a, b)));
        let mut routes = pairs.map(|(a, b)| topology.route(firsts[a], firsts[b]));
        if !routes.any(|route| route.transport == transport) {
            return None;
        }
        let addresses = (0..).zip(&port.net.ports).filter_map(|(index, each)| {
            let address = port.listener.address_at(index, 0).ok()?;
            Some((each.name.to_string(), address.bytes.to_vec()))
        });
        Some(Arc::new(Self {
            own_addresses: addresses.collect(),
            topology: topology.clone(),
            members,
            state,
            links,
            pumps,
            aside,
            net: port.net.clone(),
            port: (port.index, port.credentials),
            secret: secret.derive("survey", &[]),
            addresses: Mutex::default(),
            gate: Mutex::default(),
            changed: Condvar::new(),
            thread: Mutex::default(),
            fail,
        }))
    }

    /// Where a link that this rank produces should arrive, if a survey has found that.
    pub fn address_for(&self, link: LinkKey) -> Option<Address> {
        let rank = self.members.rank;
        if self.topology.route(rank, link.peer).transport != self.net.plugin.name {
            return None;
        }
        let port = self.topology.peer_port(rank, link)?;
        self.addresses.lock().get(&(link.peer, port)).copied()
    }

    /// Takes part in a survey that another rank has started.
    pub fn follow(self: &Arc<Self>) {
        self.start(&mut self.gate.lock());
    }

    /// Lets a survey end, and takes part in no other.
    pub fn close(&self) {
        self.gate.lock().is_off = true;
        let thread = self.thread.lock().take();
        let _ = thread.map(JoinHandle::join);
    }

    /// Does nothing if one is running.
    fn start(self: &Arc<Self>, gate: &mut Gate) {
        if gate.is_off || gate.barrier.is_some() {
            return;
        }
        gate.barrier = Some(gate.admitted);
        let this = self.clone();
        let run = move || {
            let outcome = this.survey();
            let mut gate = this.gate.lock();
            if let Err(error) = outcome {
                tracing::info!(target: "INIT", "the network will not be measured: {error}");
                gate.is_off = true;
            }
            gate.barrier = None;
            this.changed.notify_all();
        };
        match anyccl_host::spawn("anyccl-survey", run) {
            Ok(thread) => *self.thread.lock() = Some(thread),
            Err(error) => {
                gate.barrier = None;
                // The other ranks would wait for this one.
                (self.fail)(error);
            }
        }
    }

    /// Waits for a change of the gate, or a moment.
    fn wait(&self, gate: &mut parking_lot::MutexGuard<'_, Gate>) -> Result<()> {
        self.changed.wait_for(gate, Duration::from_millis(20));
        self.state.status()
    }
}
