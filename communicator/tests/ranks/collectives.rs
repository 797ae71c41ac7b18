//! Every collective gives what its definition says, on every path.

use anyccl::planner::algorithm_names;
use anyccl::{Call, Collective, Communicator, DataType, Op, Rank, Scalar};

use crate::case::Case;
use crate::cluster::Cluster;

/// Around the sizes at which a chunk leaves its slot, and a message needs more rounds and lanes.
const COUNTS: [usize; 8] = [0, 1, 3, 24, 25, 1000, 20_011, 300_007];

fn sweep(comm: &Communicator, counts: &[usize], in_background: bool) {
    for (index, &count) in counts.iter().enumerate() {
        let root = Rank(index as u32 % comm.size());
        for collective in Case::collectives(Op::Sum, root) {
            for in_place in [false, true] {
                let case = Case::new(collective.clone(), DataType::I32, count);
                let offset = [0, 4, 1][index % 3];
                Case {
                    in_place,
                    offset,
                    in_background,
                    ..case
                }
                .check(comm);
            }
        }
    }
}

#[test]
fn any_rank_count_over_shared_memory() {
    for size in [1, 2, 3, 5] {
        Cluster::of(size).run(|comm| sweep(&comm, &COUNTS, false));
    }
}

#[test]
fn any_rank_count_over_tcp() {
    for size in [2, 3] {
        let cluster = Cluster::of(size).with("ANYCCL_TRANSPORTS", "tcp");
        cluster.run(|comm| sweep(&comm, &COUNTS, false));
    }
}

#[test]
fn a_repeated_call_takes_its_own_buffers_and_scalar() {
    Cluster::of(2).run(|comm| {
        for count in [5, 300_007] {
            let mut buffers = [(); 3].map(|()| comm.device().alloc::<i32>(count).unwrap());
            for round in 0..12 {
                buffers.rotate_left(1);
                let [input, output, _] = &mut buffers;
                let data =
                    |rank: u32| Vec::from_iter((0..count as i32).map(|i| i + round * rank as i32));
                input.write(0, &data(comm.rank().0)).unwrap();
                let factor = 1 + round / 4;
                let sum = Collective::AllReduce(Op::PreMulSum(Scalar::of(factor)));
                let in_place = round % 2 == 1;
                let call = match in_place {
                    true => Call::in_place(sum, input),
                    false => Call::new(sum, &*input, output),
                };
                comm.run(call).unwrap();
                let mut found = vec![0; count];
                buffers[usize::from(!in_place)].read(0, &mut found).unwrap();
                assert!(
                    (0..)
                        .zip(found)
                        .all(|(i, sum)| sum == factor * (2 * i + round)),
                    "round {round}"
                );
            }
        }
    });
}

#[test]
fn progress_threads_move_several_streams() {
    let cluster = Cluster::of(2).with("ANYCCL_TRANSPORTS", "tcp");
    let cluster = cluster
        .with("ANYCCL_TCP_THREADS", "8")
        .with("ANYCCL_TCP_STREAMS", "4");
    cluster.run(|comm| sweep(&comm, &[5, 1_500_007], false));
}

#[test]
fn more_ranks_than_a_step_has_operands() {
    Cluster::on_cpu(11).run(|comm| sweep(&comm, &[2, 9001], false));
}

#[test]
fn executors_mix_in_one_communicator() {
    let cluster = Cluster::of(4).with_each("ANYCCL_HOSTID", &["a", "a", "b", "b"]);
    cluster.run(|comm| {
        sweep(&comm, &[1, 1000, 300_007], comm.rank().0 % 2 == 0);
        sweep(&comm, &[25, 300_007], comm.rank().0 != 0);
    });
}

#[test]
fn every_algorithm_on_uneven_hosts_with_many_rounds() {
    // A plain `tree` leaves these two free to choose.
    let tree_of_blocks = "allgather:tree;reducescatter:tree";
    for algorithm in algorithm_names().into_iter().chain([tree_of_blocks]) {
        let cluster = Cluster::of(5)
            .with_each("ANYCCL_HOSTID", &["a", "b", "a", "a", "b"])
            .with_each(
                "ANYCCL_LINK_SPEEDS",
                &["tcp=1G", "tcp=200M", "tcp=1G", "tcp=1G", "tcp=200M"],
            )
            .with("ANYCCL_ALGO", algorithm)
            .with("ANYCCL_LANES", "2")
            .with("ANYCCL_CHUNK_BYTES", "2K");
        cluster.run(move |comm| {
            sweep(&comm, &[7, 30_011], false);
            sweep(&comm, &[30_011], true);
        });
    }
}

