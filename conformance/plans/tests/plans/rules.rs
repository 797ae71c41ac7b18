//! Rules choose each pair's transport by the names of its hosts.

use anyccl_planner::{Member, Rank};
use anyccl_settings::{new_rule, parse_rule};
use anyccl_topology::{Error, Policy, Topology};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use serde_json::{Value, json};

use crate::clusters::members;

fn group(name: &str, count: u32, transports: &[&str]) -> Value {
    let ports: Value = transports.iter().map(|t| json!({"transport": t})).collect();
    let devices = json!([{"plugin": "cpu", "count": 2}]);
    json!({"name": name, "count": count, "devices": devices, "ports": ports})
}

fn ruled(members: Vec<Member>, rules: &[impl AsRef<str>]) -> Result<Topology, Error> {
    let rules = rules.iter().map(|rule| parse_rule(rule.as_ref()).unwrap());
    let policy = Policy {
        rules: rules.collect(),
        ..Policy::default()
    };
    Topology::new(members, policy)
}

/// Ranks 0 to 3 are on `GPU-0` and `GPU-1`, and ranks 4 to 7 on `cpu-0` and `cpu-1`.
fn cluster() -> Vec<Member> {
    members(json!([
        group("GPU", 2, &["shm", "roce", "tcp"]),
        group("cpu", 2, &["shm", "roce", "tcp"]),
    ]))
}

#[test]
fn the_first_matching_rule_decides_and_other_pairs_keep_their_order() {
    let rules = [
        "gpu-1<->cpu-1=roce",
        "cpu-?<->gpu*=ib,tcp,roce",
        "cpu-0=tcp",
    ];
    let topology = ruled(cluster(), &rules).unwrap();
    let pairs = [
        (2, 6, "roce"),
        (0, 4, "tcp"),
        (0, 2, "roce"),
        (4, 5, "tcp"),
        (6, 7, "shm"),
    ];
    for (a, b, transport) in pairs {
        assert_eq!(topology.route(Rank(a), Rank(b)).transport, transport);
        assert_eq!(topology.route(Rank(b), Rank(a)).transport, transport);
    }
}

#[test]
fn a_rule_that_cannot_be_met_is_named_with_its_hosts() {
    let error = ruled(cluster(), &["gpu-1<->cpu-1=ib,shm"]).unwrap_err();
    for words in ["host GPU-1", "host cpu-1", "rule cpu-1<->gpu-1=ib,shm"] {
        assert!(error.to_string().contains(words), "{error}");
    }
    let error = ruled(cluster(), &["*=shm"; 129]).unwrap_err();
    assert!(error.to_string().contains("number of rules"), "{error}");
}

/// The patterns that the property uses have at most one `*`, at the end.
fn fits(pattern: &str, host: &str) -> bool {
    (pattern.strip_suffix('*')).map_or(pattern == host, |start| host.starts_with(start))
}

proptest! {
    #[test]
    fn routes_are_those_of_trying_every_rule_on_every_pair(
        offers in vec(subsequence(vec!["shm", "roce", "tcp"], 2..=3).prop_shuffle(), 2),
        rules in vec((
            select(vec!["*", "a*", "a-1", "b-2"]),
            select(vec![None, Some("*"), Some("b*"), Some("a-0")]),
            subsequence(vec!["shm", "roce", "tcp"], 1..=3).prop_shuffle(),
        ), 0..4),
    ) {
        let all = members(json!([group("a", 3, &offers[0]), group("b", 3, &offers[1])]));
        let expected = |a: &Member, b: &Member| {
            let rule = rules.iter().find(|(first, second, _)| match second {
                None => a.host == b.host && fits(first, &a.host),
                Some(second) => a.host != b.host && [(a, b), (b, a)].iter()
                    .any(|(x, y)| fits(first, &x.host) && fits(second, &y.host)),
            });
            let own = a.ports.iter().map(|port| port.transport.clone()).collect();
            let order: Vec<String> = rule.map_or(own, |r| r.2.iter().map(|&t| t.into()).collect());
            let has = |m: &Member, name: &str| m.ports.iter().any(|port| port.transport == name);
            order.into_iter().find(|t| has(a, t) && has(b, t) && (t != "shm" || a.host == b.host))
        };
        let pairs: Vec<_> = (0..12).flat_map(|b| (0..b).map(move |a| (a, b))).collect();
        let expected: Option<Vec<_>> = pairs.iter().map(|&(a, b)| expected(&all[a], &all[b])).collect();

        let text = rules.iter().map(|(a, b, t)| new_rule(a, *b, &t.join(",")).unwrap().to_string());
        let found = ruled(all.clone(), &text.collect::<Vec<_>>()).ok().map(|topology| {
            let route = |&(a, b)| topology.route(Rank(b as u32), Rank(a as u32)).transport.to_owned();
            pairs.iter().map(route).collect::<Vec<_>>()
        });
        prop_assert_eq!(found, expected);
    }
}
