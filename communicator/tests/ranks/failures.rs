//! Errors instead of hangs.

use std::sync::Barrier;
use std::time::Duration;

use anyccl::{Buffer, Call, Collective, Communicator, ErrorKind, Group, Op, Rank, Result};

use crate::cluster::{Cluster, assert_error};

fn all_reduce(
    comm: &Communicator,
    data: &mut Buffer<u32>,
    op: Op,
    in_background: bool,
) -> Result<()> {
    let mut group = Group::new();
    group.add(comm, Call::in_place(Collective::AllReduce(op), data))?;
    if in_background {
        group.overlap(|_| ())
    } else {
        group.run()
    }
}

/// Each transport, each executor of a CPU, and with the links made before or not.
fn each_way(size: usize) -> impl Iterator<Item = (Cluster, bool, bool)> {
    ["shm", "tcp"].into_iter().flat_map(move |transport| {
        let cluster = Cluster::of(size).with("ANYCCL_TRANSPORTS", transport);
        [(false, false), (false, true), (true, true)].map(|(a, b)| (cluster.clone(), a, b))
    })
}

fn warmed(comm: &Communicator, connected: bool) -> Buffer<u32> {
    let mut data = comm.device().alloc(1 << 20).unwrap();
    if connected {
        comm.all_reduce(&mut data, Op::Sum).unwrap();
    }
    data
}

#[test]
fn a_rank_that_leaves_is_named_by_those_that_need_it() {
    for (cluster, in_background, connected) in each_way(3) {
        let warm = Barrier::new(3);
        let results = cluster.run(move |comm| {
            let mut data = warmed(&comm, connected);
            warm.wait();
            let result = (comm.rank() != Rank(1))
                .then(|| all_reduce(&comm, &mut data, Op::Sum, in_background));
            (result, data)
        });
        for result in results.iter().flat_map(|(result, _)| result) {
            assert_error(result, ErrorKind::Remote, "rank 1 on host here");
        }
    }
}

#[test]
fn the_others_go_on_without_a_rank_that_they_do_not_need() {
    let left = Barrier::new(3);
    Cluster::on_cpu(3).run(move |comm| {
        if comm.rank() == Rank(2) {
            drop(comm);
            left.wait();
            return;
        }
        left.wait();
        // Longer than the grace that a departed rank gets.
        std::thread::sleep(Duration::from_millis(1500));
        let mut data = [comm.rank().0 + 5];
        match comm.rank() {
            Rank(0) => comm.send(&data, Rank(1)).unwrap(),
            _ => comm.receive(&mut data, Rank(0)).unwrap(),
        }
        assert_eq!(data, [5]);
    });
}

#[test]
fn a_message_arrives_after_its_sender_has_left() {
    for transport in ["shm", "tcp"] {
        let left = Barrier::new(2);
        Cluster::on_cpu(2)
            .with("ANYCCL_TRANSPORTS", transport)
            .run(move |comm| {
                let mut data = [7 * (1 - comm.rank().0); 100];
                if comm.rank() == Rank(0) {
                    comm.send(&data, Rank(1)).unwrap();
                    drop(comm);
                    left.wait();
                } else {
                    left.wait();
                    comm.receive(&mut data, Rank(0)).unwrap();
                }
                assert_eq!(data, [7; 100]);
            });
    }
}

#[test]
fn messages_that_wait_in_the_network_outlast_a_sender_that_aborted() {
    let aborted = Barrier::new(3);
    let cluster = Cluster::on_cpu(3).with("ANYCCL_TRANSPORTS", "tcp");
    cluster.run(move |comm| {
        let other = comm
            .split(Some(0), 0, &Default::default())
            .unwrap()
            .unwrap();
        other.barrier().unwrap();
        let stream = comm.device().stream().unwrap();
        let mut found = [[0u32]; 12];
        if comm.rank() == Rank(0) {
            (0..12).for_each(|value| comm.send(&[value], Rank(1)).unwrap());
            comm.abort();
        }
        aborted.wait();
        if comm.rank() != Rank(1) {
            // Holds the receiver's stream for longer than a departed rank's grace.
            std::thread::sleep(Duration::from_millis(2500));
            return other.barrier().unwrap();
        }
        let receives = found
            .iter_mut()
            .map(|data| (&comm, Call::receive(data, Rank(0))));
        for (comm, call) in [(&other, Call::barrier())].into_iter().chain(receives) {
            let mut group = Group::new();
            // SAFETY: the stream and the buffers outlive the wait below.
            unsafe {
                group
                    .add_on(comm, call, stream.raw())
                    .and_then(|()| group.enqueue())
            }
            .unwrap();
        }
        comm.finalize().unwrap();
        assert_eq!(found, std::array::from_fn(|value| [value as u32]));
    });
}

