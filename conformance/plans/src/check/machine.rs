//! Executes a group on terms, as `abi::Arithmetic` says that devices do on numbers.

use std::collections::{HashMap, VecDeque};
use std::fmt::Debug;
use std::ops::Range;

use super::bounds::buffer_bytes;
use super::memory::{Access, Memory, Problem};
use super::progress::{self, LinkName, Ready};
use super::terms::{Node, Piece, Term, Terms, append};
use super::{Fault, FaultKind, Group, outputs};
use anyccl_planner::{Operand, Operation, Place, Rank, Reducer, Shape, Strided, Track, link_name};
use anyccl_topology::Topology;

/// The memory and the links of all ranks.
pub struct Machine<'a> {
    topology: &'a Topology,
    in_place: bool,
    pub terms: Terms,
    /// The buffers of each call of each rank, and the scratch memory of each of its lanes.
    memories: HashMap<Region, Memory>,
    /// Where the buffers of the calls that are being run lie, by rank and call.
    pub buffers: HashMap<(Rank, usize), Buffers>,
    links: HashMap<LinkName, VecDeque<Chunk>>,
    /// One for each lane, and a last one for the libraries. Only chunks order lanes here. Freed
    /// slots do too, but how depends on the number of slots.
    clocks: Vec<Vec<u32>>,
}

/// Addresses in the memory of one of the group's calls.
#[derive(Clone, Copy)]
pub struct Buffers {
    pub call: usize,
    pub input: u64,
    pub output: u64,
}

/// A rank, one of its calls, and a byte in that call's memory.
type Address = (Rank, usize, u64);

type Region = (Rank, usize, Option<Track>);

struct Chunk {
    pieces: Vec<Piece>,
    count: u64,
    /// The bytes of an element.
    width: u64,
    clock: Vec<u32>,
}

impl<'a> Machine<'a> {
    /// Fills the inputs of `group`. At most so many `lanes` will run at a time.
    pub fn new(
        topology: &'a Topology,
        group: &Group,
        in_place: bool,
        lanes: usize,
    ) -> Result<Self, Fault> {
        let mut machine = Self {
            topology,
            in_place,
            terms: Terms::default(),
            memories: HashMap::new(),
            buffers: HashMap::new(),
            links: HashMap::new(),
            clocks: vec![vec![0; lanes + 1]; lanes + 1],
        };
        for (rank, call, shape) in calls(group) {
            let piece = Piece {
                term: machine.terms.make(Node::Input(rank, call)),
                position: 0,
                count: buffer_bytes(shape, rank, topology.size()).0 / shape.data_type.bytes(),
            };
            let buffers = machine.buffers_of(shape, rank, call);
            machine.buffers.insert((rank, call), buffers);
            machine.write((rank, call, buffers.input), shape, &[piece])?;
        }
        machine.join();
        Ok(machine)
    }

    /// Runs the lanes of `group`, whose calls lie in `self.buffers`.
    pub fn run(&mut self, group: &Group) -> Result<(), Fault> {
        let take = |ready: &Ready| {
            let taken = self.take(ready);
            taken.map_err(|problem| self.fault(ready.rank, problem, ready.step))
        };
        progress::run(group, 1, |_| false, take)
    }

    /// Makes all that comes next follow all that has run.
    pub fn join(&mut self) {
        let own = self.clocks.iter().enumerate();
        let latest: Vec<_> = own.map(|(thread, clock)| clock[thread]).collect();
        self.clocks.fill(latest);
    }

    /// Reads the memory of a call, in the order of the libraries' stream.
    pub fn read(&mut self, at: Address, shape: &Shape) -> Result<Vec<Piece>, Fault> {
        let (rank, call, start) = at;
        let access = next_in_library(&mut self.clocks);
        let memory = self.memories.entry((rank, call, None)).or_default();
        let read = memory.read(start, shape.count, shape.data_type.bytes(), access);
        read.map_err(|problem| self.fault(rank, problem, ("call", call, "byte", start)))
    }

    /// The counterpart of `read`.
    pub fn write(&mut self, at: Address, shape: &Shape, pieces: &[Piece]) -> Result<(), Fault> {
        let (rank, call, start) = at;
        let access = next_in_library(&mut self.clocks);
        let memory = self.memories.entry((rank, call, None)).or_default();
        let written = memory.write(start, pieces, shape.data_type.bytes(), access);
        written.map_err(|problem| self.fault(rank, problem, ("call", call, "byte", start)))
    }

