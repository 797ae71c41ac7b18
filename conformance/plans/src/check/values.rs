//! Executes a group on terms, as `abi::Arithmetic` says that devices do on numbers.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use super::bounds::buffer_bytes;
use super::memory::{Access, Memory, Problem};
use super::progress::{self, LinkName, Ready, link_name};
use super::terms::{Node, Piece, Term, Terms, append};
use super::{Fault, FaultKind, Group, outputs};
use anyccl_planner::{Operand, Operation, Place, Rank, Shape, Topology, Track};

pub fn check(topology: &Topology, group: &Group, in_place: bool) -> Result<(), Fault> {
    let calls = || {
        let ranks = topology.ranks().zip(&group.0);
        ranks.flat_map(|(rank, calls)| {
            (0..)
                .zip(calls)
                .map(move |(call, (shape, _))| (rank, call, shape))
        })
    };
    let threads = 1 + group
        .0
        .iter()
        .flatten()
        .map(|(_, plan)| plan.lanes.len())
        .sum::<usize>();
    let mut machine = Machine {
        size: topology.size(),
        in_place,
        terms: Terms::default(),
        memories: HashMap::new(),
        links: HashMap::new(),
        clocks: vec![vec![0; threads]; threads],
    };
    let fault = |rank, (kind, why): Problem, place: String| {
        let how = if in_place { "in place" } else { "out of place" };
        kind.on(rank, format!("{how}, {why}: {place}"))
    };

    let before = Access {
        thread: 0,
        clock: &vec![0; threads],
    };
    for (rank, call, shape) in calls() {
        let element = shape.data_type.bytes();
        let piece = Piece {
            term: machine.terms.make(Node::Input(rank, call)),
            position: 0,
            count: buffer_bytes(shape, rank, machine.size).0 / element,
        };
        let start = machine.starts(shape, rank).0;
        let buffers = machine.memories.entry((rank, call, None)).or_default();
        let filled = buffers.write(start, &[piece], element, before);
        filled.map_err(|problem| fault(rank, problem, "the input".into()))?;
    }

    progress::run(
        group,
        1,
        |_| false,
        |ready| {
            machine
                .take(ready)
                .map_err(|problem| fault(ready.rank, problem, format!("{:?}", ready.step)))
        },
    )?;

    let after = Access {
        thread: 0,
        clock: &vec![u32::MAX; threads],
    };
    let mut results = vec![Vec::new(); group.0.len()];
    for (rank, call, shape) in calls() {
        let element = shape.data_type.bytes();
        let count = buffer_bytes(shape, rank, machine.size).1 / element;
        let start = machine.starts(shape, rank).1;
        let buffers = machine.memories.entry((rank, call, None)).or_default();
        let unwritten = (FaultKind::WrongData, "not all of the output is written");
        let pieces = buffers.read(start, count, element, after);
        results[rank.index()]
            .push(pieces.map_err(|_| fault(rank, unwritten, format!("call {call}")))?);
    }
    outputs::check(topology, group, &results, &mut machine.terms)
}

struct Machine {
    size: u32,
    in_place: bool,
    terms: Terms,
    /// The buffers of each call of each rank, and the scratch memory of each of its lanes.
    memories: HashMap<Region, Memory>,
    links: HashMap<LinkName, VecDeque<Chunk>>,
    /// Only chunks order lanes here. Freed slots do too, but how depends on the number of slots.
    clocks: Vec<Vec<u32>>,
}

type Region = (Rank, usize, Option<Track>);

struct Chunk {
    pieces: Vec<Piece>,
    count: u64,
    element_bytes: u64,
    clock: Vec<u32>,
}

