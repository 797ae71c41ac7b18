//! Topologies and calls for the other tests.

use anyccl_planner::{DataType, Member, Operation, Rank, Reducer, Shape};
use anyccl_plans::{read_members, simulate};
use anyccl_topology::{Policy, Topology};
use serde_json::{Value, json};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const REDUCE_SCATTER: Operation = Operation::ReduceScatter(Reducer::Sum);
pub const ALL_REDUCE: Operation = Operation::AllReduce(Reducer::Sum);

/// The ranks of a topology file with these groups of hosts.
pub fn members(hosts: Value) -> Vec<Member> {
    read_members(json!({ "hosts": hosts }).to_string().as_bytes()).unwrap()
}

pub fn cpus(count: u32) -> Vec<Member> {
    members(json!([{"devices": [{"plugin": "cpu", "count": count}]}]))
}

/// One processor rank on each host, with these speeds in gigabytes a second.
pub fn linked(speeds: &[f64]) -> Vec<Member> {
    let host = |speed| json!({"cores": 2, "devices": [{"plugin": "cpu"}], "ports": [{"transport": "tcp", "speed": speed}]});
    members(speeds.iter().map(host).collect())
}

/// Several kinds of cluster with `size` ranks, which must be even.
pub fn assorted(size: u32) -> Vec<(&'static str, Vec<Member>)> {
    let half = size / 2;
    let one_host = |devices| members(json!([{"cores": 16, "devices": devices}]));
    let loopback = json!([{"transport": "tcp", "speed": 6, "streams": 4, "latency_us": 10}]);
    let over_tcp = |plugin| {
        members(
            json!([{"cores": 16, "devices": [{"plugin": plugin, "count": size}], "ports": loopback}]),
        )
    };
    let rails = json!([{"transport": "shm"}, {"transport": "roce", "count": half}]);
    let mut speeds = vec![0.1; size as usize];
    speeds[1] = 0.025;
    vec![
        ("processors", cpus(size)),
        ("processors over tcp", over_tcp("cpu")),
        (
            "peer access",
            one_host(json!([{"plugin": "cuda", "count": size}])),
        ),
        (
            "no peer access",
            one_host(json!([{"plugin": "cuda", "count": size, "peer_access": false}])),
        ),
        ("devices over tcp", over_tcp("cuda")),
        (
            "one shared device",
            one_host(json!([{"plugin": "cuda", "ranks": size}])),
        ),
        (
            "devices and processors",
            one_host(json!([{"plugin": "cuda", "count": half}, {"plugin": "cpu", "count": half}])),
        ),
        (
            "two vendors",
            members(json!([
                {"devices": [{"plugin": "cuda", "count": half}], "ports": rails},
                {"devices": [{"plugin": "hip", "count": half}], "ports": rails},
            ])),
        ),
        ("one slow link", linked(&speeds)),
    ]
}

/// 4,096 ranks of three kinds.
pub fn huge() -> Vec<Member> {
    let ports = |count, speed| json!([{"transport": "shm"}, {"transport": "roce", "count": count, "speed": speed}]);
    members(json!([
        {"count": 300, "devices": [{"plugin": "cuda", "count": 8}], "ports": ports(8, 50)},
        {"count": 400, "devices": [{"plugin": "hip", "count": 4}], "ports": ports(2, 25)},
        {"count": 48, "devices": [{"plugin": "cpu", "count": 2}], "ports": ports(1, 12)},
    ]))
}

/// Hosts with so many GPUs each, and a NIC for every GPU.
pub fn gpu_hosts(count: u32, gpus: u32) -> Vec<Member> {
    let ports = json!([{"transport": "shm"}, {"transport": "roce", "count": gpus, "speed": 50}]);
    members(
        json!([{"count": count, "devices": [{"plugin": "cuda", "count": gpus}], "ports": ports}]),
    )
}

/// A call whose larger buffer has about `bytes`.
pub fn sized(operation: Operation, bytes: u64, ranks: u32) -> Shape {
    let (inputs, outputs) = operation.blocks(ranks);
    shape(operation, bytes.div_ceil(inputs.max(outputs)))
}

pub fn simulated(topology: &Topology, shape: Shape) -> f64 {
    simulate(topology, &shape).unwrap().time.as_secs_f64()
}

pub fn automatic(members: Vec<Member>) -> Topology {
    Topology::new(members, Policy::default()).unwrap()
}

pub fn forced(members: Vec<Member>, algorithms: &str) -> Topology {
    Topology::new(members, allowing(algorithms)).unwrap()
}

pub fn allowing(algorithms: &str) -> Policy {
    Policy {
        algorithms: algorithms.into(),
        ..Policy::default()
    }
}

pub fn collectives(reducer: Reducer, root: Rank) -> [Operation; 5] {
    [
        Operation::AllReduce(reducer),
        Operation::Reduce(reducer, root),
        Operation::ReduceScatter(reducer),
        Operation::AllGather,
        Operation::Broadcast(root),
    ]
}

/// A call on about `bytes`, of `data_type` if it reduces.
pub fn typed(operation: Operation, data_type: DataType, bytes: u64) -> Shape {
    let data_type = operation.reducer().map_or(DataType::U8, |_| data_type);
    Shape {
        operation,
        data_type,
        count: bytes.div_ceil(data_type.bytes()),
    }
}

pub fn shape(operation: Operation, bytes: u64) -> Shape {
    typed(operation, DataType::F32, bytes)
}
