//! The builder through which an algorithm describes one window of the buffer.

use std::cell::Cell;
use std::ops::Range;

use anyccl_plugin_api::abi::MAX_OPERANDS;

use crate::instance::{Instance, UNIT_BYTES};
use crate::plan::element_bytes;
use crate::span::Span;
use crate::{Cluster, LinkClass, LinkKey, Operand, Operation, Place, Rank, Reducer, Step, Strided};

/// The most roles in an algorithm.
pub(crate) const ROLES: usize = 4;
/// No step that is mirrored has a later stage.
const LAST_MIRRORED_STAGE: u32 = 512;

/// One of the lanes that a rank runs in each channel. It is also the lane's phase, so
/// data flows only to the same role or a higher one, and a link between different roles carries at
/// most one chunk in a window.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Role(pub u8);

/// Where a step finds or leaves its span of the window.
#[derive(Clone, Copy)]
pub(crate) struct Argument {
    location: Location,
    wide: bool,
    scaled: bool,
    /// How many ranks' inputs it holds, which an average must know of each source.
    inputs: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Location {
    /// So many blocks after the window's own place.
    Input(i64),
    Output(i64),
    /// At this offset. It holds the window from the given element on, or with `None`, any one span.
    Scratch(u64, Option<u64>),
    /// To or from that rank's lane of that role.
    Link(Rank, Role),
}

/// One rank's steps in one window of one channel.
pub(crate) struct Window<'a> {
    pub instance: Instance<'a>,
    pub cluster: &'a Cluster,
    pub operation: Operation,
    pub rank: Rank,
    pub channel: u32,
    /// The whole window, counted from its own start.
    pub all: Span,
    pub lanes: [LaneSteps; ROLES],
    /// Where the window starts in each block of the buffers.
    start: u64,
    role: Role,
    /// The last role, while the steps that are described are turned into their mirror image.
    mirror: Option<Role>,
    /// The elements from the window's start to the first edge of [`Self::blocks`] after it. Later
    /// windows that end by then have the same steps.
    pub next_edge: Cell<u64>,
}

/// The steps of one role.
#[derive(Default)]
pub(crate) struct LaneSteps {
    pub steps: Vec<Step>,
    pub scratch_bytes: u64,
}

/// The index of the algorithm whose links have `class`.
pub(crate) fn algorithm_of(class: LinkClass) -> usize {
    usize::from(class.0) / (ROLES * ROLES)
}

/// The role that sends on the links of `class`.
pub(crate) fn sender_of(class: LinkClass) -> usize {
    usize::from(class.0) / ROLES % ROLES
}

fn inputs(arguments: &[Argument]) -> u32 {
    arguments.iter().map(|argument| argument.inputs).sum()
}

impl Argument {
    /// The block of `rank`, in a buffer that has one for each rank.
    pub fn block(self, rank: Rank) -> Self {
        let block = rank.0.into();
        let location = match self.location {
            Location::Input(..) => Location::Input(block),
            Location::Output(..) => Location::Output(block),
            other => other,
        };
        Self { location, ..self }
    }

    /// The same place, when it holds the reduction of so many ranks' inputs instead of one.
    pub fn holding(self, inputs: u32) -> Self {
        Self { inputs, ..self }
    }

    fn is_link(&self) -> bool {
        matches!(self.location, Location::Link(..))
    }

    fn plain(location: Location, wide: bool) -> Self {
        Self {
            location,
            wide,
            scaled: false,
            inputs: 1,
        }
    }
}

impl<'a> Window<'a> {
    pub fn new(instance: Instance<'a>, rank: Rank, channel: u32, span: Span) -> Self {
        Self {
            instance,
            cluster: instance.cluster,
            operation: instance.shape.operation,
            rank,
            channel,
            all: Span { start: 0, ..span },
            lanes: Default::default(),
            start: span.start,
            role: Role(0),
            mirror: None,
            next_edge: Cell::new(u64::MAX),
        }
    }

    /// The other ranks, starting with the next, so that not all turn to the same one first.
    pub fn peers(&self) -> impl Iterator<Item = Rank> + Clone + use<> {
        let rank = self.rank.0;
        let size = self.cluster.size();
        (1..size).map(move |distance| Rank((rank + distance) % size))
    }

    /// The rank's input, scaled if the call needs that.
    pub fn input(&self) -> Argument {
        Argument {
            scaled: self.instance.scaled,
            ..Argument::plain(Location::Input(0), false)
        }
    }

    /// The rank's output.
    pub fn output(&self) -> Argument {
        Argument::plain(Location::Output(0), false)
    }

    /// Where the rank's own block goes, in an algorithm that joins the blocks.
    pub fn own_output(&self) -> Argument {
        Argument::plain(Location::Output(-i64::from(self.rank.0)), false)
    }

