//! Gives a group whose buffers overlap the result of its calls in order.
//!
//! The parts of a group advance independently, which is right only while none writes what another
//! uses. Where one does, the group is cut into stages that run one after another. A receive or a
//! copy that would overwrite what is still in use goes to a bounce buffer instead, and is copied to
//! its place later, so that an exchange in place needs no cut between its messages.

mod bounce;
mod node;
mod order;

use anyccl_host::{LiveStream, Result};
use anyccl_planner::Rank;
use anyccl_scheduler::{Batch, Batches, HostCalls, fail_all, submit};
use bounce::Bounce;
use node::{Footprint, Node, ends_stage, is_planned_collective};
use smallvec::SmallVec;

use crate::communicator::Handle;

/// Says where the parts of one call of a group are.
#[derive(Clone, Copy)]
pub(super) struct CallParts {
    /// The `order` of its queue.
    pub queue: ([u8; 8], Rank),
    /// How many parts it has.
    pub count: usize,
}

/// Whether a group must run in stages.
pub(super) fn are_needed(batches: &[Batch<Handle>]) -> bool {
    let must_be_cut = |batch: &Batch<Handle>| {
        let parts = batch.parts.iter();
        (parts.skip_while(|part| !ends_stage(batch, part))).any(is_planned_collective)
    };
    let mut transfers = batches.iter().flat_map(Batch::transfers);
    transfers.any(|transfer| transfer.overlaps_itself)
        || have_overlap(batches)
        || batches.iter().any(must_be_cut)
}

/// Submits each stage in turn. `added` has the group's calls in order.
pub(super) fn run(batches: &[Batch<Handle>], added: &[CallParts], calls: HostCalls) -> Result<()> {
    batches.iter().try_for_each(|b| b.copies().map(drop))?;
    let streams = streams(batches, calls)?;
    let nodes = nodes(batches, added);
    let lengths = bounce::lengths(&nodes);
    let mut buffers = Vec::new();
    for (index, (batch, streams)) in batches.iter().zip(&streams).enumerate() {
        let own = nodes.iter().zip(&lengths).filter(|n| n.0.batch == index);
        buffers.push(Bounce::take(&batch.comm, own.map(|n| *n.1), streams)?);
    }
    let count = nodes.len();
    let nodes = bounce::reroute(&nodes, &lengths, &mut buffers);
    let numbers = match added.len() {
        // Only the copies out of the bounce buffer wait for anything.
        1 => Vec::from_iter((0..nodes.len()).map(|index| usize::from(index >= count))),
        calls => order::number(batches, &nodes, calls)?,
    };

    let mut nodes = Vec::from_iter(numbers.into_iter().zip(&nodes));
    nodes.sort_by_key(|&(number, node)| (number, node.batch));
    for (number, stage) in nodes.chunk_by(|a, b| a.0 == b.0).enumerate() {
        let stage = stage.chunk_by(|a, b| a.1.batch == b.1.batch).map(|own| {
            let index = own[0].1.batch;
            Batch {
                parts: own.iter().map(|(_, node)| node.part).collect(),
                streams: streams[index].iter().copied().map(Some).collect(),
                comm: batches[index].comm.clone(),
            }
        });
        match submit(&mut Batches::from_iter(stage), calls) {
            Err(error) if number > 0 => {
                return Err(fail_all(batches.iter().map(|batch| &*batch.comm), error));
            }
            outcome => outcome?,
        }
    }
    Ok(())
}

/// Whether any part writes what another reads or writes.
fn have_overlap(batches: &[Batch<Handle>]) -> bool {
    let mut spans = SmallVec::<[(u64, u64, bool); 16]>::new();
    for part in batches.iter().flat_map(|batch| &batch.parts) {
        let Footprint { reads, writes } = Footprint::of(part);
        let reads = reads.into_iter().map(|range| (range, false));
        let used = reads.chain([(writes.range(), true)]);
        let used = used.filter(|(range, _)| !range.is_empty());
        spans.extend(used.map(|(range, writes)| (range.start, range.end, writes)));
    }
    spans.sort_unstable_by_key(|span| span.0);
    let mut used = 0;
    let mut written = 0;
    spans.iter().any(|&(start, end, writes)| {
        let overlaps = start < if writes { used } else { written };
        used = used.max(end);
        written = if writes { written.max(end) } else { written };
        overlaps
    })
}

/// For each batch its own streams, and then the others of its device, so that every stage follows
/// all of the one before.
fn streams(batches: &[Batch<Handle>], calls: HostCalls) -> Result<Vec<Vec<LiveStream>>> {
    let own = batches.iter().map(|batch| {
        let queue = &batch.comm.queue;
        let resolve = |&stream| calls.resolve(stream, queue, &mut queue.lock());
        batch.streams.iter().map(resolve).collect()
    });
    let own: Vec<Vec<_>> = own.collect::<Result<_>>()?;
    let mut all = own.clone();
    for (batch, streams) in batches.iter().zip(&mut all) {
        let near = batches.iter().zip(&own);
        let near = near.filter(|(other, _)| other.comm.queue.device == batch.comm.queue.device);
        for stream in near.flat_map(|(_, streams)| streams) {
            if !streams.contains(stream) {
                streams.push(*stream);
            }
        }
    }
    Ok(all)
}

/// All parts, in the order of their calls.
fn nodes(batches: &[Batch<Handle>], added: &[CallParts]) -> Vec<Node> {
    let mut parts = Vec::from_iter(batches.iter().map(|batch| batch.parts.iter()));
    let mut nodes = Vec::new();
    for (call, added) in added.iter().enumerate() {
        let batch = batches.partition_point(|batch| batch.comm.queue.order < added.queue);
        let parts = parts[batch].by_ref().take(added.count);
        nodes.extend(parts.map(|&part| Node::new(part, batch, call)));
    }
    nodes
}
