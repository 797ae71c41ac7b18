//! One collective call, and its result by the definition.

use std::sync::Barrier;

use anyccl::abi::{Arithmetic, OPERAND_SCALED, Operator};
use anyccl::{Buffer, Call, Collective, Communicator, DataType, Group, Op, Rank, Scalar};
use anyccl_conformance::reference::{self, Awkward};

#[derive(Clone, Debug)]
pub struct Case {
    pub collective: Collective,
    pub data_type: DataType,
    pub count: usize,
    pub in_place: bool,
    /// Bytes by which the buffers are misaligned.
    pub offset: usize,
    /// Whether it goes on a stream, which on a CPU means the basic executor.
    pub in_background: bool,
    /// Whether the inputs are such that the result depends on the order of reduction.
    pub awkward: bool,
    pub is_registered: bool,
    /// Where the ranks meet just before the call.
    pub start: Option<&'static Barrier>,
}

const GUARD: usize = 64;
const POISON: u8 = 0xa5;
/// A prime. Inputs repeat after it, which keeps large cases quick.
const PERIOD: usize = 1009;

impl Case {
    pub fn new(collective: Collective, data_type: DataType, count: usize) -> Self {
        Self {
            collective,
            data_type,
            count,
            in_place: false,
            offset: 0,
            in_background: false,
            awkward: false,
            is_registered: false,
            start: None,
        }
    }

    /// Every collective that takes blocks.
    pub fn collectives(op: Op, root: Rank) -> [Collective; 8] {
        use Collective::*;
        [
            AllReduce(op),
            Reduce(op, root),
            ReduceScatter(op),
            AllGather,
            Broadcast(root),
            AllToAll,
            Gather(root),
            Scatter(root),
        ]
    }

    /// Runs it, and checks every byte in and around both buffers.
    pub fn check(&self, comm: &Communicator) {
        self.check_and_keep(comm);
    }

    /// Like `check`, but leaves freeing the memory to the caller.
    pub fn check_and_keep(&self, comm: &Communicator) -> Buffer<u8> {
        let rank = comm.rank().index();
        let size = comm.size() as usize;
        let block = self.count * self.width();
        let inputs: Vec<_> = (0..size).map(|rank| self.period(rank)).collect();
        let (input, output) = self.definition(&inputs, rank);

        // Both buffers lie in one allocation, between guards.
        let start = GUARD + self.offset;
        let in_place = self.in_place && self.collective != Collective::AllToAll;
        let within = |own: &[u8], other: &[u8]| match !own.is_empty() && own.len() < other.len() {
            true => start + rank * block,
            false => start,
        };
        let (from, to) = match in_place {
            true => (within(&input, &output), within(&output, &input)),
            false => (start, start + input.len() + GUARD),
        };
        let mut expected = vec![POISON; (from + input.len()).max(to + output.len()) + GUARD];
        expected[from..][..input.len()].copy_from_slice(&input);
        let mut memory: Buffer<u8> = comm.device().alloc(expected.len()).unwrap();
        memory.write(0, &expected).unwrap();
        expected[to..][..output.len()].copy_from_slice(&output);

        let _registration = self.is_registered.then(|| comm.register(&memory).unwrap());
        let address =
            |at: usize, data: &[u8]| (memory.address() + at as u64) * !data.is_empty() as u64;
        let from = address(from, &input);
        let to = address(to, &output);
        // SAFETY: both buffers lie in `memory`, which outlives the group.
        let call = unsafe { Call::raw(self.on(rank), from, to, self.count as u64, self.data_type) };
        self.start.map(Barrier::wait);
        let mut group = Group::new();
        group.add(comm, call).unwrap();
        let outcome = if self.in_background {
            group.overlap(|_| ())
        } else {
            group.run()
        };
        outcome.unwrap_or_else(|error| panic!("{self:?}: {error}"));

        let mut found = vec![0; expected.len()];
        memory.read(0, &mut found).unwrap();
        if found != expected {
            let at = found
                .iter()
                .zip(&expected)
                .position(|(a, b)| a != b)
                .unwrap();
            let found = &found[at..at + 8];
            let expected = &expected[at..at + 8];
            panic!("{self:?}: rank {rank} of {size}, byte {at}: {found:x?}, not {expected:x?}");
        }
        memory
    }

    fn width(&self) -> usize {
        self.data_type.bytes() as usize
    }

    /// The call that a rank makes: each has a scalar of its own.
    fn on(&self, rank: usize) -> Collective {
        let mut collective = self.collective.clone();
        if let Collective::AllReduce(op) | Collective::Reduce(op, _) | Collective::ReduceScatter(op) =
            &mut collective
            && let Op::PreMulSum(scalar) = op
        {
            *scalar = Scalar::bits(self.scalar(rank));
        }
        collective
    }

