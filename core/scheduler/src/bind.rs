//! Binds a plan to its links and scratch memory, and then to a call's buffers.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use anyccl_host::{DeviceSlice, Error, ErrorKind, PreparedLaunch, Result};
use anyccl_planner::{Operand, Phase, Place, Plan, Reducer, Shape, Step, Track};
use anyccl_plugin_api::abi::{self, Arithmetic, Operator, Reduction, Span};
use parking_lot::Mutex;

use crate::link::{Direction, End, EndKey, Link, Links, Pump, SLOTS};
use crate::memory::Block;
use crate::part::{Transfer, overlap};

/// A plan whose links and scratch memory exist. It serves every call of its shape.
pub(crate) struct BoundPlan {
    pub shape: Shape,
    pub plan: Plan,
    /// One for each lane of `plan`.
    pub lanes: Vec<BoundLane>,
    /// The same lanes, as those of a batch's first task.
    pub task_lanes: Vec<TaskLane>,
    pub uses: Vec<LinkUse>,
    /// For each phase of its pipeline, the plans of the subcalls that run on links.
    pub subplans: Vec<Vec<Arc<BoundPlan>>>,
    pub pipeline_scratch: Option<Arc<Block>>,
    /// For calls out of place and in place: what the device has prepared, and for which arguments.
    pub launches: Mutex<[Option<(PreparedLaunch, Arguments)>; 2]>,
    /// How many bytes of the input and of the output its steps reach.
    reach: [u64; 2],
}

pub(crate) struct BoundLane {
    /// The steps of each loop.
    pub loops: Vec<Vec<BoundStep>>,
    pub pumps: Vec<Arc<dyn Pump>>,
    pub scratch: Option<Arc<Block>>,
}

/// A link, and what one run of the plan moves through it.
pub(crate) struct LinkUse {
    pub link: Link,
    pub chunks: u64,
    pub bytes: u64,
}

pub(crate) struct BoundStep {
    pub count: u64,
    pub divisor: u32,
    /// What replaces the task's arithmetic.
    pub arithmetic: Option<Arithmetic>,
    /// Whether it only copies bits from one place to one other, with the same flags on both.
    pub is_copy: bool,
    pub source_count: usize,
    /// The sources, then the destinations.
    pub operands: Vec<BoundOperand>,
}

pub(crate) struct BoundOperand {
    pub base: Base,
    /// Its `address` counts from `base`, and its `end` is an index into `uses`.
    relative: abi::Operand,
    /// In each round.
    pub bytes: u64,
}

/// The buffer that an operand lies in.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Base {
    Input,
    Output,
    /// Scratch memory or a link.
    Other = abi::NO_BUFFER,
}

/// What a task adds to its plan, apart from the signature.
pub(crate) struct Arguments {
    buffers: [u64; 2],
    /// What no shift can change: the scalar, and how far apart buffers are that overlap.
    fixed: [u64; 3],
}

/// A bound plan with one transfer's buffers: what an executor runs.
pub(crate) struct Task {
    pub bound: Arc<BoundPlan>,
    /// For the tags of its chunks.
    pub signature: u32,
    pub arithmetic: Arithmetic,
    /// Whether the call may write to its input.
    pub is_in_place: bool,
    /// Whether it is a part of another task's pipeline.
    pub is_subcall: bool,
    /// If it has registered buffers: for each link, and for the input and the output, what to add to
    /// an address there to get the consumer's. `None` means that such chunks are copied.
    pub loans: Option<Vec<[Option<u64>; 2]>>,
    input: u64,
    output: u64,
    output_flags: u32,
}

/// Names a lane of one of a batch's tasks. They sort by track, and then in the order of their calls.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TaskLane {
    pub track: Track,
    pub task: usize,
    pub lane: usize,
}

/// An output of this size would push everything else out of a processor's cache.
const UNCACHED_BYTES: u64 = 8 << 20;

/// Every link end that a plan uses, some of them more than once.
pub(crate) fn ends(plan: &Plan) -> impl Iterator<Item = EndKey> {
    let phases = plan.pipeline.iter().flat_map(|pipeline| &pipeline.phases);
    let plans = phases.flat_map(Phase::plans).chain([plan]);
    let loops = plans
        .flat_map(|plan| &plan.lanes)
        .flat_map(|lane| &lane.loops);
    let operands = loops.flat_map(|each| &each.steps).flat_map(operands);
    operands.filter_map(|(operand, direction)| Some((operand.link()?, direction)))
}

