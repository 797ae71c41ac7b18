//! Surveys of made-up networks, with noise in every rate.

use std::collections::BTreeSet;
use std::path::Path;

use anyccl_planner::{DataType, Operation, Rank, Reducer, Selection, Shape};
use anyccl_plans::check::{Checker, Group};
use anyccl_plans::read_members;
use anyccl_topology::{Findings, Graph, Policy, Topology, Wire};

use super::infer::{self, Sample};
use super::networks::{self, Flow, Host, Reached};
use super::record::Record;

/// For each network: the hosts on it, and the MB/s of each one's port. All report 10 Gbit/s.
struct Truth {
    networks: Vec<Vec<(usize, f64)>>,
    /// Each host's site, and the MB/s between sites.
    sites: Option<(Vec<usize>, f64)>,
}

fn switch(rates: &[f64]) -> Vec<(usize, f64)> {
    rates.iter().copied().enumerate().collect()
}

fn truths() -> Vec<Truth> {
    let cables = [[0, 2], [1, 2], [1, 3], [0, 3]].map(|ends| ends.map(|host| (host, 20.0)).into());
    let plain = |networks| Truth {
        networks,
        sites: None,
    };
    vec![
        plain([&[switch(&[4.0; 4])][..], &cables].concat()),
        plain(vec![switch(&[20.0, 20.0, 5.0, 20.0])]),
        plain(vec![switch(&[7.0; 3]), switch(&[20.0; 3])]),
        plain(vec![switch(&[100.0, 4.0, 100.0, 4.0, 100.0])]),
        Truth {
            networks: vec![switch(&[100.0; 5])],
            sites: Some((vec![0, 1, 0, 1, 1], 5.0)),
        },
    ]
}

impl Truth {
    fn size(&self) -> usize {
        self.networks[0].len()
    }

    /// The networks and rates of a host's ports.
    fn ports(&self, host: usize) -> Vec<(usize, f64)> {
        let on = |(index, ports): (usize, &Vec<(usize, f64)>)| {
            Some((index, ports.iter().find(|port| port.0 == host)?.1))
        };
        self.networks.iter().enumerate().filter_map(on).collect()
    }

    /// Each rate is too low by up to `noise`. Also gives the number of flows.
    fn survey(&self, noise: f64, seed: u64) -> (Findings, usize) {
        self.survey_with(None, noise, seed, 0)
    }

    /// In its first `busy_looks` looks, no flow gets more than 40% of its port's rate.
    fn survey_with(
        &self,
        home: Option<&Path>,
        noise: f64,
        seed: u64,
        busy_looks: u32,
    ) -> (Findings, usize) {
        let wire = Wire {
            speed: 1_250_000_000,
            latency_ns: 25_000,
        };
        let hosts = Vec::from_iter((0..self.size()).map(|host| Host {
            name: format!("h-{host}"),
            ports: Vec::from_iter(
                (0..self.ports(host).len()).map(|port| (format!("eth{port}"), wire)),
            ),
            own_port: 0,
            is_given: false,
            is_hidden: false,
        }));
        let tries = (0..hosts.len()).flat_map(|own| {
            networks::targets(&hosts, own)
                .into_iter()
                .map(move |to| (own, to))
        });
        let reached = Vec::from_iter(tries.filter_map(|(own, to)| {
            let network = self.ports(to.0)[to.1].0;
            let from = (
                own,
                self.ports(own).iter().position(|port| port.0 == network)?,
            );
            Some(Reached { from, to })
        }));
        let found = networks::find(&hosts, &reached);
        let mut random = fastrand::Rng::with_seed(seed);
        let rounds = networks::rounds(&hosts, &found);
        let mut records = Vec::from_iter(found.iter().map(|each| Record::new(home, &hosts, each)));
        let (mut samples, mut sites) = (Vec::new(), Vec::new());
        let mut numbers = 0..;
        for looks in 1.. {
            let share = if looks > busy_looks { 1.0 } else { 0.4 };
            for (flows, round) in rounds.iter().zip(&mut numbers) {
                samples.extend(flows.iter().map(|&flow| Sample {
                    flow,
                    round,
                    rate: (self.rate(flow, flows, share) * (1.0 - noise * random.f64())) as u64,
                    round_trip_ns: 0,
                }));
            }
            sites = Vec::from_iter(records.iter_mut().enumerate().map(|(index, record)| {
                let readings = infer::readings(&found, index, &samples);
                record.settle(&readings, record.read().as_ref())
            }));
            if records.iter().all(|record| record.looks_needed <= looks) {
                break;
            }
        }
        records.iter().for_each(Record::write);
        let findings = infer::findings("tcp", &hosts, &found, &sites, &samples);
        (findings, rounds.iter().map(Vec::len).sum())
    }

