//! Ranks that disagree, wait in a cycle or are late are named.

use std::sync::Barrier;
use std::time::Duration;

use anyccl::{
    Buffer, Call, Cancel, Collective, Communicator, Element, ErrorKind, Group, Op, Rank, Result,
    Stream,
};
use anyccl_conformance::program::{assert_tests_pass, this_program};
use serde_json::Value;

use crate::cluster::{Cluster, assert_error};

const SUM: Collective = Collective::AllReduce(Op::Sum);

fn call<T: Element>(comm: &Communicator, collective: Collective, count: usize) -> Result<()> {
    let mut data: Buffer<T> = comm.device().alloc(count)?;
    comm.run(Call::in_place(collective, &mut data))
}

/// A call may end well on a rank that needs nothing of the odd one.
fn failure_after(comm: &Communicator, outcome: Result<()>) -> Result<()> {
    while outcome.is_ok() && comm.check().is_ok() {
        std::thread::sleep(Duration::from_millis(10));
    }
    outcome.and_then(|()| comm.finalize())
}

#[test]
fn every_rank_is_shown_both_calls_and_the_odd_rank() {
    type Calls = fn(&Communicator, bool) -> Result<()>;
    let usual = "all-reduce (sum) of 64 f32";
    let cases: [(Calls, &str, &str); 7] = [
        (
            |c, odd| call::<f32>(c, SUM, if odd { 65 } else { 64 }),
            "all-reduce (sum) of 65 f32",
            usual,
        ),
        // Another plan, on other links.
        (
            |c, odd| call::<f32>(c, SUM, if odd { 1 << 21 } else { 64 }),
            "all-reduce (sum) of 2097152 f32",
            usual,
        ),
        (
            |c, odd| {
                if odd {
                    call::<i32>(c, SUM, 64)
                } else {
                    call::<f32>(c, SUM, 64)
                }
            },
            "all-reduce (sum) of 64 i32",
            usual,
        ),
        (
            |c, odd| {
                call::<f32>(
                    c,
                    if odd {
                        Collective::AllReduce(Op::Max)
                    } else {
                        SUM
                    },
                    64,
                )
            },
            "all-reduce (max) of 64 f32",
            usual,
        ),
        (
            |c, odd| call::<f32>(c, if odd { Collective::AllGather } else { SUM }, 64),
            "all-gather of 64 bytes",
            usual,
        ),
        // Each root only sends, and so the odd one waits for nobody.
        (
            |c, odd| call::<u8>(c, Collective::Broadcast(Rank(2 * u32::from(odd))), 8),
            "broadcast of 8 bytes with root 2",
            "broadcast of 8 bytes with root 0",
        ),
        (
            |c, odd| {
                [[64, 32], [32, 64]][usize::from(odd)]
                    .into_iter()
                    .try_for_each(|n| call::<f32>(c, SUM, n))
            },
            "all-reduce (sum) of 32 f32",
            usual,
        ),
    ];
    for (index, (calls, odd, usual)) in cases.into_iter().enumerate() {
        let cluster = Cluster::of(4).with("ANYCCL_TRANSPORTS", ["shm", "tcp"][index % 2]);
        let warm = Barrier::new(4);
        let results = cluster.run(move |comm| {
            call::<f32>(&comm, SUM, 64).unwrap();
            warm.wait();
            failure_after(&comm, calls(&comm, comm.rank() == Rank(2)))
        });
        for result in &results {
            assert_error(result, ErrorKind::InvalidUsage, "rank 2 on host here");
            let both = [
                format!("it called {odd}, and not {usual}"),
                format!("it called {usual}, and not {odd}"),
            ];
            // A rank that is slow to make its call leaves a tie, and then both ranks are named.
            let text = result.clone().unwrap_err().to_string();
            let is_named = text.starts_with("rank 2 on host here made") && text.contains(&both[0]);
            assert!(
                is_named || text.contains("than rank 2 on host") && text.contains(&both[1]),
                "{text}"
            );
            assert!(text.contains("as collective 2"), "{text}");
        }
    }
}

#[test]
fn messages_of_different_sizes_are_shown_even_if_they_take_different_links() {
    for sizes in [[8, 32 << 20], [32 << 20, 8]] {
        let cluster = Cluster::on_cpu(2).with("ANYCCL_TRANSPORTS", "tcp");
        let results = cluster.with("ANYCCL_TCP_STREAMS", "4").run(move |comm| {
            let mut data = vec![0u8; sizes[comm.rank().index()]];
            let outcome = match comm.rank() {
                Rank(0) => comm.send(&data, Rank(1)),
                _ => comm.receive(&mut data, Rank(0)),
            };
            failure_after(&comm, outcome)
        });
        let both = format!(
            "send of {} bytes, for a receive of {} bytes",
            sizes[0], sizes[1]
        );
        results
            .iter()
            .for_each(|result| assert_error(result, ErrorKind::InvalidUsage, &both));
    }
}

