//! Tells the user when a route between hosts is worse than they would expect: TCP where there is
//! RDMA hardware, or plain text where they asked for encryption. "TCP" is whichever transport
//! declares itself the last resort.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_loader::locality;
use anyccl_planner::{PortModel, Rank};
use anyccl_plugin_api::abi::{Address, CREDENTIALS_ENCRYPT, ROLE_LAST_RESORT, ROLE_RDMA};
use anyccl_topology::{Network, Topology};
use serde::{Deserialize, Serialize};

use super::Condition;
use crate::link::Port;
use crate::survey::{check_rdma_paths, rdma_is_tried};
use crate::{Error, Result, Runtime, Settings};

/// What a rank tells the others about RDMA.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RdmaStatus {
    has_hardware: bool,
    /// The transport and the domain of each of its RDMA ports.
    fabrics: Vec<String>,
    /// Those transports alone.
    transports: Vec<String>,
    asks_for_tcp: bool,
    requires_rdma: bool,
    /// Why it has no port on its hardware.
    lack: Option<String>,
}

impl RdmaStatus {
    pub fn of(runtime: &Runtime, ports: &[PortModel]) -> Self {
        let settings = runtime.settings();
        let is_rdma =
            |port: &&PortModel| runtime.has_role(&port.transport, ROLE_RDMA) == Some(true);
        let fabric = |port: &PortModel| format!("{} {:?}", port.transport, port.domain);
        let fabrics = Vec::from_iter(ports.iter().filter(is_rdma).map(fabric));
        // Ask the kernel, since the plugin that would know may be missing or unable to load.
        let has_hardware = !fabrics.is_empty() || locality::has_rdma_devices(Path::new("/sys"));
        let lists = [&runtime.selected_by_net(), &settings.transports];
        let asks_for_tcp = settings.ib_disable
            || lists
                .into_iter()
                .flatten()
                .any(|list| prefers_tcp(runtime, list));
        let is_lacking = has_hardware && fabrics.is_empty() && !asks_for_tcp;
        Self {
            has_hardware,
            fabrics,
            transports: Vec::from_iter(ports.iter().filter(is_rdma).map(|p| p.transport.clone())),
            asks_for_tcp,
            requires_rdma: settings.require_rdma,
            lack: is_lacking.then(|| runtime.why_no_rdma()),
        }
    }
}

/// Warns, once in a process, if this rank falls back to TCP. If any rank requires RDMA, all ranks
/// `exchange` what they found instead, and fail together.
pub(super) fn check_rdma(
    runtime: &Runtime,
    topology: &Topology,
    condition: &Condition,
    all: &[RdmaStatus],
    exchange: impl FnOnce(&Option<String>) -> Result<Vec<Option<String>>>,
) -> Result<()> {
    let found = fallback(runtime, topology, condition, all);
    if all.iter().any(|status| status.requires_rdma) {
        return match exchange(&found)?.into_iter().flatten().next() {
            Some(found) => Err(Error::usage(format_args!(
                "ANYCCL_REQUIRE_RDMA is set, but {found}"
            ))),
            None => Ok(()),
        };
    }
    if let Some(found) = found {
        static WARNED: AtomicBool = AtomicBool::new(false);
        if !WARNED.swap(true, Relaxed) {
            tracing::warn!(
                "{found}. NCCL_IB_DISABLE=1 accepts TCP, and ANYCCL_REQUIRE_RDMA=1 makes this an \
                 error"
            );
        }
    }
    Ok(())
}

/// Gives the topology without the RDMA paths that do not pass. A transport that the user demands, or
/// that some pair has no other than, is not tried: it fails at the first call.
pub(super) fn avoid_dead_rdma(
    mut topology: Topology,
    all: &[RdmaStatus],
    (rank, ports): (Rank, &mut [Port]),
    addresses: &[Vec<Address>],
    exchange: impl Fn(&Option<Vec<Rank>>) -> Result<Vec<Option<Vec<Rank>>>>,
) -> Result<Topology> {
    if all.iter().any(|status| status.requires_rdma) {
        return Ok(topology);
    }
    for transport in BTreeSet::from_iter(all.iter().flat_map(|status| &status.transports)) {
        let with = |topology: &Topology, networks| {
            let members = topology.ranks().map(|rank| topology.member(rank).clone());
            let mut graph = topology.graph().clone();
            graph.networks.extend::<Vec<_>>(networks);
            let policy = topology.policy().clone();
            Topology::on(
                members.collect(),
                graph,
                policy,
                anyccl_plan_simulator::seconds,
            )
        };
        let nowhere = Network {
            transport: transport.clone(),
            relays: false,
            ports: Vec::new(),
            uplinks: Vec::new(),
        };
        if !rdma_is_tried(&topology) || with(&topology, vec![nowhere]).is_err() {
            continue;
        }
        let networks = check_rdma_paths(&topology, transport, (rank, ports), addresses, &exchange)?;
        if !networks.is_empty() {
            topology = with(&topology, networks)?;
        }
    }
    Ok(topology)
}

