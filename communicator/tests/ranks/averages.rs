//! Averages of floats at the ends of their range, and what the maximum and minimum do with NaNs.

use anyccl::{Buffer, Call, Collective, Communicator, DataType, Group, Op, Rank};
use anyccl_conformance::reference::{Awkward, decode, encode};

use crate::cluster::Cluster;
use crate::vendor::vendor_groups;

use DataType::{Bf16, F8E4M3, F8E5M2, F16, F32, F64};

const FLOATS: [DataType; 6] = [F8E4M3, F8E5M2, F16, Bf16, F32, F64];

#[test]
fn equal_values_average_to_that_value_by_every_algorithm() {
    for algorithm in anyccl::planner::algorithm_names() {
        for size in [3, 7] {
            on_two_hosts(size, algorithm).run(|comm| equal_values(&comm));
        }
    }
}

#[test]
fn equal_values_average_to_that_value_among_any_number_of_ranks() {
    for cluster in [
        Cluster::of(1),
        Cluster::of(2),
        Cluster::on_cpu(8),
        Cluster::on_cpu(11),
    ] {
        for reproducible in ["0", "1"] {
            let cluster = cluster.clone().with("ANYCCL_REPRODUCIBLE", reproducible);
            cluster.run(|comm| equal_values(&comm));
        }
    }
}

/// Also run on the GPUs' kernels, whose stand-in is too slow for many ranks.
#[test]
fn three_ranks_average_equal_values_and_pass_over_nans() {
    for algorithm in ["ring", "one-shot"] {
        let cluster = Cluster::of(3).with("ANYCCL_ALGO", algorithm);
        cluster.with("ANYCCL_CHUNK_BYTES", "512").run(|comm| {
            equal_values(&comm);
            nans(&comm);
        });
    }
}

#[test]
fn a_vendor_library_changes_no_average_and_no_extreme() {
    for layout in ["aaa", "aab.b"] {
        vendor_groups(layout).run(|comm| {
            equal_values(&comm);
            nans(&comm);
        });
    }
}

#[test]
fn different_values_stay_in_range_and_exact_sums_stay_exact() {
    for algorithm in anyccl::planner::algorithm_names() {
        on_two_hosts(7, algorithm).run(|comm| {
            let rank = comm.rank().index();
            for data_type in FLOATS {
                // The first three ranks have the largest value, and the others half of it.
                let top = decode(data_type, largest(data_type));
                let own = encode(data_type, if rank < 3 { top } else { top / 2.0 });
                let found = decode(
                    data_type,
                    all_reduce(&comm, Op::Average, data_type, &[own])[0],
                );
                let step = 1.0 - decode(data_type, largest(data_type) - 1) / top;
                assert!(
                    (found / top - 5.0 / 7.0).abs() <= 2.0 * step,
                    "{data_type:?}: {found}"
                );

                // Every choice of -1, 0 or 1 for each rank.
                let input = |index: u32, rank| f64::from(index / 3u32.pow(rank) % 3) - 1.0;
                let mean = |index| (0..7).map(|rank| input(index, rank)).sum::<f64>() / 7.0;
                let indices = || 0..3u32.pow(7);
                let own = indices().map(|index| encode(data_type, input(index, rank as u32)));
                let found = all_reduce(&comm, Op::Average, data_type, &Vec::from_iter(own));
                let means = indices().map(|index| encode(data_type, mean(index)));
                assert!(found.into_iter().eq(means), "{data_type:?}");
            }
        });
    }
}

#[test]
fn an_average_sends_as_much_as_a_sum() {
    for algorithm in ["ring", "tree", "halving-doubling", "hierarchical"] {
        on_two_hosts(3, algorithm).run(|comm| {
            for data_type in [Bf16, F32] {
                let [sum, average] = [Op::Sum, Op::Average].map(|op| {
                    let before = comm.statistics().bytes_sent;
                    all_reduce(&comm, op, data_type, &[0; 4096]);
                    comm.statistics().bytes_sent - before
                });
                assert!(sum > 0 && average == sum, "{average} against {sum}");
            }
        });
    }
}

/// `standin` is the `cpu` device without any extension.
#[test]
fn a_device_of_level_one_gets_the_same_bits() {
    for algorithm in anyccl::planner::algorithm_names() {
        let [with, without] = ["cpu", "standin"].map(|device| {
            let cluster = Cluster::on([device; 6]).with("ANYCCL_ALGO", algorithm);
            let cluster = cluster.with_each("ANYCCL_HOSTID", &["a", "b"]);
            let cluster = cluster
                .with("ANYCCL_LANES", "1")
                .with("ANYCCL_CHUNK_BYTES", "256");
            cluster.run(|comm| FLOATS.map(|data_type| awkward_average(&comm, data_type)))
        });
        assert!(with == without, "{algorithm}");
    }
}

#[test]
fn the_maximum_and_minimum_pass_over_nans_by_every_algorithm() {
    for algorithm in anyccl::planner::algorithm_names() {
        on_two_hosts(5, algorithm).run(|comm| nans(&comm));
    }
}

fn on_two_hosts(size: usize, algorithm: &str) -> Cluster {
    let cluster = Cluster::of(size).with_each("ANYCCL_HOSTID", &["a", "b"]);
    cluster.with("ANYCCL_ALGO", algorithm)
}

