//! The cost model's choices, judged by the simulator and by counting bytes.

use anyccl_planner::{Operation, Place, Rank, Reducer, Shape, algorithm_names};
use anyccl_plans::simulate;
use anyccl_topology::{Policy, Topology};
use serde_json::json;

use crate::clusters::*;

const UNEVEN: [f64; 4] = [0.1, 0.1, 0.025, 0.1];

fn choice(topology: &Topology, bytes: u64) -> &'static str {
    let choice = topology.choose(&shape(ALL_REDUCE, bytes));
    choice.unwrap().algorithm()
}

#[derive(Debug)]
struct Way {
    channels: u32,
    chunk_bytes: u64,
}

fn chosen_way(topology: &Topology, bytes: u64) -> Way {
    let choice = topology.choose(&shape(ALL_REDUCE, bytes)).unwrap();
    Way {
        channels: choice.channels(),
        chunk_bytes: choice.chunk_bytes(),
    }
}

fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!(
        (found / expected - 1.0).abs() <= tolerance,
        "{found} is not near {expected}"
    );
}

/// The bytes that `rank` sends to the ranks that `counts` picks, in messages.
fn sent(topology: &Topology, shape: Shape, rank: Rank, counts: impl Fn(Rank) -> bool) -> f64 {
    let mut elements = 0;
    for each in topology
        .plan(&shape, rank)
        .unwrap()
        .lanes
        .iter()
        .flat_map(|lane| &lane.loops)
    {
        for step in &each.steps {
            let links = step
                .destinations
                .iter()
                .filter(|to| matches!(to.place, Place::Link(key) if counts(key.peer)));
            elements += each.rounds * step.count * links.count() as u64;
        }
    }
    elements as f64 / shape.count as f64
}

#[test]
fn the_simulator_gives_the_textbook_time_of_a_ring() {
    let size = 64 * MIB;
    for (speeds, slowest) in [([0.1; 4], 0.1e9), (UNEVEN, 0.025e9)] {
        let ring = forced(linked(&speeds), "ring");
        assert_near(
            simulated(&ring, shape(ALL_REDUCE, size)),
            1.5 * size as f64 / slowest,
            0.05,
        );
    }
}

#[test]
fn a_slow_rank_moves_the_message_only_once() {
    let topology = automatic(linked(&UNEVEN));
    let large = shape(ALL_REDUCE, 16 * MIB);
    assert_near(sent(&topology, large, Rank(2), |_| true), 1.0, 0.001);
    assert_near(sent(&topology, large, Rank(0), |_| true), 5.0 / 3.0, 0.01);
    let ring = simulated(&forced(linked(&UNEVEN), "ring"), large);
    assert!(ring / simulated(&topology, large) > 1.4);
}

#[test]
fn shards_make_ranks_of_near_speeds_finish_together() {
    let speeds = [0.1, 0.1, 0.08, 0.12];
    let topology = forced(linked(&speeds), "two-shot");
    for (rank, speed) in topology.ranks().zip(speeds) {
        // Together they send six times the message, at 0.4 GB/s.
        let bytes = sent(&topology, shape(ALL_REDUCE, 16 * MIB), rank, |_| true);
        assert_near(bytes / speed, 6.0 / 0.4, 0.01);
    }
}

#[test]
fn ranks_that_share_a_port_own_less() {
    let ports = json!([{"transport": "tcp", "speed": 0.1}]);
    let topology = forced(
        members(json!([
            {"devices": [{"plugin": "cpu", "count": 3}], "ports": ports},
            {"count": 3, "devices": [{"plugin": "cpu"}], "ports": ports},
        ])),
        "two-shot",
    );
    let bytes = |rank| sent(&topology, shape(ALL_REDUCE, 16 * MIB), Rank(rank), |_| true);
    assert_near(bytes(0), 1.0, 0.001);
    assert!(bytes(3) > 2.0);
}

#[test]
fn the_automatic_choice_is_near_the_best_forced_one() {
    for speeds in [&UNEVEN[..], &[0.1; 4], &[0.05; 2], &[0.1, 0.05, 0.1]] {
        let chosen = automatic(linked(speeds));
        let others: Vec<_> = algorithm_names()
            .iter()
            .map(|name| forced(linked(speeds), name))
            .collect();
        for bytes in [8, 64 * KIB, MIB, 16 * MIB, 256 * MIB] {
            let shape = shape(ALL_REDUCE, bytes);
            let best = others
                .iter()
                .map(|each| simulated(each, shape))
                .fold(f64::INFINITY, f64::min);
            assert!(
                simulated(&chosen, shape) <= 1.15 * best,
                "{speeds:?}, {bytes} bytes"
            );
        }
    }
}

