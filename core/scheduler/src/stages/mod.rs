//! Gives a group whose buffers overlap the result of its calls in order.
//!
//! The parts of a group advance independently, which is right only while none writes what another
//! uses. Where one does, the group is cut into stages that run one after another. A receive or a
//! copy that would overwrite what is still in use goes to scratch memory instead, and is copied to
//! its place later, so that an exchange in place needs no cut between its messages.

mod detours;
mod order;

use anyccl_planner::Rank;
use anyccl_plugin_api::abi::Stream;
use detours::Scratch;
use smallvec::SmallVec;

use super::launch::HostCalls;
use super::work::{Batch, Batches};
use crate::Result;
use crate::call::{Footprint, Part, Within};

/// One call of a group.
#[derive(Clone, Copy)]
pub(super) struct Added {
    /// The `order` of its communicator.
    pub comm: ([u8; 8], Rank),
    /// How many parts it has.
    pub parts: usize,
}

/// A part, with the indices of its batch and its call.
#[derive(Clone)]
struct Node {
    part: Part,
    batch: usize,
    call: usize,
    uses: Footprint,
}

pub(super) fn are_needed(batches: &[Batch]) -> bool {
    let must_be_cut = |batch: &Batch| {
        let mut parts = batch
            .parts
            .iter()
            .skip_while(|part| !ends_stage(batch, part));
        batch.comm.0.island.get().is_some() && parts.any(is_planned_collective)
    };
    let mut calls = batches.iter().flat_map(Batch::planned);
    calls.any(|call| call.overlaps_itself)
        || have_overlap(batches)
        || batches.iter().any(must_be_cut)
}

/// Whether every rank cuts between this part and a later collective, in case some rank's buffers
/// make it. A vendor's library would run the collective first.
fn ends_stage(batch: &Batch, part: &Part) -> bool {
    let (Some(island), Part::Planned(call)) = (batch.comm.0.island.get(), part) else {
        return false;
    };
    match call.stated.within {
        Within::Gather(_) | Within::Scatter(_) => true,
        // Another vendor's ranks may make theirs of sends and receives, and so cut nothing.
        Within::AllToAll => island.handover.is_one_island(),
        Within::Itself | Within::Barrier | Within::Exchange => false,
    }
}

fn is_planned_collective(part: &Part) -> bool {
    matches!(part, Part::Planned(call) if call.shape.operation.peer().is_none())
}

/// Whether any part writes what another reads or writes.
fn have_overlap(batches: &[Batch]) -> bool {
    let mut spans = SmallVec::<[(u64, u64, bool); 16]>::new();
    for batch in batches {
        for part in &batch.parts {
            let Footprint { reads, writes } = batch.footprint(part);
            let reads = reads.into_iter().map(|range| (range, false));
            let used = reads.chain([(writes, true)]).filter(|u| !u.0.is_empty());
            spans.extend(used.map(|(range, writes)| (range.start, range.end, writes)));
        }
    }
    spans.sort_unstable_by_key(|span| span.0);
    let (mut used, mut written) = (0, 0);
    spans.iter().any(|&(start, end, writes)| {
        let overlaps = start < if writes { used } else { written };
        used = used.max(end);
        written = if writes { written.max(end) } else { written };
        overlaps
    })
}

/// Has `start` start each stage in turn.
///
/// # Safety
///
/// The streams of the batches must be live ones of their devices.
pub(super) unsafe fn run(
    batches: &[Batch],
    added: &[Added],
    calls: HostCalls,
    start: impl Fn(&mut [Batch]) -> Result<()>,
) -> Result<()> {
    batches.iter().try_for_each(|b| b.copies().map(drop))?;
    let streams = streams(batches, calls)?;
    let nodes = nodes(batches, added);
    let detours = detours::lengths(&nodes);
    let mut scratch = Vec::new();
    for (index, (batch, streams)) in batches.iter().zip(&streams).enumerate() {
        let own = nodes.iter().zip(&detours).filter(|n| n.0.batch == index);
        // SAFETY: the streams are the batches' own, or those of their communicators.
        scratch.push(unsafe { Scratch::take(&batch.comm.0, own.map(|n| *n.1), streams) }?);
    }
    let (count, bases) = (nodes.len(), scratch.iter().map(Scratch::address));
    let nodes = detours::reroute(batches, &nodes, &detours, bases.collect());
    let numbers = match added.len() {
        // Only the copies that end its detours wait for anything.
        1 => Vec::from_iter((0..nodes.len()).map(|index| usize::from(index >= count))),
        calls => order::number(batches, &nodes, calls)?,
    };

    let mut stages = vec![Batches::new(); numbers.iter().max().map_or(0, |last| last + 1)];
    let mut parts: Vec<_> = nodes.iter().zip(numbers).collect();
    parts.sort_by_key(|(node, _)| node.batch);
    for (node, number) in parts {
        let (stage, comm) = (&mut stages[number], &batches[node.batch].comm);
        if stage
            .last()
            .is_none_or(|last| last.comm.0.order != comm.0.order)
        {
            stage.push(Batch {
                comm: comm.clone(),
                parts: SmallVec::new(),
                streams: streams[node.batch].iter().copied().map(Some).collect(),
            });
        }
        stage.last_mut().expect("a batch").parts.push(node.part);
    }
    for (number, stage) in stages.iter_mut().enumerate() {
        match start(stage) {
            // The peers go on with the rest of the calls.
            Err(error) if number > 0 => {
                let failures = batches
                    .iter()
                    .map(|b| b.comm.0.condition.fail(error.clone()));
                return Err(failures.reduce(|first, _| first).unwrap_or(error));
            }
            outcome => outcome?,
        }
    }
    Ok(())
}

/// For each batch its own streams, and then the others of its device, so that every stage follows
/// all of the one before.
fn streams(batches: &[Batch], calls: HostCalls) -> Result<Vec<Vec<Stream>>> {
    let own = batches.iter().map(|batch| {
        let comm = &batch.comm.0;
        let streams = batch.streams.iter().map(|stream| match *stream {
            Some(stream) => Ok(stream),
            None if comm.device.is_host() && calls == HostCalls::RunNow => Ok(Stream(0)),
            None => comm.station.lock().stream(&comm.device, 0),
        });
        streams.collect()
    });
    let own: Vec<Vec<_>> = own.collect::<Result<_>>()?;
    let mut all = own.clone();
    for (batch, streams) in batches.iter().zip(&mut all) {
        let near = batches.iter().zip(&own);
        let near = near.filter(|(other, _)| other.comm.0.device == batch.comm.0.device);
        for stream in near.flat_map(|(_, streams)| streams) {
            if !streams.contains(stream) {
                streams.push(*stream);
            }
        }
    }
    Ok(all)
}

/// All parts, in the order of their calls.
fn nodes(batches: &[Batch], added: &[Added]) -> Vec<Node> {
    let mut parts: Vec<_> = batches.iter().map(|batch| batch.parts.iter()).collect();
    let mut nodes = Vec::new();
    for (call, added) in added.iter().enumerate() {
        let batch = batches.partition_point(|batch| batch.comm.0.order < added.comm);
        let parts = parts[batch].by_ref().take(added.parts);
        nodes.extend(parts.map(|&part| Node::new(batches, part, batch, call)));
    }
    nodes
}

impl Node {
    fn new(batches: &[Batch], part: Part, batch: usize, call: usize) -> Self {
        let uses = batches[batch].footprint(&part);
        Self {
            part,
            batch,
            call,
            uses,
        }
    }

    fn is_lone_message(&self) -> bool {
        matches!(self.part, Part::Planned(planned) if planned.stated.is_lone_message())
    }
}