    /// What a library's reduction makes of the inputs of its `ranks`.
    pub fn reduce(
        &mut self,
        ranks: &[Rank],
        reducer: Reducer,
        is_narrow: bool,
        inputs: Vec<Vec<Piece>>,
    ) -> Result<Vec<Piece>, Fault> {
        let reduced = combine(inputs, |mut terms| {
            if reducer == Reducer::PreMulSum {
                for (term, &rank) in terms.iter_mut().zip(ranks) {
                    *term = self.terms.make(Node::Scaled(*term, rank));
                }
            }
            let mut term = self.terms.tree(terms, false);
            if reducer == Reducer::Average {
                term = self.terms.make(Node::Divided(term));
            }
            if is_narrow {
                term = self.terms.make(Node::Narrowed(term));
            }
            Ok(term)
        });
        reduced.map_err(|problem| self.fault(ranks[0], problem, reducer))
    }

    /// Compares the outputs of `group` with the definitions of its calls, and gives their pieces.
    pub fn check_outputs(&mut self, group: &Group) -> Result<Vec<Piece>, Fault> {
        self.join();
        let mut results = vec![Vec::new(); group.0.len()];
        for (rank, call, shape) in calls(group) {
            let count = buffer_bytes(shape, rank, self.topology.size()).1 / shape.data_type.bytes();
            let start = self.buffers_of(shape, rank, call).output;
            let unwritten = (FaultKind::WrongData, "not all of the output is written");
            let pieces = self.read((rank, call, start), &Shape { count, ..*shape });
            let pieces = pieces.map_err(|_| self.fault(rank, unwritten, ("call", call)))?;
            results[rank.index()].push(pieces);
        }
        outputs::check(self.topology, group, &results, &mut self.terms)?;
        Ok(results.concat().concat())
    }

    /// Where a call of the group has its buffers.
    pub fn buffers_of(&self, shape: &Shape, rank: Rank, call: usize) -> Buffers {
        let own_block = u64::from(rank.0) * shape.count * shape.data_type.bytes();
        let (input, output) = match shape.operation {
            _ if !self.in_place => (0, buffer_bytes(shape, rank, self.topology.size()).0),
            Operation::AllGather => (own_block, 0),
            Operation::ReduceScatter(_) => (0, own_block),
            _ => (0, 0),
        };
        Buffers {
            call,
            input,
            output,
        }
    }

    fn fault(&self, rank: Rank, (kind, why): Problem, place: impl Debug) -> Fault {
        let how = if self.in_place { "in" } else { "out of" };
        kind.on(rank, format!("{how} place, {why}: {place:?}"))
    }

    fn take(&mut self, ready: &Ready) -> Result<(), Problem> {
        let step = ready.step;
        let data_type = ready.shape.data_type;
        self.check_overlaps(ready)?;
        self.clocks[ready.thread][ready.thread] += 1;
        // A step has all its chunks before it touches memory.
        let mut sources = vec![Vec::new(); step.sources.len()];
        for (operand, pieces) in step.sources.iter().zip(&mut sources) {
            if let Some(key) = operand.link() {
                let chunks = self.links.get_mut(&link_name(ready.rank, (key, false)));
                let chunk = chunks.and_then(VecDeque::pop_front);
                let chunk = chunk.expect("the step is ready");
                if chunk.count != step.count || chunk.width != operand.element_bytes(data_type) {
                    return Err((FaultKind::Mismatch, "the chunk has another length or width"));
                }
                for (own, other) in self.clocks[ready.thread].iter_mut().zip(chunk.clock) {
                    *own = other.max(*own);
                }
                *pieces = chunk.pieces;
            }
        }
        let clock = self.clocks[ready.thread].clone();
        let access = Access {
            thread: ready.thread,
            clock: &clock,
        };
        for (operand, pieces) in step.sources.iter().zip(&mut sources) {
            if let Some((region, bytes)) = self.locate(ready, operand) {
                let memory = self.memories.entry(region).or_default();
                let width = operand.element_bytes(data_type);
                *pieces = memory.read(bytes.start, step.count, width, access)?;
            }
        }

        let result = combine(sources, |terms| self.evaluate(ready, terms))?;
        for operand in &step.destinations {
            let width = operand.element_bytes(data_type);
            let mut pieces = result.clone();
            if data_type.is_narrow() && !operand.wide {
                for piece in &mut pieces {
                    piece.term = self.terms.make(Node::Narrowed(piece.term));
                }
            }
            if let Some((region, bytes)) = self.locate(ready, operand) {
                let memory = self.memories.entry(region).or_default();
                memory.write(bytes.start, &pieces, width, access)?;
            } else if let Some(key) = operand.link() {
                let chunks = self.links.entry((ready.rank, key)).or_default();
                chunks.push_back(Chunk {
                    pieces,
                    count: step.count,
                    width,
                    clock: clock.clone(),
                });
            }
        }
        Ok(())
    }

