//! Every type and operator, and the same bits in reproducible mode.

use anyccl::{Call, Collective, Communicator, DataType, Op, Rank, Scalar};

use crate::case::Case;
use crate::cluster::Cluster;

pub fn every_type_and_operator(comm: &Communicator, counts: &[usize], awkward: bool) {
    let scaled = Op::PreMulSum(Scalar::bits(0));
    for data_type in DataType::ALL {
        for op in [Op::Sum, Op::Product, Op::Max, Op::Min, Op::Average, scaled] {
            for (index, &count) in counts.iter().enumerate() {
                let reductions = Case::collectives(op, Rank(comm.size() - 1));
                // Each of the three reducing collectives gets its turn with each type.
                let collective = reductions[(index + data_type as usize) % 3].clone();
                let case = Case {
                    awkward,
                    ..Case::new(collective, data_type, count)
                };
                case.check(comm);
            }
        }
    }
}

#[test]
fn every_type_and_operator_is_exact_where_the_order_cannot_matter() {
    for algorithm in ["", "ring"] {
        let cluster = Cluster::of(4).with("ANYCCL_ALGO", algorithm);
        cluster.run(|comm| every_type_and_operator(&comm, &[5, 2003, 40_001], false));
    }
}

#[test]
fn reproducible_mode_follows_the_fixed_tree_whatever_the_layout() {
    let layouts = [
        Cluster::of(3),
        Cluster::of(5).with_each("ANYCCL_HOSTID", &["a", "b"]),
        Cluster::of(6)
            .with("ANYCCL_ALGO", "halving-doubling")
            .with("ANYCCL_CHUNK_BYTES", "1K"),
        Cluster::on_cpu(10).with("ANYCCL_ALGO", "two-shot"),
    ];
    for cluster in layouts {
        let cluster = cluster.with("ANYCCL_REPRODUCIBLE", "1");
        cluster.run(|comm| every_type_and_operator(&comm, &[9, 1100, 20_011], true));
    }
}

#[test]
fn ranks_of_every_device_get_the_reference_bits_together() {
    for hosts in [&["a"][..], &["a", "b"]] {
        let cluster = Cluster::of_each_device().with_each("ANYCCL_HOSTID", hosts);
        let cluster = cluster.with("ANYCCL_REPRODUCIBLE", "1");
        cluster.run(|comm| every_type_and_operator(&comm, &[9, 1100, 20_011], true));
    }
}

#[test]
fn every_rank_gets_the_same_bits_from_every_algorithm() {
    for algorithm in anyccl::planner::algorithm_names() {
        let cluster = Cluster::of(5).with_each("ANYCCL_HOSTID", &["a", "b"]);
        let results = cluster.with("ANYCCL_ALGO", algorithm).run(|comm| {
            let seed = comm.rank().0 as f32 + 0.5;
            let mut data: Vec<_> = (0..9001)
                .map(|i| half::bf16::from_f32((seed * i as f32).sin()))
                .collect();
            let mut buffer = comm.device().alloc(data.len()).unwrap();
            buffer.write(0, &data).unwrap();
            comm.all_reduce(&mut buffer, Op::Average).unwrap();
            buffer.read(0, &mut data).unwrap();
            data
        });
        assert!(
            results.iter().all(|result| *result == results[0]),
            "{algorithm}"
        );
        let exact: f32 = (0..5).map(|rank| (rank as f32 + 0.5).sin() / 5.0).sum();
        assert!((results[0][1].to_f32() - exact).abs() < 0.01, "{algorithm}");
    }
}

#[test]
fn a_scalar_on_the_device_is_read_when_the_call_runs() {
    Cluster::of(2).run(|comm| {
        let mut scalar = comm.device().alloc::<f32>(1).unwrap();
        let mut data = comm.device().alloc::<f32>(1).unwrap();
        data.write(0, &[10.0]).unwrap();
        // SAFETY: `scalar` outlives the call.
        let op = Op::PreMulSum(unsafe { Scalar::on_device(scalar.address()) });
        let call = Call::in_place(Collective::AllReduce(op), &mut data);
        scalar.write(0, &[2.0 + comm.rank().0 as f32]).unwrap();
        comm.run(call).unwrap();
        let mut result = [0.0];
        data.read(0, &mut result).unwrap();
        assert_eq!(result, [50.0]);
    });
}