/// Runs `body` with a stream that a call on another communicator holds up for some seconds.
fn behind_other_work(comm: &Communicator, body: impl FnOnce(Stream)) {
    let other = comm.split(Some(0), 0, &Cancel::default()).unwrap().unwrap();
    let stream = comm.device().stream().unwrap();
    other.barrier().unwrap();
    let mut hold = Group::new();
    // SAFETY: the stream outlives the call, which has no buffers.
    unsafe {
        if comm.rank() != Rank(2) {
            hold.add_on(&other, Call::barrier(), stream.raw()).unwrap();
            hold.enqueue().unwrap();
            body(stream.raw());
        } else {
            std::thread::sleep(Duration::from_secs(4));
            other.barrier().unwrap();
        }
    }
    stream.synchronize().unwrap();
}

#[test]
fn small_sends_that_are_queued_before_their_receives_are_no_cycle() {
    Cluster::on_cpu(3).run(|comm| {
        let own = [comm.rank().0];
        let peer = Rank(comm.rank().0 ^ 1);
        let mut received = [9];
        let mut exchange = |stream| {
            for call in [Call::send(&own, peer), Call::receive(&mut received, peer)] {
                let mut group = Group::new();
                // SAFETY: the stream and the buffers outlive the wait for the stream.
                unsafe {
                    group
                        .add_on(&comm, call, stream)
                        .and_then(|()| group.enqueue())
                }
                .unwrap();
            }
        };
        behind_other_work(&comm, &mut exchange);
        comm.finalize().unwrap();
        assert!(comm.rank() == Rank(2) || received == [peer.0]);
    });
}

#[test]
fn a_timeout_says_that_a_call_is_held_up_in_its_stream() {
    let cluster = Cluster::on_cpu(2).with_each("ANYCCL_TIMEOUT", &["3", "60"]);
    let results = cluster.run(|comm| {
        let other = comm.split(Some(0), 0, &Cancel::default())?.unwrap();
        other.barrier().and_then(|()| comm.barrier())?;
        if comm.rank() == Rank(0) {
            let result = comm.barrier();
            return other.barrier().and(result);
        }
        let stream = comm.device().stream()?;
        let enqueue = |comm| {
            let mut group = Group::new();
            // SAFETY: the stream outlives the call, which has no buffers.
            unsafe {
                group.add_on(comm, Call::barrier(), stream.raw())?;
                group.enqueue()
            }
        };
        // From another thread, so that nothing ties the two calls together.
        std::thread::scope(|scope| scope.spawn(|| enqueue(&other)).join().unwrap())?;
        enqueue(&comm)?;
        stream.synchronize()
    });
    let words = "rank 1 on host here has made it, but its stream has not come to it";
    assert_error(&results[0], ErrorKind::Timeout, words);
}

#[test]
fn a_refused_call_does_not_count_as_a_call() {
    Cluster::on_cpu(2).run(|comm| {
        if comm.rank() == Rank(0) {
            let mut group = Group::new();
            let mut data = [0u8; 4];
            group.add(&comm, Call::in_place(SUM, &mut data)).unwrap();
            group.add(&comm, Call::send(&[0u8; 4], Rank(0))).unwrap();
            assert_error(&group.run(), ErrorKind::InvalidUsage, "sends itself");
        }
        call::<f32>(&comm, SUM, 3).unwrap();
        // Long enough for the digests to be compared.
        std::thread::sleep(Duration::from_millis(1500));
        call::<f32>(&comm, SUM, 3).unwrap();
    });
}

#[test]
fn ranks_that_wait_in_a_cycle_get_an_error_that_shows_it() {
    for (size, connected, sends_first) in [(2, false, false), (5, true, false), (2, true, true)] {
        let warm = Barrier::new(size);
        let results = Cluster::of(size).run(move |comm| {
            let (rank, size) = (comm.rank().0, comm.size());
            let next = Rank((rank + 1) % size);
            let previous = Rank((rank + size - 1) % size);
            let [from, mut to] = [(); 2].map(|()| {
                comm.device()
                    .alloc::<u8>(if sends_first { 64 << 20 } else { 8 })
                    .unwrap()
            });
            if connected {
                let mut group = Group::new();
                group.add(&comm, Call::send(&from, next))?;
                group.add(&comm, Call::receive(&mut to, previous))?;
                group.run()?;
            }
            warm.wait();
            if sends_first {
                comm.send(&from, next)
            } else {
                comm.receive(&mut to, previous)
            }
        });
        for result in &results {
            assert_error(
                result,
                ErrorKind::InvalidUsage,
                "wait for each other in a cycle",
            );
            for rank in 0..size {
                let call = match sends_first {
                    true => format!("send of 67108864 bytes to rank {}", (rank + 1) % size),
                    false => format!("receive of 8 bytes from rank {}", (rank + size - 1) % size),
                };
                assert_error(
                    result,
                    ErrorKind::InvalidUsage,
                    &format!("rank {rank} on host here is in {call}"),
                );
            }
        }
    }
}

