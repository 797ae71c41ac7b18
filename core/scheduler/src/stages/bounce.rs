//! Sends the output of a part through scratch memory, if it would overwrite what is still in use.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_plugin_api::abi::Stream;

use super::{Batch, Node, is_planned_collective};
use crate::Result;
use crate::call::{Part, overlap};
use crate::communicator::Inner;
use crate::device::Block;
use crate::schedule::launch::capture_of;

/// A communicator's memory for the detours of one group. No other group uses it until the drop.
pub(super) struct Scratch<'a> {
    comm: &'a Inner,
    block: Option<Arc<Block>>,
    capture: Option<u64>,
}

/// Keeps a detour as fast as the buffer that it stands for can be.
const ALIGNMENT: u64 = 256;

impl<'a> Scratch<'a> {
    /// # Safety
    ///
    /// The `streams` must be live ones of the communicator's device.
    pub unsafe fn take(
        comm: &'a Inner,
        lengths: impl Iterator<Item = u64>,
        streams: &[Stream],
    ) -> Result<Self> {
        let bytes = lengths.map(|bytes| bytes.next_multiple_of(ALIGNMENT)).sum();
        // SAFETY: the streams are live.
        let capture = unsafe { capture_of(&comm.device, streams) }?;
        let mut station = comm.station.lock();
        // A graph is replayed at any time, and so has memory of its own.
        let block = match (capture, &station.captured_detours) {
            (None, _) => station.detours.take(),
            (Some(id), Some((last, block))) if id == *last => block.upgrade(),
            _ => None,
        };
        drop(station);
        let held = block.as_ref().map_or(0, |block| block.allocation.bytes);
        let mut scratch = Self {
            comm,
            block,
            capture,
        };
        if held < bytes {
            let block = comm.device.arena().alloc_buffer(bytes).map_err(|error| {
                error.within(format_args!(
                    "buffers that overlap need {bytes} bytes of scratch memory"
                ))
            })?;
            let block = scratch.block.insert(Arc::new(block));
            match capture {
                // SAFETY: the stream is live, and is being captured.
                Some(_) => unsafe { comm.device.context().retain(streams[0], block.clone()) }?,
                None => _ = comm.traffic.scratch.fetch_add(bytes - held, Relaxed),
            }
        }
        Ok(scratch)
    }

    pub fn address(&self) -> u64 {
        self.block
            .as_ref()
            .map_or(0, |block| block.allocation.device)
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        let mut station = self.comm.station.lock();
        match (self.block.take(), self.capture) {
            (Some(block), Some(id)) => {
                station.captured_detours = Some((id, Arc::downgrade(&block)))
            }
            (Some(block), None) => station.detours = Some(block),
            (None, _) => {}
        }
    }
}

/// How many bytes of each part must go through scratch memory.
pub(super) fn lengths(nodes: &[Node]) -> Vec<u64> {
    let mut lengths = Vec::new();
    for call in nodes.chunk_by(|a, b| a.call == b.call) {
        let earlier = &nodes[..lengths.len()];
        // A call reads all of its input before it writes any of its output.
        let reads = call.iter().flat_map(|node| node.uses.reads.clone());
        let reads = reads.filter(|range| !range.is_empty());
        let input = reads.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        lengths.extend(call.iter().map(|Node { part, uses, .. }| {
            let is_used_by = |other: &Node| {
                overlap(&uses.writes, &other.uses.writes) || other.uses.reads_from(&uses.writes)
            };
            let must = match *part {
                // It is read here, and written where it is received.
                Part::SendToSelf { bytes, .. } => return bytes,
                Part::ReceiveFromSelf { .. } => false,
                Part::Planned(call) if is_planned_collective(part) => call.overlaps_itself,
                _ => {
                    input.iter().any(|input| overlap(input, &uses.writes))
                        || earlier.iter().any(is_used_by)
                }
            };
            u64::from(must) * (uses.writes.end - uses.writes.start)
        }));
    }
    lengths
}

/// Sends the parts on their `detours`, from the next `free` address of each batch. The copy that
/// ends a detour follows all of its call.
pub(super) fn reroute(
    batches: &[Batch],
    nodes: &[Node],
    detours: &[u64],
    mut free: Vec<u64>,
) -> Vec<Node> {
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
