//! Gives a group whose buffers overlap the result of its calls in order.
//!
//! The parts of a group advance independently, which is right only while none writes what another
//! uses. Where one does, the group is cut into stages that run one after another. A receive or a
//! copy that would overwrite what is still in use goes to scratch memory instead, and is copied to
//! its place later, so that an exchange in place needs no cut between its messages.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_planner::{Operation, Rank};
use anyccl_plugin_api::abi::Stream;
use smallvec::SmallVec;

use super::launch::{self, HostCalls};
use super::work::{Batch, Batches};
use crate::call::{Footprint, Part, Planned, Within, overlap};
use crate::communicator::Inner;
use crate::device::Block;
use crate::{Error, Result};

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

/// The stage of `later` is at least that of `earlier`, plus `gap`.
struct Edge {
    earlier: usize,
    later: usize,
    gap: usize,
}

pub(super) fn are_needed(batches: &[Batch]) -> bool {
    let must_be_cut = |batch: &Batch| {
        let mut parts = batch.parts.iter().skip_while(|part| !is_in_messages(part));
        batch.comm.0.island.get().is_some() && parts.any(is_planned_collective)
    };
    have_overlap(batches) || batches.iter().any(must_be_cut)
}

/// Whether it is a part of an all-to-all, a gather or a scatter. A vendor's library would run a
/// later collective of its group first. So where there is one, every rank cuts between the two, in
/// case some rank's buffers make it.
fn is_in_messages(part: &Part) -> bool {
    matches!(part, Part::Planned(call) if call.stated.within != Within::Itself && !is_planned_collective(part))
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
    let detours: Vec<_> = (0..nodes.len()).map(|i| detour(&nodes, i)).collect();
    let mut scratch = Vec::new();
    for (index, batch) in batches.iter().enumerate() {
        let own = nodes.iter().zip(&detours).filter(|n| n.0.batch == index);
        let bytes = own.map(|(_, bytes)| bytes.next_multiple_of(ALIGNMENT));
        scratch.push(take_scratch(&batch.comm.0, bytes.sum())?);
    }
    let bases = scratch
        .iter()
        .map(|b| b.as_ref().map_or(0, |b| b.allocation.device));
    let nodes = reroute(batches, &nodes, &detours, bases.collect());
    let numbers = number(batches, &nodes, added.len())?;

    for ((batch, streams), scratch) in batches.iter().zip(&streams).zip(&mut scratch) {
        let device = &batch.comm.0.device;
        // SAFETY: the streams are the batches' own, or those of their communicators.
        unsafe {
            // A graph is replayed at any time, and so needs scratch memory of its own.
            if launch::capture_of(device, streams)?.is_some() {
                device.context().retain(streams[0], scratch.take())?;
            }
        }
    }
    let mut stages = vec![Batches::new(); numbers.iter().max().map_or(0, |last| last + 1)];
    let mut order: Vec<_> = nodes.iter().zip(numbers).collect();
    order.sort_by_key(|(node, _)| node.batch);
    for (node, number) in order {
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
    for (batch, scratch) in batches.iter().zip(scratch) {
        let mut station = batch.comm.0.station.lock();
        station.detours = scratch.or(station.detours.take());
    }
    Ok(())
}

/// Keeps a detour as fast as the buffer that it stands for can be.
const ALIGNMENT: u64 = 256;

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

/// How many bytes of a part must go through scratch memory.
fn detour(nodes: &[Node], index: usize) -> u64 {
    let Node {
        part, call, uses, ..
    } = &nodes[index];
    let is_in_use = |other: &Node| {
        let is_earlier = other.call < *call && overlap(&uses.writes, &other.uses.writes);
        // A call reads all of its input before it writes any of its output.
        is_earlier || other.uses.reads_from(&uses.writes)
    };
    let must = match *part {
        // It is read here, and written where it is received.
        Part::SendToSelf { bytes, .. } => return bytes,
        Part::ReceiveFromSelf { .. } => false,
        _ if is_planned_collective(part) => false,
        _ => (nodes.iter().take_while(|other| other.call <= *call)).any(is_in_use),
    };
    u64::from(must) * (uses.writes.end - uses.writes.start)
}

/// The communicator's scratch memory for detours, which no other group can use meanwhile.
fn take_scratch(comm: &Inner, bytes: u64) -> Result<Option<Arc<Block>>> {
    if bytes == 0 {
        return Ok(None);
    }
    let mut station = comm.station.lock();
    let held = (station.detours.as_ref()).map_or(0, |block| block.allocation.bytes);
    if held < bytes {
        let block = comm.device.arena().alloc_buffer(bytes).map_err(|error| {
            error.within(format_args!(
                "buffers that overlap need {bytes} bytes of scratch memory"
            ))
        })?;
        comm.traffic.scratch.fetch_add(bytes - held, Relaxed);
        station.detours = Some(Arc::new(block));
    }
    Ok(station.detours.take())
}

/// Sends the parts on their `detours`, from the next `free` address of each batch. The copy that
/// ends a detour follows all of its call.
fn reroute(batches: &[Batch], nodes: &[Node], detours: &[u64], mut free: Vec<u64>) -> Vec<Node> {
    let (mut routed, mut endings) = (Vec::new(), Vec::new());
    let mut to_self = vec![(VecDeque::new(), VecDeque::new()); batches.len()];
    for (index, (node, &bytes)) in nodes.iter().zip(detours).enumerate() {
        let (scratch, (sent, received)) = (free[node.batch], &mut to_self[node.batch]);
        free[node.batch] += bytes.next_multiple_of(ALIGNMENT);
        let copy = |to, from, bytes| Part::Copy { to, from, bytes };
        let ending = copy(node.uses.writes.start, scratch, bytes);
        let part = match node.part {
            Part::SendToSelf { from, bytes } => {
                sent.push_back((scratch, bytes));
                Some(copy(scratch, from, bytes))
            }
            Part::ReceiveFromSelf { to, .. } => {
                received.push_back(to);
                None
            }
            part if bytes == 0 => Some(part),
            Part::Copy { from, .. } => {
                endings.push(ending);
                Some(copy(scratch, from, bytes))
            }
            Part::Planned(mut planned) => {
                endings.push(ending);
                planned.output = scratch;
                Some(Part::Planned(planned))
            }
        };
        if let (Some(&(from, bytes)), Some(&to)) = (sent.front(), received.front()) {
            endings.push(copy(to, from, bytes));
            _ = (sent.pop_front(), received.pop_front());
        }
        let place = |part| Node::new(batches, part, node.batch, node.call);
        routed.extend(part.map(place));
        if nodes
            .get(index + 1)
            .is_none_or(|next| next.call != node.call)
        {
            routed.extend(endings.drain(..).map(place));
        }
    }
    routed
}

/// The stage of each node. The parts of a call that involve peers share one.
fn number(batches: &[Batch], nodes: &[Node], calls: usize) -> Result<Vec<usize>> {
    let unit = |index: usize| match nodes[index].part {
        Part::Planned(_) => nodes[index].call,
        _ => calls + index,
    };
    let mut edges = Vec::new();
    let mut link = |earlier, later, gap| {
        let (earlier, later) = (unit(earlier), unit(later));
        edges.push(Edge {
            earlier,
            later,
            gap,
        });
    };
    let lone_calls = nodes.iter().filter(|node| node.is_lone_message());
    let lone_calls: Vec<_> = lone_calls.map(|node| node.call).collect();
    let keys = keys(batches, nodes);
    let (mut matches, mut chains) = (HashMap::new(), HashMap::<_, Vec<usize>>::new());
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
                run.last()
                    .into_iter()
                    .for_each(|&first| link(source, first, 1));
            }
        }
        let Some(key) = keys[index] else { continue };
        if batches[node.batch].comm.0.island.get().is_some() && is_planned_collective(&node.part) {
            let is_cut = |other: &Node| other.batch == node.batch && is_in_messages(&other.part);
            let last = nodes[..index].iter().rposition(is_cut);
            last.into_iter().for_each(|last| link(last, index, 1));
        }
        // The peers expect the calls in their order, and another rank of this thread is a peer too.
        chain
            .last()
            .into_iter()
            .for_each(|&last| link(last, index, 0));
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
fn depends(batches: &[Batch], later: &Node, earlier: &Node) -> Result<bool> {
    if !later.uses.conflicts_with(&earlier.uses) {
        return Ok(false);
    }
    let [one, other] = [earlier, later].map(|node| &batches[node.batch].comm.0.device);
    if one != other && (one.is_host() || other.is_host()) {
        return Err(Error::usage(format_args!(
            "calls on {one} and on {other} use the same memory, and one writes it; put them in \
             separate groups"
        )));
    }
    Ok(one == other)
}

/// The batches whose calls keep their order among each other have one chain.
fn chain(batches: &[Batch], index: usize) -> Option<usize> {
    let name = |index: usize| batches.get(index).map(|batch| batch.comm.0.order.0);
    let has_fellows = [index.wrapping_sub(1), index + 1]
        .map(name)
        .contains(&name(index));
    has_fellows.then_some(index)
}

/// A communicator, a message's sender and receiver, and how many such parts came before.
type Key = ([u8; 8], Option<(Rank, Rank)>, usize);

/// The parts of different ranks that match each other get the same key. Copies get none.
fn keys(batches: &[Batch], nodes: &[Node]) -> Vec<Option<Key>> {
    let mut counts = HashMap::new();
    let keys = nodes.iter().map(|node| {
        let Part::Planned(Planned { shape, .. }) = node.part else {
            return None;
        };
        let (name, rank) = batches[node.batch].comm.0.order;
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
