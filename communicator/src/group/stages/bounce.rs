//! Sends the output of a part through a bounce buffer, if it would overwrite what is still in use.

use std::collections::VecDeque;
use std::sync::Arc;

use anyccl_host::{DeviceSlice, LiveStream, Result};
use anyccl_scheduler::{Block, Part, overlap};

use super::node::Node;
use crate::communicator::Inner;

/// A communicator's bounce buffer, which no other group uses until this is dropped.
pub(super) struct Bounce<'a> {
    comm: &'a Inner,
    block: Option<Arc<Block>>,
    capture: Option<u64>,
    /// How many of its bytes have been handed out.
    used: u64,
}

/// Keeps a bounced part as fast as it can be in the buffer that it stands for.
const ALIGNMENT: u64 = 256;

impl<'a> Bounce<'a> {
    /// A buffer with room for all of `lengths`, for work on `streams`.
    pub fn take(
        comm: &'a Inner,
        lengths: impl Iterator<Item = u64>,
        streams: &[LiveStream],
    ) -> Result<Self> {
        let bytes = lengths.map(|bytes| bytes.next_multiple_of(ALIGNMENT)).sum();
        let device = &comm.queue.device;
        let capture = device.capture(streams)?;
        let mut buffers = comm.bounce.lock();
        // A graph is replayed at any time, and so has memory of its own.
        let block = match (capture, &buffers.captured) {
            (None, _) => buffers.eager.take(),
            (Some(id), Some((last, block))) if id == *last => block.upgrade(),
            _ => None,
        };
        drop(buffers);
        let held = block.as_ref().map_or(0, |block| block.allocation.bytes);
        let mut bounce = Self {
            comm,
            block,
            capture,
            used: 0,
        };
        if held < bytes {
            let need = format!("buffers that overlap need {bytes} bytes of scratch memory");
            let block = comm.device.arena().alloc_buffer(bytes);
            let block = block.map_err(|error| error.within(need))?;
            let block = bounce.block.insert(Arc::new(block));
            match capture {
                Some(_) => device.context.retain(streams[0], block.clone())?,
                None => comm.bounce.lock().bytes += bytes - held,
            }
        }
        Ok(bounce)
    }

    /// Hands out the next `bytes`.
    fn next(&mut self, bytes: u64) -> DeviceSlice {
        let whole = self.block.as_deref().map(Block::slice).unwrap_or_default();
        let slice = whole.slice(self.used, bytes);
        self.used += bytes.next_multiple_of(ALIGNMENT);
        slice
    }
}

impl Drop for Bounce<'_> {
    fn drop(&mut self) {
        let mut buffers = self.comm.bounce.lock();
        match (self.block.take(), self.capture) {
            (Some(block), Some(id)) => buffers.captured = Some((id, Arc::downgrade(&block))),
            (Some(block), None) => buffers.eager = Some(block),
            (None, _) => {}
        }
    }
}

/// How many bytes of each part must be bounced.
pub(super) fn lengths(nodes: &[Node]) -> Vec<u64> {
    let mut lengths = Vec::new();
    for call in nodes.chunk_by(|a, b| a.call == b.call) {
        let earlier = &nodes[..lengths.len()];
        // A call reads all of its input before it writes any of its output.
        let reads = call.iter().flat_map(|node| node.uses.reads.clone());
        let reads = reads.filter(|range| !range.is_empty());
        let input = reads.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        lengths.extend(call.iter().map(|Node { part, uses, .. }| {
            let must = match *part {
                // It is read here, and written where it is received.
                Part::SendToSelf(from) => return from.bytes(),
                Part::ReceiveFromSelf(_) => false,
                Part::Transfer(transfer) if !transfer.is_message() => transfer.overlaps_itself,
                _ => {
                    (input.iter()).any(|input| overlap(input, &uses.writes.range()))
                        || earlier.iter().any(|other| uses.overwrites(&other.uses))
                }
            };
            u64::from(must) * uses.writes.bytes()
        }));
    }
    lengths
}

/// Bounces `lengths` of the parts through the buffers of their batches. The copy out of a buffer
/// follows all the parts of its call.
pub(super) fn reroute(nodes: &[Node], lengths: &[u64], buffers: &mut [Bounce<'_>]) -> Vec<Node> {
    let mut routed = Vec::new();
    let mut copies_out = Vec::new();
    let mut to_self = vec![(VecDeque::new(), VecDeque::new()); buffers.len()];
    for (index, (node, &bytes)) in nodes.iter().zip(lengths).enumerate() {
        let bounce = buffers[node.batch].next(bytes);
        let (sent, received) = &mut to_self[node.batch];
        let part = match node.part {
            Part::SendToSelf(from) => {
                sent.push_back(bounce);
                Some(Part::Copy(bounce, from))
            }
            Part::ReceiveFromSelf(to) => {
                received.push_back(to);
                None
            }
            part if bytes == 0 => Some(part),
            Part::Copy(to, from) => {
                copies_out.push(Part::Copy(to, bounce));
                Some(Part::Copy(bounce, from))
            }
            Part::Transfer(mut transfer) => {
                copies_out.push(Part::Copy(transfer.output, bounce));
                transfer.output = bounce;
                Some(Part::Transfer(transfer))
            }
        };
        if !sent.is_empty() && !received.is_empty() {
            let pair = received.pop_front().zip(sent.pop_front());
            copies_out.extend(pair.map(|(to, from)| Part::Copy(to, from)));
        }
        let place = |part| Node::new(part, node.batch, node.call);
        routed.extend(part.map(place));
        if (nodes.get(index + 1)).is_none_or(|next| next.call != node.call) {
            routed.extend(copies_out.drain(..).map(place));
        }
    }
    routed
}
