//! CPU ranks that run a call on several threads.

use std::sync::Barrier;
use std::time::Duration;

use anyccl::planner::algorithm_names;
use anyccl::{Collective, Communicator, DataType, ErrorKind, Op, Rank, Result};

use crate::case::Case;
use crate::cluster::{Cluster, assert_error};

/// Enough elements to give every thread a share.
const COUNT: usize = 300_007;

/// On each transport, with more lanes than threads, and not as many threads on each rank.
fn each_way(size: usize) -> [Cluster; 2] {
    ["shm", "tcp"].map(|transport| {
        Cluster::on_cpu(size)
            .with("ANYCCL_TRANSPORTS", transport)
            .with_each("ANYCCL_HOST_THREADS", &["3", "2", "1"])
            .with("ANYCCL_LANES", "4")
            .with("ANYCCL_CHUNK_BYTES", "32K")
    })
}

fn all_reduce(comm: &Communicator, op: Op) -> Result<()> {
    comm.all_reduce(&mut vec![1u32; COUNT], op)
}

#[test]
fn every_collective_gives_its_definition() {
    for cluster in each_way(3) {
        cluster.run(|comm| {
            for collective in Case::collectives(Op::Sum, Rank(1)) {
                for in_place in [false, true] {
                    let case = Case::new(collective.clone(), DataType::I32, COUNT);
                    Case { in_place, ..case }.check(&comm);
                }
            }
        });
    }
}

#[test]
fn every_algorithm_gives_the_sum() {
    for algorithm in algorithm_names() {
        for cluster in each_way(3) {
            cluster.with("ANYCCL_ALGO", algorithm).run(|comm| {
                for in_place in [false, true] {
                    let case = Case::new(Collective::AllReduce(Op::Sum), DataType::I32, COUNT);
                    Case { in_place, ..case }.check(&comm);
                }
            });
        }
    }
}

#[test]
fn an_abort_frees_every_thread() {
    for cluster in each_way(2) {
        let aborted = Barrier::new(2);
        let results = cluster.run(move |comm| {
            all_reduce(&comm, Op::Sum).unwrap();
            aborted.wait();
            if comm.rank() == Rank(1) {
                aborted.wait();
                return all_reduce(&comm, Op::Sum);
            }
            let result = std::thread::scope(|scope| {
                scope.spawn(|| {
                    std::thread::sleep(Duration::from_millis(100));
                    comm.abort();
                });
                all_reduce(&comm, Op::Sum)
            });
            aborted.wait();
            result
        });
        assert_error(&results[0], ErrorKind::Aborted, "rank 0 on host here");
        assert_error(&results[1], ErrorKind::Remote, "rank 0 on host here");
    }
}

#[test]
fn a_mismatch_that_any_thread_sees_fails_the_call() {
    for cluster in each_way(2) {
        let results = cluster.run(|comm| {
            all_reduce(&comm, Op::Sum).unwrap();
            all_reduce(&comm, [Op::Sum, Op::Max][comm.rank().index()])
        });
        for result in &results {
            assert_error(result, ErrorKind::InvalidUsage, "made another call");
        }
    }
}
