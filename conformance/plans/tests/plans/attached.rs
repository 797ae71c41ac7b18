//! Slow hosts among fast ones, which `hierarchical` attaches to those.

use std::collections::BTreeSet;

use anyccl_planner::{DataType, Member, Operation, Rank, Reducer, Shape};
use anyccl_plans::check::Checker;
use anyccl_topology::{Policy, Topology};
use serde_json::{Value, json};

use crate::clusters::*;
use crate::proofs::prove;

const UNROOTED: [Operation; 3] = [ALL_REDUCE, REDUCE_SCATTER, Operation::AllGather];

fn hosts(count: u32, plugin: &str, devices: u32, nics: u32, speed: f64) -> Value {
    let ports = json!([{"transport": "shm"}, {"transport": "roce", "count": nics, "speed": speed}]);
    json!({"count": count, "devices": [{"plugin": plugin, "count": devices}], "ports": ports})
}

/// Hosts of 8 GPUs and 8 NICs, and one last rank on a host of its own.
fn with_one(count: u32, plugin: &str) -> Vec<Member> {
    members(json!([
        hosts(count, "cuda", 8, 8, 50.0),
        hosts(1, plugin, 1, 1, 50.0)
    ]))
}

/// Each chunk that goes from one host to another, as its sender, its receiver and its bytes.
fn crossings(topology: &Topology, call: Shape) -> Vec<(Rank, Rank, u64)> {
    let mut all = Vec::new();
    for rank in topology.ranks() {
        let lanes = topology.plan(&call, rank).unwrap().lanes;
        for each in lanes.iter().flat_map(|lane| &lane.loops) {
            for step in &each.steps {
                let peers = step.destinations.iter().filter_map(|to| to.link());
                let bytes = each.rounds * step.count * call.data_type.bytes();
                all.extend(peers.map(|link| (rank, link.peer, bytes)));
            }
        }
    }
    all.retain(|&(from, to, _)| topology.member(from).host != topology.member(to).host);
    all
}

/// The bytes that a host sends to the others, and that it receives, in messages.
fn moved(topology: &Topology, call: Shape, host_of: Rank) -> [f64; 2] {
    let is_there = |rank| topology.member(rank).host == topology.member(host_of).host;
    let mut bytes = [0; 2];
    for (from, to, chunk) in crossings(topology, call) {
        bytes[0] += chunk * u64::from(is_there(from));
        bytes[1] += chunk * u64::from(is_there(to));
    }
    let (inputs, outputs) = call.operation.blocks(topology.size());
    let message = call.count * call.data_type.bytes() * inputs.max(outputs);
    bytes.map(|each| each as f64 / message as f64)
}

#[test]
fn a_slow_host_moves_the_message_once_however_many_ranks_it_has() {
    for ranks in [1, 3] {
        let all = json!([
            hosts(4, "cuda", 8, 8, 50.0),
            hosts(1, "hip", ranks, 1, 10.0)
        ]);
        let topology = forced(members(all), "hierarchical");
        let own = f64::from(ranks) / f64::from(topology.size());
        for (operation, expected) in UNROOTED
            .into_iter()
            .zip([[1.0, 1.0], [1.0, own], [own, 1.0]])
        {
            let call = sized(operation, 64 * MIB, topology.size());
            let found = moved(&topology, call, Rank(32));
            let is_near = |side: usize| (found[side] - expected[side]).abs() < 1e-6;
            assert!(
                is_near(0) && is_near(1),
                "{ranks} ranks, {operation:?}: {found:?}"
            );
        }
    }
}

#[test]
fn one_small_host_leaves_the_others_all_of_their_nics() {
    let topology = automatic(with_one(16, "cuda"));
    for operation in UNROOTED {
        let call = sized(operation, MIB, topology.size());
        assert_eq!(topology.choose(&call).unwrap().algorithm(), "hierarchical");
        let senders = crossings(&topology, call).into_iter().map(|chunk| chunk.0);
        assert_eq!(BTreeSet::from_iter(senders).len(), 129, "{operation:?}");
    }
}