    /// What a step makes of one term of each source.
    fn evaluate(&mut self, ready: &Ready, mut terms: Vec<Term>) -> Result<Term, Problem> {
        for (term, operand) in terms.iter_mut().zip(&ready.step.sources) {
            if operand.scaled {
                *term = self.terms.make(Node::Scaled(*term, ready.rank));
            }
        }
        let is_weighted = ready.shape.averages_floats() && self.topology.size() > 1;
        let term = match ready.step.weight() {
            0 if is_weighted && ready.step.divides => {
                return Err((FaultKind::WrongData, "it divides without weights"));
            }
            0 => self.terms.tree(terms, false),
            _ => self.weigh(&ready.step.sources, terms)?,
        };
        Ok(match ready.step.divides {
            true => self.terms.make(Node::Divided(term)),
            false => term,
        })
    }

    fn weigh(&mut self, sources: &[Operand], mut terms: Vec<Term>) -> Result<Term, Problem> {
        for (source, &term) in sources.iter().zip(&terms) {
            let mut inputs = Vec::new();
            self.terms.operands(term, &mut inputs);
            let is_input = |&term| matches!(self.terms.node(term), Node::Input(..));
            if inputs.len() != source.weight.max(1) as usize || !inputs.iter().all(is_input) {
                return Err((FaultKind::WrongData, "a weight is not a number of inputs"));
            }
        }
        let unweighted = (sources[0].weight == 0).then(|| terms.remove(0));
        let sum = self.terms.tree(terms, false);
        Ok(self.terms.make(Node::Weighted(sum, unweighted)))
    }

    fn check_overlaps(&self, ready: &Ready) -> Result<(), Problem> {
        let local = |operands: &[Operand]| {
            Vec::from_iter(operands.iter().filter_map(|each| self.locate(ready, each)))
        };
        let sources = local(&ready.step.sources);
        let destinations = local(&ready.step.destinations);
        for (region, a) in &destinations {
            let clashes = |(other, b): &(Region, Range<u64>)| {
                other == region && a != b && a.start < b.end && b.start < a.end
            };
            if sources.iter().chain(&destinations).any(clashes) {
                let why = "a destination partly overlaps another operand";
                return Err((FaultKind::Bounds, why));
            }
        }
        Ok(())
    }

    /// Where an operand lies in this round, unless it is a link.
    fn locate(&self, ready: &Ready, operand: &Operand) -> Option<(Region, Range<u64>)> {
        let buffers = self.buffers[&(ready.rank, ready.call)];
        let advanced = |at: Strided| at.offset + at.stride * ready.round;
        let (call, track, start) = match operand.place {
            Place::Input(at) => (buffers.call, None, buffers.input + advanced(at)),
            Place::Output(at) => (buffers.call, None, buffers.output + advanced(at)),
            Place::Scratch(offset) => (ready.call, Some(ready.track), offset),
            Place::Link(_) => return None,
        };
        let bytes = ready.step.count * operand.element_bytes(ready.shape.data_type);
        Some(((ready.rank, call, track), start..start + bytes))
    }
}

fn calls(group: &Group) -> impl Iterator<Item = (Rank, usize, &Shape)> {
    let ranks = (0..).map(Rank).zip(&group.0);
    ranks.flat_map(|(rank, calls)| {
        let calls = calls.iter().enumerate();
        calls.map(move |(call, (shape, _))| (rank, call, shape))
    })
}

fn next_in_library(clocks: &mut [Vec<u32>]) -> Access<'_> {
    let thread = clocks.len() - 1;
    let clock = &mut clocks[thread];
    clock[thread] += 1;
    Access { thread, clock }
}

/// Applies `evaluate` to the terms that the sources have for each run of elements.
fn combine(
    mut sources: Vec<Vec<Piece>>,
    mut evaluate: impl FnMut(Vec<Term>) -> Result<Term, Problem>,
) -> Result<Vec<Piece>, Problem> {
    let mut result = Vec::new();
    while let Some(&Piece { position, .. }) = sources[0].first() {
        let counts = sources.iter().map(|pieces| pieces[0].count);
        let count = counts.fold(u64::MAX, u64::min);
        let mut terms = Vec::new();
        for pieces in &mut sources {
            let first = &mut pieces[0];
            if first.position != position {
                return Err((FaultKind::WrongData, "it combines different elements"));
            }
            terms.push(first.term);
            first.position += count;
            first.count -= count;
            if first.count == 0 {
                pieces.remove(0);
            }
        }
        let piece = Piece {
            term: evaluate(terms)?,
            position,
            count,
        };
        append(&mut result, piece);
    }
    Ok(result)
}