/// The state of [`BoundPlan::new`].
struct Binder<'a> {
    shape: Shape,
    size: u32,
    links: &'a Links,
    uses: Vec<LinkUse>,
    indices: HashMap<EndKey, usize>,
    reach: [u64; 2],
}

impl BoundPlan {
    /// `links` must have all of the plan's ends, and `scratch` the memory of each lane. With
    /// `borrows`, another kernel may lend it chunks.
    pub fn new(
        shape: Shape,
        plan: Plan,
        size: u32,
        links: &Links,
        scratch: Vec<Option<Arc<Block>>>,
        borrows: bool,
    ) -> Self {
        let mut binder = Binder {
            shape,
            size,
            links,
            uses: Vec::new(),
            indices: HashMap::new(),
            reach: [0, 0],
        };
        let lanes = plan.lanes.iter().zip(scratch).map(|(lane, block)| {
            let scratch = block.as_deref().map(Block::slice).unwrap_or_default();
            let loops = Vec::from_iter(lane.loops.iter().map(|each| {
                let bind = |step| binder.step(step, each.rounds, scratch);
                Vec::from_iter(each.steps.iter().map(bind))
            }));
            let operands = loops.iter().flatten().flat_map(|step| &step.operands);
            let used = BTreeSet::from_iter(operands.map(|operand| operand.relative.end as usize));
            let pump = |index| binder.uses.get::<usize>(index)?.link.pump.clone();
            BoundLane {
                pumps: used.into_iter().filter_map(pump).collect(),
                loops,
                scratch: block,
            }
        });
        let mut lanes = Vec::from_iter(lanes);
        let steps = lanes.iter_mut().flat_map(|lane| &mut lane.loops).flatten();
        for step in steps.filter(|_| borrows) {
            for source in &mut step.operands[..step.source_count] {
                let may_be_lent = source.bytes > abi::INLINE_BYTES as u64
                    && (source.link()).is_some_and(|at| binder.uses[at].lends_between_kernels());
                source.relative.flags |= u32::from(may_be_lent) * abi::OPERAND_LENT;
            }
        }
        let tracks = plan.lanes.iter().map(|lane| lane.track).enumerate();
        let task = 0;
        Self {
            lanes,
            task_lanes: Vec::from_iter(tracks.map(|(lane, track)| TaskLane { track, task, lane })),
            shape,
            plan,
            uses: binder.uses,
            subplans: Vec::new(),
            pipeline_scratch: None,
            launches: Mutex::default(),
            reach: binder.reach,
        }
    }

    /// Each step in each of its rounds, lane after lane.
    pub fn visits(&self) -> impl Iterator<Item = (&BoundStep, u64)> {
        self.loops().flat_map(|(steps, rounds)| {
            (0..rounds).flat_map(move |round| steps.iter().map(move |step| (step, round)))
        })
    }

    /// Whether no byte of the output is written twice, given that each is written.
    pub fn writes_output_once(&self) -> bool {
        let written = self.loops().map(|(steps, rounds)| {
            let destinations = steps.iter().flat_map(|s| &s.operands[s.source_count..]);
            let outputs = destinations.filter(|operand| operand.base == Base::Output);
            rounds * outputs.map(|operand| operand.bytes).sum::<u64>()
        });
        written.sum::<u64>() == self.reach[1]
    }

    /// The steps and the rounds of each loop.
    fn loops(&self) -> impl Iterator<Item = (&[BoundStep], u64)> {
        let lanes = self.lanes.iter().zip(&self.plan.lanes);
        let loops = lanes.flat_map(|(bound, lane)| bound.loops.iter().zip(&lane.loops));
        loops.map(|(steps, each)| (&steps[..], each.rounds))
    }
}

impl LinkUse {
    /// What fits the ring is sooner copied there, where it stays cached and keeps no producer waiting.
    pub fn lends_between_kernels(&self) -> bool {
        self.link.end.on_device.flags & abi::END_HAS_ANNEX != 0 && self.chunks > SLOTS
    }
}

