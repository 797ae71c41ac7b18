//! Jobs of thousands of ranks.

use anyccl_planner::{Operation, Policy, Rank, Shape, Topology};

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
    for bytes in [16 * KIB, 256 * KIB, MIB, 16 * MIB] {
        assert_no_slower(&topology, bytes, simulated);
    }
    assert_no_slower(&automatic(gpu_hosts(1280, 8)), 320 * KIB, simulated);
}

#[test]
fn all_gather_and_reduce_scatter_are_predicted_no_slower_at_every_size() {
    let predicted = |topology: &Topology, shape| topology.choose(&shape).unwrap().seconds();
    for hosts in [128, 1280] {
        let topology = automatic(gpu_hosts(hosts, 8));
        for bits in 2..26 {
            assert_no_slower(&topology, u64::from(topology.size()) << bits, predicted);
        }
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
