//! A rank's links and scratch memory stay bounded over the life of a communicator.

use anyccl_planner::{DataType, Operation, Rank, Reducer, Shape, algorithm_names};
use anyccl_plans::check::Checker;
use anyccl_topology::{Policy, Topology};

use crate::clusters::*;

/// The most memory that any of `ranks` needs after it has made all the calls.
fn memory(topology: &Topology, ranks: &[u32], calls: impl Fn(Rank) -> Vec<Shape>) -> u64 {
    let mut checker = Checker::new(topology);
    let needed = |&rank: &u32| {
        let rank = Rank(rank);
        for shape in calls(rank) {
            checker
                .check_bounds(&shape, rank, &topology.plan(&shape, rank).unwrap())
                .unwrap();
        }
        checker.memory(rank)
    };
    ranks.iter().map(needed).max().unwrap()
}

fn all_sizes(operation: Operation, data_type: DataType) -> Vec<Shape> {
    (3..=30)
        .chain([36])
        .map(|bits| typed(operation, data_type, 1 << bits))
        .collect()
}

#[test]
fn eight_ranks_all_reduce_every_size_in_under_128_mebibytes() {
    let calls = |_| {
        [DataType::F32, DataType::F8E4M3]
            .map(|each| all_sizes(ALL_REDUCE, each))
            .concat()
    };
    for (name, members) in assorted(8) {
        for reproducible in [false, true] {
            let topology = Topology::new(
                members.clone(),
                Policy {
                    reproducible,
                    ..Policy::default()
                },
            )
            .unwrap();
            let needed = memory(&topology, &[0, 1, 4, 7], calls);
            assert!(needed < 128 * MIB, "{name}: {needed}");
        }
    }
}

#[test]
fn a_forced_algorithm_keeps_the_bound_too() {
    for (name, members) in assorted(8) {
        for algorithm in algorithm_names() {
            let topology = forced(members.clone(), algorithm);
            let needed = memory(&topology, &[0, 1, 4, 7], |_| {
                vec![shape(ALL_REDUCE, 1 << 36)]
            });
            assert!(needed < 128 * MIB, "{name}, {algorithm}: {needed}");
        }
    }
}

#[test]
fn larger_communicators_stay_bounded_over_all_collectives() {
    let calls = |_| {
        let sized =
            |operation| [8, 64 * KIB, 4 * MIB, 1 << 32].map(|bytes| shape(operation, bytes));
        collectives(Reducer::Sum, Rank(3)).map(sized).concat()
    };
    for (name, members) in [
        assorted(64).swap_remove(0),
        assorted(24).swap_remove(7),
        ("mixed", huge()[2300..2500].to_vec()),
    ] {
        let topology = automatic(members);
        let needed = memory(&topology, &[0, 3, topology.size() - 1], calls);
        assert!(needed < 384 * MIB, "{name}: {needed}");
    }
}

#[test]
fn a_pipelines_pair_among_a_thousand_ranks_has_the_slots_of_a_job_of_two() {
    let in_flight = |topology: &Topology, from: u32, to: u32| {
        let mut checker = Checker::new(topology);
        let send = shape(Operation::Send(Rank(to)), 256 * MIB);
        let plan = topology.plan(&send, Rank(from)).unwrap();
        checker.check_bounds(&send, Rank(from), &plan).unwrap();
        checker.memory(Rank(from))
    };
    let of_two = in_flight(&automatic(linked(&[1.25; 2])), 0, 1);
    let processors = automatic(linked(&[1.25; 1024]));
    let gpus = automatic(gpu_hosts(128, 8));
    for (from, to) in [(7, 8), (100, 164), (700, 572), (3, 515), (800, 32)] {
        assert_eq!(in_flight(&processors, from, to), of_two, "{from} to {to}");
        // Kernels have up to 32 MiB in a job of two, which leaves no room for eighteen such links.
        assert!(
            in_flight(&gpus, from, to) > 2 * MIB - 64 * KIB,
            "{from} to {to}"
        );
    }
}

#[test]
fn a_pipelines_pair_of_gpus_among_a_thousand_is_predicted_nearly_as_fast_as_in_a_job_of_two() {
    let time = |topology: &Topology, to| {
        let send = shape(Operation::Send(Rank(to)), 256 * MIB);
        topology.estimate(&send, Rank(0)).as_secs_f64()
    };
    let of_two = time(&automatic(gpu_hosts(2, 1)), 1);
    let gpus = automatic(gpu_hosts(128, 8));
    for to in [64, 128, 512, 1023] {
        let ratio = time(&gpus, to) / of_two;
        assert!(ratio < 1.1, "to {to}: {ratio}");
    }
}

#[test]
fn messages_to_and_from_every_peer_fit_in_128_mebibytes() {
    let clusters = [2, 8, 64].into_iter().flat_map(assorted);
    let large = [34, 720, 1000, 1024].map(|size| ("large", huge()[..size].to_vec()));
    for (name, members) in clusters.chain(large) {
        let topology = automatic(members);
        let calls = |rank| {
            let peers = topology.ranks().filter(|&peer| peer != rank);
            let both_ways =
                peers.flat_map(|peer| [Operation::Send(peer), Operation::Receive(peer)]);
            both_ways
                .map(|operation| shape(operation, 5 << 30))
                .collect()
        };
        let needed = memory(&topology, &[1], calls);
        assert!(needed <= 128 * MIB, "{name}: {needed}");
    }
}
