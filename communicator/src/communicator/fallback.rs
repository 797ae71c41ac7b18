//! Tells the user when a route between hosts is worse than they would expect: TCP where there is
//! RDMA hardware, or plain text where they asked for encryption.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_planner::{PortModel, Rank, Topology};
use anyccl_plugin_api::abi::CREDENTIALS_ENCRYPT;
use serde::{Deserialize, Serialize};

use super::Condition;
use crate::link::Port;
use crate::{Error, Result, Runtime, Settings};

const TCP: &str = "tcp";
const RDMA: [&str; 2] = ["ib", "roce"];

/// What a rank tells the others about RDMA.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Standing {
    has_hardware: bool,
    asks_for_tcp: bool,
    requires_rdma: bool,
    /// Why it has no port on its hardware.
    lack: Option<String>,
}

impl Standing {
    pub fn of(runtime: &Runtime, ports: &[PortModel]) -> Self {
        let settings = runtime.settings();
        let has_port = ports.iter().any(is_rdma);
        let devices = Path::new("/sys/class/infiniband").read_dir();
        let has_hardware = has_port || devices.is_ok_and(|mut devices| devices.next().is_some());
        let asks_for_tcp = !settings.excluded_transports.is_empty()
            || (settings.networks.as_deref()).is_some_and(prefers_tcp)
            || (settings.transports.as_deref()).is_some_and(prefers_tcp);
        let lack = (has_hardware && !has_port && !asks_for_tcp).then(|| {
            let why = |name| Some(format!("{name}: {}", runtime.why_unused(name)?));
            let reasons: Vec<_> = RDMA.into_iter().filter_map(why).collect();
            reasons.join("; ")
        });
        Self {
            has_hardware,
            asks_for_tcp,
            requires_rdma: settings.require_rdma,
            lack,
        }
    }
}

/// Warns, once in a process, if this rank falls back to TCP. If any rank requires RDMA, all ranks
/// `exchange` what they found instead, and fail together.
pub(super) fn check_rdma(
    topology: &Topology,
    condition: &Condition,
    all: &[Standing],
    exchange: impl FnOnce(&Option<String>) -> Result<Vec<Option<String>>>,
) -> Result<()> {
    let found = fallback(topology, condition, all);
    if all.iter().any(|standing| standing.requires_rdma) {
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

/// Warns, once in a process, if this rank's data leaves its host in plain text against its wish.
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
fn fallback(topology: &Topology, condition: &Condition, all: &[Standing]) -> Option<String> {
    let rank = condition.rank;
    let own = &all[rank.index()];
    if !own.has_hardware || own.asks_for_tcp {
        return None;
    }
    let peer = elsewhere(topology, rank).find(|&peer| {
        let rule = topology.rule_between(rank, peer);
        topology.route(rank, peer).transport == TCP
            && !rule.is_some_and(|rule| prefers_tcp(rule.transports()))
            && !all[peer.index()].asks_for_tcp
    })?;
    let fabrics = |rank| -> Vec<_> {
        let ports = topology.member(rank).ports.iter().filter(|p| is_rdma(p));
        let fabric = |port: &PortModel| format!("{} {:?}", port.transport, port.domain);
        ports.map(fabric).collect()
    };
    let (ours, theirs, other) = (fabrics(rank), fabrics(peer), &all[peer.index()]);
    let name = condition.name_of(peer);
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
    let (rank, peer) = (condition.describe(rank), condition.describe(peer));
    Some(format!("{rank} falls back to TCP for {peer}: {reason}"))
}

/// Whether a list of transports, best first, has no RDMA before TCP.
fn prefers_tcp(transports: &[String]) -> bool {
    let mut before = transports.iter().take_while(|name| *name != TCP);
    !before.any(|name| RDMA.contains(&name.as_str()))
}

fn is_rdma(port: &PortModel) -> bool {
    RDMA.contains(&port.transport.as_str())
}

/// The ranks of other hosts.
fn elsewhere(topology: &Topology, rank: Rank) -> impl Iterator<Item = Rank> {
    let host = &topology.member(rank).host;
    (topology.ranks()).filter(move |&peer| topology.member(peer).host != *host)
}