/// Warns, once in a process, if this rank's data leaves its host in plain text though it asked for
/// encryption.
pub(super) fn check_encryption(
    settings: &Settings,
    topology: &Topology,
    condition: &Condition,
    ports: &[Port],
) {
    let rank = condition.rank;
    let is_plain = |&peer: &Rank| {
        let transport = topology.route(rank, peer).transport;
        let mut used = ports.iter().filter(|p| p.net.plugin.name == transport);
        used.any(|port| port.credentials.flags & CREDENTIALS_ENCRYPT == 0)
    };
    if settings.encrypt
        && let Some(peer) = elsewhere(topology, rank).find(is_plain)
    {
        static WARNED: AtomicBool = AtomicBool::new(false);
        if !WARNED.swap(true, Relaxed) {
            tracing::warn!(
                "ANYCCL_ENCRYPT is set, but {} reaches {} over {}, which does not encrypt; \
                 NCCL_NET=Socket keeps traffic between hosts on TCP",
                condition.describe(rank),
                condition.describe(peer),
                topology.route(rank, peer).transport,
            );
        }
    }
}

/// The first peer to which a rank with RDMA hardware falls back to TCP, and why.
fn fallback(
    runtime: &Runtime,
    topology: &Topology,
    condition: &Condition,
    all: &[RdmaStatus],
) -> Option<String> {
    let rank = condition.rank;
    let own = &all[rank.index()];
    if !own.has_hardware || own.asks_for_tcp {
        return None;
    }
    let peer = elsewhere(topology, rank).find(|&peer| {
        let rule = topology.rule_between(rank, peer);
        is_last_resort(runtime, topology.route(rank, peer).transport)
            && !rule.is_some_and(|rule| prefers_tcp(runtime, &rule.transports))
            && !all[peer.index()].asks_for_tcp
    })?;
    let other = &all[peer.index()];
    let ours = &own.fabrics;
    let theirs = &other.fabrics;
    let name = condition.members.name_of(peer);
    let reason = match (&own.lack, &other.lack) {
        (Some(lack), _) => format!("it cannot use its RDMA hardware ({lack})"),
        (_, Some(lack)) => format!("{name} cannot use its RDMA hardware ({lack})"),
        _ if !other.has_hardware => format!("{name} has no RDMA hardware"),
        _ if ours.iter().any(|fabric| theirs.contains(fabric)) => {
            "TCP's port is the faster one, or a rule allows no RDMA port of theirs".into()
        }
        _ => format!(
            "{name} is on another fabric ({}, and not {})",
            theirs.join(" and "),
            ours.join(" or ")
        ),
    };
    let rank = condition.describe(rank);
    let peer = condition.describe(peer);
    Some(format!("{rank} falls back to TCP for {peer}: {reason}"))
}

/// Whether a list of transports, best first, has no RDMA before the last resort. A plugin that
/// cannot be loaded here may be for RDMA.
fn prefers_tcp(runtime: &Runtime, transports: &[String]) -> bool {
    let mut before = transports
        .iter()
        .take_while(|name| !is_last_resort(runtime, name));
    before.all(|name| runtime.has_role(name, ROLE_RDMA) == Some(false))
}

fn is_last_resort(runtime: &Runtime, transport: &str) -> bool {
    runtime.has_role(transport, ROLE_LAST_RESORT) == Some(true)
}

/// The ranks of other hosts.
fn elsewhere(topology: &Topology, rank: Rank) -> impl Iterator<Item = Rank> {
    let host = &topology.member(rank).host;
    (topology.ranks()).filter(move |&peer| topology.member(peer).host != *host)
}