#[test]
fn the_cost_model_agrees_with_the_simulator_on_large_calls() {
    for (name, members) in assorted(2).into_iter().chain([("uneven", linked(&UNEVEN))]) {
        let topology = automatic(members);
        for operation in collectives(Reducer::Sum, Rank(1)) {
            let shape = shape(operation, 256 * MIB);
            let ratio =
                topology.estimate(&shape, Rank(0)).as_secs_f64() / simulated(&topology, shape);
            assert!(
                (0.8..1.25).contains(&ratio),
                "{name}, {operation:?}: {ratio}"
            );
        }
    }
}

#[test]
fn a_message_takes_its_bytes_over_the_slower_port() {
    let topology = automatic(linked(&UNEVEN));
    let time = |operation, rank| topology.estimate(&shape(operation, 100_000_000), Rank(rank));
    assert_near(time(Operation::Send(Rank(2)), 0).as_secs_f64(), 4.0, 0.02);
    assert_eq!(
        time(Operation::Send(Rank(2)), 0),
        time(Operation::Receive(Rank(0)), 2)
    );
}

#[test]
fn eight_bytes_take_one_lane_and_two_steps() {
    for (name, members) in assorted(2) {
        let plan = automatic(members)
            .plan(&shape(ALL_REDUCE, 8), Rank(1))
            .unwrap();
        let loops: Vec<_> = plan.lanes.iter().flat_map(|lane| &lane.loops).collect();
        assert_eq!(
            (loops.len(), loops[0].rounds, loops[0].steps.len()),
            (1, 1, 2),
            "{name}"
        );
    }
}

#[test]
fn many_processors_take_few_links_and_share_large_calls_among_their_threads() {
    let loopback = json!({"transport": "tcp", "speed": 10, "streams": 4, "latency_us": 10});
    for port in [json!({"transport": "shm"}), loopback] {
        let devices = json!([{"plugin": "cpu", "count": 8, "lanes": 2}]);
        let hosts = json!([{"cores": 16, "devices": devices, "ports": [port]}]);
        let topology = automatic(members(hosts));
        let way = |bytes| {
            let plan = topology.plan(&shape(ALL_REDUCE, bytes), Rank(3)).unwrap();
            (plan.algorithm, plan.lanes.len())
        };
        assert_eq!(way(8), ("butterfly", 1), "{port}");
        assert_eq!(way(256 * MIB), ("ring", 2), "{port}");
    }
}

#[test]
fn processors_that_fill_half_of_their_host_take_no_second_thread_for_a_short_call() {
    let loopback = json!({"transport": "tcp", "speed": 10, "streams": 4, "latency_us": 10});
    let devices = json!([{"plugin": "cpu", "count": 8, "lanes": 2}]);
    let hosts = json!([{"cores": 16, "devices": devices, "ports": [loopback]}]);
    let topology = automatic(members(hosts));
    for bytes in [64 * KIB, 256 * KIB] {
        let way = (
            choice(&topology, bytes),
            chosen_way(&topology, bytes).channels,
        );
        assert_eq!(way, ("halving-doubling", 1), "{bytes} bytes");
    }
}

#[test]
fn a_broadcast_on_loopback_is_not_left_to_the_progress_threads_of_its_root() {
    let loopback = json!({"transport": "tcp", "speed": 10, "streams": 4, "latency_us": 10});
    let devices = json!([{"plugin": "cuda", "count": 4}]);
    let topology = automatic(members(
        json!([{"cores": 16, "devices": devices, "ports": [loopback]}]),
    ));
    for bytes in [4 * MIB, 16 * MIB, 256 * MIB] {
        let broadcast = shape(Operation::Broadcast(Rank(0)), bytes);
        assert_near(sent(&topology, broadcast, Rank(0), |_| true), 1.0, 0.001);
    }
}

#[test]
fn only_processors_with_few_peers_pump_the_longest_chunks() {
    let chunk = |ranks| {
        let topology = forced(linked(&vec![1.5; ranks]), "ring");
        chosen_way(&topology, 256 * MIB).chunk_bytes
    };
    assert_eq!((chunk(2), chunk(8)), (512 * KIB, 256 * KIB));
}

