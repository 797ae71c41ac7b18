//! Finds the ranks that the others wait for. In a ring each rank waits for its neighbour, so being
//! awaited proves nothing. A straggler is awaited, and does not wait itself.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::{Communicator, Counters, Evidence, State, Straggler};

/// The seconds after which a wait is a stall. Ranks answer at different moments, so shorter waits
/// do not add up to a picture.
const STALL: f64 = 0.5;
/// Well above the error of the samples.
const LEAST_LEAD: f64 = 0.2;
/// The seconds that a peer must have waited in all, so that there are enough samples.
const LEAST_WAIT: f64 = 1.0;

/// Fills in `stalled` and `stragglers`.
pub(crate) fn find(communicator: &mut Communicator) {
    let is_stalled = communicator.answered().any(|rank| has_waited(rank, STALL));
    let behind = with_fewer_calls(communicator);
    let (ranks, evidence) = match is_stalled {
        _ if !behind.is_empty() => (behind, Evidence::FewerCalls),
        true => (at_end_of_stall(communicator), Evidence::Stall),
        false => (by_wait_share(communicator), Evidence::WaitShare),
    };
    communicator.stalled = is_stalled;
    communicator.stragglers = Vec::from_iter(ranks.into_iter().map(|rank| Straggler {
        rank,
        evidence,
        waits_in: None,
    }));
}

/// Fills in `waits_in`, for the communicators of one job.
pub(crate) fn follow(communicators: &mut [Communicator]) {
    let place = |rank: &Counters| (rank.host.clone(), rank.pid, rank.device.clone());
    let ranks = communicators.iter().flat_map(Communicator::answered);
    let stalled = ranks.filter(|rank| has_waited(rank, STALL));
    let stalled = BTreeMap::from_iter(stalled.map(|rank| (place(rank), rank.communicator.clone())));
    for communicator in communicators {
        for straggler in &mut communicator.stragglers {
            let rank = communicator.ranks.get(straggler.rank as usize);
            let elsewhere = rank.and_then(|rank| stalled.get(&place(rank.counters()?)));
            straggler.waits_in = elsewhere.filter(|&id| *id != communicator.id).cloned();
        }
    }
}

fn has_waited(rank: &Counters, seconds: f64) -> bool {
    rank.state == State::Waiting && rank.still_seconds >= seconds
}

/// None means that the ranks wait for each other.
fn at_end_of_stall(communicator: &Communicator) -> Vec<u32> {
    let stalled = communicator.answered();
    let mut unvisited = Vec::from_iter(stalled.filter(|rank| has_waited(rank, STALL)));
    let mut seen = BTreeSet::from_iter(unvisited.iter().map(|rank| rank.rank));
    let mut waiters = BTreeMap::<u32, usize>::new();
    while let Some(rank) = unvisited.pop() {
        for &peer in &rank.awaits {
            // A stall reaches the ranks at slightly different times.
            match (communicator.counters(peer)).filter(|peer| has_waited(peer, STALL / 2.0)) {
                Some(next) => unvisited.extend(seen.insert(peer).then_some(next)),
                None => *waiters.entry(peer).or_default() += 1,
            }
        }
    }
    let mut ends = Vec::from_iter(waiters.keys().copied());
    ends.sort_by_key(|rank| Reverse(waiters[rank]));
    ends
}

fn with_fewer_calls(communicator: &Communicator) -> Vec<u32> {
    let ranks = communicator.answered();
    let ranks = ranks.filter(|rank| !matches!(rank.state, State::Failed | State::Left));
    let still = ranks.filter(|rank| rank.still_seconds >= STALL);
    let counted = still.filter_map(|rank| Some((rank, rank.collectives?)));
    if !counted.clone().any(|(rank, _)| rank.uses_vendor) {
        return Vec::new();
    }
    let counts = counted.clone().map(|(_, count)| count);
    let (least, most) = (counts.clone().min(), counts.max());
    let last = counted.filter(|&(_, count)| Some(count) == least && least < most);
    last.map(|(rank, _)| rank.rank).collect()
}

fn by_wait_share(communicator: &Communicator) -> Vec<u32> {
    let mut leads = BTreeMap::<u32, f64>::new();
    for wait in communicator.answered().flat_map(|rank| &rank.waits) {
        if let Some(peer) = communicator.counters(wait.peer)
            && wait.seconds >= LEAST_WAIT
        {
            let lead = leads.entry(wait.peer).or_default();
            *lead = lead.max(wait.share - peer.wait_share);
        }
    }
    leads.retain(|_, lead| *lead >= LEAST_LEAD);
    let mut ranks = Vec::from_iter(leads.keys().copied());
    ranks.sort_by(|a, b| leads[b].total_cmp(&leads[a]));
    ranks
}
