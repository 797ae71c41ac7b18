//! Runs the plans that vendors' libraries have a part in, round by round.

use std::collections::{BTreeMap, VecDeque};

use anyccl_planner::{Location, Operation, Phase, Pipeline, Rank, Runner, Shape, VendorGroups};
use anyccl_topology::Topology;

use super::bounds::buffer_bytes;
use super::machine::{Buffers, Machine};
use super::terms::Piece;
use super::{Fault, FaultKind, Group, progress};

/// Where a pipeline's scratch memory lies in the memory of its call, beyond any buffer.
const SCRATCH: u64 = 1 << 62;

/// A subcall, and where its buffers lie.
type Located = (Shape, Buffers);

/// Takes one library's calls as one group, as the scheduler does. Other pipelines run one by one.
pub fn check(topology: &Topology, group: &Group) -> Result<(), Fault> {
    let groups = topology.vendor_groups().expect("the bounds were checked");
    let mut pipelines = Vec::new();
    for (rank, calls) in topology.ranks().zip(&group.0) {
        let own = calls.iter().map(|(_, plan)| plan.pipeline.as_ref());
        let own: Option<Vec<_>> = own.collect();
        pipelines.push(own.ok_or_else(|| FaultKind::Mismatch.on(rank, "it has no pipeline"))?);
    }
    let phases = pipelines.iter().flatten().flat_map(|each| &each.phases);
    let plans = phases.flat_map(Phase::plans);
    let lanes = plans.map(|plan| plan.lanes.len()).sum();
    for in_place in [false, true] {
        let mut run = Run {
            machine: Machine::new(topology, group, in_place, lanes)?,
            groups,
            group,
            pipelines: &pipelines,
        };
        if groups.are_one() {
            let calls = topology.ranks().map(|rank| {
                let calls = 0..pipelines[rank.index()].len();
                Vec::from_iter(calls.flat_map(|call| run.locate(rank, call, 0, 0)))
            });
            let calls: Vec<_> = calls.collect();
            run.libraries(&calls)?;
        } else {
            let calls = pipelines.iter().map(Vec::len).max().unwrap_or(0);
            (0..calls).try_for_each(|call| run.pipeline(call))?;
        }
        run.machine.check_outputs(group)?;
    }
    Ok(())
}

struct Run<'a> {
    machine: Machine<'a>,
    groups: &'a VendorGroups,
    group: &'a Group,
    /// By rank and call.
    pipelines: &'a [Vec<&'a Pipeline>],
}

