//! Plans on networks that are more than one switch.

use anyccl_plan_simulator::seconds as simulator;
use anyccl_planner::{Member, Operation, Rank, Shape, algorithm_names};
use anyccl_plans::check::Checker;
use anyccl_plans::{graphviz, networks_json, read_topology, simulate};
use anyccl_topology::{Graph, Policy, Topology};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use crate::clusters::*;
use crate::proofs::{collective, prove, seeded, small_chunks, within};

/// Hosts `h-0` and so on, with one CPU rank each.
fn file(hosts: usize, networks: Value) -> Value {
    let devices = json!([{"plugin": "cpu"}]);
    json!({"hosts": [{"name": "h", "count": hosts, "devices": devices}], "networks": networks})
}

fn network(hosts: &[usize], megabytes: u32) -> Value {
    let hosts = Vec::from_iter(hosts.iter().map(|host| format!("h-{host}")));
    json!({"hosts": hosts, "speed": format!("{megabytes} MB/s")})
}

fn sites(sites: &[usize], megabytes: u32, uplink: u32) -> Value {
    let host = |(host, site)| json!({"host": format!("h-{host}"), "site": format!("{site}")});
    let site = |site| json!({"name": format!("{site}"), "speed": format!("{uplink} MB/s")});
    json!({
        "speed": format!("{megabytes} MB/s"),
        "hosts": Vec::from_iter(sites.iter().enumerate().map(host)),
        "sites": Vec::from_iter((0..=*sites.iter().max().unwrap()).map(site)),
    })
}

fn cabled_ring() -> Value {
    let cables = [[0, 2], [2, 1], [1, 3], [3, 0]].map(|ends| network(&ends, 20));
    file(
        4,
        [&[network(&[0, 1, 2, 3], 4)], &cables[..]].concat().into(),
    )
}

fn read(file: &Value) -> (Vec<Member>, Graph) {
    read_topology(file.to_string().as_bytes()).unwrap()
}

fn topology(file: &Value, policy: Policy) -> Topology {
    let (members, graph) = read(file);
    Topology::on(members, graph, policy, simulator).unwrap()
}

fn seconds(topology: &Topology, shape: Shape) -> f64 {
    simulate(topology, &shape).unwrap().time.as_secs_f64()
}

/// Megabytes of the buffer a second, in a large call.
fn rate(file: &Value, operation: Operation) -> f64 {
    let topology = topology(file, Policy::default());
    (64 * MIB) as f64 / 1e6 / seconds(&topology, shape(operation, 64 * MIB))
}

/// A connected graph: a random tree of cables and switches, and a few more, over one to three
/// ranks a host.
fn connected(most_ranks: u32) -> impl Strategy<Value = Value> {
    let speed = || select(vec![4u32, 20, 120, 1200]);
    let joins = prop::collection::vec((any::<Index>(), any::<bool>(), speed()), 1..6);
    let extra = prop::collection::vec((any::<u8>(), speed()), 0..3);
    let uplink = prop::option::weighted(0.3, (any::<u8>(), speed()));
    let plugin = select(vec!["cpu", "cuda"]);
    (joins, extra, uplink, plugin, 1..=most_ranks).prop_map(
        |(joins, extra, uplink, plugin, ranks)| {
            let count = joins.len() + 1;
            let mut networks: Vec<(Vec<usize>, u32)> = Vec::new();
            for (host, (index, shares, speed)) in (1..).zip(joins) {
                match shares && !networks.is_empty() {
                    true => index.get_mut(&mut networks).0.push(host),
                    false => networks.push((vec![index.index(host), host], speed)),
                }
            }
            let among = |bits: u8| Vec::from_iter((0..count).filter(|host| bits >> host & 1 == 1));
            networks.extend(extra.into_iter().map(|(bits, speed)| (among(bits), speed)));
            networks.retain(|(hosts, _)| hosts.len() > 1);
            let mut networks =
                Vec::from_iter(networks.iter().map(|(hosts, speed)| network(hosts, *speed)));
            networks.extend(uplink.map(|(bits, speed)| {
                let places = Vec::from_iter((0..count).map(|host| usize::from(bits >> host & 1)));
                sites(&places, 1200, speed)
            }));
            let mut file = file(count, networks.into());
            file["hosts"][0]["devices"] = json!([{"plugin": plugin, "count": ranks}]);
            file
        },
    )
}

proptest! {
    #![proptest_config(seeded(200))]
    #[test]
    fn every_algorithm_is_right_on_any_connected_graph(
        file in connected(3),
        policy in small_chunks([&algorithm_names()[..], &["ring", "tree"]].concat()),
        shape in collective(1..6000u64),
    ) {
        let topology = topology(&file, Policy { reproducible: false, ..policy });
        prove(&mut Checker::new(&topology), &topology, within(shape, &topology));
    }
}

