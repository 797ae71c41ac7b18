//! Random programs of calls on one array of words for each rank, and what they do in call order.

use std::ops::Range;

use anyccl::{Buffer, Call, Collective, Communicator, DataType, Group, Op, Rank, Result};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

pub struct Dice(TestRng);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    AllToAll,
    /// Its blocks are in reverse order.
    AllToAllV,
    Gather,
    Scatter,
    /// A send to the rank that is `root` places on, and a receive from the one as many back.
    Shift,
    Barrier,
}

/// One rank's call. Offsets and counts are in words.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub kind: Kind,
    pub op: Op,
    pub root: usize,
    pub count: usize,
    pub input: usize,
    pub output: usize,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        let seed = seed.to_le_bytes().repeat(4);
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &seed))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.next_u32() as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn kind(&mut self) -> Kind {
        use Kind::*;
        self.pick(&[
            AllReduce,
            Reduce,
            ReduceScatter,
            AllGather,
            Broadcast,
            AllToAll,
            AllToAllV,
            Gather,
            Scatter,
            Shift,
            Barrier,
        ])
    }
}

impl Step {
    /// A sum, if it reduces.
    pub fn new(kind: Kind, root: usize, count: usize, [input, output]: [usize; 2]) -> Self {
        let op = Op::Sum;
        Self {
            kind,
            op,
            root,
            count,
            input,
            output,
        }
    }

    /// Adds its calls on `memory`, which must outlive the group.
    pub fn add(&self, group: &mut Group, comm: &Communicator, memory: &Buffer<u32>) -> Result<()> {
        let rank = comm.rank().index();
        let size = comm.size() as usize;
        let op = self.op;
        let root = Rank(self.root as u32);
        let count = self.count as u64;
        let blocks = (0..size as u64).rev().map(|b| b * count..(b + 1) * count);
        let collectives = match self.kind {
            Kind::AllReduce => vec![Collective::AllReduce(op)],
            Kind::Reduce => vec![Collective::Reduce(op, root)],
            Kind::ReduceScatter => vec![Collective::ReduceScatter(op)],
            Kind::AllGather => vec![Collective::AllGather],
            Kind::Broadcast => vec![Collective::Broadcast(root)],
            Kind::AllToAll => vec![Collective::AllToAll],
            Kind::AllToAllV => vec![Collective::AllToAllV {
                sends: blocks.clone().collect(),
                receives: blocks.collect(),
            }],
            Kind::Gather => vec![Collective::Gather(root)],
            Kind::Scatter => vec![Collective::Scatter(root)],
            Kind::Shift => vec![
                Collective::Send(Rank(((rank + self.root) % size) as u32)),
                Collective::Receive(Rank(((rank + size - self.root) % size) as u32)),
            ],
            Kind::Barrier => vec![Collective::Barrier],
        };
        let [input, output] = [self.input, self.output].map(|at| memory.address() + 4 * at as u64);
        collectives.into_iter().try_for_each(|collective| {
            // SAFETY: the tests leave room for every step, and wait for the group.
            group.add(comm, unsafe {
                Call::raw(collective, input, output, count, DataType::U32)
            })
        })
    }

    /// The words that it writes on a rank.
    pub fn writes(&self, rank: usize, size: usize) -> Range<usize> {
        let blocks = match self.kind {
            Kind::Reduce | Kind::Gather if rank != self.root => 0,
            Kind::AllGather | Kind::AllToAll | Kind::AllToAllV | Kind::Gather => size,
            Kind::Barrier => 0,
            _ => 1,
        };
        self.output..self.output + blocks * self.count
    }
}

/// Applies one sum or move, of which each rank has its step, to all the ranks' memories.
pub fn apply(steps: &[Step], memories: &mut [Vec<u32>]) {
    let before = memories.to_vec();
    let size = steps.len();
    let Step {
        kind, root, count, ..
    } = steps[0];
    let read = |rank: usize, at: usize| before[rank][steps[rank].input + at];
    let sum = |at| {
        (0..size)
            .map(|rank| read(rank, at))
            .fold(0, u32::wrapping_add)
    };
    for (rank, memory) in memories.iter_mut().enumerate() {
        for (at, word) in memory[steps[rank].writes(rank, size)]
            .iter_mut()
            .enumerate()
        {
            let (block, within) = (at / count, at % count);
            *word = match kind {
                Kind::AllReduce | Kind::Reduce => sum(at),
                Kind::ReduceScatter => sum(rank * count + at),
                Kind::AllGather | Kind::Gather => read(block, within),
                Kind::Broadcast => read(root, at),
                Kind::AllToAll => read(block, rank * count + within),
                Kind::AllToAllV => read(size - 1 - block, (size - 1 - rank) * count + within),
                Kind::Scatter => read(root, rank * count + at),
                Kind::Shift => read((rank + size - root) % size, at),
                Kind::Barrier => unreachable!("it writes nothing"),
            };
        }
    }
}

pub fn upload(comm: &Communicator, words: &[u32]) -> Buffer<u32> {
    let mut memory = comm.device().alloc(words.len()).unwrap();
    memory.write(0, words).unwrap();
    memory
}

pub fn download(memory: &Buffer<u32>) -> Vec<u32> {
    let mut words = vec![0; memory.len()];
    memory.read(0, &mut words).unwrap();
    words
}