    /// The part of the window that lies in some blocks. An all-reduce has none, and gives it all.
    pub fn blocks(&self, blocks: Range<u32>) -> Span {
        if !self.instance.joins_blocks() {
            return self.all;
        }
        let [start, end] = [blocks.start, blocks.end].map(|block| {
            let edge = (u64::from(block) * self.instance.shape.count).saturating_sub(self.start);
            if edge > 0 {
                self.next_edge.set(edge.min(self.next_edge.get()));
            }
            edge.min(self.all.count)
        });
        Span {
            start,
            count: end - start,
            ..self.all
        }
    }

    /// Writes the steps of `describe`, which has roles up to `last`. For an all-gather it must
    /// describe a reduce-scatter, which is then run backwards: what was added up is handed out.
    pub fn mirror_for_all_gather(&mut self, last: Role, describe: impl FnOnce(&mut Self)) {
        self.mirror = (self.operation == Operation::AllGather).then_some(last);
        describe(self);
        if self.mirror.take().is_some() {
            let lanes = &mut self.lanes[..=last.0.into()];
            lanes.reverse();
            lanes.iter_mut().for_each(|lane| lane.steps.reverse());
        }
    }

    /// The link to or from a lane of `peer`, carrying one rank's input.
    pub fn contribution(&self, peer: Rank, role: Role) -> Argument {
        let wide = self.instance.wide && self.instance.scaled;
        Argument::plain(Location::Link(peer, role), wide)
    }

    /// The link to or from a lane of `peer`, carrying a reduction that is not finished.
    pub fn partial(&self, peer: Rank, role: Role) -> Argument {
        Argument::plain(Location::Link(peer, role), self.instance.wide)
    }

    /// The link to or from a lane of `peer`, carrying data as it will be in the output.
    pub fn result(&self, peer: Rank, role: Role) -> Argument {
        Argument::plain(Location::Link(peer, role), false)
    }

    /// Scratch memory that keeps a partial reduction of `span`.
    pub fn scratch(&mut self, span: Span) -> Argument {
        match self.mirror {
            // What is handed out is final, and so is kept in the larger buffer.
            Some(_) => self.input(),
            None => self.allocate(span.count, Some(span.start), self.instance.wide),
        }
    }

    /// Where finished results wait for whoever needs them: in the output, if that has room for all.
    pub fn results(&mut self) -> Argument {
        match self.instance.joins_blocks() {
            true => self.allocate(self.all.count, Some(0), false),
            false => self.output(),
        }
    }

    /// Scratch memory that keeps a partial reduction of one span at a time, of at most `count`.
    pub fn relay_scratch(&mut self, count: u64) -> Argument {
        self.allocate(count, None, self.instance.wide)
    }

    /// Makes the steps and scratch memory that follow belong to `role`. At first it is role 0.
    pub fn enter(&mut self, role: Role) {
        self.role = role;
    }

    /// Combines any number of sources by the fixed tree, and writes any number of destinations, of
    /// which only the first may be local. A chunk must be sent at an earlier stage than it is
    /// received, or by a lower role. An empty span makes no step. Where it combines partial
    /// results, each must say what it is [`Argument::holding`].
    pub fn step(&mut self, stage: u32, span: Span, from: &[Argument], to: &[Argument]) {
        match self.mirror {
            Some(_) => self.hand_out(stage, span, from, to),
            None => self.fan(stage, span, from, to, false),
        }
    }

    /// A [`Self::step`] that completes a reduction.
    pub fn finish(&mut self, stage: u32, span: Span, from: &[Argument], to: &[Argument]) {
        match self.operation.reducer() {
            Some(Reducer::Average) => self.fan(stage, span, from, to, true),
            _ => self.step(stage, span, from, to),
        }
    }

    /// The mirror image of a step with one destination, which is copied to the step's sources.
    fn hand_out(&mut self, stage: u32, span: Span, from: &[Argument], to: &[Argument]) {
        let [source] = to else { return };
        let mut copies = Vec::from(from);
        copies.retain(|copy| copy.location != source.location);
        copies.sort_by_key(Argument::is_link);
        let role = usize::from(self.role.0);
        let earlier = self.lanes[role].steps.len();
        self.fan(LAST_MIRRORED_STAGE - stage, span, to, &copies, false);
        // If it took several steps, reversing the lane must leave them in order.
        self.lanes[role].steps[earlier..].reverse();
    }

    /// Splits a step that has more operands than an executor takes.
    fn fan(&mut self, stage: u32, span: Span, from: &[Argument], to: &[Argument], divides: bool) {
        if span.count == 0 || to.is_empty() || stage >= self.instance.stage_limit {
            return;
        }
        // A weighted step rounds otherwise than two that share its sources between them. So every
        // node of the fixed tree is a step, as it is where partial results travel. And only a pair
        // can do without a first source of a power of two.
        if self.instance.shape.averages_floats()
            && from.len() > 2
            && (self.cluster.constraints().reproducible || !from[0].inputs.is_power_of_two())
        {
            let halves = self.halves(stage, span, from, 0, &mut Vec::new());
            return self.fan(stage, span, &halves, to, divides);
        }
        if from.len() > MAX_OPERANDS {
            // Aligned groups are subtrees of the fixed tree, so folding them keeps it.
            let fold = |group: &[Argument]| {
                if let [single] = group {
                    return *single;
                }
                let kept = self.accumulators(span);
                self.fan(stage, span, group, &[kept], false);
                kept.holding(inputs(group))
            };
            let folded: Vec<Argument> = from.chunks(MAX_OPERANDS).map(fold).collect();
            return self.fan(stage, span, &folded, to, divides);
        }
        for (index, group) in to.chunks(MAX_OPERANDS).enumerate() {
            if index == 0 || to[0].is_link() {
                self.push(stage, span, from, group, divides);
            } else {
                self.push(stage, span, &to[..1], group, false);
            }
        }
    }