/// Every rank has the same values: both ends of the range, and many between.
fn equal_values(comm: &Communicator) {
    for (turn, data_type) in FLOATS.into_iter().enumerate() {
        let top = largest(data_type);
        let sign = 1 << (8 * data_type.bytes() - 1);
        let ends = (0..64).flat_map(|index| [top - index, (index + 1) % 64]);
        let between = (0..200).map(|index: u64| index.wrapping_mul(0x9e37_79b9_7f4a_7c15) % top);
        let values = Vec::from_iter(ends.chain(between).flat_map(|bits| [bits, bits | sign]));
        let root = Rank(turn as u32 % comm.size());
        let calls = [
            (Collective::AllReduce(Op::Average), &values[..4]),
            (Collective::AllReduce(Op::Average), &values),
            (Collective::Reduce(Op::Average, root), &values),
            (Collective::ReduceScatter(Op::Average), &values),
        ];
        for (index, (collective, values)) in calls.into_iter().enumerate() {
            let in_background = (turn + index) % 2 == 1;
            let found = reduce(comm, collective.clone(), data_type, values, in_background);
            if let Some((found, value)) = found.iter().zip(values).find(|(a, b)| a != b) {
                panic!("{collective:?} of {data_type:?} {value:#x} gives {found:#x}");
            }
        }
    }
}

/// Each subset of the ranks has a NaN, and the others their own numbers.
fn nans(comm: &Communicator) {
    let (rank, size) = (comm.rank().0, comm.size());
    for data_type in FLOATS {
        let nan = encode(data_type, f64::NAN);
        let nans = [nan, nan << 1 | 1, largest(data_type) + 2].map(|bits| match data_type {
            F8E4M3 => bits | nan,
            _ => bits,
        });
        // Both zeros are among them.
        let number = |rank: u32| [-0.0, 0.0, -1.0, 2.0, -3.0][rank as usize];
        let own = (0..3 << size).map(|index: usize| match index >> rank & 1 {
            0 => encode(data_type, number(rank)),
            _ => nans[index >> size],
        });
        let own = Vec::from_iter(own);
        for op in [Op::Max, Op::Min] {
            let expected = (0..own.len()).map(|index| {
                let numbers = (0..size).filter(|rank| index >> rank & 1 == 0).map(number);
                let extreme = match op {
                    Op::Max => numbers.max_by(f64::total_cmp),
                    _ => numbers.min_by(f64::total_cmp),
                };
                encode(data_type, extreme.unwrap_or(f64::NAN))
            });
            let found = all_reduce(comm, op, data_type, &own);
            assert_eq!(found, Vec::from_iter(expected), "{op:?} of {data_type:?}");
        }
    }
}

/// In most elements, the ranks' values are equal or nearly so.
fn awkward_average(comm: &Communicator, data_type: DataType) -> Vec<u64> {
    let mut common = Awkward::new(99);
    let mut own = Awkward::new(comm.rank().0.into());
    let element = |index| match (index % 4, common.element(data_type)) {
        (0, common) => common,
        (1, common) => common ^ u64::from(own.below(4) == 0),
        (2, _) => largest(data_type) - own.below(40) as u64,
        _ => own.element(data_type),
    };
    all_reduce(
        comm,
        Op::Average,
        data_type,
        &Vec::from_iter((0..700).map(element)),
    )
}

/// The bits of the largest finite value.
fn largest(data_type: DataType) -> u64 {
    let top = encode(data_type, f64::INFINITY);
    top - u64::from(decode(data_type, top).is_infinite())
}

fn all_reduce(comm: &Communicator, op: Op, data_type: DataType, block: &[u64]) -> Vec<u64> {
    reduce(comm, Collective::AllReduce(op), data_type, block, false)
}

/// Runs a call in place, with `block` in each block of the input, and gives the rank's own block.
fn reduce(
    comm: &Communicator,
    collective: Collective,
    data_type: DataType,
    block: &[u64],
    in_background: bool,
) -> Vec<u64> {
    let width = data_type.bytes() as usize;
    let bytes = block
        .iter()
        .flat_map(|bits| bits.to_le_bytes().into_iter().take(width));
    let mut bytes = Vec::from_iter(bytes);
    let (blocks, own) = match collective {
        Collective::ReduceScatter(_) => (comm.size() as usize, comm.rank().index() * bytes.len()),
        _ => (1, 0),
    };
    let mut buffer: Buffer<u8> = comm.device().alloc(blocks * bytes.len()).unwrap();
    buffer.write(0, &bytes.repeat(blocks)).unwrap();
    let input = buffer.address();
    let count = block.len() as u64;
    // SAFETY: both buffers lie in `buffer`, which outlives the group.
    let call = unsafe { Call::raw(collective, input, input + own as u64, count, data_type) };
    let mut group = Group::new();
    group.add(comm, call).unwrap();
    match in_background {
        true => group.overlap(|_| ()).unwrap(),
        false => group.run().unwrap(),
    }
    buffer.read(own, &mut bytes).unwrap();
    let bits = |element: &[u8]| {
        element
            .iter()
            .rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
    };
    bytes.chunks(width).map(bits).collect()
}
