//! Demanding jobs, whose ranks are threads. They share no code with the suite's rules.
//!
//! A job gives a digest of every output. Its results do not depend on the plan, so any sound device
//! gives the same digests as `cpu`.

use anyccl::{
    Buffer, Call, Collective, Communicator, DataType, Group, Op, Rank, Runtime, Scalar, Settings,
};
use {anyccl_cpu as _, anyccl_shm as _, anyccl_tcp as _};

/// What each output of a rank was the result of, and its digest.
pub type Digests = Vec<(String, u32)>;

pub struct Job {
    pub name: &'static str,
    pub ranks: u32,
    /// How many of the first ranks have the device under test. The others are `cpu` ranks.
    pub tested: u32,
    pub variables: &'static [(&'static str, &'static str)],
    pub program: fn(&mut Member),
}

/// One rank of a job.
pub struct Member {
    comm: Communicator,
    calls: u64,
    digests: Digests,
}

/// One call's buffers, which start `skew` bytes into their allocations.
struct Prepared {
    name: String,
    call: (Collective, DataType, usize),
    input: Buffer<u8>,
    output: Buffer<u8>,
    skew: u64,
}

const REPRODUCIBLE: (&str, &str) = ("ANYCCL_REPRODUCIBLE", "1");

pub const ARITHMETIC: Job = Job {
    name: "every type and operator",
    ranks: 3,
    tested: 3,
    variables: &[REPRODUCIBLE],
    program: every_type_and_operator,
};

pub const OPERANDS: Job = Job {
    name: "nine ranks",
    ranks: 9,
    tested: 2,
    variables: &[REPRODUCIBLE],
    program: every_collective,
};

pub const ALGORITHMS: Job = Job {
    name: "every algorithm among 17 ranks",
    ranks: 17,
    tested: 2,
    variables: &[],
    program: every_algorithm,
};

/// More peers than a rank has streams for.
pub const PEERS: Job = Job {
    name: "all-to-all among 34 ranks",
    ranks: 34,
    tested: 1,
    variables: &[],
    program: all_to_all,
};

pub const LARGE: Job = Job {
    name: "large chunks",
    ranks: 2,
    tested: 2,
    variables: &[("ANYCCL_CHUNK_BYTES", "4M"), ("ANYCCL_LANES", "1")],
    program: large_calls,
};

pub const DEEP: Job = Job {
    name: "small chunks and big groups",
    ranks: 4,
    tested: 2,
    variables: &[("ANYCCL_CHUNK_BYTES", "1K")],
    program: big_groups,
};

pub const ALL: [Job; 6] = [ARITHMETIC, OPERANDS, ALGORITHMS, PEERS, LARGE, DEEP];