#[test]
fn kernels_on_loopback_spare_the_cores_with_few_links_and_long_chunks() {
    let loopback = json!({"transport": "tcp", "speed": 10, "streams": 4, "latency_us": 10});
    let devices = json!([{"plugin": "cuda", "count": 4}]);
    let hosts = json!([{"cores": 16, "devices": devices, "ports": [loopback]}]);
    let topology = automatic(members(hosts));
    for bytes in [4 * MIB, 16 * MIB, 256 * MIB] {
        let way = chosen_way(&topology, bytes);
        assert!(way.channels == 1 && way.chunk_bytes >= 128 * KIB, "{way:?}");
    }
}

#[test]
fn kernels_get_many_lanes_and_streams_get_large_chunks() {
    let way = |devices| {
        let topology = automatic(members(json!([{ "devices": [devices] }])));
        chosen_way(&topology, 256 * MIB)
    };
    assert!(way(json!({"plugin": "cuda", "count": 2})).channels >= 8);
    let stream = way(json!({"plugin": "cuda", "ranks": 2}));
    assert_eq!((stream.channels, stream.chunk_bytes), (1, 4 * MIB));
    let thread = way(json!({"plugin": "cpu", "count": 8}));
    assert!(thread.channels == 1 && thread.chunk_bytes <= 256 * KIB);
}

#[test]
fn only_the_message_crosses_between_two_strewn_islands() {
    let mut members = members(json!([
        {"devices": [{"plugin": "cuda", "count": 5}]},
        {"devices": [{"plugin": "hip", "count": 3}]},
    ]));
    members.swap(1, 6);
    let topology = automatic(members);
    assert_eq!(choice(&topology, 64 * MIB), "hierarchical");
    let at_home = |rank| topology.member(rank).host == topology.member(Rank(0)).host;
    let out = |rank| {
        sent(&topology, shape(ALL_REDUCE, 64 * MIB), rank, |peer| {
            !at_home(peer)
        })
    };
    assert_near(
        topology
            .ranks()
            .filter(|&rank| at_home(rank))
            .map(out)
            .sum(),
        1.0,
        0.001,
    );
}

#[test]
fn thousands_of_mixed_ranks_are_planned_and_simulated() {
    let small = shape(ALL_REDUCE, 8);
    let times = |algorithms| {
        let policy = Policy {
            lanes: Some(2),
            ..allowing(algorithms)
        };
        let topology = Topology::new(huge(), policy).unwrap();
        assert_eq!(topology.size(), 4096);
        let simulation = simulate(&topology, &small).unwrap();
        assert_eq!(simulation.algorithm, choice(&topology, 8));
        [simulation.time, topology.estimate(&small, Rank(0))].map(|time| time.as_secs_f64())
    };
    let [hierarchical, predicted] = times("hierarchical");
    assert_near(hierarchical, predicted, 0.3);
    // The cost model takes every hop of a flat algorithm for the slowest.
    let [chosen, predicted] = times("^ring");
    assert!(chosen <= hierarchical && (chosen..2.0 * chosen).contains(&predicted));
}

#[test]
fn a_run_that_leaves_rounds_out_keeps_the_pace() {
    let policy = Policy {
        chunk_bytes: Some(64 * KIB),
        ..allowing("ring")
    };
    let topology = Topology::new(linked(&[0.01; 2]), policy).unwrap();
    let simulation = simulate(&topology, &shape(ALL_REDUCE, 1 << 40)).unwrap();
    assert!(simulation.extrapolated);
    assert_near(
        simulation.time.as_secs_f64(),
        (1u64 << 40) as f64 / 0.01e9,
        0.02,
    );
}

#[test]
fn a_run_that_leaves_stages_out_keeps_the_pace() {
    let policy = Policy {
        lanes: Some(1),
        chunk_bytes: Some(256 << 10),
        ..allowing("ring")
    };
    let topology = Topology::new(linked(&[0.01; 1600]), policy).unwrap();
    let simulation = simulate(&topology, &shape(Operation::AllGather, MIB)).unwrap();
    assert!(simulation.extrapolated);
    assert_near(
        simulation.time.as_secs_f64(),
        1599.0 * MIB as f64 / 0.01e9,
        0.02,
    );
}