impl BoundStep {
    /// Whether every destination gets the bits of the one source.
    pub fn keeps_bits(&self) -> bool {
        let source = &self.operands[0];
        (self.source_count, self.divisor) == (1, 0)
            && source.relative.flags & abi::OPERAND_SCALED == 0
            && source.relative.flags < abi::OPERAND_WEIGHT
            && self.operands.iter().all(|each| each.bytes == source.bytes)
    }
}

impl BoundOperand {
    /// The index in `uses` of the link that it lies in, if any.
    pub fn link(&self) -> Option<usize> {
        (self.relative.end != abi::NO_LINK).then_some(self.relative.end as usize)
    }
}

impl Binder<'_> {
    fn step(&mut self, step: &Step, rounds: u64, scratch: DeviceSlice) -> BoundStep {
        let arithmetic = step.arithmetic.map(|(arithmetic, _)| arithmetic);
        let is_narrow = arithmetic.is_none_or(|own| own.data_type.is_narrow());
        let operands = Vec::from_iter(operands(step).map(|(operand, direction)| {
            let bytes = step.count * operand.element_bytes(self.shape.data_type);
            let mut relative = abi::Operand {
                address: 0,
                stride: 0,
                end: abi::NO_LINK,
                flags: u32::from(operand.wide && is_narrow) * abi::OPERAND_WIDE
                    + u32::from(operand.scaled) * abi::OPERAND_SCALED
                    + operand.weight * abi::OPERAND_WEIGHT,
            };
            let base = match operand.place {
                Place::Input(_) => Base::Input,
                Place::Output(_) => Base::Output,
                _ => Base::Other,
            };
            match operand.place {
                Place::Input(at) | Place::Output(at) => {
                    relative.address = at.offset;
                    relative.stride = at.stride;
                    let reach = &mut self.reach[base as usize];
                    *reach = (at.offset + (rounds - 1) * at.stride + bytes).max(*reach);
                }
                Place::Scratch(offset) => relative.address = scratch.slice(offset, bytes).address(),
                Place::Link(link) => {
                    let index = self.use_link((link, direction), rounds, bytes);
                    let is_between_cpus = self.uses[index].link.end.is_between_cpus;
                    let is_spent = is_between_cpus && direction == Direction::Consume;
                    relative.end = index as u32;
                    relative.flags |= u32::from(is_spent) * abi::OPERAND_SPENT;
                }
            }
            BoundOperand {
                base,
                relative,
                bytes,
            }
        }));
        let divisor = step.divisor(self.size);
        BoundStep {
            count: step.count,
            is_copy: divisor == 0
                && matches!(&operands[..], [from, to] if from.relative.flags == to.relative.flags),
            source_count: step.sources.len(),
            divisor,
            arithmetic,
            operands,
        }
    }

    /// Counts `chunks` of `bytes` each through a link, and returns its index in `uses`.
    fn use_link(&mut self, key: EndKey, chunks: u64, bytes: u64) -> usize {
        let index = *self.indices.entry(key).or_insert_with(|| {
            self.uses.push(LinkUse {
                link: self.links.get(&key).expect("links are made before binding"),
                chunks: 0,
                bytes: 0,
            });
            self.uses.len() - 1
        });
        let used = &mut self.uses[index];
        assert!(bytes <= used.link.end.on_device.slot_bytes.into());
        used.chunks += chunks;
        used.bytes += chunks * bytes;
        index
    }
}

impl Task {
    /// Fails if the plan would reach beyond the transfer's buffers. With the checks of scratch and
    /// slots at binding, every operand of a task therefore lies in valid memory.
    #[inline]
    pub fn new(bound: Arc<BoundPlan>, transfer: &Transfer) -> Result<Self> {
        let Transfer { input, output, .. } = *transfer;
        let shape = &transfer.shape;
        if bound.reach[0] > input.bytes() || bound.reach[1] > output.bytes() {
            let message = format!("the plan for {shape:?} exceeds its buffers");
            return Err(Error::new(ErrorKind::Internal, message));
        }
        // In place, the output's cache lines have just been read, and are in the cache anyway.
        let is_uncached = input.address() != output.address()
            && shape.count * shape.data_type.bytes() >= UNCACHED_BYTES;
        Ok(Self {
            bound,
            signature: transfer.label.signature(transfer.place),
            is_in_place: overlap(&input.range(), &output.range()),
            is_subcall: false,
            loans: None,
            arithmetic: Arithmetic {
                data_type: shape.data_type,
                operator: match shape.operation.reducer() {
                    Some(Reducer::Product) => Operator::Product,
                    Some(Reducer::Max) => Operator::Max,
                    Some(Reducer::Min) => Operator::Min,
                    _ => Operator::Sum,
                },
                scale: transfer.scale,
                scale_address: transfer.scale_on_device.address(),
            },
            input: input.address(),
            output: output.address(),
            output_flags: u32::from(is_uncached) * abi::OPERAND_UNCACHED,
        })
    }