#[test]
fn a_cycle_may_pass_through_a_collective() {
    let results = Cluster::on_cpu(3).run(|comm| match comm.rank() {
        Rank(0) => comm.receive(&mut [0u8], Rank(2)),
        _ => call::<f32>(&comm, SUM, 1 << 20),
    });
    for result in &results {
        assert_error(
            result,
            ErrorKind::InvalidUsage,
            "rank 0 on host here is in receive",
        );
        assert_error(
            result,
            ErrorKind::InvalidUsage,
            "rank 2 on host here is in all-reduce",
        );
    }
}

/// The warnings of `body`, which runs in a process of its own, where this gives nothing.
pub fn warnings_of(body: impl FnOnce()) -> Option<Vec<String>> {
    if std::env::var_os("ANYCCL_DEBUG_FILE").is_some() {
        body();
        return None;
    }
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut program = this_program();
    program.args(["--exact", std::thread::current().name().unwrap()]);
    assert_tests_pass(program.env("ANYCCL_DEBUG_FILE", log.path()), 1);
    Some(
        std::fs::read_to_string(log)
            .unwrap()
            .lines()
            .map(Into::into)
            .collect(),
    )
}

#[test]
fn a_late_rank_is_waited_for_and_named_once_by_each_of_the_others() {
    let body = || {
        let cluster = Cluster::on_cpu(5)
            .with("ANYCCL_WARN_AFTER", "4")
            .with("NCCL_ALGO", "Ring");
        cluster.run(|comm| {
            let mut data = vec![1u32; 1 << 16];
            comm.all_reduce(&mut data, Op::Sum).unwrap();
            std::thread::sleep(Duration::from_secs(if comm.rank() == Rank(3) {
                9
            } else {
                0
            }));
            comm.all_reduce(&mut data, Op::Sum).unwrap();
            assert_eq!(data, vec![25; 1 << 16]);
        });
    };
    if let Some(lines) = warnings_of(body) {
        assert_eq!(lines.len(), 4, "{lines:#?}");
        assert!(
            lines
                .iter()
                .all(|line| line.contains("for rank 3 on host here")),
            "{lines:#?}"
        );
    }
}

#[test]
fn a_cycle_through_two_communicators_is_reported_and_another_thread_may_break_it() {
    let body = || {
        Cluster::on_cpu(2).run(|comm| {
            let pair = [
                comm.clone(),
                comm.split(Some(0), 0, &Cancel::default()).unwrap().unwrap(),
            ];
            let first = &pair[comm.rank().index()];
            let second = &pair[1 - comm.rank().index()];
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    let log = std::env::var("ANYCCL_DEBUG_FILE").unwrap();
                    while !std::fs::read_to_string(&log).unwrap().contains("cycle") {
                        std::thread::sleep(Duration::from_millis(50));
                    }
                    second.barrier().unwrap();
                });
                first.barrier().unwrap();
            });
        });
    };
    if let Some(lines) = warnings_of(body) {
        for words in [
            "rank 0 on host here is in",
            "rank 1 on host here is in",
            "unless another thread",
        ] {
            assert!(lines[0].contains(words), "{lines:#?}");
        }
    }
}

#[test]
fn the_trace_has_every_ranks_calls_and_the_one_that_failed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let cluster = Cluster::on_cpu(2).with("ANYCCL_TRACE_FILE", path.to_str().unwrap());
    let own = cluster.run(|comm| {
        call::<f32>(&comm, SUM, 7).unwrap();
        call::<f32>(&comm, SUM, 8 + comm.rank().index()).unwrap_err();
        comm.trace()
    });
    let calls = |text: &str| {
        let events: Vec<Value> = serde_json::from_str(text).unwrap();
        let calls = events
            .iter()
            .filter(|event| event["ph"] == "X" && event["ts"].is_u64());
        let mut calls: Vec<_> = calls
            .map(|e| format!("{} {}", e["pid"], e["name"]))
            .collect();
        calls.sort();
        calls
    };
    let expected = [(1, 7), (1, 8), (2, 7), (2, 9)]
        .map(|(p, n)| format!("{p} \"all-reduce (sum) of {n} f32\""));
    let file = std::fs::read_to_string(path).unwrap();
    assert_eq!(calls(&file), expected);
    assert_eq!(calls(&own[1]), expected[2..]);
    assert!(file.contains("made another call") && file.contains("rank 1 on host here"));
}
