//! Topology files, and the drawings of what they describe.

use anyccl_plans::{graphviz, read_members};
use serde_json::{Value, json};

use crate::clusters::*;

fn refusal(hosts: Value) -> String {
    let text = json!({ "hosts": hosts }).to_string();
    read_members(text.as_bytes()).unwrap_err().to_string()
}

#[test]
fn groups_become_ranks_that_share_out_the_ports() {
    let members = members(json!([{
        "name": "big", "count": 2,
        "devices": [{"plugin": "cuda", "count": 4, "host_speed": 50}],
        "ports": [{"transport": "roce", "count": 2, "speed": 12.5, "latency_us": 1.5}],
    }]));
    let seats: Vec<_> = members
        .iter()
        .map(|each| format!("{} {}", each.host, each.ports[0].name))
        .collect();
    assert_eq!(
        seats[1..5],
        ["big-0 roce0", "big-0 roce1", "big-0 roce1", "big-1 roce0"]
    );
    let device = &members[7].device;
    let port = &members[7].ports[0];
    assert_eq!(
        (device.host_speed, device.reaches.len()),
        (50_000_000_000, 4)
    );
    assert_eq!(
        (port.speed, port.latency_ns, port.local),
        (12_500_000_000, 1500, false)
    );
}

#[test]
fn a_mistake_is_named_with_its_place() {
    let cpu = json!([{"plugin": "cpu"}]);
    for (hosts, expected) in [
        (json!([]), "\"hosts\" is empty"),
        (json!([{"devices": cpu, "nics": 1}]), "unknown key \"nics\""),
        (
            json!([{"devices": cpu}, {"devices": []}]),
            "hosts[1]: \"devices\" must give",
        ),
        (
            json!([{"devices": [{"plugin": "cuda", "count": 0}]}]),
            "devices[0]: \"count\" is 0, but must be",
        ),
        (
            json!([{"devices": [{"plugin": "cuda", "count": u32::MAX}]}]),
            "from 1 to 256 ranks",
        ),
        (
            json!([{"devices": cpu, "count": u32::MAX}]),
            "more than 131072 ranks",
        ),
        (
            json!([{"devices": cpu, "name": "a"}, {"devices": cpu, "name": "a"}]),
            "also named \"a\"",
        ),
        (
            json!([{"devices": cpu, "ports": [{"transport": "tcp", "speed": 1e9}]}]),
            "ports[0]: \"speed\" is 1000000000",
        ),
        (
            json!([{"devices": cpu, "ports": [{"transport": "tcp", "latency_us": -1}]}]),
            "\"latency_us\" is -1",
        ),
    ] {
        let error = refusal(hosts);
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn the_example_in_the_manual_is_a_usable_topology() {
    let manual = include_str!("../../../../docs/cluster/planning.md");
    let example = manual
        .split("```json")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let members = read_members(example.as_bytes()).unwrap();
    assert_eq!(automatic(members).size(), 50);
}

#[test]
fn a_drawing_shows_ranks_fabrics_ports_and_networks() {
    let drawing = graphviz(&automatic(members(json!([
        {"name": "say \"a\"", "devices": [{"plugin": "cuda", "count": 2}]},
        {"devices": [{"plugin": "cpu"}]},
    ]))));
    for expected in [
        r#"label="say \"a\"-0";"#,
        r#"rank2 [label="rank 2\ncpu 0"];"#,
        r#"port1 [shape=ellipse, label="tcp tcp0\n1.25 GB/s"];"#,
        "rank1 -- fabric0;",
        "port1 -- network1;",
        "port3 -- network1;",
    ] {
        assert!(drawing.contains(expected), "{expected} is not in {drawing}");
    }
}

#[test]
fn a_large_drawing_shows_each_kind_of_host_once() {
    let drawing = graphviz(&automatic(huge()));
    assert_eq!(drawing.matches("subgraph").count(), 3);
    assert!(drawing.contains("group1-0 and 399 more like it"));
}