proptest! {
    #![proptest_config(seeded(40))]
    #[test]
    fn the_automatic_choice_is_right_and_near_the_best_on_any_connected_graph(file in connected(2)) {
        let chosen = topology(&file, Policy::default());
        let forced = Vec::from_iter(algorithm_names().iter().map(|name| topology(&file, allowing(name))));
        let mut checker = Checker::new(&chosen);
        for bytes in [8, KIB, 64 * KIB, 4 * MIB] {
            let shape = shape(ALL_REDUCE, bytes);
            prove(&mut checker, &chosen, shape);
            let best = forced.iter().map(|each| seconds(each, shape)).fold(f64::INFINITY, f64::min);
            let ratio = seconds(&chosen, shape) / best;
            prop_assert!(ratio <= 1.15, "{bytes} bytes take {ratio} times as long on {file}");
        }
    }
}

#[test]
fn a_ring_of_cables_is_used_both_ways_whatever_the_order_of_the_ranks() {
    assert!(1.5 * rate(&cabled_ring(), ALL_REDUCE) > 38.0);
    assert!(rate(&cabled_ring(), Operation::Broadcast(Rank(1))) > 38.0);
}

#[test]
fn unequal_cables_add_up() {
    for speeds in [&[20, 7][..], &[3, 20], &[10, 20, 15]] {
        let cables = speeds.iter().map(|&speed| network(&[0, 1], speed));
        let sum = f64::from(speeds.iter().sum::<u32>());
        let found = rate(&file(2, cables.collect()), ALL_REDUCE);
        assert!(found > 0.97 * sum && found <= sum, "{speeds:?}: {found}");
    }
}

#[test]
fn each_byte_crosses_between_sites_once_each_way() {
    for places in [&[0, 0, 1, 1][..], &[0, 1, 0, 1], &[0, 1, 1, 0, 1, 0, 1]] {
        let file = file(places.len(), json!([sites(places, 100, 5)]));
        for operation in [ALL_REDUCE, Operation::Broadcast(Rank(1))] {
            let found = rate(&file, operation);
            assert!(found > 4.85 && found <= 5.0, "{places:?}: {found}");
        }
    }
}

#[test]
fn a_line_of_hosts_relays_only_if_its_transport_can() {
    let mut line = file(3, json!([network(&[0, 1], 20), network(&[1, 2], 20)]));
    assert!(rate(&line, ALL_REDUCE) > 19.0);
    line["networks"][0]["relays"] = json!(false);
    let (members, graph) = read(&line);
    let error = Topology::on(members, graph, Policy::default(), simulator).unwrap_err();
    assert!(error.to_string().contains("rank 2 (on host h-2"), "{error}");
}

#[test]
fn a_pair_that_its_best_transport_does_not_join_takes_the_next() {
    let mut file = file(3, json!([{"transport": "roce", "hosts": ["h-0", "h-2"]}]));
    file["hosts"][0]["ports"] = json!([{"transport": "roce"}, {"transport": "tcp"}]);
    let topology = topology(&file, Policy::default());
    let transports = [1, 2].map(|peer| topology.route(Rank(0), Rank(peer)).transport);
    assert_eq!(transports, ["tcp", "roce"]);
}

#[test]
fn a_graph_survives_being_written_and_is_drawn() {
    let mut file = cabled_ring();
    file["networks"][0] = sites(&[0, 1, 0, 1], 100, 5);
    let graph = read(&file).1;
    file["networks"] = networks_json(&graph);
    assert_eq!(read(&file).1, graph);
    let drawing = graphviz(&topology(&file, Policy::default()));
    for expected in [
        r#"host0 -- host2 [label="tcp cable 1\nnetwork1 20 MB/s\nnetwork1 20 MB/s"];"#,
        r#"host3 -- switch0_1 [label="network0 100 MB/s"];"#,
        r#"switch0_1 -- switch0 [label="uplink 5 MB/s"];"#,
    ] {
        assert!(drawing.contains(expected), "{expected} is not in {drawing}");
    }
}

#[test]
fn a_mistake_in_a_network_is_named_with_its_place() {
    let pair = json!(["h-0", "h-1"]);
    for (network, expected) in [
        (
            json!({"hosts": ["h-0", "h1"]}),
            "hosts[1]: there is no host \"h1\"; hosts have names such as h-0, h-1",
        ),
        (
            json!({"hosts": ["h-0", "h-0"]}),
            "\"h-0\" is on this network twice",
        ),
        (json!({"hosts": ["h-0"]}), "must name two hosts or more"),
        (json!({"hosts": pair, "speed": 0}), "\"speed\" is 0"),
        (json!({"hosts": pair, "rate": 1}), "unknown key \"rate\""),
        (
            json!({"hosts": pair, "transport": "shm"}),
            "has no port of shm that leaves the host",
        ),
        (
            json!({"hosts": pair, "sites": [{"name": "a", "speed": 1}]}),
            "\"sites\" are [\"a\"]",
        ),
        (
            json!({"hosts": pair, "sites": [{"name": "a"}]}),
            "the key \"speed\" is missing",
        ),
        (json!({"speed": 1}), "the key \"hosts\" is missing"),
    ] {
        let text = file(2, json!([network])).to_string();
        let error = read_topology(text.as_bytes()).unwrap_err().to_string();
        assert!(
            error.contains("networks[0]") && error.contains(expected),
            "{error}"
        );
    }
    let text = file(65, json!([{ "hosts": pair }])).to_string();
    let error = read_topology(text.as_bytes()).unwrap_err().to_string();
    assert!(error.contains("must name all hosts"), "{error}");
}