    /// As much of the input and of the output as it uses.
    pub fn buffers(&self) -> [Range<u64>; 2] {
        let [read, written] = self.bound.reach;
        [
            self.input..self.input + read,
            self.output..self.output + written,
        ]
    }

    pub fn arguments(&self) -> Arguments {
        let distance = self.output.wrapping_sub(self.input) * u64::from(self.is_in_place);
        Arguments {
            buffers: [self.input, self.output],
            fixed: [
                self.arithmetic.scale,
                self.arithmetic.scale_address,
                distance,
            ],
        }
    }

    /// The arguments with which a launch that was prepared for an `earlier` task of the same plan
    /// runs this one. `None` means that it must be prepared anew.
    pub fn changes_from(&self, earlier: &Arguments) -> Option<abi::LaunchArguments> {
        let own = self.arguments();
        (own.fixed == earlier.fixed).then(|| abi::LaunchArguments {
            shifts: [0, 1].map(|each| own.buffers[each].wrapping_sub(earlier.buffers[each])),
            signature: self.signature,
        })
    }

    /// An operand as the ABI states it, with the index of a link in `uses`.
    #[inline]
    pub fn locate(&self, operand: &BoundOperand) -> abi::Operand {
        let mut located = operand.relative;
        match operand.base {
            Base::Input => located.address += self.input,
            Base::Output => {
                located.address += self.output;
                located.flags |= self.output_flags;
            }
            Base::Other => {}
        }
        located
    }

    /// The link that an operand lies in, if any.
    #[inline]
    pub fn link(&self, operand: &BoundOperand) -> Option<&Link> {
        Some(&self.bound.uses.get(operand.relative.end as usize)?.link)
    }

    /// A step's link ends, each with the tag of its chunk.
    #[inline]
    pub fn ends<'a>(&'a self, step: &'a BoundStep) -> impl Iterator<Item = (&'a End, u64)> {
        self.ends_of(&step.operands)
    }

    /// The same for some of its operands.
    #[inline]
    pub fn ends_of<'a>(
        &'a self,
        operands: &'a [BoundOperand],
    ) -> impl Iterator<Item = (&'a End, u64)> {
        operands.iter().filter_map(|operand| {
            let tag = abi::tag(self.signature, operand.bytes as u32);
            Some((&*self.link(operand)?.end, tag))
        })
    }

    /// A step, with no spans yet.
    #[inline]
    pub fn reduction(&self, step: &BoundStep) -> Reduction {
        Reduction {
            arithmetic: step.arithmetic.unwrap_or(self.arithmetic),
            count: step.count,
            divisor: step.divisor,
            source_count: step.source_count as u32,
            destination_count: (step.operands.len() - step.source_count) as u32,
            sources: Default::default(),
            destinations: Default::default(),
        }
    }

    /// Gives it those of one round, when `position` gives the next chunk of each link. It does so in
    /// place, since moving a reduction takes as long as running a small one.
    #[inline]
    pub fn set_spans(
        &self,
        reduction: &mut Reduction,
        step: &BoundStep,
        round: u64,
        position: impl Fn(&End) -> u64,
    ) {
        let sources = reduction.sources[..step.source_count].iter_mut();
        for (span, operand) in (sources.chain(&mut reduction.destinations)).zip(&step.operands) {
            let located = self.locate(operand);
            let address = match self.link(operand) {
                Some(Link { end, .. }) => end.payload(position(end), operand.bytes),
                None => located.address + round * located.stride,
            };
            let flags = located.flags;
            *span = Span { address, flags };
        }
    }
}

fn operands(step: &Step) -> impl Iterator<Item = (&Operand, Direction)> {
    let sources = step.sources.iter().map(|each| (each, Direction::Consume));
    let destinations = step.destinations.iter();
    sources.chain(destinations.map(|each| (each, Direction::Produce)))
}