    /// In bytes a second, beside `flows`, if ports carry `share` of their rates.
    fn rate(&self, flow: Flow, flows: &[Flow], share: f64) -> f64 {
        let [out, into] = [flow.from, flow.to].map(|port| self.ports(port.0)[port.1].1);
        let mut rate = out.min(into) * share;
        if let Some((sites, uplink)) = &self.sites {
            let ends = |flow: &Flow| (sites[flow.from.0], sites[flow.to.0]);
            let sharing = flows.iter().filter(|other| ends(other) == ends(&flow));
            if ends(&flow).0 != ends(&flow).1 {
                rate = rate.min(uplink / sharing.count() as f64);
            }
        }
        rate * 1e6
    }
}

#[test]
fn a_survey_finds_each_network_with_its_speeds_and_sites() {
    for truth in truths() {
        let mut found = BTreeSet::new();
        for network in truth.survey(0.0, 0).0.measured.networks {
            let ports = network
                .ports
                .iter()
                .map(|port| (port.host.clone(), port.wire.speed));
            found.insert(Vec::from_iter(ports));
            let (sites, uplink) = truth.sites.clone().unzip();
            let places = Vec::from_iter(network.ports.iter().map(|port| port.site));
            assert_eq!(places, sites.unwrap_or(vec![0; places.len()]));
            let uplinks = network.uplinks.iter().map(|wire| wire.speed as f64 / 1e6);
            assert_eq!(
                Vec::from_iter(uplinks),
                [uplink; 2].into_iter().flatten().collect::<Vec<_>>()
            );
        }
        let port = |&(host, rate): &(usize, f64)| (format!("h-{host}"), (rate * 1e6) as u64);
        let expected = truth
            .networks
            .iter()
            .map(|ports| ports.iter().map(port).collect());
        assert_eq!(found, BTreeSet::from_iter(expected));
    }
}

#[test]
fn noise_changes_plans_and_not_how_they_add() {
    let mut changed_plans = 0;
    for truth in truths() {
        let file = format!(
            r#"{{"hosts": [{{"name": "h", "count": {}, "devices": [{{"plugin": "cpu"}}]}}]}}"#,
            truth.size()
        );
        let members = read_members(file.as_bytes()).unwrap();
        let simulator = anyccl_plan_simulator::seconds;
        let topology =
            Topology::on(members, Graph::default(), Policy::default(), simulator).unwrap();
        let operations = [
            Operation::AllReduce(Reducer::Sum),
            Operation::AllReduce(Reducer::Average),
            Operation::ReduceScatter(Reducer::Sum),
            Operation::Reduce(Reducer::Sum, Rank(1)),
        ];
        let shapes = operations.into_iter().flat_map(|operation| {
            let sizes = [DataType::F32, DataType::Bf16]
                .map(|t| [3, 700, 20_000, 600_000].map(|count| (t, count)));
            sizes
                .into_iter()
                .flatten()
                .map(move |(data_type, count)| Shape {
                    operation,
                    data_type,
                    count,
                })
        });
        let mut checker = Checker::new(&topology);
        let runs = [0, 1, 2].map(|seed| {
            let revision = topology.revise(truth.survey(0.4, seed).0).unwrap();
            Vec::from_iter(shapes.clone().map(|shape| {
                let plan =
                    |rank| topology.plan_among(&shape, rank, Selection::default().on(revision));
                let group = Group(
                    topology
                        .ranks()
                        .map(|rank| vec![(shape, plan(rank).unwrap())])
                        .collect(),
                );
                (checker.formulas(&group).unwrap(), group.0)
            }))
        });
        for (one, other) in runs[1..].iter().flat_map(|run| run.iter().zip(&runs[0])) {
            assert_eq!(one.0, other.0, "{:?}", one.1[0][0].0);
            changed_plans += usize::from(one.1 != other.1);
        }
    }
    assert!(changed_plans > 20, "{changed_plans}");
}

