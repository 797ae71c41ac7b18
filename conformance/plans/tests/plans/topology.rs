//! Routes, executors, and the order of a stream.

use anyccl_planner::{Executor, Member, Operation, Rank, RouteKind, Shape, stream_order};
use anyccl_topology::{Error, Policy, Topology};
use serde_json::json;

use crate::clusters::*;

fn unreachable_pair(members: Vec<Member>) -> (u32, u32) {
    match Topology::new(members, Policy::default()) {
        Err(Error::NoTransport { first, second, .. }) => (first.0, second.0),
        other => panic!("{:?}", other.map(|topology| topology.size())),
    }
}

#[test]
fn each_pair_takes_the_best_transport_that_joins_it() {
    let ports = |domain| json!([{"transport": "shm"}, {"transport": "ib", "domain": domain}, {"transport": "tcp"}]);
    let devices = json!([{"plugin": "cuda", "count": 2}, {"plugin": "hip"}]);
    let topology = automatic(members(json!([
        {"count": 2, "devices": devices, "ports": ports("east")},
        {"devices": devices, "ports": ports("west")},
    ])));
    for (other, transport, kind) in [
        (1, "shm", RouteKind::Device),
        (2, "shm", RouteKind::Mapped),
        (3, "ib", RouteKind::Pumped),
        (6, "tcp", RouteKind::Pumped),
    ] {
        let route = topology.route(Rank(0), Rank(other));
        assert_eq!((route.transport, route.kind), (transport, kind));
        assert_eq!(topology.route(Rank(other), Rank(0)), route);
    }
}

#[test]
fn the_lower_rank_has_its_way_and_device_memory_needs_both() {
    let mut members = members(json!([{"devices": [{"plugin": "cuda", "count": 3}]}]));
    members[1].ports.reverse();
    members[2].device.reaches.remove(0);
    let topology = automatic(members);
    assert_eq!(topology.route(Rank(1), Rank(0)).transport, "shm");
    assert_eq!(topology.route(Rank(2), Rank(1)).transport, "tcp");
    assert_eq!(topology.route(Rank(0), Rank(2)).kind, RouteKind::Mapped);
}

#[test]
fn a_pair_with_no_transport_is_named_with_what_each_offers() {
    let members = members(json!([
        {"name": "a", "devices": [{"plugin": "cpu", "count": 2}], "ports": [{"transport": "shm"}, {"transport": "ib", "domain": "east"}]},
        {"name": "b", "devices": [{"plugin": "cpu"}], "ports": []},
    ]));
    let error = Topology::new(members, Policy::default())
        .unwrap_err()
        .to_string();
    let expected = "rank 0 (on host a-0, with shm within its host and ib in domain east) and rank 2 (on host b-0, with no transport)";
    assert!(error.starts_with(expected), "{error}");
}

#[test]
fn one_odd_rank_is_found_among_many() {
    let mut members = huge();
    members[3000].ports[1].domain = "elsewhere".into();
    assert_eq!(unreachable_pair(members).1, 3000);

    let mut members = cpus(5);
    members
        .iter_mut()
        .for_each(|member| member.ports.truncate(1));
    members[3].ports[0].domain = "another container".into();
    assert_eq!(unreachable_pair(members.clone()), (0, 3));
    members[3] = Member {
        host: "another host".into(),
        ..members[0].clone()
    };
    assert_eq!(unreachable_pair(members), (0, 3));
}

#[test]
fn only_processes_that_take_turns_alone_fall_back_to_a_stream() {
    let mut members = members(json!([{"devices": [
        {"plugin": "cpu"}, {"plugin": "cuda"}, {"plugin": "hip", "fused": false}, {"plugin": "cuda", "ranks": 3},
    ]}]));
    members[5].process = members[4].process;
    let topology = automatic(members);
    let executors: Vec<_> = topology
        .ranks()
        .map(|rank| topology.executor(rank))
        .collect();
    use Executor::{Basic, Fused, Host};
    assert_eq!(executors, [Host, Fused, Basic, Basic, Fused, Fused]);
}

#[test]
fn a_call_that_makes_no_sense_is_refused() {
    let topology = automatic(cpus(2));
    let refusal = |shape, rank| topology.plan(&shape, Rank(rank)).unwrap_err().to_string();
    assert!(refusal(shape(Operation::Broadcast(Rank(2)), 8), 0).contains("no rank 2 among 2"));
    assert!(refusal(shape(ALL_REDUCE, 8), 7).contains("no rank 7"));
    assert!(refusal(shape(Operation::Send(Rank(1)), 8), 1).contains("another rank"));
    for count in [0, 1 << 62] {
        assert!(
            refusal(
                Shape {
                    count,
                    ..shape(Operation::AllGather, 1)
                },
                0
            )
            .contains("no buffer")
        );
    }
    assert!(
        topology
            .candidates(&shape(Operation::Send(Rank(1)), 8))
            .is_err()
    );
    assert_eq!(
        Topology::new(Vec::new(), Policy::default()).unwrap_err(),
        Error::NoRanks
    );
}

#[test]
fn a_stream_runs_collectives_in_order_and_then_batches_of_sends_and_receives() {
    let policy = Policy {
        lanes: Some(1),
        chunk_bytes: Some(128),
        ..allowing("one-shot")
    };
    let topology = Topology::new(cpus(2), policy).unwrap();
    let send = Operation::Send(Rank(1));
    let receive = Operation::Receive(Rank(1));
    let calls = [
        (receive, 3),
        (send, 1),
        (ALL_REDUCE, 1),
        (send, 2),
        (ALL_REDUCE, 1),
    ];
    let shapes = calls.map(|(operation, chunks)| shape(operation, chunks * 128));
    let plans = shapes.map(|shape| topology.plan(&shape, Rank(0)).unwrap());
    let visits: Vec<_> = stream_order(&shapes.iter().zip(&plans).collect::<Vec<_>>(), 2).collect();
    assert!(visits.is_sorted_by_key(|visit| visit.turn));
    let order: Vec<_> = visits
        .iter()
        .map(|visit| (visit.call, visit.round))
        .collect();
    let expected = [
        (2, 0),
        (2, 0),
        (4, 0),
        (4, 0),
        (1, 0),
        (3, 0),
        (0, 0),
        (0, 1),
        (3, 1),
        (0, 2),
    ];
    assert_eq!(order, expected);
}