    fn scalar(&self, rank: usize) -> u64 {
        let factor = if self.awkward {
            1.3 + rank as f64
        } else {
            1.0 + (rank % 2) as f64
        };
        reference::encode(self.data_type, factor)
    }

    /// One period of a rank's input.
    fn period(&self, rank: usize) -> Vec<u64> {
        let mut source = Awkward::new(rank as u64);
        let is_integer = (self.data_type as u32) < DataType::F16 as u32;
        let elements = (0..PERIOD).map(|index| match self.awkward || is_integer {
            true => source.element(self.data_type),
            // Up to four ranks' sums and products stay exact, even in eight bits.
            false => {
                let value = if (index + rank).is_multiple_of(4) {
                    2.0
                } else {
                    1.0
                };
                let sign = if source.below(2) == 0 { 1.0 } else { -1.0 };
                reference::encode(self.data_type, sign * value)
            }
        });
        elements.collect()
    }

    /// A rank's input, and what its output must become. An unused one is empty.
    fn definition(&self, inputs: &[Vec<u64>], rank: usize) -> (Vec<u8>, Vec<u8>) {
        let size = inputs.len();
        let width = self.width();
        let blocks = |period: &[u64], first: usize, blocks: usize| {
            let bytes = period
                .iter()
                .flat_map(|bits| bits.to_le_bytes().into_iter().take(width));
            let (skip, len) = (
                first * self.count % PERIOD * width,
                blocks * self.count * width,
            );
            bytes.collect::<Vec<_>>().repeat(len / PERIOD / width + 2)[skip..][..len].to_vec()
        };
        let own = |count| blocks(&inputs[rank], 0, count);
        let of_all = |block| {
            inputs
                .iter()
                .map(|i| blocks(i, block, 1))
                .collect::<Vec<_>>()
                .concat()
        };
        let on = |root: Rank, data: Vec<u8>| {
            if root.index() == rank {
                data
            } else {
                Vec::new()
            }
        };
        match self.collective {
            Collective::AllReduce(op) => (own(1), blocks(&self.reduce(inputs, op), 0, 1)),
            Collective::Reduce(op, root) => {
                (own(1), on(root, blocks(&self.reduce(inputs, op), 0, 1)))
            }
            Collective::ReduceScatter(op) => (own(size), blocks(&self.reduce(inputs, op), rank, 1)),
            Collective::AllGather => (own(1), of_all(0)),
            Collective::Broadcast(root) => (on(root, own(1)), blocks(&inputs[root.index()], 0, 1)),
            Collective::AllToAll => (own(size), of_all(rank)),
            Collective::Gather(root) => (own(1), on(root, of_all(0))),
            Collective::Scatter(root) => {
                (on(root, own(size)), blocks(&inputs[root.index()], rank, 1))
            }
            _ => unreachable!("it has no blocks"),
        }
    }

    fn reduce(&self, inputs: &[Vec<u64>], op: Op) -> Vec<u64> {
        let data_type = self.data_type;
        let wide = anyccl::abi::OPERAND_WIDE;
        let arithmetic = |operator, scale| Arithmetic {
            data_type,
            operator,
            scale,
            scale_address: 0,
        };
        let operator = match op {
            Op::Product => Operator::Product,
            Op::Max => Operator::Max,
            Op::Min => Operator::Min,
            _ => Operator::Sum,
        };
        let divisor = if op == Op::Average {
            inputs.len() as u32
        } else {
            0
        };
        let is_float = data_type as u32 >= DataType::F16 as u32;
        let reduced = (0..PERIOD).map(|index| {
            if op == Op::Average && is_float {
                let inputs = Vec::from_iter(inputs.iter().map(|input| input[index]));
                return reference::fixed_tree_average(data_type, &inputs);
            }
            let sources = inputs.iter().enumerate().map(|(rank, input)| {
                if !matches!(op, Op::PreMulSum(_)) {
                    return (input[index], 0);
                }
                let factor = reference::decode(data_type, self.scalar(rank));
                let scale = reference::encode(data_type.accumulator(), factor);
                let source = [(input[index], OPERAND_SCALED)];
                (
                    reference::reduce(&arithmetic(operator, scale), &source, 0, wide),
                    wide,
                )
            });
            reference::reduce(
                &arithmetic(operator, 0),
                &sources.collect::<Vec<_>>(),
                divisor,
                0,
            )
        });
        reduced.collect()
    }
}
