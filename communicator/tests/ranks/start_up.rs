//! Ranks meet, agree on their routes, or are told why they cannot.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyccl::planner::RouteKind;
use anyccl::{Cancel, Communicator, ErrorKind, Op, Rank, Result, Runtime, UniqueId};

use crate::cluster::{Cluster, assert_error, on_threads, runtime};

fn join(runtime: &Runtime, id: &UniqueId, rank: u32, size: u32) -> Result<Communicator> {
    Communicator::join(runtime, &runtime.device("cpu", 0)?, id, Rank(rank), size)
}

/// The transports between rank 0 and each other rank.
fn routes(cluster: Cluster) -> Vec<String> {
    let mut all = cluster.run(|comm| {
        let route = |peer| comm.topology().route(Rank(0), Rank(peer));
        assert!((1..comm.size()).all(|peer| route(peer).kind != RouteKind::Device));
        (1..comm.size())
            .map(|peer| route(peer).transport.to_owned())
            .collect()
    });
    all.swap_remove(0)
}

#[test]
fn each_pair_gets_the_best_transport_that_both_have() {
    let hosts = || Cluster::on_cpu(3).with_each("ANYCCL_HOSTID", &["a", "a", "b"]);
    assert_eq!(routes(hosts()), ["shm", "tcp"]);
    assert_eq!(routes(hosts().with("NCCL_NET", "Socket")), ["shm", "tcp"]);
    assert_eq!(
        routes(hosts().with("NCCL_SHM_DISABLE", "1")),
        ["tcp", "tcp"]
    );
    assert_eq!(
        routes(hosts().with("ANYCCL_TRANSPORTS", "tcp,shm")),
        ["tcp", "tcp"]
    );
    let lists = Cluster::on_cpu(3).with_each("ANYCCL_TRANSPORTS", &["shm,tcp", "tcp", "shm,tcp"]);
    assert_eq!(routes(lists), ["tcp", "shm"]);
}

/// Has the `present` ranks of `size` join through `count` ids, and gives the ids and the outcomes.
fn join_scalable(
    runtime: &Runtime,
    count: usize,
    size: u32,
    present: Vec<u32>,
) -> (Vec<UniqueId>, Vec<Result<()>>) {
    let ids = Vec::from_iter((0..count).map(|_| runtime.unique_id().unwrap()));
    let (runtime, passed) = (runtime.clone(), ids.clone());
    let outcomes = on_threads(present.len(), format!("{count} ids"), move |index| {
        let (device, rank) = (runtime.device("cpu", 0)?, Rank(present[index.index()]));
        let cancel = Cancel::default();
        let comm = Communicator::join_scalable(&runtime, &device, &passed, rank, size, &cancel)?;
        let mut data = [1u32 << rank.0];
        comm.all_reduce(&mut data, Op::Sum)?;
        assert_eq!((comm.rank(), data), (rank, [(1 << size) - 1]));
        Ok(())
    });
    (ids, outcomes)
}

#[test]
fn a_scalable_start_up_uses_each_id_that_it_has_a_rank_for() {
    let runtime = runtime(&[]);
    for (count, size) in [(2, 2), (3, 7), (2, 5), (5, 3), (2, 1)] {
        let (ids, outcomes) = join_scalable(&runtime, count, size, (0..size).collect());
        assert_eq!(outcomes, vec![Ok(()); size as usize]);
        // A rendezvous serves once.
        for (index, id) in (0..).zip(&ids) {
            assert_eq!(join(&runtime, id, 0, 1).is_err(), index < size);
        }
    }
}

#[test]
fn every_block_of_a_scalable_start_up_names_the_absent_rank() {
    let runtime = runtime(&[("ANYCCL_TIMEOUT", "3")]);
    for absent in [1, 3] {
        let present = Vec::from_iter((0..6).filter(|&rank| rank != absent));
        for outcome in join_scalable(&runtime, 3, 6, present).1 {
            let words = format!("absent: rank {absent}");
            assert_error(&outcome, ErrorKind::Timeout, &words);
        }
    }
}

#[test]
fn every_rank_is_told_what_stops_start_up() {
    let two = || Cluster::on_cpu(2);
    let cases = [
        (
            two().with_each("ANYCCL_TRANSPORTS", &["shm", "tcp"]),
            "have no transport in common",
        ),
        (
            two().with_each("ANYCCL_TRANSPORTS", &["shm", "pigeon"]),
            "unknown plugin \"pigeon\"",
        ),
        (
            two().with_each("ANYCCL_TRANSPORTS", &["cpu", "shm"]),
            "cpu is not a transport",
        ),
        (
            two().with_each("ANYCCL_REPRODUCIBLE", &["0", "1"]),
            "must agree on ANYCCL_REPRODUCIBLE, but rank 0 on host",
        ),
        (
            two()
                .with_each("ANYCCL_HOSTID", &["a", "b"])
                .with_each("ANYCCL_LANES", &["2", "3"]),
            r#"on ANYCCL_LANES, but rank 0 on host a has "2" and rank 1 on host b has "3""#,
        ),
        (two().with("NCCL_NET", "IB"), "NCCL_NET asks for IB"),
        (two().with("NCCL_ALGO", "Spiral"), "Spiral"),
    ];
    for (cluster, words) in cases {
        for error in cluster.try_join(|joined| joined.unwrap_err().to_string()) {
            assert!(error.contains(words), "{error}");
        }
    }
}