    /// Reduces the two subtrees at the top of the fixed tree over `from`, pair by pair. It uses the
    /// scratch memory of `stack` from `depth` on.
    fn halves(
        &mut self,
        stage: u32,
        span: Span,
        from: &[Argument],
        depth: usize,
        stack: &mut Vec<Argument>,
    ) -> [Argument; 2] {
        let (left, right) = from.split_at(from.len().next_power_of_two() / 2);
        [(left, depth), (right, depth + 1)].map(|(group, depth)| {
            if let [single] = group {
                return *single;
            }
            while stack.len() <= depth {
                stack.push(self.accumulators(span));
            }
            let pair = self.halves(stage, span, group, depth, stack);
            self.push(stage, span, &pair, &[stack[depth]], false);
            stack[depth].holding(inputs(group))
        })
    }

    /// The sources of a step. An average needs as its first source a value that is each rank's
    /// input if those are all equal, which only a result of a power of two of them is. Where a pair
    /// has none, the rank's own input goes before them, with no weight.
    fn sources(&self, span: Span, from: &[Argument]) -> Vec<Operand> {
        let weighs = self.instance.shape.averages_floats() && from.len() > 1;
        let operand = |argument: &Argument| Operand {
            weight: if weighs { argument.inputs } else { 0 },
            ..self.operand(argument, span, false)
        };
        let mut sources: Vec<Operand> = from.iter().map(operand).collect();
        if weighs && !from[0].inputs.is_power_of_two() {
            match from[1].inputs.is_power_of_two() {
                true => sources.swap(0, 1),
                false => sources.insert(0, self.operand(&self.input(), span, false)),
            }
        }
        sources
    }

    fn push(&mut self, stage: u32, span: Span, from: &[Argument], to: &[Argument], divides: bool) {
        let destinations = to.iter().map(|argument| self.operand(argument, span, true));
        let step = Step {
            count: span.count,
            stage,
            divides,
            arithmetic: None,
            sources: self.sources(span, from),
            destinations: destinations.collect(),
        };
        self.lanes[usize::from(self.role.0)].steps.push(step);
    }

    /// Scratch memory for a result within a step that was split, which must not be rounded.
    fn accumulators(&mut self, span: Span) -> Argument {
        self.allocate(span.count, None, self.instance.shape.data_type.is_narrow())
    }

    fn allocate(&mut self, count: u64, origin: Option<u64>, wide: bool) -> Argument {
        let bytes = (count * element_bytes(self.instance.shape.data_type, wide))
            .next_multiple_of(UNIT_BYTES);
        let used = &mut self.lanes[usize::from(self.role.0)].scratch_bytes;
        let offset = std::mem::replace(used, *used + bytes);
        Argument::plain(Location::Scratch(offset, origin), wide)
    }

    fn operand(&self, argument: &Argument, span: Span, written: bool) -> Operand {
        let element = element_bytes(self.instance.shape.data_type, argument.wide);
        let count = self.instance.shape.count as i64;
        let strided = |block: i64| Strided {
            offset: (self.start + span.start).wrapping_add_signed(block * count) * element,
            stride: self.all.count * element,
        };
        let place = match argument.location {
            Location::Input(block) if self.mirror.is_some() => Place::Output(strided(block)),
            Location::Output(block) if self.mirror.is_some() => Place::Input(strided(block)),
            Location::Input(block) => Place::Input(strided(block)),
            Location::Output(block) => Place::Output(strided(block)),
            Location::Scratch(offset, origin) => {
                Place::Scratch(offset + origin.map_or(0, |origin| span.start - origin) * element)
            }
            Location::Link(peer, role) => {
                // The class names both roles, so each end of a link belongs to one track.
                let (from, to) = match written {
                    true => (self.role, role),
                    false => (role, self.role),
                };
                let number = |role: Role| self.mirror.map_or(role.0, |last| last.0 - role.0);
                let class = (self.instance.index * ROLES + usize::from(number(from))) * ROLES;
                Place::Link(LinkKey {
                    peer,
                    class: LinkClass(class as u16 + u16::from(number(to))),
                    channel: self.channel as u16,
                })
            }
        };
        Operand {
            place,
            wide: argument.wide,
            scaled: argument.scaled,
            weight: 0,
        }
    }
}
