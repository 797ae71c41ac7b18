//! Jobs of thousands of ranks.

use anyccl_planner::{Operation, Rank, Reducer, Shape};
use anyccl_topology::{Policy, Topology};

use crate::clusters::*;

const WITH_BLOCKS: [Operation; 2] = [Operation::AllGather, REDUCE_SCATTER];

fn assert_no_slower(topology: &Topology, bytes: u64, time: impl Fn(&Topology, Shape) -> f64) {
    let ranks = topology.size();
    let all_reduce = time(topology, shape(ALL_REDUCE, bytes));
    for operation in WITH_BLOCKS {
        let found = time(topology, sized(operation, bytes, ranks));
        assert!(
            found <= all_reduce,
            "{operation:?} of {bytes} bytes on {ranks} ranks: {found} against {all_reduce}"
        );
    }
}

#[test]
fn all_gather_and_reduce_scatter_simulate_no_slower_than_all_reduce() {
    let topology = automatic(gpu_hosts(128, 8));
    for bytes in [8 * KIB, 256 * KIB, MIB, 16 * MIB, 64 * MIB, 1024 * MIB] {
        assert_no_slower(&topology, bytes, simulated);
    }
    let topology = automatic(gpu_hosts(1280, 8));
    for bytes in [320 * KIB, 1024 * MIB] {
        assert_no_slower(&topology, bytes, simulated);
    }
}

#[test]
fn all_gather_and_reduce_scatter_are_predicted_no_slower_at_every_size() {
    let predicted = |topology: &Topology, shape| topology.choose(&shape).unwrap().seconds();
    for hosts in [128, 1280] {
        for algorithms in ["", "^tree"] {
            let topology = forced(gpu_hosts(hosts, 8), algorithms);
            for bytes in (2..26).map(|bits| u64::from(topology.size()) << bits) {
                assert_no_slower(&topology, bytes, predicted);
            }
        }
    }
}

/// The cost model's time over the simulator's, for every collective at some sizes.
fn ratios(topology: &Topology, sizes: &[u64]) -> Vec<f64> {
    let of = |operation, bytes| {
        let call = sized(operation, bytes, topology.size());
        topology.choose(&call).unwrap().seconds() / simulated(topology, call)
    };
    let operations = collectives(Reducer::Sum, Rank(1)).into_iter();
    Vec::from_iter(operations.flat_map(|each| sizes.iter().map(move |&bytes| of(each, bytes))))
}

#[test]
fn the_cost_model_agrees_with_the_simulator_on_a_ring_over_many_hosts() {
    let found = ratios(&forced(gpu_hosts(8, 8), "ring"), &[MIB, 128 * MIB]);
    assert!(
        found.iter().all(|ratio| (0.8..1.2).contains(ratio)),
        "{found:?}"
    );
}

#[test]
fn the_cost_model_is_within_a_fifth_of_the_simulator() {
    let clusters = [
        gpu_hosts(16, 8),
        gpu_hosts(3, 4),
        cpus(48),
        linked(&[0.01; 16]),
    ];
    let sizes = [KIB, 64 * KIB, MIB, 16 * MIB];
    for members in clusters {
        let found = ratios(&automatic(members), &sizes);
        assert!(
            found.iter().all(|ratio| (0.8..1.2).contains(ratio)),
            "{found:.2?}"
        );
    }
}

#[test]
fn ten_times_the_ranks_take_less_than_twice_the_steps() {
    for reproducible in [false, true] {
        let policy = Policy {
            reproducible,
            ..Policy::default()
        };
        let jobs = [128, 1280].map(|hosts| Topology::new(gpu_hosts(hosts, 8), policy.clone()));
        let jobs = jobs.map(Result::unwrap);
        for (operation, bytes) in WITH_BLOCKS.into_iter().zip([MIB, 64 * MIB]) {
            let [fewer, more] = jobs.each_ref().map(|topology| {
                let call = sized(operation, bytes, topology.size());
                let lanes = topology.plan(&call, Rank(5)).unwrap().lanes;
                let loops = lanes.iter().flat_map(|lane| &lane.loops);
                loops.map(|each| each.steps.len()).sum::<usize>()
            });
            assert!(more < 2 * fewer, "{operation:?}: {fewer} and {more}");
        }
    }
}
