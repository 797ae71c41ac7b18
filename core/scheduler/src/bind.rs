//! A plan whose links and scratch memory exist.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyccl_planner::{self as planner, Place, Plan, Reducer, Shape, Strided};
use anyccl_plugin_api::abi::{self, Arithmetic, Operator, Reduction, Span};

use crate::call::Planned;
use crate::device::Block;
use crate::link::{Direction, End, EndKey, Links, Pump};

pub(super) struct Bound {
    pub shape: Shape,
    pub plan: Plan,
    /// The steps of each loop of each lane of `plan`.
    pub steps: Vec<Vec<Vec<Step>>>,
    pub uses: Vec<Use>,
    /// The pumps of each lane of `plan`.
    pub pumps: Vec<Vec<Arc<Pump>>>,
    _scratch: Vec<Option<Arc<Block>>>,
}

/// A link end, and what one run of the plan moves through it.
pub(super) struct Use {
    pub end: Arc<End>,
    pub pump: Option<Arc<Pump>>,
    pub chunks: u64,
    pub bytes: u64,
}

pub(super) struct Step {
    pub count: u64,
    pub divisor: u32,
    /// What replaces the job's arithmetic.
    pub arithmetic: Option<Arithmetic>,
    /// Whether it only copies bits, from one place to one other, and its source is not spent.
    pub is_move: bool,
    pub source_count: usize,
    /// The sources, then the destinations.
    pub operands: Vec<Operand>,
}

pub(super) struct Operand {
    pub target: Target,
    pub flags: u32,
    /// In each round.
    pub bytes: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Target {
    Input(Strided),
    Output(Strided),
    Scratch(u64),
    /// An index into `uses`.
    Link(usize),
}

/// A bound plan with a call's buffers.
pub(super) struct Job {
    pub bound: Arc<Bound>,
    /// For the tags of its chunks.
    pub signature: u32,
    pub arithmetic: Arithmetic,
    /// Whether the call may write to its input.
    pub is_in_place: bool,
    input: u64,
    output: u64,
    output_flags: u32,
}

/// An output of this size would push everything else out of a processor's cache.
const UNCACHED_BYTES: u64 = 8 << 20;

/// Every link end that a plan uses, some of them more than once.
pub(super) fn ends(plan: &Plan) -> impl Iterator<Item = EndKey> {
    let loops = plan.lanes.iter().flat_map(|lane| &lane.loops);
    let operands = loops.flat_map(|each| &each.steps).flat_map(operands);
    operands.filter_map(|(operand, direction)| match operand.place {
        Place::Link(link) => Some((link, direction)),
        _ => None,
    })
}

impl Bound {
    /// `links` must have all of the plan's ends, and `scratch` the memory of each lane.
    pub fn new(
        shape: Shape,
        plan: Plan,
        size: u32,
        links: &Links,
        scratch: Vec<Option<Arc<Block>>>,
    ) -> Self {
        let mut uses = Vec::<Use>::new();
        let mut indices = HashMap::new();
        let mut bind = |step: &planner::Step, rounds: u64, scratch: u64| {
            let arithmetic = step.arithmetic.map(|(arithmetic, _)| arithmetic);
            let is_narrow = arithmetic.is_none_or(|own| own.data_type.is_narrow());
            let operands = operands(step).map(|(operand, direction)| {
                let bytes = step.count * operand.element_bytes(shape.data_type);
                let target = match operand.place {
                    Place::Input(strided) => Target::Input(strided),
                    Place::Output(strided) => Target::Output(strided),
                    Place::Scratch(offset) => Target::Scratch(scratch + offset),
                    Place::Link(link) => {
                        let index = *indices.entry((link, direction)).or_insert_with(|| {
                            let made = links.get(&(link, direction));
                            let (end, pump) = made.expect("links are made before binding").clone();
                            uses.push(Use {
                                end,
                                pump,
                                chunks: 0,
                                bytes: 0,
                            });
                            uses.len() - 1
                        });
                        assert!(bytes <= uses[index].end.on_device.slot_bytes.into());
                        uses[index].chunks += rounds;
                        uses[index].bytes += rounds * bytes;
                        Target::Link(index)
                    }
                };
                let spent =
                    matches!(target, Target::Link(index) if uses[index].end.reads_from_core);
                let flags = u32::from(operand.wide && is_narrow) * abi::OPERAND_WIDE
                    + u32::from(operand.scaled) * abi::OPERAND_SCALED
                    + u32::from(spent) * abi::OPERAND_SPENT
                    + operand.weight * abi::OPERAND_WEIGHT;
                Operand {
                    target,
                    flags,
                    bytes,
                }
            });
            let operands: Vec<_> = operands.collect();
            let divisor = step.divisor(size);
            Step {
                count: step.count,
                is_move: divisor == 0
                    && matches!(&operands[..], [from, to] if from.flags == to.flags),
                source_count: step.sources.len(),
                divisor,
                arithmetic,
                operands,
            }
        };
        let steps = plan.lanes.iter().zip(&scratch).map(|(lane, scratch)| {
            let scratch = scratch.as_ref().map_or(0, |block| block.allocation.device);
            let loops = lane.loops.iter().map(|each| {
                each.steps
                    .iter()
                    .map(|step| bind(step, each.rounds, scratch))
                    .collect()
            });
            loops.collect()
        });
        let steps: Vec<Vec<Vec<Step>>> = steps.collect();
        Self {
            pumps: steps.iter().map(|lane| pumps(lane, &uses)).collect(),
            steps,
            shape,
            plan,
            uses,
            _scratch: scratch,
        }
    }
}

impl Job {
    pub fn new(bound: Arc<Bound>, call: &Planned, place: u16, size: u32) -> Self {
        let Shape {
            operation,
            data_type,
            count,
        } = bound.shape;
        let operator = match operation.reducer() {
            Some(Reducer::Product) => Operator::Product,
            Some(Reducer::Max) => Operator::Max,
            Some(Reducer::Min) => Operator::Min,
            _ => Operator::Sum,
        };
        // In place, the output's lines have just been read, and are in the cache anyway.
        let uncached = call.input != call.output && count * data_type.bytes() >= UNCACHED_BYTES;
        let (inputs, outputs) = operation.blocks(size);
        let end = |start: u64, blocks| start.saturating_add(blocks * count * data_type.bytes());
        let overlaps =
            call.input < end(call.output, outputs) && call.output < end(call.input, inputs);
        Self {
            bound,
            signature: call.stated.signature(place),
            is_in_place: overlaps && operation.peer().is_none(),
            arithmetic: Arithmetic {
                data_type,
                operator,
                scale: call.scale,
                scale_address: call.scale_address,
            },
            input: call.input,
            output: call.output,
            output_flags: if uncached { abi::OPERAND_UNCACHED } else { 0 },
        }
    }

