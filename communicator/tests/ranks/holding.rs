//! A failed call holds its stream, so that no later work reads its output.

use std::sync::Barrier;
use std::time::Duration;

use anyccl::{Buffer, Call, Cancel, Collective, Communicator, ErrorKind, Group, Op, Rank, Stream};
use anyccl_conformance::graph::{Graph, Mode};
use anyccl_conformance::program::this_program;

use crate::cluster::{Cluster, assert_error};
use crate::program::upload;

/// What the last rank does instead of its all-reduce.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Aborts,
    Disagrees,
}

#[derive(Clone, Copy, Debug)]
pub enum Remedy {
    Abort,
    Revoke,
    Shrink,
    Drop,
}

#[test]
fn a_failure_holds_the_stream_until_the_program_gives_the_communicator_up() {
    let cases = [
        ("shm", Fault::Aborts, Remedy::Abort),
        ("tcp", Fault::Aborts, Remedy::Shrink),
        ("shm", Fault::Disagrees, Remedy::Revoke),
        ("tcp", Fault::Disagrees, Remedy::Drop),
    ];
    for (transport, fault, remedy) in cases {
        let cluster = Cluster::of(3).with("ANYCCL_TRANSPORTS", transport);
        is_held(&cluster, fault, remedy, false);
    }
}

#[test]
fn a_failure_holds_a_replay() {
    let cluster = Cluster::of(2);
    if !cluster.starts_with_a_gpu() {
        return eprintln!("skipped: TEST_DEVICES does not start with a GPU");
    }
    for fault in [Fault::Aborts, Fault::Disagrees] {
        is_held(&cluster, fault, Remedy::Abort, true);
    }
}

#[test]
fn a_program_that_never_gives_up_a_held_stream_ends_with_the_cause() {
    const NAME: &str = "holding::a_program_that_never_gives_up_a_held_stream_ends_with_the_cause";
    if std::env::var_os("TEST_NEVER_GIVES_UP").is_none() {
        let mut program = this_program();
        program
            .args(["--exact", NAME])
            .env("TEST_NEVER_GIVES_UP", "1");
        let output = program.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        let words = [
            "ending the process of rank 0",
            "rank 1 on host here aborted",
        ];
        assert!(words.iter().all(|words| said.contains(words)), "{said}");
        return assert_eq!(output.status.code(), Some(1));
    }
    let enqueued = Barrier::new(2);
    Cluster::of(2)
        .with("ANYCCL_EXIT_AFTER_FAILURE", "0.5")
        .run(move |comm| {
            let mut data = upload(&comm, &[1; 64]);
            let stream = comm.device().stream().unwrap();
            comm.all_reduce(&mut data, Op::Sum).unwrap();
            if comm.rank() == Rank(0) {
                enqueue(&comm, &mut data, Op::Sum, stream.raw());
            }
            enqueued.wait();
            if comm.rank() == Rank(1) {
                comm.abort();
            }
            stream.synchronize().unwrap();
        });
}

#[test]
fn a_failure_that_holds_no_stream_ends_no_process() {
    Cluster::of(2)
        .with("ANYCCL_EXIT_AFTER_FAILURE", "0.1")
        .run(|comm| {
            let mut data = upload(&comm, &[1; 64]);
            let op = [Op::Sum, Op::Max][comm.rank().index()];
            assert!(comm.all_reduce(&mut data, op).is_err());
            std::thread::sleep(Duration::from_millis(500));
            assert_error(&comm.check(), ErrorKind::InvalidUsage, "made another call");
        });
}

#[test]
fn a_revoke_does_not_wait_for_ever_behind_another_failed_communicator() {
    let ready = Barrier::new(2);
    Cluster::of(2).run(move |comm| {
        let other = comm.split(Some(0), 0, &Cancel::default()).unwrap().unwrap();
        let mut data = upload(&comm, &[1; 64]);
        let stream = comm.device().stream().unwrap();
        for comm in [&comm, &other] {
            comm.all_reduce(&mut data, Op::Sum).unwrap();
        }
        for comm in [&comm, &other].iter().filter(|comm| comm.rank() == Rank(0)) {
            enqueue(comm, &mut data, Op::Sum, stream.raw());
        }
        ready.wait();
        if comm.rank() == Rank(0) {
            other.revoke();
            other.quiesce(&Cancel::default()).unwrap();
            assert_error(&comm.check(), ErrorKind::Remote, "rank 1");
        }
    });
}

