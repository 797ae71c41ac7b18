//! What many communicators cost, and the limit on ranks.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyccl::{Call, Cancel, Collective, Communicator, ErrorKind, Group, Op, Rank};
use anyccl_conformance::program::{assert_tests_pass, this_program};

use crate::cluster::{Cluster, assert_error, on_threads, runtime};

#[test]
fn threads_do_not_grow_with_communicators() {
    // It counts the threads of its process.
    if std::env::var_os("TEST_IS_ALONE").is_none() {
        let mut program = this_program();
        program.args(["--exact", "scale::threads_do_not_grow_with_communicators"]);
        return assert_tests_pass(program.env("TEST_IS_ALONE", "1"), 1);
    }
    let step = Barrier::new(2);
    let cluster = Cluster::on_cpu(2).with("ANYCCL_TRANSPORTS", "tcp");
    let cluster = (cluster.with("ANYCCL_HOST_THREADS", "2")).with("ANYCCL_COMPRESS", "1");
    cluster.run(move |comm| {
        let copy = |_| comm.split(Some(0), 0, &Cancel::default()).unwrap().unwrap();
        let copies = Vec::from_iter((0..12).map(copy));
        // The second round starts the threads that have ended.
        for _ in 0..2 {
            copies.iter().for_each(sum_in_background);
            let mut data = vec![1u32; 1 << 20];
            comm.all_reduce(&mut data, Op::Sum).unwrap();
            assert!(data.iter().all(|&sum| sum == 2));
            step.wait();
            let start = Instant::now();
            while ["anyccl-progress", "anyccl-helper", "anyccl-codec"].map(threads_named) != [0; 3]
            {
                assert!(
                    start.elapsed() < Duration::from_secs(60),
                    "idle threads stay"
                );
                std::thread::sleep(Duration::from_millis(20));
            }
            assert_eq!(threads_named("anyccl-control"), 1);
            step.wait();
        }
    });
}

#[test]
fn communicators_on_a_shared_port_outlive_the_abort_of_one_of_them() {
    let runtimes = ["a", "b"].map(|host| runtime(&[("ANYCCL_HOSTID", host)]));
    let ids = Vec::from_iter((0..20).map(|_| runtimes[0].unique_id().unwrap()));
    let step = Barrier::new(2);
    on_threads(2, "two hosts".into(), move |rank| {
        let runtime = &runtimes[rank.index()];
        let device = runtime.device("cpu", 0).unwrap();
        let join = |id| Communicator::join(runtime, &device, id, rank, 2).unwrap();
        let mut comms = Vec::from_iter(ids.iter().map(join));
        comms.iter().for_each(sum_in_background);
        step.wait();
        let last = comms.pop().unwrap();
        match rank {
            Rank(0) => last.abort(),
            _ => assert_error(
                &last.all_reduce(&mut [1u32], Op::Sum),
                ErrorKind::Remote,
                "rank 0",
            ),
        }
        drop(last);
        comms.iter().for_each(sum_in_background);
    });
}

#[test]
fn too_many_ranks_are_refused_before_any_is_awaited() {
    let runtime = runtime(&[]);
    let (device, id) = (
        runtime.device("cpu", 0).unwrap(),
        runtime.unique_id().unwrap(),
    );
    let joined = Communicator::join(&runtime, &device, &id, Rank(0), 131_073);
    assert_error(&joined, ErrorKind::InvalidArgument, "at most 131072 ranks");
}

fn sum_in_background(comm: &Communicator) {
    let mut data = vec![1u32; 100_000];
    let mut group = Group::new();
    let call = Call::in_place(Collective::AllReduce(Op::Sum), &mut data);
    group.add(comm, call).unwrap();
    group.overlap(|_| ()).unwrap();
    assert!(data.iter().all(|&sum| sum == 2));
}

fn threads_named(name: &str) -> usize {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = threads.filter_map(|each| std::fs::read_to_string(each.path().join("comm")).ok());
    names.filter(|found| found.trim() == name).count()
}
