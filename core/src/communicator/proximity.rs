//! Proves that ranks which claim to share a host can attach to each other. Cloned machines and
//! containers can agree on every name, and still share nothing.

use std::time::{Duration, Instant};

use anyccl_planner::{Member, Rank};
use anyccl_plugin_api::abi::{Address, Greeting};

use crate::Result;
use crate::link::Port;

/// A local listener that is not there refuses at once. One that is may wait for its owner.
const REFUSAL: Duration = Duration::from_millis(10);

/// Gives the local ports that cannot reach each other different domains.
///
/// Each rank attaches to the first rank of its domain. Those that cannot form a new domain, and try
/// again among themselves. `exchange` gives every rank's value.
pub(super) fn separate(
    members: &mut [Member],
    addresses: &[Vec<Address>],
    (rank, ports): (Rank, &[Port]),
    exchange: impl Fn(&Vec<bool>) -> Result<Vec<Vec<bool>>>,
) -> Result<()> {
    loop {
        let firsts = firsts(members);
        if firsts.iter().flatten().all(Option::is_none) {
            return Ok(());
        }
        let refused = ports
            .iter()
            .zip(&firsts[rank.index()])
            .map(|(port, first)| {
                first.is_some_and(|(rank, index)| is_refused(port, &addresses[rank][index]))
            });
        let mut is_settled = true;
        for (member, refused) in members.iter_mut().zip(exchange(&refused.collect())?) {
            for (port, _) in member.ports.iter_mut().zip(refused).filter(|pair| pair.1) {
                port.domain += ", apart";
                is_settled = false;
            }
        }
        if is_settled {
            return Ok(());
        }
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

fn is_refused(port: &Port, address: &Address) -> bool {
    // The other end drops it, as it does any greeting that names no link.
    let greeting = Greeting { bytes: [0; _] };
    let attach = || {
        let mut connection = port
            .net
            .connect(port.index, &port.credentials, address, &greeting)?;
        let start = Instant::now();
        while !connection.is_established()? && start.elapsed() < REFUSAL {
            std::thread::yield_now();
        }
        Result::<()>::Ok(())
    };
    let refusal = attach().err();
    let transport = &port.net.plugin.name;
    refusal
        .inspect(|error| {
            tracing::info!(target: "INIT", "a rank of this host's name is beyond {transport}: {error}");
        })
        .is_some()
}
