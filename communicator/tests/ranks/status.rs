//! Counters, the status of a job, its metrics, and traces of a device's time.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::sync::Barrier;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use anyccl::status::{self, Evidence, Query, State};
use anyccl::{Cancel, Communicator, Op, Rank};
use anyccl_conformance::program::{assert_tests_pass, this_program};
use serde_json::Value;

use crate::cluster::{Cluster, runtime};
use crate::holding::enqueue;
use crate::program::upload;
use crate::suspension::{resume, suspend};
use crate::vendor::vendor_groups;

/// A query reaches every communicator of a process, so such a test runs again in one of its own.
fn is_alone() -> bool {
    if std::env::var_os("TEST_IS_ALONE").is_some() {
        return true;
    }
    let mut program = this_program();
    program.args(["--exact", std::thread::current().name().unwrap()]);
    assert_tests_pass(program.env("TEST_IS_ALONE", "1"), 1);
    false
}

fn query() -> Query {
    Query {
        processes: vec![std::process::id()],
        timeout: Duration::from_secs(60),
    }
}

#[track_caller]
fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "it never came");
        sleep(Duration::from_millis(20));
    }
}

/// The one communicator of this process, once it is as wanted.
#[track_caller]
fn until_shown(is_wanted: impl Fn(&status::Communicator) -> bool) -> status::Communicator {
    until(|| {
        let mut status = query().status().unwrap();
        status.jobs.pop()?.communicators.pop().filter(&is_wanted)
    })
}

fn sum(comm: &Communicator) {
    comm.all_reduce(&mut upload(comm, &[1; 64]), Op::Sum)
        .unwrap();
}

#[test]
fn a_hung_job_shows_its_late_rank_in_the_first_call_and_in_a_later_one() {
    if !is_alone() {
        return;
    }
    let cluster = Cluster::of(3).with("ANYCCL_ALGO", "ring");
    cluster.with("ANYCCL_TRANSPORTS", "tcp").run(|comm| {
        for round in 0..2 {
            if comm.rank() == Rank(1) {
                let shown = until_shown(|shown| {
                    let waiting = shown.answered().filter(|r| r.state == State::Waiting);
                    let late = shown
                        .stragglers
                        .iter()
                        .map(|each| (each.rank, each.evidence));
                    waiting.filter(|rank| rank.calls == round + 1).count() == 2
                        && late.eq([(1, Evidence::Stall)])
                });
                let ranks = Vec::from_iter(shown.answered());
                assert_eq!((ranks[1].state, ranks[1].calls), (State::Idle, round));
                assert_eq!(ranks[2].call.as_deref(), Some("all-reduce (sum) of 64 u32"));
                assert_eq!(ranks[2].awaits, [1]);
                assert_eq!(ranks[2].transports, ["tcp"]);
            }
            sum(&comm);
        }
    });
}

#[test]
fn a_rank_that_is_late_for_a_vendors_library_is_found_by_its_calls() {
    if !is_alone() {
        return;
    }
    vendor_groups("aaa").run(|comm| {
        sum(&comm);
        if comm.rank() == Rank(2) {
            let shown = until_shown(|shown| shown.stragglers.iter().map(|s| s.rank).eq([2]));
            assert_eq!(shown.stragglers[0].evidence, Evidence::FewerCalls);
        }
        sum(&comm);
    });
}

#[test]
fn a_slow_rank_of_a_running_job_is_the_one_that_waits_least() {
    if !is_alone() {
        return;
    }
    Cluster::on_cpu(3).run(|comm| {
        let mut is_found = [0u32];
        let start = Instant::now();
        while is_found == [0] {
            if comm.rank() == Rank(2) {
                sleep(Duration::from_millis(100));
                let shown = until_shown(|_| true);
                let slow = shown.stragglers.first();
                let slow = slow.map(|each| (each.rank, each.evidence));
                is_found = [u32::from(slow == Some((2, Evidence::WaitShare)))];
                assert!(start.elapsed() < Duration::from_secs(120), "{shown:#?}");
            }
            comm.all_reduce(&mut is_found, Op::Max).unwrap();
        }
    });
}

#[test]
fn a_rank_at_the_rendezvous_is_shown_and_one_thread_serves_all_communicators() {
    if !is_alone() {
        return;
    }
    let threads = || {
        let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
        let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
        names.filter(|name| name == "anyccl-status\n").count()
    };
    let runtime = runtime(&[]);
    let (device, id) = (
        runtime.device("cpu", 0).unwrap(),
        runtime.unique_id().unwrap(),
    );
    let join = |rank| Communicator::join(&runtime, &device, &id, Rank(rank), 2).unwrap();
    let split = |comm: Communicator| [(); 4].map(|()| comm.split(Some(0), 0, &Cancel::default()));
    let all = std::thread::scope(|scope| {
        let first = scope.spawn(|| split(join(1)));
        let joining = until(|| query().status().unwrap().joining.pop());
        assert_eq!((joining.rank, joining.size), (1, 2));
        [split(join(0)), first.join().unwrap()]
    });
    let status = query().status().unwrap();
    assert!(status.joining.is_empty());
    assert_eq!(status.jobs[0].communicators.len(), 4);
    // A thread that answers has this name too, until it has set its own.
    until(|| (threads() == 1).then_some(()));
    drop(all);
    until(|| (threads() == 0).then_some(()));
    assert!(query().status().unwrap().jobs.is_empty());
}

