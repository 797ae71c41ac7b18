//! Transports that reject their options. One stops a job only if the job would have used it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_planner::Rank;
use anyccl_topology::Topology;

use super::Condition;
use crate::runtime::Misconfigured;
use crate::{Error, Result};

impl Misconfigured {
    /// Whether `rank` takes a worse transport towards `peer` for lack of this one.
    fn is_missed(&self, topology: &Topology, rank: Rank, peer: Rank) -> bool {
        let rule = topology.rule_between(rank, peer);
        let order = rule.map_or(&self.order[..], |rule| &rule.transports);
        let mut worse = order.iter().skip_while(|name| **name != self.transport);
        worse.any(|name| name == topology.route(rank, peer).transport)
    }
}

/// Gives the topology, unless it lacks a transport that `all` has by rank. All ranks decide alike.
pub(super) fn check(
    topology: Result<Topology>,
    all: &[Vec<Misconfigured>],
    condition: &Condition,
) -> Result<Topology> {
    let by_rank = (0..).map(Rank).zip(all);
    for (rank, each) in by_rank.flat_map(|(rank, list)| list.iter().map(move |each| (rank, each))) {
        let cause = || each.error.clone().within(condition.members.name_of(rank));
        let topology = topology
            .as_ref()
            .map_err(|error| Error::argument(format_args!("{}; without it, {error}", cause())))?;
        let mut peers = topology.ranks().filter(|&peer| peer != rank);
        if peers.any(|peer| each.is_missed(topology, rank, peer)) {
            return Err(cause());
        }
    }
    static WARNED: AtomicBool = AtomicBool::new(false);
    let own = &all[condition.rank.index()];
    if !own.is_empty() && !WARNED.swap(true, Relaxed) {
        for Misconfigured { error, .. } in own {
            tracing::warn!("{error}; these ranks do not need that transport");
        }
    }
    topology
}
