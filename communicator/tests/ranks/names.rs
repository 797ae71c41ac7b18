//! Warnings and errors point at the right process, and at the limit that really applied.

use std::net::TcpListener;
use std::sync::Barrier;
use std::time::Duration;

use anyccl::{Cancel, Communicator, ErrorKind, Rank, Runtime, UniqueId};

use crate::cluster::{Cluster, assert_error, on_threads, runtime};
use crate::diagnosis::warnings_of;

#[test]
fn splits_and_shrinks_call_their_ranks_by_the_numbers_of_the_whole_job() {
    let done = Barrier::new(2);
    let results = Cluster::on_cpu(4).run(move |comm| {
        assert_error(
            &comm.name_ranks(&[1, 2, 3, 3]),
            ErrorKind::InvalidArgument,
            "4 different numbers",
        );
        comm.name_ranks(&[10, 11, 12, 13]).unwrap();
        let own = comm.rank().0 as i32;
        let cancel = Cancel::default();
        // Ranks 13, 12 and 11, and then only the last two.
        let part = comm.split((own > 0).then_some(0), -own, &cancel).unwrap();
        let pair = part.filter(|_| own < 3)?.shrink(&[Rank(0)], &cancel);
        let pair = pair.unwrap();
        let result = pair.receive(&mut [0u8], Rank(1 - pair.rank().0));
        done.wait();
        Some(result)
    });
    for result in results.iter().flatten() {
        for words in [
            "rank 11 on host here is in receive of 1 bytes from rank 12",
            "rank 12 on host here is in receive of 1 bytes from rank 11",
        ] {
            assert_error(result, ErrorKind::InvalidUsage, words);
        }
    }
}

#[test]
fn a_rank_can_fail_all_the_others_with_its_own_reason() {
    let joined = Barrier::new(3);
    let done = Barrier::new(3);
    let results = Cluster::on_cpu(3).run(move |comm| {
        joined.wait();
        if comm.rank() == Rank(2) {
            assert_eq!(Err(comm.fail("the loss is NaN")), comm.check());
        }
        let result = comm.barrier();
        done.wait();
        result
    });
    let kinds = [ErrorKind::Remote, ErrorKind::Remote, ErrorKind::Aborted];
    for (result, kind) in results.iter().zip(kinds) {
        assert_error(result, kind, "rank 2 on host here: the loss is NaN");
    }
}

#[test]
fn a_timeout_that_is_set_later_ends_a_call_that_is_waiting() {
    let done = Barrier::new(2);
    let results = Cluster::on_cpu(2).run(move |comm| {
        comm.barrier().unwrap();
        let result = (comm.rank() == Rank(0)).then(|| {
            let plain = runtime(&[]);
            let settings = (plain.settings()).with_timeout(Duration::from_secs(1), "the new limit");
            std::thread::scope(|scope| {
                let call = scope.spawn(|| comm.barrier());
                std::thread::sleep(Duration::from_millis(100));
                comm.set_timeout(&settings);
                call.join().unwrap()
            })
        });
        done.wait();
        result
    });
    let result = results[0].as_ref().unwrap();
    assert_error(result, ErrorKind::Timeout, "the new limit allows");
}

#[test]
fn a_timeout_is_blamed_on_whoever_set_the_shorter_one() {
    for (variable, own, origin) in [
        ("900", 1, "the group's timeout"),
        ("1", 900, "ANYCCL_TIMEOUT"),
    ] {
        let plain = runtime(&[("ANYCCL_TIMEOUT", variable)]);
        let settings = plain.settings();
        let settings = settings.with_timeout(Duration::from_secs(own), "the group's timeout");
        let runtime = Runtime::new(settings).unwrap();
        let device = runtime.device("cpu", 0).unwrap();
        let id = runtime.unique_id();
        let cancel = Cancel::default();
        assert_error(
            &Communicator::join_named(&runtime, &device, &id.unwrap(), Rank(1), &[6, 4], &cancel),
            ErrorKind::Timeout,
            &format!(
                "rank 4 on host here cannot join: start-up timed out ({origin} allows 1s) with 1 \
                 of 2 ranks absent: rank 6"
            ),
        );

        let id = plain.unique_id().unwrap();
        let done = Barrier::new(2);
        let results = on_threads(2, origin.into(), move |rank| {
            let comm = Communicator::join(&runtime, &device, &id, rank, 2);
            let result = (rank == Rank(0)).then(|| comm.clone()?.barrier());
            done.wait();
            result
        });
        let result = results[0].as_ref().unwrap();
        assert_error(result, ErrorKind::Timeout, &format!("{origin} allows"));
    }
}

#[test]
fn every_rank_that_waits_at_start_up_names_the_late_one_even_if_that_is_rank_0() {
    let body = || {
        for late in [0, 2] {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let id = UniqueId::at(&listener.local_addr().unwrap().to_string()).unwrap();
            drop(listener);
            let runtime = runtime(&[("ANYCCL_WARN_AFTER", "1"), ("ANYCCL_SECRET", "a test's")]);
            on_threads(3, "a late rank".into(), move |rank| {
                let log = std::env::var("ANYCCL_DEBUG_FILE").unwrap();
                let words = ["for rank 5 to answer", "", "absent: rank 9"][late];
                let count = || {
                    std::fs::read_to_string(&log)
                        .unwrap()
                        .matches(words)
                        .count()
                };
                while rank.index() == late && count() < 2 {
                    std::thread::sleep(Duration::from_millis(20));
                }
                let device = runtime.device("cpu", 0).unwrap();
                let cancel = Cancel::default();
                Communicator::join_named(&runtime, &device, &id, rank, &[5, 7, 9], &cancel)
                    .unwrap();
            });
        }
    };
    if let Some(lines) = warnings_of(body) {
        for words in [
            "rank 7 has waited 1s for rank 5",
            "rank 7: start-up has waited",
        ] {
            assert!(lines.iter().any(|line| line.contains(words)), "{lines:#?}");
        }
    }
}