fn two_sites(uplink: f64) -> Truth {
    Truth {
        networks: vec![switch(&[100.0; 4])],
        sites: Some((vec![0, 1, 0, 1], uplink)),
    }
}

#[test]
fn noise_changes_no_outline_from_run_to_run_however_fast_the_uplink() {
    let mut doubtful = 0;
    let layouts = [vec![0, 1, 0, 1], vec![0, 0, 1, 1, 2, 2]];
    for (sites, uplink) in layouts
        .iter()
        .flat_map(|sites| (5..100u32).map(move |rate| (sites, rate)))
    {
        let truth = Truth {
            networks: vec![switch(&vec![100.0; sites.len()])],
            sites: Some((sites.clone(), uplink.into())),
        };
        let is_steady = |home: Option<&Path>| {
            let outline = |run| {
                truth
                    .survey_with(home, 0.3, run + 100 * u64::from(uplink), 0)
                    .0
                    .outline
            };
            let first = outline(0);
            (1..20).all(|run| outline(run) == first)
        };
        doubtful += u32::from(!is_steady(None));
        let home = tempfile::tempdir().unwrap();
        assert!(
            is_steady(Some(home.path())),
            "{uplink} MB/s between {sites:?}"
        );
    }
    assert!(doubtful > 5, "{doubtful}");
}

#[test]
fn a_note_gives_way_to_a_network_that_has_changed_and_a_damaged_one_is_replaced() {
    let home = tempfile::tempdir().unwrap();
    let sites = |uplink| {
        let (findings, _) = two_sites(uplink).survey_with(Some(home.path()), 0.0, 0, 0);
        findings.outline.networks[0].uplinks.len()
    };
    let notes = || std::fs::read_dir(home.path().join(".anyccl/sites"));
    assert_eq!((sites(2.0), sites(100.0), notes().is_ok()), (2, 0, false));
    assert_eq!([45.0, 55.0, 100.0, 45.0, 2.0].map(sites), [2, 2, 0, 0, 2]);
    let note = notes().unwrap().next().unwrap().unwrap().path();
    std::fs::write(note, [0xff; 8]).unwrap();
    assert_eq!([55.0, 45.0].map(sites), [0, 0]);
}

#[test]
fn a_busy_moment_does_not_overrule_a_note() {
    let home = tempfile::tempdir().unwrap();
    let sites = |busy_looks| {
        let (findings, _) = two_sites(45.0).survey_with(Some(home.path()), 0.0, 0, busy_looks);
        findings.outline.networks[0].uplinks.len()
    };
    assert_eq!([0, 1, 3].map(sites), [2; 3]);
}

#[test]
fn the_flows_grow_with_the_number_of_hosts() {
    for size in [8, 40, 200] {
        let truth = Truth {
            networks: vec![switch(&vec![20.0; size])],
            sites: Some((Vec::from_iter((0..size).map(|host| 2 * host / size)), 5.0)),
        };
        let (findings, flows) = truth.survey(0.1, 0);
        assert_eq!(
            (flows, findings.measured.networks[0].uplinks.len()),
            (7 * size, 2)
        );
    }
}

#[test]
fn only_a_large_difference_is_a_change() {
    let survey = |slowest, seed| {
        let networks = vec![switch(&[20.0, 20.0, slowest])];
        Truth {
            networks,
            sites: None,
        }
        .survey(0.15, seed)
        .0
    };
    assert!(!infer::differ(&survey(5.0, 0), &survey(5.0, 1)));
    assert!(infer::differ(&survey(5.0, 0), &survey(10.0, 1)));
}