#[test]
fn logarithmic_algorithms_serve_more_ranks_than_one_split_of_four() {
    for algorithm in ["halving-doubling", "hierarchical"] {
        let cluster = Cluster::on_cpu(9)
            .with_each(
                "ANYCCL_HOSTID",
                &["a", "b", "b", "c", "d", "a", "e", "f", "f"],
            )
            .with("ANYCCL_ALGO", algorithm);
        cluster.run(|comm| sweep(&comm, &[3, 20_011], false));
    }
}

#[test]
fn one_call_can_name_its_algorithm() {
    Cluster::on_cpu(4).run(|comm| {
        let sent = |list, required| {
            let mut data = [1u8; 4096];
            let before = comm.statistics().bytes_sent;
            let call = Call::in_place(Collective::AllReduce(Op::Sum), &mut data);
            comm.run(call.with_algorithms(list, required))?;
            assert_eq!(data, [4; 4096]);
            Ok::<_, anyccl::Error>(comm.statistics().bytes_sent - before)
        };
        assert_eq!(sent("one-shot", true), Ok(3 * 4096));
        assert_eq!(sent("Ring", false), Ok(3 * 4096 / 2));
        assert!(
            sent("spiral", true)
                .unwrap_err()
                .to_string()
                .contains("spiral")
        );
        assert!(sent("spiral", false).is_ok());
    });
}

#[test]
fn all_to_all_takes_a_count_for_each_peer() {
    // Rank `from` sends rank `to` this many elements, some of them none.
    let count = |from: u64, to: u64| (from + 2 * to) % 3 * 40_001;
    Cluster::on_cpu(3).run(move |comm| {
        let rank = u64::from(comm.rank().0);
        let ranges = |count: &dyn Fn(u64) -> u64| {
            (0..3)
                .map(|peer| peer * 100_000..peer * 100_000 + count(peer))
                .collect()
        };
        let (sends, receives) = (
            ranges(&|to| count(rank, to)),
            ranges(&|from| count(from, rank)),
        );
        let input: Vec<u64> = (0..300_000).map(|index| rank << 32 | index).collect();
        let mut output = vec![u64::MAX; 300_000];
        let collective = Collective::AllToAllV { sends, receives };
        comm.run(Call::new(collective, &input, &mut output))
            .unwrap();
        for (index, &found) in (0..).zip(&output) {
            let from = index / 100_000;
            let at = index % 100_000;
            let sent = from << 32 | (rank * 100_000 + at);
            assert_eq!(
                found,
                if at < count(from, rank) {
                    sent
                } else {
                    u64::MAX
                }
            );
        }
    });
}

#[test]
fn a_barrier_holds_every_rank_until_the_last() {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
    let arrived = AtomicU32::new(0);
    Cluster::of(4).run(move |comm| {
        for round in 1..=20 {
            if round % 4 == comm.rank().0 {
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            arrived.fetch_add(1, SeqCst);
            comm.barrier().unwrap();
            assert!(arrived.load(SeqCst) >= 4 * round);
        }
    });
}

#[test]
fn typed_calls_take_slices_and_buffers() {
    Cluster::on_cpu(2).run(|comm| {
        let rank = comm.rank().0 as i32;
        let mut all = [0; 4];
        comm.all_gather(&[rank, 7], &mut all).unwrap();
        assert_eq!(all, [0, 7, 1, 7]);

        let mut own = comm.device().alloc::<i32>(2).unwrap();
        comm.reduce_scatter(&all[..], &mut own, Op::Sum).unwrap();
        comm.broadcast(&mut own, Rank(1)).unwrap();
        own.read(0, &mut all[..2]).unwrap();
        assert_eq!(all[..2], [2, 14]);

        let mut blocks = vec![rank; 4];
        comm.run(Call::in_place(Collective::AllGather, &mut blocks))
            .unwrap();
        assert_eq!(blocks, [0, 0, 1, 1]);
    });
}

#[test]
fn a_slow_host_that_is_attached_to_a_fast_one_sends_its_sum_once() {
    let hosts = ["a", "b", "slow"];
    let cluster = (Cluster::on_cpu(9).with_each("ANYCCL_HOSTID", &hosts))
        .with_each("ANYCCL_LINK_SPEEDS", &["tcp=1G", "tcp=1G", "tcp=100M"])
        .with("ANYCCL_MEASURE", "0")
        .with("ANYCCL_LANES", "1")
        .with("ANYCCL_ALGO", "hierarchical");
    let sent = cluster.run(|comm| {
        let before = comm.statistics().bytes_sent;
        Case::new(Collective::AllReduce(Op::Sum), DataType::I32, 30_000).check(&comm);
        let sent = comm.statistics().bytes_sent - before;
        sweep(&comm, &[3, 20_011], false);
        sent
    });
    // Its leader sends the sum once, and the result to each of the two others.
    assert_eq!(
        [2, 5, 8].map(|rank| sent[rank]),
        [360_000, 120_000, 120_000]
    );
}