impl Machine {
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
                let chunk = chunks
                    .and_then(VecDeque::pop_front)
                    .expect("the step is ready");
                if (chunk.count, chunk.element_bytes)
                    != (step.count, operand.element_bytes(data_type))
                {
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
                *pieces = memory.read(
                    bytes.start,
                    step.count,
                    operand.element_bytes(data_type),
                    access,
                )?;
            }
        }

        let result = self.combine(ready, sources)?;
        for operand in &step.destinations {
            let element_bytes = operand.element_bytes(data_type);
            let mut pieces = result.clone();
            for piece in pieces
                .iter_mut()
                .filter(|_| data_type.is_narrow() && !operand.wide)
            {
                piece.term = self.terms.make(Node::Narrowed(piece.term));
            }
            if let Some((region, bytes)) = self.locate(ready, operand) {
                let memory = self.memories.entry(region).or_default();
                memory.write(bytes.start, &pieces, element_bytes, access)?;
            } else if let Some(key) = operand.link() {
                self.links
                    .entry((ready.rank, key))
                    .or_default()
                    .push_back(Chunk {
                        pieces,
                        count: step.count,
                        element_bytes,
                        clock: clock.clone(),
                    });
            }
        }
        Ok(())
    }

    fn combine(
        &mut self,
        ready: &Ready,
        mut sources: Vec<Vec<Piece>>,
    ) -> Result<Vec<Piece>, Problem> {
        let mut result = Vec::new();
        while let Some(&Piece { position, .. }) = sources[0].first() {
            let count = sources
                .iter()
                .map(|pieces| pieces[0].count)
                .fold(u64::MAX, u64::min);
            let mut terms = Vec::new();
            for (pieces, operand) in sources.iter_mut().zip(&ready.step.sources) {
                let first = &mut pieces[0];
                if first.position != position {
                    return Err((FaultKind::WrongData, "it combines different elements"));
                }
                terms.push(match operand.scaled {
                    true => self.terms.make(Node::Scaled(first.term, ready.rank)),
                    false => first.term,
                });
                (first.position, first.count) = (position + count, first.count - count);
                if first.count == 0 {
                    pieces.remove(0);
                }
            }
            let is_weighted = ready.shape.averages_floats() && self.size > 1;
            let mut term = match ready.step.weight() {
                0 if is_weighted && ready.step.divides => {
                    return Err((FaultKind::WrongData, "it divides without weights"));
                }
                0 => self.terms.tree(terms, false),
                _ => self.weigh(&ready.step.sources, terms)?,
            };
            if ready.step.divides {
                term = self.terms.make(Node::Divided(term));
            }
            append(
                &mut result,
                Piece {
                    term,
                    position,
                    count,
                },
            );
        }
        Ok(result)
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
        let local = |operands: &[Operand]| -> Vec<_> {
            operands
                .iter()
                .filter_map(|operand| self.locate(ready, operand))
                .collect()
        };
        let sources = local(&ready.step.sources);
        let destinations = local(&ready.step.destinations);
        for (region, a) in &destinations {
            let clashes = |(other, b): &(Region, Range<u64>)| {
                other == region && a != b && a.start < b.end && b.start < a.end
            };
            if sources.iter().chain(&destinations).any(clashes) {
                return Err((
                    FaultKind::Bounds,
                    "a destination partly overlaps another operand",
                ));
            }
        }
        Ok(())
    }

    /// Where an operand lies in this round, unless it is a link.
    fn locate(&self, ready: &Ready, operand: &Operand) -> Option<(Region, Range<u64>)> {
        let (input, output) = self.starts(ready.shape, ready.rank);
        let (track, start) = match operand.place {
            Place::Input(at) => (None, input + at.offset + at.stride * ready.round),
            Place::Output(at) => (None, output + at.offset + at.stride * ready.round),
            Place::Scratch(offset) => (Some(ready.track), offset),
            Place::Link(_) => return None,
        };
        let bytes = ready.step.count * operand.element_bytes(ready.shape.data_type);
        Some(((ready.rank, ready.call, track), start..start + bytes))
    }

    /// The addresses of a call's input and output.
    fn starts(&self, shape: &Shape, rank: Rank) -> (u64, u64) {
        let own_block = u64::from(rank.0) * shape.count * shape.data_type.bytes();
        match shape.operation {
            _ if !self.in_place => (0, buffer_bytes(shape, rank, self.size).0),
            Operation::AllGather => (own_block, 0),
            Operation::ReduceScatter(_) => (0, own_block),
            _ => (0, 0),
        }
    }
}