impl Run<'_> {
    fn pipeline(&mut self, call: usize) -> Result<(), Fault> {
        let pipelines = self.pipelines;
        let ranks = || (0..pipelines.len() as u32).map(Rank);
        let outline = |rank: Rank| {
            let phases = pipelines[rank.index()].get(call)?.phases.iter();
            let outline = phases.map(|p| (&p.segments, p.lag, p.runner == Runner::Library));
            Some(outline.collect::<Vec<_>>())
        };
        if let Some(odd) = ranks().find(|&rank| outline(rank) != outline(Rank(0))) {
            return Err(FaultKind::Mismatch.on(odd, "its phases differ from those of rank 0"));
        }
        let first = pipelines[0][call];
        for round in 0..first.rounds() {
            for (phase, segment) in first.round(round) {
                let calls = ranks().map(|rank| self.locate(rank, call, phase, segment));
                let calls: Vec<_> = calls.collect();
                match first.phases[phase].runner {
                    Runner::Library => self.libraries(&calls)?,
                    Runner::Links(_) => self.links(call, phase, &calls)?,
                }
            }
            self.machine.join();
        }
        Ok(())
    }

    fn locate(&self, rank: Rank, call: usize, phase: usize, segment: u64) -> Vec<Located> {
        let pipeline = self.pipelines[rank.index()][call];
        let shape = &self.group.0[rank.index()][call].0;
        let whole = self.machine.buffers_of(shape, rank, call);
        let address = |at| match pipeline.locate(at, segment) {
            Location::Nowhere => 0,
            Location::Input(at) => whole.input + at,
            Location::Output(at) => whole.output + at,
            Location::Scratch(at) => SCRATCH + at,
        };
        let subcalls = pipeline.phases[phase].calls.iter().map(|subcall| {
            let buffers = Buffers {
                call,
                input: address(subcall.input),
                output: address(subcall.output),
            };
            (subcall.shape, buffers)
        });
        subcalls.collect()
    }

    /// Runs the lanes of each rank's `subcalls`.
    fn links(&mut self, call: usize, phase: usize, subcalls: &[Vec<Located>]) -> Result<(), Fault> {
        let mut group = Group(Vec::new());
        for (rank, subcalls) in (0..).map(Rank).zip(subcalls) {
            let plans = self.pipelines[rank.index()][call].phases[phase].plans();
            let shapes = subcalls.iter().map(|subcall| subcall.0);
            group.0.push(shapes.zip(plans.iter().cloned()).collect());
            for (index, subcall) in subcalls.iter().enumerate() {
                self.machine.buffers.insert((rank, index), subcall.1);
            }
        }
        self.machine.run(&group)?;
        progress::check(&group)
    }

    /// Has each library run one group, of the `subcalls` of its ranks.
    fn libraries(&mut self, subcalls: &[Vec<Located>]) -> Result<(), Fault> {
        for members in self.groups.all() {
            let of = |rank: &Rank, messages: bool| {
                let all = subcalls[rank.index()].iter().copied();
                Vec::from_iter(all.filter(|call| call.0.operation.peer().is_some() == messages))
            };
            let collectives: Vec<_> = members.iter().map(|rank| of(rank, false)).collect();
            let shapes = |calls: &[Located]| Vec::from_iter(calls.iter().map(|call| call.0));
            for (&rank, own) in members.iter().zip(&collectives) {
                if shapes(own) != shapes(&collectives[0]) {
                    return Err(FaultKind::Mismatch.on(rank, "its library gets other calls"));
                }
                if members.len() == 1 && !subcalls[rank.index()].is_empty() {
                    return Err(FaultKind::Bounds.on(rank, "it has no library"));
                }
            }
            for (index, (shape, _)) in collectives[0].iter().enumerate() {
                let buffers: Vec<_> = collectives.iter().map(|own| own[index].1).collect();
                self.collective(members, shape, &buffers)?;
            }
            let messages: Vec<_> = members.iter().map(|rank| of(rank, true)).collect();
            self.messages(members, &messages)?;
        }
        Ok(())
    }

    fn collective(&mut self, ranks: &[Rank], shape: &Shape, at: &[Buffers]) -> Result<(), Fault> {
        let element = shape.data_type.bytes();
        let is_narrow = shape.data_type.is_narrow();
        let used = |position: usize| buffer_bytes(shape, Rank(position as u32), ranks.len() as u32);
        let mut outputs = Vec::new();
        for position in (0..ranks.len()).filter(|&position| used(position).1 > 0) {
            let offset = match shape.operation {
                Operation::ReduceScatter(_) => position as u64 * shape.count * element,
                _ => 0,
            };
            let mut inputs = Vec::new();
            for from in (0..ranks.len()).filter(|&from| used(from).0 > 0) {
                let Buffers { call, input, .. } = at[from];
                let address = (ranks[from], call, input + offset);
                inputs.push(self.machine.read(address, shape)?);
            }
            let output = match shape.operation.reducer() {
                Some(reducer) => self.machine.reduce(ranks, reducer, is_narrow, inputs)?,
                None => inputs.concat(),
            };
            outputs.push((position, output));
        }
        outputs.iter().try_for_each(|(position, pieces)| {
            let Buffers { call, output, .. } = at[*position];
            (self.machine).write((ranks[*position], call, output), shape, pieces)
        })
    }

    fn messages(&mut self, ranks: &[Rank], calls: &[Vec<Located>]) -> Result<(), Fault> {
        let all = || {
            let positions = (0..).map(Rank).zip(calls);
            positions.flat_map(|(position, calls)| calls.iter().map(move |call| (position, call)))
        };
        let mut sent = BTreeMap::<_, VecDeque<(u64, Vec<Piece>)>>::new();
        for (from, (shape, at)) in all() {
            if let Operation::Send(to) = shape.operation {
                let rank = ranks[from.index()];
                let pieces = self.machine.read((rank, at.call, at.input), shape)?;
                let queue = sent.entry((from, to)).or_default();
                queue.push_back((shape.count, pieces));
            }
        }
        for (to, (shape, at)) in all() {
            if let Operation::Receive(from) = shape.operation {
                let rank = ranks[to.index()];
                let message = sent.get_mut(&(from, to)).and_then(VecDeque::pop_front);
                let Some((_, pieces)) = message.filter(|message| message.0 == shape.count) else {
                    return Err(FaultKind::Deadlock.on(rank, "a library's receive has no send"));
                };
                (self.machine).write((rank, at.call, at.output), shape, &pieces)?;
            }
        }
        match sent.iter().find(|(_, queue)| !queue.is_empty()) {
            Some(((from, _), _)) => {
                Err(FaultKind::Deadlock.on(ranks[from.index()], "a library's send has no receive"))
            }
            None => Ok(()),
        }
    }
}