#[test]
fn abort_from_another_thread_frees_a_waiting_call_and_fails_the_late_peer() {
    for (cluster, in_background, connected) in each_way(2) {
        let aborted = Barrier::new(2);
        let results = cluster.run(move |comm| {
            let mut data = warmed(&comm, connected);
            aborted.wait();
            if comm.rank() == Rank(1) {
                aborted.wait();
                return all_reduce(&comm, &mut data, Op::Sum, in_background);
            }
            let result = std::thread::scope(|scope| {
                scope.spawn(|| {
                    std::thread::sleep(Duration::from_millis(100));
                    comm.abort();
                });
                all_reduce(&comm, &mut data, Op::Sum, in_background)
            });
            assert_eq!(comm.check(), result);
            assert_eq!(comm.barrier(), result);
            aborted.wait();
            result
        });
        assert_error(
            &results[0],
            ErrorKind::Aborted,
            "rank 0 on host here has aborted",
        );
        assert_error(&results[1], ErrorKind::Remote, "rank 0 on host here");
    }
}

#[test]
fn what_a_rank_finished_before_it_aborted_still_arrives() {
    for (cluster, in_background, _) in each_way(2) {
        let aborted = Barrier::new(2);
        cluster.run(move |comm| {
            let mut data = comm.device().alloc::<u32>(100).unwrap();
            if comm.rank() == Rank(1) {
                aborted.wait();
                comm.receive(&mut data, Rank(0)).unwrap();
                aborted.wait();
                let mut found = [0; 100];
                data.read(0, &mut found).unwrap();
                return assert_eq!(found, [7; 100]);
            }
            data.write(0, &[7; 100]).unwrap();
            let mut group = Group::new();
            group.add(&comm, Call::send(&data, Rank(1))).unwrap();
            if in_background {
                group.overlap(|_| ())
            } else {
                group.run()
            }
            .unwrap();
            comm.abort();
            aborted.wait();
            // A device link's ring goes with its sender.
            aborted.wait();
        });
    }
}

#[test]
fn ranks_that_disagree_get_an_error_and_no_data() {
    for (cluster, in_background, connected) in each_way(2) {
        let warm = Barrier::new(2);
        let results = cluster.run(move |comm| {
            let (op, mut data) = (
                [Op::Sum, Op::Max][comm.rank().index()],
                warmed(&comm, connected),
            );
            warm.wait();
            all_reduce(&comm, &mut data, op, in_background)
        });
        for result in &results {
            assert_error(result, ErrorKind::InvalidUsage, "made another call");
        }
    }
}

#[test]
fn a_message_of_another_size_is_refused() {
    let results = Cluster::on_cpu(2).run(|comm| match comm.rank() {
        Rank(0) => comm.send(&[1u8; 9], Rank(1)),
        _ => comm.receive(&mut [0u8; 8], Rank(0)),
    });
    assert_error(
        &results[1],
        ErrorKind::InvalidUsage,
        "rank 0 on host here made another call",
    );
}

#[test]
fn a_timeout_names_the_rank_that_is_late() {
    for (cluster, in_background, connected) in each_way(2) {
        let gave_up = Barrier::new(2);
        let results = cluster.with("ANYCCL_TIMEOUT", "1.5").run(move |comm| {
            let mut data = warmed(&comm, connected);
            let result = (comm.rank() == Rank(0))
                .then(|| all_reduce(&comm, &mut data, Op::Sum, in_background));
            gave_up.wait();
            result
        });
        assert_error(
            results[0].as_ref().unwrap(),
            ErrorKind::Timeout,
            "for rank 1 on host here",
        );
    }
}

#[test]
fn the_memory_limit_is_named_when_it_is_reached() {
    let cluster = Cluster::on_cpu(2).with("ANYCCL_MEMORY_LIMIT", "64K");
    for result in cluster.run(|comm| comm.all_reduce(&mut vec![0u8; 8 << 20], Op::Sum)) {
        assert!(
            result
                .unwrap_err()
                .to_string()
                .contains("ANYCCL_MEMORY_LIMIT")
        );
    }
}
