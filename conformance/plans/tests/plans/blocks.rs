//! The checker accepts the logarithmic all-gather and reduce-scatter, in all of their forms.

use std::collections::BTreeSet;

use anyccl_planner::{DataType, Member, Operation, Rank, Reducer};
use anyccl_plans::check::Checker;
use anyccl_topology::{Policy, Topology};
use serde_json::json;

use crate::clusters::*;
use crate::proofs::prove;

const CALLS: [(Operation, DataType); 4] = [
    (Operation::AllGather, DataType::U8),
    (REDUCE_SCATTER, DataType::F32),
    (Operation::ReduceScatter(Reducer::Average), DataType::Bf16),
    (Operation::ReduceScatter(Reducer::PreMulSum), DataType::F16),
];

/// Ports so slow that a long call takes the form that loads them evenly.
fn hosts(sizes: &[u32]) -> Vec<Member> {
    let ports = json!([{"transport": "shm"}, {"transport": "tcp", "speed": 0.001}]);
    let host = |size| json!({"devices": [{"plugin": "cuda", "count": size}], "ports": ports});
    members(sizes.iter().map(host).collect())
}

/// Proves short and long calls, and gives the operations and forms that they took.
fn prove_calls(members: Vec<Member>, policy: Policy) -> BTreeSet<(&'static str, bool)> {
    let policy = Policy {
        lanes: Some(1 + members.len() as u32 % 2),
        chunk_bytes: Some(512),
        ..policy
    };
    let topology = Topology::new(members, policy).unwrap();
    let mut checker = Checker::new(&topology);
    let mut forms = BTreeSet::new();
    for (operation, data_type) in CALLS {
        for block in [4, 4000 / u64::from(topology.size())] {
            let shape = typed(operation, data_type, block);
            let choice = topology.choose(&shape).unwrap();
            forms.insert((operation.name(), choice.quarters()));
            prove(&mut checker, &topology, shape);
        }
    }
    forms
}

#[test]
fn halving_doubling_is_right_at_any_rank_count() {
    let mut forms = BTreeSet::new();
    for size in (2..=9).chain([11, 16, 17]) {
        forms.extend(prove_calls(
            hosts(&vec![1; size]),
            allowing("halving-doubling"),
        ));
    }
    assert_eq!(forms.len(), 4, "{forms:?}");
}

#[test]
fn hierarchical_is_right_on_uneven_hosts_and_with_strewn_ranks() {
    let mut forms = BTreeSet::new();
    for sizes in [
        &[10][..],
        &[11, 1],
        &[3, 1, 2, 4, 1, 3],
        &[1, 2, 1, 1, 3, 1, 1, 2, 1],
    ] {
        let mut strewn = hosts(sizes);
        let last = strewn.len() - 1;
        strewn[..last].reverse();
        strewn.swap(3, last);
        for members in [hosts(sizes), strewn] {
            forms.extend(prove_calls(members, allowing("hierarchical")));
        }
    }
    assert_eq!(forms.len(), 4, "{forms:?}");
}

#[test]
fn tree_is_right_at_any_rank_count_and_with_strewn_ranks() {
    for sizes in [&[2][..], &[1, 2], &[4, 4], &[3, 1, 2, 4, 1], &[4, 4, 4, 5]] {
        let mut strewn = hosts(sizes);
        strewn.rotate_left(1);
        for members in [hosts(sizes), strewn] {
            // Four channels take both trees, each with two rotations of the islands.
            let policy = Policy {
                lanes: Some(4),
                chunk_bytes: Some(256),
                ..allowing("allgather:tree;reducescatter:tree")
            };
            let topology = Topology::new(members, policy).unwrap();
            let mut checker = Checker::new(&topology);
            for (operation, data_type) in CALLS {
                for block in [4, 100, 900] {
                    let shape = typed(operation, data_type, block);
                    assert_eq!(topology.choose(&shape).unwrap().algorithm(), "tree");
                    prove(&mut checker, &topology, shape);
                }
            }
        }
    }
}

#[test]
fn one_host_takes_no_tree_unless_it_must() {
    let crowded = || members(json!([{"cores": 2, "devices": [{"plugin": "cpu", "count": 64}]}]));
    let call = sized(Operation::AllGather, MIB, 64);
    let chosen = |setting| {
        forced(crowded(), setting)
            .choose(&call)
            .unwrap()
            .algorithm()
    };
    assert_ne!(chosen(""), "tree");
    assert_eq!(chosen("allgather:tree"), "tree");
}

#[test]
fn reproducible_mode_has_each_of_them() {
    for algorithm in ["halving-doubling", "hierarchical", "butterfly"] {
        let policy = Policy {
            reproducible: true,
            ..allowing(algorithm)
        };
        let topology = Topology::new(hosts(&[4, 4, 3]), policy.clone()).unwrap();
        let plan = topology.plan(&shape(REDUCE_SCATTER, KIB), Rank(0));
        assert_eq!(plan.unwrap().algorithm, algorithm);
        prove_calls(hosts(&[4, 4, 3]), policy);
    }
}
