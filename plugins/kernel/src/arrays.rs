//! A submission's arrays, and how its lanes are shared among blocks.

use std::cmp::Reverse;

use anyccl_plugin_api::abi::{self, Submission};
use anyccl_plugin_api::{Error, Result};

use crate::layout::MAX_BLOCKS;

/// A step that moves nothing takes about as long as reading and writing this many bytes.
const STEP_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub(crate) struct Arrays<'a> {
    pub lanes: &'a [abi::Lane],
    pub loops: &'a [abi::Loop],
    pub steps: &'a [abi::Step],
    pub operands: &'a [abi::Operand],
    pub ends: &'a [abi::LinkEnd],
}

impl<'a> Arrays<'a> {
    /// # Safety
    ///
    /// The submission's arrays must have the lengths that it states, and outlive the result.
    pub unsafe fn new(submission: &Submission) -> Self {
        unsafe fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
            if count == 0 {
                return &[];
            }
            // SAFETY: `first` points to `count` values, since only an empty array may be null.
            unsafe { std::slice::from_raw_parts(first, count) }
        }
        // SAFETY: each pointer is paired with the count that the submission states for it.
        unsafe {
            Self {
                lanes: array(submission.lanes, submission.lane_count),
                loops: array(submission.loops, submission.loop_count),
                steps: array(submission.steps, submission.step_count),
                operands: array(submission.operands, submission.operand_count),
                ends: array(submission.ends, submission.end_count),
            }
        }
    }

    pub fn ends_of(&self, lane: &abi::Lane) -> Result<&'a [abi::LinkEnd]> {
        range(self.ends, lane.first_end, lane.end_count, "link ends")
    }

    /// Every lane with its block, in the order of the blocks. A launch lasts as long as its busiest
    /// block, so each lane, from the heaviest down, goes to the block with the least work so far.
    pub fn assign(&self, blocks: usize) -> Vec<(usize, &'a abi::Lane)> {
        if self.lanes.len() <= blocks {
            return self.lanes.iter().enumerate().collect();
        }
        let mut lanes = Vec::from_iter(self.lanes.iter().map(|lane| (self.work(lane), lane)));
        lanes.sort_by_key(|&(work, _)| Reverse(work));
        let mut loads = [0_u64; MAX_BLOCKS];
        let mut assigned = Vec::with_capacity(lanes.len());
        for (work, lane) in lanes {
            let block = (0..blocks).min_by_key(|&block| loads[block]).unwrap_or(0);
            loads[block] = loads[block].saturating_add(work);
            assigned.push((block, lane));
        }
        assigned.sort_by_key(|&(block, _)| block);
        assigned
    }

    /// Roughly the bytes that a lane reads and writes, and never zero. What it lacks is left out
    /// here, and refused when the lane is packed.
    fn work(&self, lane: &abi::Lane) -> u64 {
        let mut work = 1.0;
        let loops = range(self.loops, lane.first_loop, lane.loop_count, "loops");
        for each in loops.unwrap_or_default() {
            let steps = range(self.steps, each.first_step, each.step_count, "steps");
            for step in steps.unwrap_or_default() {
                let operands = f64::from(step.source_count) + f64::from(step.destination_count);
                let bytes = step.count as f64 * each.arithmetic.data_type.bytes() as f64;
                work += each.rounds as f64 * (operands * bytes + STEP_BYTES as f64);
            }
        }
        work as u64
    }
}

pub(crate) fn range<'a, T>(array: &'a [T], first: u32, count: u32, what: &str) -> Result<&'a [T]> {
    let found = array.get(first as usize..first as usize + count as usize);
    found.ok_or_else(|| {
        Error::invalid(format!(
            "a submission has {} {what}, but refers to {count} from index {first}",
            array.len()
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lanes of each block, where each lane has one step of so many MiB.
    fn assigned(sizes: &[u64], blocks: usize) -> Vec<Vec<u64>> {
        let steps = Vec::from_iter(sizes.iter().map(|size| abi::Step {
            count: size << 20,
            first_operand: 0,
            divisor: 0,
            source_count: 1,
            destination_count: 1,
        }));
        let indices = 0..sizes.len() as u32;
        let loops = Vec::from_iter(indices.clone().map(|first_step| abi::Loop {
            arithmetic: abi::Arithmetic {
                data_type: abi::DataType::U8,
                operator: abi::Operator::Sum,
                scale: 0,
                scale_address: 0,
            },
            rounds: 1,
            first_step,
            step_count: 1,
            signature: 0,
        }));
        let lanes = Vec::from_iter(indices.map(|first_loop| abi::Lane {
            health: 0,
            first_loop,
            loop_count: 1,
            first_end: 0,
            end_count: 0,
        }));
        let arrays = Arrays {
            lanes: &lanes,
            loops: &loops,
            steps: &steps,
            operands: &[],
            ends: &[],
        };
        let mut found = vec![Vec::new(); blocks];
        for (block, lane) in arrays.assign(blocks) {
            found[block].push(sizes[lane.first_loop as usize]);
        }
        found
    }

    #[test]
    fn light_lanes_share_a_block_and_a_heavy_one_gets_its_own() {
        let found = assigned(&[1, 2, 1, 1, 2, 1], 4);
        assert_eq!(found, [&[2][..], &[2], &[1, 1], &[1, 1]]);
    }

    #[test]
    fn no_block_is_left_without_a_lane() {
        assert_eq!(assigned(&[0, 9, 0, 0], 3), [&[9][..], &[0, 0], &[0]]);
        assert_eq!(assigned(&[1, 9], 2), [[1], [9]]);
    }
}