#[test]
fn a_long_call_takes_little_more_than_the_slow_rank_needs_for_its_own_part() {
    // A GPU's bus carries 27 GB/s each way at once. A processor's thread copies at 8 and pumps at
    // 12.5, in one direction at a time.
    let thread = 1.0 / 8e9 + 1.0 / 12.5e9;
    for (plugin, one_way, both_ways) in [
        ("cuda", 1.0 / 27e9, 1.0 / 27e9),
        ("cpu", thread, 2.0 * thread),
    ] {
        for count in [4, 16] {
            let topology = automatic(with_one(count, plugin));
            for (operation, least) in UNROOTED.into_iter().zip([both_ways, one_way, one_way]) {
                let time = simulated(&topology, sized(operation, 256 * MIB, topology.size()));
                let ratio = time / (least * (256 * MIB) as f64);
                assert!(
                    (0.95..1.4).contains(&ratio),
                    "{count} and {plugin}, {operation:?}: {ratio}"
                );
            }
        }
    }
}

#[test]
fn attached_hosts_are_right_in_any_place_and_number() {
    let fast = |count, devices| hosts(count, "cuda", devices, devices, 50.0);
    let slow = |count, devices| hosts(count, "hip", devices, 1, 0.1);
    let clusters = [
        json!([fast(4, 2), hosts(1, "cpu", 1, 1, 50.0)]),
        json!([slow(1, 3), fast(3, 2)]),
        json!([fast(1, 3), slow(2, 2), fast(2, 1), slow(3, 1), fast(2, 2)]),
        // Its leaders have more sources than a step takes, and the later ones bring three inputs.
        json!([fast(1, 8), slow(8, 3)]),
    ];
    let calls = [
        (Operation::AllGather, DataType::U8),
        (ALL_REDUCE, DataType::I32),
        (REDUCE_SCATTER, DataType::F32),
        (Operation::AllReduce(Reducer::Average), DataType::F32),
        (Operation::AllReduce(Reducer::PreMulSum), DataType::Bf16),
        (Operation::ReduceScatter(Reducer::Average), DataType::Bf16),
        (Operation::ReduceScatter(Reducer::PreMulSum), DataType::F16),
    ];
    for (cluster, is_strewn) in clusters
        .iter()
        .flat_map(|each| [(each, false), (each, true)])
    {
        let mut members = members(cluster.clone());
        if is_strewn {
            members[1..].reverse();
            members.swap(2, 7);
        }
        let slowest = (0..)
            .zip(&members)
            .find(|(_, each)| each.device.plugin != "cuda");
        let slowest = Rank(slowest.unwrap().0);
        let policy = Policy {
            lanes: Some(2 + u32::from(is_strewn)),
            chunk_bytes: Some(256),
            ..allowing("hierarchical")
        };
        let topology = Topology::new(members, policy).unwrap();
        assert_eq!(
            moved(&topology, shape(ALL_REDUCE, 64 * KIB), slowest),
            [1.0; 2],
            "{cluster}"
        );
        let mut checker = Checker::new(&topology);
        for (operation, data_type) in calls {
            let (inputs, outputs) = operation.blocks(topology.size());
            for bytes in [4, 5000 / inputs.max(outputs)] {
                prove(&mut checker, &topology, typed(operation, data_type, bytes));
            }
        }
    }
}

#[test]
fn a_few_fast_hosts_do_not_carry_many_that_are_a_little_slower() {
    let all = json!([hosts(1, "cuda", 2, 2, 50.0), hosts(7, "hip", 1, 1, 50.0)]);
    let topology = forced(members(all), "hierarchical");
    let [sent, _] = moved(&topology, shape(ALL_REDUCE, 64 * MIB), Rank(0));
    assert!((sent - 1.75).abs() < 0.01, "{sent}");
}

#[test]
fn reproducible_mode_attaches_nothing_and_keeps_the_fixed_tree() {
    let policy = Policy {
        reproducible: true,
        lanes: Some(2),
        ..allowing("hierarchical")
    };
    let all = json!([hosts(4, "cuda", 2, 2, 50.0), hosts(1, "cpu", 1, 1, 1.0)]);
    let topology = Topology::new(members(all), policy).unwrap();
    prove(
        &mut Checker::new(&topology),
        &topology,
        shape(ALL_REDUCE, 2000),
    );
}