#[test]
fn an_abort_fails_the_communicators_that_would_pass_its_garbage_on() {
    for (transport, is_behind) in [("shm", true), ("tcp", true), ("shm", false)] {
        let enqueued = Barrier::new(2);
        let aborted = Barrier::new(2);
        let cluster = Cluster::of(2).with("ANYCCL_TRANSPORTS", transport);
        cluster.run(move |comm| {
            let other = comm.split(Some(0), 0, &Cancel::default()).unwrap().unwrap();
            let mut data = [(); 2].map(|()| upload(&comm, &[1; 64]));
            let streams = [(); 2].map(|()| comm.device().stream().unwrap());
            comm.all_reduce(&mut data[0], Op::Max).unwrap();
            other.all_reduce(&mut data[0], Op::Max).unwrap();
            let second = usize::from(!is_behind);
            if comm.rank() == Rank(0) {
                enqueue(&comm, &mut data[0], Op::Max, streams[0].raw());
                enqueue(&other, &mut data[second], Op::Max, streams[second].raw());
            }
            enqueued.wait();
            if comm.rank() == Rank(0) {
                comm.abort();
            }
            aborted.wait();
            let outcome = match comm.rank() {
                Rank(0) => other.finalize(),
                _ => other.all_reduce(&mut data[0], Op::Max),
            };
            match is_behind {
                true => assert!(outcome.unwrap_err().to_string().contains("queued behind")),
                false => outcome.unwrap(),
            }
            streams.iter().for_each(|each| each.synchronize().unwrap());
        });
    }
}

#[test]
fn a_group_returns_the_failure_of_any_of_its_communicators() {
    Cluster::of(2).run(|comm| {
        // Which comes first in the group is a matter of chance.
        for _ in 0..3 {
            let comms = [(); 2].map(|()| comm.split(Some(0), 0, &Cancel::default()));
            let comms = comms.map(|made| made.unwrap().unwrap());
            let mut data = [(); 2].map(|()| upload(&comm, &[1; 64]));
            let (ops, mut group) = (
                [Op::Sum, [Op::Sum, Op::Max][comm.rank().index()]],
                Group::new(),
            );
            for ((comm, data), op) in comms.iter().zip(&mut data).zip(ops) {
                group
                    .add(comm, Call::in_place(Collective::AllReduce(op), data))
                    .unwrap();
            }
            assert_error(
                &group.overlap(|_| ()),
                ErrorKind::InvalidUsage,
                "made another call",
            );
        }
    });
}

/// Every rank but the last waits in an all-reduce, or with `replays` in a graph if it has a GPU.
pub fn is_held(cluster: &Cluster, fault: Fault, remedy: Remedy, replays: bool) {
    let (ready, seen) = (
        Barrier::new(cluster.size()),
        Barrier::new(cluster.size() - 1),
    );
    cluster.run(move |comm| {
        let device = comm.device().clone();
        let last = Rank(comm.size() - 1);
        device.make_current().unwrap();
        let mut data = upload(&comm, &[1; 64]);
        let stream = device.stream().unwrap();
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        ready.wait();
        let mut graph = None;
        if comm.rank() != last {
            let mut call = || enqueue(&comm, &mut data, Op::Sum, stream.raw());
            match replays && !device.is_host() {
                // SAFETY: the stream is the current device's, and is waited for below.
                true => unsafe {
                    let captured =
                        Graph::capture(device.plugin(), stream.raw(), Mode::ThreadLocal, call);
                    graph.insert(captured).replay(stream.raw());
                },
                false => call(),
            }
        }
        ready.wait();
        if comm.rank() == last {
            match fault {
                Fault::Aborts => comm.abort(),
                Fault::Disagrees => assert!(comm.all_reduce(&mut data, Op::Max).is_err()),
            }
            ready.wait();
            return;
        }
        std::thread::scope(|scope| {
            let later_work = scope.spawn(|| stream.synchronize().unwrap());
            while comm.check().is_ok() {
                std::thread::sleep(Duration::from_millis(5));
            }
            // Asking for the failure does not count as giving up.
            assert!(comm.finalize().is_err());
            std::thread::sleep(Duration::from_millis(400));
            let has_run_on = later_work.is_finished();
            seen.wait();
            match remedy {
                Remedy::Abort => comm.abort(),
                Remedy::Revoke => comm.revoke(),
                Remedy::Shrink => drop(comm.shrink(&[last], &Cancel::default()).unwrap()),
                Remedy::Drop => drop(comm),
            }
            later_work.join().unwrap();
            assert!(!has_run_on, "the stream ran on after a rank that {fault:?}");
        });
        ready.wait();
    });
}

pub fn enqueue(comm: &Communicator, data: &mut Buffer<u32>, op: Op, stream: Stream) {
    let (call, mut group) = (
        Call::in_place(Collective::AllReduce(op), data),
        Group::new(),
    );
    // SAFETY: the tests wait for the stream before they drop it or the buffer.
    unsafe {
        group.add_on(comm, call, stream).unwrap();
        group.enqueue().unwrap();
    }
}
