//! What can be seen in one plan without running it.

use std::collections::HashSet;

use anyccl_plugin_api::abi::MAX_OPERANDS;

use anyccl_planner::{Lane, Location, Operand, Operation, Pipeline, Place, Plan, Rank, Shape};
use anyccl_planner::{Step, Subcall};
use anyccl_topology::Topology;

/// `buffers` has the bytes of the input and of the output that the plan may touch.
pub fn check(
    topology: &Topology,
    shape: &Shape,
    rank: Rank,
    plan: &Plan,
    buffers: (u64, u64),
) -> Result<(), String> {
    let mut tracks = HashSet::new();
    for lane in &plan.lanes {
        require(tracks.insert(lane.track), "two lanes have one track")?;
        require(!lane.loops.is_empty(), "a lane has no loop")?;
        let mut next_round = 0;
        for each in &lane.loops {
            require(each.rounds > 0 && !each.steps.is_empty(), "a loop is empty")?;
            require(each.first_round >= next_round, "a lane's rounds go back")?;
            let is_sorted = each.steps.is_sorted_by_key(|step| step.stage);
            require(is_sorted, "a loop's stages go back")?;
            next_round = each.first_round + each.rounds;
            let limits = Limits {
                topology,
                shape,
                rank,
                lane,
                rounds: each.rounds,
                buffers,
            };
            for step in &each.steps {
                limits
                    .check(step)
                    .map_err(|why| format!("{why}, in {step:?}"))?;
            }
        }
    }
    Ok(())
}

/// Checks that a subcall stays within the `buffers` of its call and the pipeline's scratch memory,
/// up to `last_segment`. It uses so many bytes as `used`.
pub fn check_subcall(
    pipeline: &Pipeline,
    call: &Subcall,
    last_segment: u64,
    used: (u64, u64),
    buffers: (u64, u64),
) -> Result<(), String> {
    let writes_input = used.1 > 0 && matches!(call.output, Location::Input(_));
    require(!writes_input, "the input is written")?;
    let advance = last_segment * pipeline.stride;
    for (location, bytes) in [(call.input, used.0), (call.output, used.1)] {
        let (start, limit) = match location {
            Location::Nowhere => (0, 0),
            Location::Input(at) => (at + advance, buffers.0),
            Location::Output(at) => (at + advance, buffers.1),
            Location::Scratch(at) => (at, pipeline.scratch_bytes),
        };
        let fits = bytes == 0 || start + bytes <= limit;
        require(fits, "a subcall runs past its buffer or scratch")
            .map_err(|why| format!("{why}, in {call:?}"))?;
    }
    Ok(())
}

/// The bytes of the input and of the output that `rank` may touch.
pub fn buffer_bytes(shape: &Shape, rank: Rank, size: u32) -> (u64, u64) {
    let (inputs, outputs) = match shape.operation {
        Operation::Send(_) => (1, 0),
        Operation::Receive(_) => (0, 1),
        Operation::Reduce(_, root) if root != rank => (1, 0),
        Operation::Broadcast(root) if root != rank => (0, 1),
        operation => operation.blocks(size),
    };
    let block = shape.count * shape.data_type.bytes();
    (inputs * block, outputs * block)
}

struct Limits<'a> {
    topology: &'a Topology,
    shape: &'a Shape,
    rank: Rank,
    lane: &'a Lane,
    rounds: u64,
    buffers: (u64, u64),
}

impl Limits<'_> {
    fn check(&self, step: &Step) -> Result<(), String> {
        require(step.count > 0, "a step is empty")?;
        require(step.arithmetic.is_none(), "a step has its own arithmetic")?;
        let is_right = self.has_right_weights(step);
        require(is_right, "a step's weights break the rules")?;
        for (operands, written) in [(&step.sources, false), (&step.destinations, true)] {
            let fits = (1..=MAX_OPERANDS).contains(&operands.len());
            require(fits, "too few or too many operands")?;
            for (index, operand) in operands.iter().enumerate() {
                let mut earlier = operands[..index].iter();
                let repeated = earlier.any(|other| other.place == operand.place);
                require(!repeated || operand.link().is_none(), "a link occurs twice")?;
                require(!(written && operand.scaled), "a destination is scaled")?;
                self.check_operand(operand, step.count, written)?;
            }
        }
        Ok(())
    }

    fn has_right_weights(&self, step: &Step) -> bool {
        match &step.sources[..] {
            [first, rest @ ..] if self.shape.averages_floats() && !rest.is_empty() => {
                let leads = first.weight.is_power_of_two() || (first.weight, rest.len()) == (0, 2);
                leads && rest.iter().all(|source| source.weight != 0)
            }
            _ => step.weight() == 0,
        }
    }

    fn check_operand(&self, operand: &Operand, count: u64, written: bool) -> Result<(), String> {
        let size = self.topology.size();
        let element = operand.element_bytes(self.shape.data_type);
        let (input, output) = self.buffers;
        let in_buffer = matches!(operand.place, Place::Input(_) | Place::Output(_));
        let may_be_wide = self.shape.data_type.is_narrow() && !in_buffer;
        require(may_be_wide || !operand.wide, "an operand cannot be wide")?;
        let (offset, stride, limit) = match operand.place {
            Place::Input(_) if written => return Err("the input is written".into()),
            Place::Input(at) => (at.offset, at.stride, input),
            Place::Output(at) => (at.offset, at.stride, output),
            Place::Scratch(offset) => (offset, 0, self.lane.scratch_bytes),
            Place::Link(key) => {
                let has_peer = key.peer != self.rank && key.peer.0 < size;
                require(has_peer, "a link has no peer")?;
                let slot = self.topology.slot_bytes(self.rank, key.peer, key.class);
                let back = self.topology.slot_bytes(key.peer, self.rank, key.class);
                let usable = slot == back && slot.is_multiple_of(128) && slot <= u32::MAX.into();
                require(usable, "a link has no usable slot size")?;
                (0, 0, slot)
            }
        };
        let aligned = offset.is_multiple_of(element) && stride.is_multiple_of(element);
        require(aligned, "an operand splits an element")?;
        let last = u128::from(offset) + u128::from(stride) * u128::from(self.rounds - 1);
        let end = last + u128::from(count) * u128::from(element);
        let fits = end <= limit.into();
        require(fits, "an operand runs past its buffer, scratch or slot")
    }
}

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