#[test]
fn a_wrong_option_stops_only_a_job_that_would_use_its_transport() {
    let wrong = || Cluster::on_cpu(2).with_each("ANYCCL_TCP_STREAMS", &["1", "many"]);
    assert_eq!(routes(wrong()), ["shm"]);
    for cluster in [
        wrong().with_each("ANYCCL_HOSTID", &["a", "b"]),
        wrong().with("ANYCCL_TRANSPORTS", "tcp,shm"),
    ] {
        for error in cluster.try_join(|joined| joined.unwrap_err().to_string()) {
            assert!(
                error.contains("rank 1") && error.contains("streams"),
                "{error}"
            );
        }
    }
}

#[test]
fn an_id_that_strays_into_another_job_is_refused() {
    let jobs = |ranks| {
        let cluster = Cluster::on_cpu(2).with("OMPI_COMM_WORLD_SIZE", "2");
        let cluster = cluster.with_each("OMPI_COMM_WORLD_RANK", ranks);
        let cluster = cluster.with_each("PMIX_NAMESPACE", &["a", "b"]);
        cluster.try_join(|joined| joined.map(drop))
    };
    for result in jobs(&["0", "1"]) {
        assert_error(&result, ErrorKind::InvalidUsage, "belongs to another job");
    }
    // A program that gives them other numbers means to join two jobs.
    assert_eq!(jobs(&["0", "0"]), [Ok(()), Ok(())]);
}

#[test]
fn ranks_that_clash_are_refused() {
    for (ranks, words) in [
        ([(0, 2), (0, 2)], "joined already"),
        ([(0, 2), (1, 3)], "there are"),
    ] {
        let runtime = runtime(&[]);
        let id = runtime.unique_id().unwrap();
        let results = on_threads(2, words.into(), move |thread| {
            let (rank, size) = ranks[thread.index()];
            join(&runtime, &id, rank, size)
        });
        results
            .iter()
            .for_each(|result| assert_error(result, ErrorKind::InvalidUsage, words));
    }
}

#[test]
fn an_id_serves_once_and_a_rank_must_exist() {
    let runtime = runtime(&[]);
    let id = runtime.unique_id().unwrap();
    assert_error(
        &join(&runtime, &id, 1, 1),
        ErrorKind::InvalidArgument,
        "no rank 1 among 1",
    );
    join(&runtime, &id, 0, 1).unwrap();
    assert_error(
        &join(&runtime, &id, 0, 1),
        ErrorKind::Remote,
        "the id was used before",
    );
}

#[test]
fn a_timeout_lists_the_absent_ranks() {
    let runtime = runtime(&[("ANYCCL_TIMEOUT", "0.2")]);
    let result = join(&runtime, &runtime.unique_id().unwrap(), 1, 3);
    assert_error(&result, ErrorKind::Timeout, "absent: rank 0, rank 2");
}

#[test]
fn a_cancelled_join_ends_and_is_named_to_those_that_wait() {
    let runtime = runtime(&[]);
    let id = runtime.unique_id().unwrap();
    let cancel = Cancel::default();
    let results = on_threads(3, "cancel".into(), move |rank| match rank.0 {
        0 => join(&runtime, &id, 0, 3).map(drop),
        1 => {
            let device = runtime.device("cpu", 0)?;
            Communicator::join_cancellable(&runtime, &device, &id, rank, 3, &cancel).map(drop)
        }
        _ => {
            std::thread::sleep(Duration::from_secs(2));
            cancel.cancel();
            Ok(())
        }
    });
    assert_error(
        &results[0],
        ErrorKind::Remote,
        "rank 1 on host here exited or gave up",
    );
    assert_error(&results[1], ErrorKind::Aborted, "cancelled");
}

#[test]
fn a_fixed_address_serves_one_communicator_after_another_and_shrugs_off_junk() {
    let address = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let runtime = runtime(&[("NCCL_COMM_ID", &address.to_string())]);
    on_threads(3, "fixed address".into(), move |rank| {
        let mut strangers = Vec::new();
        while rank.0 == 2 && strangers.len() < 2 {
            strangers.extend(TcpStream::connect(address));
        }
        if let Some(talker) = strangers.first_mut() {
            talker.write_all(&[0xff; 100]).unwrap();
        }
        for _ in 0..3 {
            let comm = join(&runtime, &runtime.unique_id().unwrap(), rank.0, 3).unwrap();
            let mut data = [rank.0];
            comm.all_reduce(&mut data, Op::Sum).unwrap();
            assert_eq!(data, [3]);
        }
    });
}