impl Job {
    /// `device` gives the plugin and ordinal of a tested rank. Returns the digests of all ranks.
    pub fn run(
        &self,
        device: impl Fn(u32) -> (&'static str, u32) + Sync,
        variables: &[(&str, &str)],
    ) -> Digests {
        let fixed = [("NCCL_SOCKET_IFNAME", "lo"), ("ANYCCL_MEASURE", "0")];
        let patient = [("ANYCCL_SILENCE_TIMEOUT", "0")];
        let settings =
            Settings::load_with(&[&fixed, &patient[..], self.variables, variables].concat());
        let runtime = Runtime::new(settings.unwrap()).unwrap();
        let id = runtime.unique_id().unwrap();
        let run = |rank| {
            let (plugin, ordinal) = if rank < self.tested {
                device(rank)
            } else {
                ("cpu", 0)
            };
            let device = runtime.device(plugin, ordinal).unwrap();
            let mut member = Member {
                comm: Communicator::join(&runtime, &device, &id, Rank(rank), self.ranks).unwrap(),
                calls: 0,
                digests: Vec::new(),
            };
            (self.program)(&mut member);
            member.comm.barrier().unwrap();
            member.digests
        };
        std::thread::scope(|scope| {
            let ranks = Vec::from_iter((0..self.ranks).map(|rank| scope.spawn(move || run(rank))));
            Vec::from_iter(ranks.into_iter().flat_map(|rank| rank.join().unwrap()))
        })
    }

    /// The digests that every sound device must give.
    pub fn expected(&self) -> Digests {
        self.run(|_| ("cpu", 0), &[])
    }

    #[track_caller]
    pub fn assert_same(&self, found: &Digests, expected: &Digests) {
        assert_eq!(found.len(), expected.len());
        if let Some(((what, _), _)) = found.iter().zip(expected).find(|(a, b)| a != b) {
            panic!("in the job of {}, {what} is wrong", self.name);
        }
    }
}

fn every_type_and_operator(member: &mut Member) {
    let mut factor = member.comm.device().alloc::<u8>(8).unwrap();
    for data_type in DataType::ALL {
        let bits = member
            .data(data_type, 40)
            .split_off(39 * data_type.bytes() as usize);
        factor.write(0, &bits).unwrap();
        let bits = bits
            .iter()
            .rfold(0, |all, &byte| all << 8 | u64::from(byte));
        // SAFETY: the factor outlives the calls, each of which is waited for.
        let scalars = [Scalar::bits(bits), unsafe {
            Scalar::on_device(factor.address())
        }];
        let plain = [Op::Sum, Op::Product, Op::Max, Op::Min, Op::Average];
        for op in plain.into_iter().chain(scalars.map(Op::PreMulSum)) {
            for count in [1, 4099] {
                member.run(&[(Collective::AllReduce(op), data_type, count)], "");
            }
        }
    }
}

fn every_collective(member: &mut Member) {
    use Collective::*;
    let root = Rank(1);
    let types = [DataType::Bf16, DataType::F64, DataType::I8];
    for (count, data_type) in [7, 1000, 30_011].into_iter().zip(types) {
        let reductions = [
            AllReduce(Op::Average),
            Reduce(Op::Sum, root),
            ReduceScatter(Op::Sum),
        ];
        let moves = [
            AllGather,
            Broadcast(root),
            AllToAll,
            Gather(root),
            Scatter(root),
        ];
        for collective in reductions.into_iter().chain(moves) {
            member.run(&[(collective, data_type, count)], "");
        }
    }
}

fn every_algorithm(member: &mut Member) {
    use Collective::*;
    for algorithm in [
        "one-shot",
        "two-shot",
        "ring",
        "tree",
        "butterfly",
        "halving-doubling",
    ] {
        let calls = [
            (AllReduce(Op::Sum), DataType::I64, 40),
            (AllReduce(Op::Max), DataType::F32, 20_011),
            (ReduceScatter(Op::Sum), DataType::U32, 1001),
            (AllGather, DataType::U8, 1001),
        ];
        member.run(&calls, algorithm);
    }
}

fn all_to_all(member: &mut Member) {
    for count in [1, 20_000] {
        member.run(&[(Collective::AllToAll, DataType::U8, count)], "");
    }
}

fn large_calls(member: &mut Member) {
    let calls = [
        (Collective::AllReduce(Op::Sum), DataType::U64, 1_100_001),
        (Collective::AllReduce(Op::Min), DataType::I8, 2_200_003),
        (Collective::AllToAll, DataType::U8, 17_000_001),
    ];
    calls.chunks(1).for_each(|call| member.run(call, ""));
}

fn big_groups(member: &mut Member) {
    let sum = |count| (Collective::AllReduce(Op::Sum), DataType::I32, count);
    member.run(&[sum(300_007)], "");
    let mixed = (1..100).flat_map(|n| [sum(13 * n), (Collective::AllToAll, DataType::U8, 7 * n)]);
    member.run(&Vec::from_iter(mixed), "");
}

impl Member {
    /// Runs the calls as one group, by that algorithm if it can serve them.
    fn run(&mut self, calls: &[(Collective, DataType, usize)], algorithm: &str) {
        let prepared = Vec::from_iter(calls.iter().map(|call| self.prepare(call.clone())));
        let mut group = Group::new();
        for Prepared {
            call,
            input,
            output,
            skew,
            ..
        } in &prepared
        {
            let (from, to) = (input.address() + skew, output.address() + skew);
            // SAFETY: both buffers have room for the call's blocks, and outlive the group.
            let mut call = unsafe { Call::raw(call.0.clone(), from, to, call.2 as u64, call.1) };
            if !algorithm.is_empty() {
                call = call.with_algorithms(algorithm, false);
            }
            group.add(&self.comm, call).unwrap();
        }
        group.run().unwrap();
        for Prepared { name, output, .. } in prepared {
            let mut bytes = vec![0; output.len()];
            output.read(0, &mut bytes).unwrap();
            self.digests.push((name, crc32fast::hash(&bytes)));
        }
    }

    fn prepare(&mut self, call: (Collective, DataType, usize)) -> Prepared {
        let (collective, data_type, count) = &call;
        let blocks = match collective {
            Collective::AllReduce(_) | Collective::Reduce(..) | Collective::Broadcast(_) => 1,
            _ => self.comm.size() as usize,
        };
        let data = self.data(*data_type, blocks * count);
        let skew = self.calls % 3 * data_type.bytes();
        // What lies beside the output is part of its digest.
        let [mut input, output] =
            [(); 2].map(|()| self.comm.device().alloc(data.len() + 64).unwrap());
        input.write(skew as usize, &data).unwrap();
        let (rank, type_name) = (self.comm.rank(), data_type.name());
        // Without its arguments, among which may be an address.
        let kind = format!("{collective:?}")
            .split('(')
            .take(2)
            .collect::<Vec<_>>()
            .join(" ");
        let name = format!(
            "call {} of rank {rank}, {kind} of {count} {type_name}",
            self.calls
        );
        Prepared {
            name,
            call,
            input,
            output,
            skew,
        }
    }

    /// New elements, of this rank's own: any bits, bits with few ones or few zeros, and floats near 1.
    fn data(&mut self, data_type: DataType, count: usize) -> Vec<u8> {
        self.calls += 1;
        let mut random = fastrand::Rng::with_seed(self.calls << 8 | u64::from(self.comm.rank().0));
        let width = data_type.bytes() as usize;
        let mut period = Vec::new();
        for _ in 0..count.min(4093) {
            let bits = random.u64(..);
            let high_ones = !(!0 >> random.u32(..13));
            let top = match random.u32(..8) {
                0 => high_ones,
                1 => !high_ones,
                2 => high_ones >> 1,
                3 => bits >> random.u32(..64),
                4 | 5 => (0x3e << 56) + (bits >> 6),
                _ => bits,
            };
            period.extend_from_slice(&(top ^ bits << 63).to_le_bytes()[8 - width..]);
        }
        let mut data = period.repeat((count * width).div_ceil(period.len()));
        data.truncate(count * width);
        data
    }
}