    /// An operand as the ABI states it, with the index of a link in `uses`.
    pub fn locate(&self, operand: &Operand) -> abi::Operand {
        let (address, stride, end, flags) = match operand.target {
            Target::Input(at) => (self.input + at.offset, at.stride, abi::NO_LINK, 0),
            Target::Output(at) => (
                self.output + at.offset,
                at.stride,
                abi::NO_LINK,
                self.output_flags,
            ),
            Target::Scratch(address) => (address, 0, abi::NO_LINK, 0),
            Target::Link(index) => (0, 0, index as u32, 0),
        };
        abi::Operand {
            address,
            stride,
            end,
            flags: operand.flags | flags,
        }
    }

    /// A step's links, each with the tag of its chunk.
    pub fn links<'a>(&'a self, step: &'a Step) -> impl Iterator<Item = (&'a Use, u64)> {
        step.operands
            .iter()
            .filter_map(|operand| match operand.target {
                Target::Link(index) => {
                    let tag = abi::tag(self.signature, operand.bytes as u32);
                    Some((&self.bound.uses[index], tag))
                }
                _ => None,
            })
    }

    /// A step in one round, when `position` gives the next chunk of each link.
    pub fn reduction(&self, step: &Step, round: u64, position: impl Fn(&End) -> u64) -> Reduction {
        let mut reduction = Reduction {
            arithmetic: step.arithmetic.unwrap_or(self.arithmetic),
            count: step.count,
            divisor: step.divisor,
            source_count: step.source_count as u32,
            destination_count: (step.operands.len() - step.source_count) as u32,
            sources: Default::default(),
            destinations: Default::default(),
        };
        let sources = &mut reduction.sources[..step.source_count];
        for (span, operand) in sources
            .iter_mut()
            .chain(&mut reduction.destinations)
            .zip(&step.operands)
        {
            let located = self.locate(operand);
            let address = match self.bound.uses.get(located.end as usize) {
                Some(link) => link.end.payload(position(&link.end), operand.bytes),
                None => located.address + round * located.stride,
            };
            *span = Span {
                address,
                flags: located.flags,
            };
        }
        reduction
    }
}

fn pumps(lane: &[Vec<Step>], uses: &[Use]) -> Vec<Arc<Pump>> {
    let operands = lane.iter().flatten().flat_map(|step| &step.operands);
    let links = operands.filter_map(|operand| match operand.target {
        Target::Link(index) => Some(index),
        _ => None,
    });
    let links = BTreeSet::from_iter(links).into_iter();
    links.filter_map(|index| uses[index].pump.clone()).collect()
}

fn operands(step: &planner::Step) -> impl Iterator<Item = (&planner::Operand, Direction)> {
    let sources = step
        .sources
        .iter()
        .map(|operand| (operand, Direction::Consume));
    sources.chain(
        step.destinations
            .iter()
            .map(|operand| (operand, Direction::Produce)),
    )
}
