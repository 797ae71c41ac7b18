//! The executor that hands a device all of its lanes in one launch.

use std::ops::Range;

use anyccl_plugin_api::abi::{self, Stream, Submission};

use super::bound::{Job, Step};
use super::work::{LaneOf, Work};
use crate::Result;

/// Enqueues the work of one device.
///
/// # Safety
///
/// `stream` must be a live stream of that device.
pub(super) unsafe fn launch(works: &mut [Work<'_>], stream: Stream) -> Result<()> {
    let mut arrays = std::mem::take(&mut works[0].station.arrays);
    // SAFETY: the caller's promise.
    let outcome = unsafe { submit(works, stream, &mut arrays) };
    works[0].station.arrays = arrays;
    outcome
}

/// # Safety
///
/// As for `launch`.
unsafe fn submit(works: &[Work<'_>], stream: Stream, arrays: &mut Arrays) -> Result<()> {
    arrays.clear();
    for work in works {
        let lanes = work.lanes();
        lanes
            .chunk_by(|a, b| a.track == b.track)
            .for_each(|track| arrays.add(work, track));
    }
    if arrays.lanes.is_empty() {
        return Ok(());
    }
    let submission = Submission {
        lanes: arrays.lanes.as_ptr(),
        lane_count: arrays.lanes.len(),
        loops: arrays.loops.as_ptr(),
        loop_count: arrays.loops.len(),
        steps: arrays.steps.as_ptr(),
        step_count: arrays.steps.len(),
        operands: arrays.operands.as_ptr(),
        operand_count: arrays.operands.len(),
        ends: arrays.ends.as_ptr(),
        end_count: arrays.ends.len(),
        sharers: works.iter().map(|work| work.comm.sharers).fold(1, u32::max),
    };
    // SAFETY: the caller's promise. The calls keep their buffers, and the arena keeps links and
    // scratch, until the work has run.
    unsafe { works[0].comm.device.context().launch(stream, &submission) }
}

/// They are kept from call to call, since growing them takes longer than filling them.
#[derive(Default)]
pub(super) struct Arrays {
    lanes: Vec<abi::Lane>,
    loops: Vec<abi::Loop>,
    steps: Vec<abi::Step>,
    operands: Vec<abi::Operand>,
    ends: Vec<abi::LinkEnd>,
}

impl Arrays {
    fn clear(&mut self) {
        self.lanes.clear();
        self.loops.clear();
        self.steps.clear();
        self.operands.clear();
        self.ends.clear();
    }

    /// Adds the lanes of one track as one lane.
    fn add(&mut self, work: &Work<'_>, track: &[LaneOf]) {
        let (first_loop, first_end) = (self.loops.len(), self.ends.len());
        for lane in track {
            let job = &work.jobs[lane.job];
            let loops = job.bound.plan.lanes[lane.lane].loops.iter();
            for (each, steps) in loops.zip(&job.bound.steps[lane.lane]) {
                if steps.iter().all(|step| step.arithmetic.is_none()) {
                    self.add_loop(job, steps, 0..each.rounds, first_end);
                    continue;
                }
                // A loop has one arithmetic, so each of these steps is a loop in each round.
                for round in 0..each.rounds {
                    for step in steps.chunks(1) {
                        self.add_loop(job, step, round..round + 1, first_end);
                    }
                }
            }
        }
        let has = |feature| u32::from(work.comm.device.context().has_feature(feature));
        let flags = has(abi::FEATURE_OPEN_PLACES) * abi::END_OPEN_PLACES
            + has(abi::FEATURE_HOLDS) * abi::END_HOLDS;
        (self.ends[first_end..].iter_mut()).for_each(|end| end.flags |= flags);
        self.lanes.push(abi::Lane {
            health: work.comm.condition.health_address(),
            first_loop: first_loop as u32,
            loop_count: (self.loops.len() - first_loop) as u32,
            first_end: first_end as u32,
            end_count: (self.ends.len() - first_end) as u32,
        });
    }

    /// Adds some rounds of steps that have one arithmetic.
    fn add_loop(&mut self, job: &Job, steps: &[Step], rounds: Range<u64>, first_end: usize) {
        self.loops.push(abi::Loop {
            arithmetic: steps[0].arithmetic.unwrap_or(job.arithmetic),
            rounds: rounds.end - rounds.start,
            first_step: self.steps.len() as u32,
            step_count: steps.len() as u32,
            signature: job.signature,
        });
        for step in steps {
            self.steps.push(abi::Step {
                count: step.count,
                first_operand: self.operands.len() as u32,
                divisor: step.divisor,
                source_count: step.source_count as u32,
                destination_count: (step.operands.len() - step.source_count) as u32,
            });
            for operand in &step.operands {
                let mut operand = job.locate(operand);
                operand.address += rounds.start * operand.stride;
                if let Some(link) = job.bound.uses.get(operand.end as usize) {
                    operand.end = self.index_of(link.end.on_device, first_end);
                }
                self.operands.push(operand);
            }
        }
    }

    /// Finds an end among those from `first` on, or adds it.
    fn index_of(&mut self, end: abi::LinkEnd, first: usize) -> u32 {
        let same = |other: &abi::LinkEnd| (other.control, other.flags) == (end.control, end.flags);
        let place = self.ends[first..].iter().position(same).unwrap_or_else(|| {
            self.ends.push(end);
            self.ends.len() - 1 - first
        });
        (first + place) as u32
    }
}
