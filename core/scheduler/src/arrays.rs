//! Lays tasks out as the arrays that a fused executor takes.

use std::ops::Range;

use anyccl_plugin_api::abi;

use crate::bind::{BoundStep, Task, TaskLane};

/// They are kept from call to call, since growing them takes longer than filling them.
#[derive(Default)]
pub(crate) struct Arrays {
    lanes: Vec<abi::Lane>,
    loops: Vec<abi::Loop>,
    steps: Vec<abi::Step>,
    operands: Vec<abi::Operand>,
    ends: Vec<abi::LinkEnd>,
    /// The `Base` of each operand.
    pub buffers: Vec<u8>,
}

impl Arrays {
    pub fn clear(&mut self) {
        self.lanes.clear();
        self.loops.clear();
        self.steps.clear();
        self.operands.clear();
        self.ends.clear();
        self.buffers.clear();
    }

    /// Points into the arrays. `None` if they have no lane.
    pub fn submission(&self, sharers: u32) -> Option<abi::Submission> {
        (!self.lanes.is_empty()).then_some(abi::Submission {
            lanes: self.lanes.as_ptr(),
            lane_count: self.lanes.len(),
            loops: self.loops.as_ptr(),
            loop_count: self.loops.len(),
            steps: self.steps.as_ptr(),
            step_count: self.steps.len(),
            operands: self.operands.as_ptr(),
            operand_count: self.operands.len(),
            ends: self.ends.as_ptr(),
            end_count: self.ends.len(),
            sharers,
        })
    }

    /// Adds the lanes of one track as one lane. `end_flags` are added to those of its ends.
    pub fn add(&mut self, tasks: &[Task], track: &[TaskLane], health: u64, end_flags: u32) {
        let first_loop = self.loops.len();
        let first_end = self.ends.len();
        for lane in track {
            let task = &tasks[lane.task];
            let loops = task.bound.plan.lanes[lane.lane].loops.iter();
            for (each, steps) in loops.zip(&task.bound.lanes[lane.lane].loops) {
                if steps.iter().all(|step| step.arithmetic.is_none()) {
                    self.add_loop(task, steps, 0..each.rounds, first_end);
                    continue;
                }
                // A loop has one arithmetic, so each of these steps is a loop in each round.
                for round in 0..each.rounds {
                    for step in steps.chunks(1) {
                        self.add_loop(task, step, round..round + 1, first_end);
                    }
                }
            }
        }
        (self.ends[first_end..].iter_mut()).for_each(|end| end.flags |= end_flags);
        self.lanes.push(abi::Lane {
            health,
            first_loop: first_loop as u32,
            loop_count: (self.loops.len() - first_loop) as u32,
            first_end: first_end as u32,
            end_count: (self.ends.len() - first_end) as u32,
        });
    }

    /// Adds some rounds of steps that have one arithmetic.
    fn add_loop(&mut self, task: &Task, steps: &[BoundStep], rounds: Range<u64>, first_end: usize) {
        self.loops.push(abi::Loop {
            arithmetic: steps[0].arithmetic.unwrap_or(task.arithmetic),
            rounds: rounds.end - rounds.start,
            first_step: self.steps.len() as u32,
            step_count: steps.len() as u32,
            signature: task.signature,
        });
        for step in steps {
            self.steps.push(abi::Step {
                count: step.count,
                first_operand: self.operands.len() as u32,
                divisor: step.divisor,
                source_count: step.source_count as u32,
                destination_count: (step.operands.len() - step.source_count) as u32,
            });
            let first = self.operands.len();
            for (place, operand) in step.operands.iter().enumerate() {
                let mut located = task.locate(operand);
                if let Some(lent) = task.lent(step, place) {
                    (located.address, located.stride) = (lent.address, lent.stride);
                    located.flags |= abi::OPERAND_LENT;
                }
                located.address += rounds.start * located.stride;
                if let Some(link) = task.link(operand) {
                    located.end = self.index_of(link.end.on_device, first_end);
                }
                self.operands.push(located);
                self.buffers.push(operand.base as u8);
            }
            // Such a task is never prepared, so `buffers` need not follow.
            if task.loans.is_some() {
                let destinations = &mut self.operands[first + step.source_count..];
                destinations.sort_by_key(|operand| operand.flags & abi::OPERAND_LENT);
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
