//! Proves that ranks which claim to share a host can attach to each other. Cloned machines and
//! containers can agree on every name, and still share nothing.

use std::time::Duration;

use anyccl_host::Connection;
use anyccl_planner::{Member, Rank};
use anyccl_plugin_api::abi::Address;
use anyccl_process::Instant;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::link::Port;

/// How far one port has got in attaching to another rank's.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Probe {
    Pending,
    Attached,
    Refused,
}

/// Ends the wait for a transport that neither attaches nor refuses, though both ends have run.
const LONGEST_PROBE: Duration = Duration::from_secs(20);
/// A handshake takes a few rounds. After this many, something else is slow, and ranks pause.
const QUICK_ROUNDS: u32 = 8;
const PAUSE: Duration = Duration::from_millis(1);

/// Gives the local ports that cannot reach each other different domains.
///
/// Each rank attaches to the first rank of its domain. Those that cannot form a new domain, and try
/// again among themselves. `exchange` gives every rank's value.
///
/// Returns whether every claim held, so that any part of these ranks needs no proof.
pub(super) fn separate(
    members: &mut [Member],
    addresses: &[Vec<Address>],
    (rank, ports): (Rank, &mut [Port]),
    exchange: impl Fn(&Vec<Probe>) -> Result<Vec<Vec<Probe>>>,
) -> Result<bool> {
    let mut have_held = true;
    loop {
        let firsts = firsts(members);
        if firsts.iter().flatten().all(Option::is_none) {
            return Ok(have_held);
        }
        let targets = firsts[rank.index()].iter();
        let targets = targets.map(|first| first.map(|(rank, index)| &addresses[rank][index]));
        let all = attach(ports, targets, &exchange)?;
        let mut is_settled = true;
        for (member, probes) in members.iter_mut().zip(all) {
            let ports = member.ports.iter_mut().zip(probes);
            for (port, _) in ports.filter(|pair| pair.1 == Probe::Refused) {
                port.domain += ", apart";
                is_settled = false;
            }
        }
        if is_settled {
            return Ok(have_held);
        }
        have_held = false;
    }
}

/// For each local port of each rank: the earlier rank that is the first in its domain, and its port.
fn firsts(members: &[Member]) -> Vec<Vec<Option<(usize, usize)>>> {
    let mut known = std::collections::HashMap::new();
    let members = members.iter().enumerate().map(|(rank, member)| {
        let ports = member.ports.iter().enumerate().map(|(index, port)| {
            let place = (&member.host, &port.transport, &port.domain);
            let first = *known.entry(place).or_insert((rank, index));
            (port.local && first.0 != rank).then_some(first)
        });
        ports.collect()
    });
    members.collect()
}

/// Connects each port to its target, if it has one, and accepts the other ranks' connections, until
/// every rank has an answer for each port. Gives those of all ranks.
fn attach<'a>(
    ports: &mut [Port],
    targets: impl Iterator<Item = Option<&'a Address>>,
    exchange: impl Fn(&Vec<Probe>) -> Result<Vec<Vec<Probe>>>,
) -> Result<Vec<Vec<Probe>>> {
    let attempts = ports
        .iter()
        .zip(targets)
        .map(|(port, target)| target.map(|to| port.probe(to)));
    let mut attempts: Vec<_> = attempts.collect();
    let mut probes = vec![Probe::Pending; ports.len()];
    let mut round = 0;
    let mut slow_since = None;
    // Closing one early could look like a refusal.
    let mut accepted = Vec::new();
    loop {
        let is_late = slow_since.is_some_and(|since: Instant| since.elapsed() > LONGEST_PROBE);
        for ((port, attempt), probe) in ports.iter_mut().zip(&mut attempts).zip(&mut probes) {
            // No link is made yet: no rank goes on before all have had the last exchange.
            while let Some((connection, _)) = port.listener.accept()? {
                accepted.push(connection);
            }
            if *probe == Probe::Pending {
                *probe = advance(port, attempt, is_late);
            }
        }
        let all = exchange(&probes)?;
        if !all.iter().flatten().any(|&probe| probe == Probe::Pending) {
            return Ok(all);
        }
        round += 1;
        if round > QUICK_ROUNDS {
            slow_since.get_or_insert_with(Instant::now);
            std::thread::sleep(PAUSE);
        }
    }
}

fn advance(port: &Port, attempt: &mut Option<Result<Connection>>, is_late: bool) -> Probe {
    let is_established = match attempt {
        None => Ok(true),
        Some(Ok(connection)) => connection.is_established(),
        Some(Err(error)) => Err(error.clone()),
    };
    let why = match is_established {
        Ok(true) => return Probe::Attached,
        Ok(false) if !is_late => return Probe::Pending,
        Ok(false) => "it gives no answer".to_owned(),
        Err(error) => error.to_string(),
    };
    let transport = &port.net.plugin.name;
    tracing::info!(target: "INIT", "a rank of this host's name is beyond {transport}: {why}");
    Probe::Refused
}
