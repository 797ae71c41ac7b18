//! Which calls go to a vendor's library. The core's tests run the phases themselves.

use anyccl_planner::{
    DataType, Handover, Offer, Operation, Policy, Rank, Reducer, Shape, Topology, Way, Willingness,
    vendor_islands,
};
use serde_json::json;

use crate::clusters::{ALL_REDUCE, MIB, members};

#[test]
fn large_calls_go_in_phases_and_tiny_ones_do_not() {
    let (topology, handover) = two_vendors(false);
    let way = |count| handover.way(&topology, &shape(ALL_REDUCE, DataType::F32, count));
    assert_eq!(way(2), Way::Own);
    assert!(matches!(way(64 * MIB), Way::Phases(length) if length <= 32 * MIB));
}

#[test]
fn what_a_vendor_would_get_wrong_is_never_handed_over() {
    let (topology, handover) = two_vendors(true);
    let average = Operation::AllReduce(Reducer::Average);
    let way = |operation, data_type| handover.way(&topology, &shape(operation, data_type, 2));
    assert_eq!(way(ALL_REDUCE, DataType::F16), Way::Phases(2));
    assert_eq!(way(average, DataType::F16), Way::Own);
    let largest = Operation::AllReduce(Reducer::Max);
    assert_eq!(way(largest, DataType::F32), Way::Own);
    assert_eq!(way(largest, DataType::I32), Way::Phases(2));
    assert_eq!(way(average, DataType::I32), Way::Own);
    assert_eq!(way(ALL_REDUCE, DataType::F8E4M3), Way::Own);
}

#[test]
fn scratch_memory_is_bounded_whatever_the_size() {
    let (topology, handover) = two_vendors(true);
    for operation in [
        Operation::ReduceScatter(Reducer::Sum),
        Operation::AllGather,
        Operation::Broadcast(Rank(5)),
    ] {
        let shape = shape(operation, DataType::U8, 1 << 40);
        let Way::Phases(length) = handover.way(&topology, &shape) else {
            panic!("{operation:?} is not in phases");
        };
        for rank in topology.ranks() {
            assert!(handover.segment(&shape, length, 0, rank).scratch_bytes <= 32 * MIB);
        }
    }
}

#[test]
fn ranks_share_a_device_and_a_library_only_under_different_aliases() {
    let mut members = members(json!([{"devices": [{"plugin": "cuda", "count": 2}]}]));
    members[1].device = members[0].device.clone();
    let topology = Topology::new(members, Policy::default()).unwrap();
    let objection =
        |aliases: [&str; 2]| vendor_islands(&topology, &aliases.map(offer))[0].1.clone();
    assert_eq!(objection(["one", "two"]), None);
    assert!(objection(["", ""]).unwrap().contains("shares its device"));
}

fn two_vendors(always: bool) -> (Topology, Handover) {
    let host = |plugin, count: u32| {
        let ports = json!([{"transport": "shm"}, {"transport": "roce", "count": count}]);
        json!({"devices": [{"plugin": plugin, "count": count}], "ports": ports})
    };
    let members = members(json!([host("cuda", 8), host("hip", 8)]));
    let topology = Topology::new(members, Policy::default()).unwrap();
    let islands = vendor_islands(&topology, &vec![offer(""); 16]);
    let islands: Vec<_> = islands.into_iter().map(|(ranks, _)| ranks).collect();
    let handover = Handover::new(&topology, &islands, always).unwrap();
    (topology, handover)
}

fn offer(alias: &str) -> Option<Offer> {
    Some(Offer {
        willingness: Willingness::Auto,
        alias: alias.into(),
    })
}

fn shape(operation: Operation, data_type: DataType, count: u64) -> Shape {
    Shape {
        operation,
        data_type,
        count,
    }
}
