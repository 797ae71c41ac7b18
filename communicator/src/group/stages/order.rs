//! Puts each part in the earliest stage that its buffers and the order of the calls allow.

use std::collections::HashMap;

use anyccl_host::{Error, Result};
use anyccl_planner::{Operation, Rank};
use anyccl_scheduler::{Batch, Part, Transfer};

use super::node::{Node, ends_stage, is_planned_collective};
use crate::communicator::Handle;

/// The stage of `later` is at least that of `earlier`, plus `gap`.
struct Edge {
    earlier: usize,
    later: usize,
    gap: usize,
}

/// The stage of each node. The parts of a call that involve peers share one.
pub(super) fn number(
    batches: &[Batch<Handle>],
    nodes: &[Node],
    calls: usize,
) -> Result<Vec<usize>> {
    let unit = |index: usize| match nodes[index].part {
        Part::Transfer(_) => nodes[index].call,
        _ => calls + index,
    };
    let mut edges = Vec::new();
    let mut link = |earlier, later, gap| {
        edges.push(Edge {
            earlier: unit(earlier),
            later: unit(later),
            gap,
        });
    };
    let lone_calls = nodes.iter().filter(|node| node.is_lone_message());
    let lone_calls: Vec<_> = lone_calls.map(|node| node.call).collect();
    let keys = keys(batches, nodes);
    let mut matches = HashMap::new();
    let mut chains = HashMap::<_, Vec<usize>>::new();
    for (index, node) in nodes.iter().enumerate() {
        let chain = chains.entry(chain(batches, node.batch)).or_default();
        for (source, earlier) in nodes[..index].iter().enumerate() {
            let is_match = keys[source].is_some() && keys[source] == keys[index];
            if is_match || !depends(batches, node, earlier)? {
                continue;
            }
            link(source, index, 1);
            // The sends and receives that follow a collective stay together.
            if node.is_lone_message() && lone_calls.binary_search(&earlier.call).is_err() {
                let run = chain.iter().rev();
                let run = run.take_while(|&&other| nodes[other].is_lone_message());
                if let Some(&first) = run.last() {
                    link(source, first, 1);
                }
            }
        }
        let Some(key) = keys[index] else { continue };
        if is_planned_collective(&node.part) {
            let is_cut = |other: &Node| {
                other.batch == node.batch && ends_stage(&batches[node.batch], &other.part)
            };
            let last = nodes[..index].iter().rposition(is_cut);
            last.into_iter().for_each(|last| link(last, index, 1));
        }
        // The peers expect the calls in their order, and another rank of this thread is a peer too.
        if let Some(&last) = chain.last() {
            link(last, index, 0);
        }
        chain.push(index);
        let other = *matches.entry(key).or_insert(index);
        link(other, index, 0);
        link(index, other, 0);
    }

    let mut stages = vec![0; calls + nodes.len()];
    loop {
        let mut has_moved = false;
        for edge in &edges {
            let least = stages[edge.earlier] + edge.gap;
            has_moved |= stages[edge.later] < least;
            stages[edge.later] = stages[edge.later].max(least);
        }
        if !has_moved {
            return Ok((0..nodes.len()).map(|index| stages[unit(index)]).collect());
        }
        if stages.iter().any(|&stage| stage > nodes.len()) {
            return Err(Error::usage(
                "the group's buffers overlap so that its calls would wait for each other; give \
                 each rank buffers of its own",
            ));
        }
    }
}

/// Whether `later` must wait for `earlier`.
fn depends(batches: &[Batch<Handle>], later: &Node, earlier: &Node) -> Result<bool> {
    if !later.uses.overwrites(&earlier.uses) && !earlier.uses.overwrites(&later.uses) {
        return Ok(false);
    }
    let [one, other] = [earlier, later].map(|node| &batches[node.batch].comm.queue.device);
    if one != other && (one.is_host || other.is_host) {
        return Err(Error::usage(format_args!(
            "calls on {one} and on {other} use the same memory, and one writes it; put them in \
             separate groups"
        )));
    }
    Ok(one == other)
}

/// Names the chain of parts that must keep their order. Batches share one, but for several ranks of
/// one communicator, which each have their own.
fn chain(batches: &[Batch<Handle>], index: usize) -> Option<usize> {
    let name = |index: usize| batches.get(index).map(|batch| batch.comm.queue.order.0);
    let has_fellows = [index.wrapping_sub(1), index + 1]
        .map(name)
        .contains(&name(index));
    has_fellows.then_some(index)
}

/// A communicator, a message's sender and receiver, and how many such parts came before.
type Key = ([u8; 8], Option<(Rank, Rank)>, usize);

/// The parts of different ranks that match each other get the same key. Copies get none.
fn keys(batches: &[Batch<Handle>], nodes: &[Node]) -> Vec<Option<Key>> {
    let mut counts = HashMap::new();
    let keys = nodes.iter().map(|node| {
        let Part::Transfer(Transfer { shape, .. }) = node.part else {
            return None;
        };
        let (name, rank) = batches[node.batch].comm.queue.order;
        let pair = match shape.operation {
            Operation::Send(peer) => Some((rank, peer)),
            Operation::Receive(peer) => Some((peer, rank)),
            _ => None,
        };
        let count = counts.entry((node.batch, pair)).or_insert(0);
        *count += 1;
        Some((name, pair, *count))
    });
    keys.collect()
}