#[test]
fn each_path_has_its_bytes_also_after_a_suspension() {
    for (transport, port) in [("shm", None), ("tcp", Some("lo"))] {
        let cluster = Cluster::on_cpu(3).with("ANYCCL_TRANSPORTS", transport);
        let all = cluster.run(|comm| {
            for _ in 0..2 {
                match comm.rank().0 {
                    0 => (1..3).try_for_each(|to| comm.send(&vec![0u8; 5000 << to], Rank(to))),
                    own => comm.receive(&mut vec![0u8; 5000 << own], Rank(0)),
                }
                .unwrap();
                suspend(&comm).unwrap();
                assert_eq!(comm.counters().unwrap().state, State::Suspended);
                resume(&comm).unwrap();
            }
            comm.counters().unwrap()
        });
        // On a loaded host, a connection may be too busy to tell its port every time.
        let paths = || all[0].paths.iter();
        let to = |peer| paths().filter(move |path| path.peer == peer);
        let sent = [1, 2].map(|peer| to(peer).map(|path| path.bytes_sent).sum::<u64>());
        assert_eq!(sent, [20_000, 40_000]);
        assert!(paths().all(|path| path.transport == transport));
        assert!(paths().any(|path| path.port.as_deref() == port));
        assert_eq!((all[0].bytes_sent, all[0].calls), (60_000, 4));
        assert_eq!((all[2].bytes_sent, all[2].bytes_received), (0, 40_000));
    }
}

#[test]
fn the_metrics_file_keeps_the_last_counters_and_stale_ones_are_removed() {
    if !is_alone() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let kept = [
        "anyccl.7-0000000a.prom",
        "anyccl.old.prom",
        "other.7-0000000b.prom",
    ];
    let stale = ["anyccl.7-0000000b.prom", "anyccl.7-0000000b.promXyZ.tmp"];
    for (index, name) in kept.iter().chain(&stale).enumerate() {
        let age = Duration::from_secs(3600);
        let now = SystemTime::now();
        let time = if index == 0 { now + age } else { now - age };
        let file = File::create(folder.path().join(name)).unwrap();
        file.set_modified(time).unwrap();
    }
    let setting = folder.path().join("anyccl.prom");
    let cluster = Cluster::on_cpu(2).with("ANYCCL_METRICS_FILE", setting.to_str().unwrap());
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    cluster.run(|comm| (0..3).for_each(|_| sum(&comm)));

    let mut files = Vec::from_iter(fs::read_dir(folder.path()).unwrap().flatten());
    assert_eq!(files.len(), kept.len() + 1, "{files:?}");
    files.retain(|file| !kept.iter().any(|name| file.file_name() == *name));
    let [own] = &files[..] else {
        panic!("{files:?}")
    };
    assert_eq!(own.metadata().unwrap().permissions().mode() & 0o777, 0o644);
    let text = fs::read_to_string(own.path()).unwrap();
    let count = |start: &str, end: &str| {
        let lines = text.lines().filter(|line| line.starts_with(start));
        lines.filter(|line| line.ends_with(end)).count()
    };
    assert_eq!(count("anyccl_calls_total{", "} 3"), 2, "{text}");
    assert_eq!(count("anyccl_rank_state{", "\"left\"} 1"), 2, "{text}");
}

#[test]
fn a_metrics_file_that_cannot_be_written_fails_no_call() {
    for path in ["/absent/folder/anyccl.prom", "/"] {
        let cluster = Cluster::on_cpu(2).with("ANYCCL_METRICS_FILE", path);
        let calls = cluster.run(|comm| {
            sum(&comm);
            comm.counters().unwrap().calls
        });
        assert_eq!(calls, [1, 1]);
    }
}

/// Rank 0 enqueues two calls. The first waits for rank 1, and the second behind it.
#[test]
fn a_trace_shows_when_the_device_ran_an_enqueued_call() {
    let micros = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64;
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("trace.json");
    let cluster = Cluster::of(2).with("ANYCCL_TRACE_FILE", file.to_str().unwrap());
    let released = Barrier::new(2);
    cluster.run(move |comm| {
        let mut data = upload(&comm, &[1; 64]);
        let stream = comm.device().stream().unwrap();
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        if comm.rank() == Rank(1) {
            released.wait();
            return (0..2).for_each(|_| comm.all_reduce(&mut data, Op::Sum).unwrap());
        }
        (0..2).for_each(|_| enqueue(&comm, &mut data, Op::Sum, stream.raw()));
        let calls = || {
            let mut events: Vec<Value> = serde_json::from_str(&comm.trace()).unwrap();
            events.retain(|event| event["ph"] == "X");
            events.split_off(1)
        };
        // It has a length only once the sampler has seen it start.
        until(|| (calls()[0]["dur"].as_u64()? > 100_000).then_some(()));
        until(|| (comm.counters().unwrap().state == State::Waiting).then_some(()));
        assert_eq!(calls()[0]["args"]["finished"], false);
        // Far more than a trace's conversion between clocks can be off.
        let held = micros();
        sleep(Duration::from_millis(200));
        released.wait();
        stream.synchronize().unwrap();

        let calls = calls();
        let span = |call: &Value| {
            assert_eq!(call["args"]["clock"], "device");
            assert_eq!(call["args"]["finished"], true);
            let number = |value: &Value| value.as_u64().unwrap();
            let [called, start] = [&call["args"]["called_at"], &call["ts"]].map(number);
            (called, start, start + number(&call["dur"]))
        };
        let ((_, start, end), (called, next_start, _)) = (span(&calls[0]), span(&calls[1]));
        assert!(end - start > 300_000 && end > held, "{calls:#?}");
        assert!(
            next_start >= end && next_start - called > 200_000,
            "{calls:#?}"
        );
    });
}
