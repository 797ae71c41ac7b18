//! Zero copy: which chunks of a task stay in registered buffers, and out of their links' rings.
//!
//! A producer *lends* a chunk if a buffer has the same bytes, and nothing writes there until the call
//! ends. A pump lends its consumer a chunk that it has received straight into the output. Plans and
//! what goes on the wire stay the same, so each end decides alone.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_host::Result;
use anyccl_planner::Shape;
use anyccl_plugin_api::abi::{self, INLINE_BYTES};

use crate::bind::{Base, BoundOperand, BoundStep, Task};
use crate::link::{Direction, End, Landing};
use crate::state::State;

/// A smaller call gains less than it loses by waiting for its consumer.
const LEAST_ZERO_COPY_BYTES: u64 = 256 << 10;

/// Knows the rank's registered buffers.
pub trait Lender {
    /// Whether there are any.
    fn has_registrations(&self) -> bool;

    /// The number of a registration that holds `buffer`.
    fn registration(&self, buffer: Range<u64>) -> Option<u64>;

    /// Lets a link use a registered buffer for its chunks before the position `until`, if it can.
    /// Returns what its pump, or else its consumer's kernel, must add to an address there.
    fn reach(&self, registration: u64, end: &Arc<End>, until: u64) -> Option<u64>;
}

/// What a task leaves in registered buffers.
#[derive(Default)]
pub(crate) struct Arranged {
    pub bytes: u64,
    /// Whether the network writes to its output.
    pub lands: bool,
}

/// It is the same on both ends of a link.
#[inline]
pub(crate) fn may_lend(shape: &Shape) -> bool {
    shape.count * shape.data_type.bytes() >= LEAST_ZERO_COPY_BYTES
}

/// Gives a task its loans, just before it is announced. The network writes to its output only once
/// the stream has stored `start`.
pub(crate) fn arrange(
    task: &mut Task,
    lender: &impl Lender,
    state: &State,
    start: u64,
) -> Result<Arranged> {
    let mut arranged = Arranged::default();
    if task.is_subcall || !may_lend(&task.bound.shape) {
        return Ok(arranged);
    }
    let registrations = task.buffers().map(|buffer| lender.registration(buffer));
    if registrations == [None; 2] {
        return Ok(arranged);
    }
    let uses = &task.bound.uses;
    let mut positions = Vec::from_iter(uses.iter().map(|used| used.link.end.demand.load(Relaxed)));
    let shifts = candidates(task)
        .into_iter()
        .enumerate()
        .map(|(index, bases)| {
            let (link, until) = (&uses[index].link, positions[index] + uses[index].chunks);
            [0, 1].map(|base| {
                let registration = registrations[base].filter(|_| bases[base])?;
                lender.reach(registration, &link.end, until)
            })
        });
    task.loans = Some(shifts.collect());

    let mut landings = vec![Vec::new(); uses.len()];
    for (step, round) in task.bound.visits() {
        for (place, operand) in step.operands.iter().enumerate() {
            let Some(index) = operand.link() else {
                continue;
            };
            let (position, bytes) = (positions[index], operand.bytes);
            positions[index] += 1;
            let Some(lent) = task.lent(step, place) else {
                continue;
            };
            arranged.bytes += bytes;
            match place < step.source_count {
                true => landings[index].push(Landing {
                    address: lent.address + round * lent.stride,
                    position,
                    bytes,
                    start,
                }),
                false => uses[index].link.end.lent.store(position + 1, Relaxed),
            }
        }
    }
    state.expect_loans()?;
    arranged.lands = landings.iter().any(|own| !own.is_empty());
    for (used, own) in uses.iter().zip(landings).filter(|(_, own)| !own.is_empty()) {
        used.link.pump.iter().for_each(|pump| pump.land(&own));
    }
    Ok(arranged)
}

/// For each link, whether it has chunks that could stay in the input, and in the output.
fn candidates(task: &Task) -> Vec<[bool; 2]> {
    let bound = &task.bound;
    // The network cannot be told when a step has read a place that is written again.
    let keeps_input = !task.is_in_place || bound.shape.operation.reducer().is_none();
    let keeps_output = bound.writes_output_once();
    let mut candidates = vec![[false; 2]; bound.uses.len()];
    for step in bound.lanes.iter().flat_map(|lane| &lane.loops).flatten() {
        for (place, operand) in step.operands.iter().enumerate() {
            let Some(index) = operand.link() else {
                continue;
            };
            let link = &bound.uses[index].link;
            let is_kept = match link.end.direction {
                // Nobody knows the positions of a link that graphs use.
                _ if link.end.captured.load(Relaxed) => [false; 2],
                _ if link.pump.is_none() && !bound.uses[index].lends_between_kernels() => {
                    [false; 2]
                }
                Direction::Produce => [keeps_input, keeps_output],
                Direction::Consume => [false, link.pump.is_some() && keeps_input && keeps_output],
            };
            for base in twins(step, place).map(|twin| twin.base as usize) {
                candidates[index][base] = is_kept[base];
            }
        }
    }
    candidates
}

/// The operands in the input or output that have the same bytes as a link's, once the step has run.
fn twins(step: &BoundStep, place: usize) -> impl Iterator<Item = &BoundOperand> {
    let bytes = step.operands[place].bytes;
    let first = match (place < step.source_count, step.keeps_bits()) {
        _ if bytes <= INLINE_BYTES as u64 => step.operands.len(),
        (_, true) => 0,
        (false, false) => step.source_count,
        (true, false) => step.operands.len(),
    };
    (step.operands[first..].iter()).filter(move |o| o.base != Base::Other && o.bytes == bytes)
}

impl Task {
    /// Where the consumer finds the chunks of a step's operand, if they are lent.
    pub fn lent(&self, step: &BoundStep, place: usize) -> Option<abi::Operand> {
        let shifts = self.loans.as_ref()?[step.operands[place].link()?];
        twins(step, place).find_map(|twin| {
            let located = self.locate(twin);
            Some(abi::Operand {
                address: located.address.wrapping_add(shifts[twin.base as usize]?),
                ..located
            })
        })
    }

    /// Takes its buffers back from the network, after a failure.
    pub fn recall_loans(&self) {
        let uses = self.bound.uses.iter().filter(|_| self.loans.is_some());
        (uses.flat_map(|used| &used.link.pump)).for_each(|pump| pump.stop());
    }
}
