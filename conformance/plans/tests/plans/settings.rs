//! `NCCL_ALGO` and the rest of the policy.

use anyccl_planner::{Operation, Rank, Reducer, algorithm_names};
use anyccl_topology::{Error, Policy, Topology};

use crate::clusters::*;

const BROADCAST: Operation = Operation::Broadcast(Rank(1));

fn allowed(setting: &str, operation: Operation) -> Vec<&'static str> {
    let topology = forced(cpus(4), setting);
    let candidates = topology.candidates(&shape(operation, MIB)).unwrap();
    let usable = candidates.iter().filter(|(_, choice)| choice.is_ok());
    usable.map(|&(algorithm, _)| algorithm).collect()
}

fn refusal(policy: Policy) -> String {
    Topology::new(cpus(2), policy).unwrap_err().to_string()
}

#[test]
fn each_name_forces_its_algorithm() {
    for name in algorithm_names() {
        let plan = forced(cpus(5), &name.to_uppercase()).plan(&shape(ALL_REDUCE, MIB), Rank(4));
        assert_eq!(plan.unwrap().algorithm, name);
    }
}

#[test]
fn lists_exclusions_and_operations_read_as_in_nccl() {
    assert_eq!(allowed("", ALL_REDUCE), algorithm_names());
    assert_eq!(allowed("Tree, Ring", ALL_REDUCE), ["ring", "tree"]);
    assert_eq!(
        allowed("^OneShot,two_shot,ring", BROADCAST),
        ["halving-doubling", "tree"]
    );
    let setting = "ring;AllReduce:tree;broadcast:^ring,tree,halving-doubling;";
    assert_eq!(allowed(setting, ALL_REDUCE), ["tree"]);
    assert_eq!(allowed(setting, BROADCAST), ["two-shot", "one-shot"]);
    assert_eq!(
        allowed(setting, Operation::Reduce(Reducer::Max, Rank(0))),
        ["ring"]
    );
}

#[test]
fn nccls_other_algorithms_select_the_nearest_and_exclude_nothing() {
    assert_eq!(
        allowed("CollnetChain", ALL_REDUCE),
        ["tree", "hierarchical"]
    );
    assert_eq!(allowed("PAT", ALL_REDUCE), ["halving-doubling"]);
    assert_eq!(allowed("^NVLS,NVLSTree", ALL_REDUCE), algorithm_names());
}

#[test]
fn a_list_for_all_operations_spares_those_that_it_does_not_suit() {
    assert_eq!(allowed("Tree", BROADCAST), ["tree"]);
    assert_eq!(
        allowed("Tree", Operation::AllGather),
        ["two-shot", "one-shot", "ring"]
    );
}

#[test]
fn a_call_that_nothing_may_serve_is_refused_with_the_reasons() {
    let all_gather = shape(Operation::AllGather, KIB);
    for setting in [
        "allgather:butterfly",
        "^ring,one-shot,two-shot,halving-doubling,hierarchical,tree",
    ] {
        let topology = forced(cpus(4), setting);
        let error = topology.plan(&all_gather, Rank(0)).unwrap_err().to_string();
        assert!(
            error.contains("all-gather") && error.contains("ring: not allowed by the ALGO setting"),
            "{error}"
        );
        assert!(
            topology
                .plan(&shape(Operation::Send(Rank(1)), KIB), Rank(0))
                .is_ok()
        );
    }
    let error = forced(cpus(65), "two-shot")
        .plan(&all_gather, Rank(0))
        .unwrap_err();
    assert!(
        matches!(error, Error::NoAlgorithm { reasons, .. } if reasons.contains("too many ranks"))
    );
}

#[test]
fn one_rank_copies_whatever_is_allowed() {
    let topology = forced(cpus(1), "allgather:butterfly");
    assert_eq!(
        topology
            .plan(&shape(Operation::AllGather, KIB), Rank(0))
            .unwrap()
            .algorithm,
        "local"
    );
}

#[test]
fn a_bad_setting_is_named() {
    assert!(
        refusal(allowing("ring,spiral")).contains("no algorithm \"spiral\"; use some of two-shot")
    );
    assert!(refusal(allowing("alltoall:ring")).contains("no operation \"alltoall\""));
    assert!(
        refusal(allowing("allreduce:ring;tree")).contains("\"tree\" must start with an operation")
    );
    assert!(
        refusal(Policy {
            lanes: Some(0),
            ..Policy::default()
        })
        .contains("lanes is set to 0")
    );
    assert!(
        refusal(Policy {
            chunk_bytes: Some(1 << 32),
            ..Policy::default()
        })
        .contains("chunk size")
    );
}

#[test]
fn set_lanes_and_chunks_are_obeyed() {
    let policy = Policy {
        lanes: Some(3),
        chunk_bytes: Some(1000),
        ..allowing("ring")
    };
    let topology = Topology::new(cpus(4), policy).unwrap();
    for operation in [ALL_REDUCE, Operation::Send(Rank(2))] {
        let shape = shape(operation, MIB);
        let plan = topology.plan(&shape, Rank(1)).unwrap();
        let steps = plan
            .lanes
            .iter()
            .flat_map(|lane| &lane.loops)
            .flat_map(|each| &each.steps);
        let largest = steps.map(|step| step.count * shape.data_type.bytes()).max();
        assert_eq!((plan.lanes.len(), largest), (3, Some(896)));
    }
}
