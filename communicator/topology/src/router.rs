//! Finds the transport, the ports and the path that join two ranks.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::iter::zip;

use anyccl_planner::{Cluster, PortModel, Rank, Routes, WirePath};

use crate::graph::{Path, Wiring};
use crate::rules::Matches;
use crate::{Error, Graph, Rule};

/// The graph and the rules of one cluster.
#[derive(Debug)]
pub(crate) struct Router {
    pub wiring: Wiring,
    rules: Vec<Rule>,
    /// The rules that each host matches.
    matches: Vec<Matches>,
}

impl Routes for Router {
    fn ports(&self, cluster: &Cluster, a: Rank, b: Rank) -> (usize, usize) {
        self.find_ports(cluster, a, b)
            .expect("every pair of different ranks was checked for a transport")
    }

    fn wires(&self, cluster: &Cluster, from: Rank, to: Rank, channel: u16) -> Option<WirePath> {
        let path = self.path(cluster, from, to, channel.into(), false)?;
        Some(WirePath {
            wires: path.wires,
            latency_ns: path.latency_ns,
        })
    }
}

impl Router {
    /// `hosts` has the numbers of the cluster's hosts.
    pub fn new(graph: Graph, rules: &[Rule], hosts: &HashMap<&String, usize>) -> Self {
        let mut matches = vec![Matches::default(); hosts.len()];
        for (name, &host) in hosts {
            matches[host] = Matches::of(name, rules);
        }
        Self {
            wiring: Wiring::new(graph, hosts),
            rules: rules.to_vec(),
            matches,
        }
    }

    /// The rule of the policy that two ranks follow, if one matches their hosts.
    pub fn rule_between(&self, cluster: &Cluster, a: Rank, b: Rank) -> Option<&Rule> {
        let [a, b] = [a, b].map(|rank| cluster.placement(rank).host);
        let place = self.matches[a].first_with(&self.matches[b], a == b)?;
        Some(&self.rules[place])
    }

    /// The paths of two ranks' route, if the graph has its transport and they are on two hosts.
    pub fn paths(&self, cluster: &Cluster, from: Rank, to: Rank) -> Vec<Path<'_>> {
        let [a, b] = [from, to].map(|rank| cluster.placement(rank).host);
        if a == b || self.wiring.graph.networks.is_empty() {
            return Vec::new();
        }
        let transport = cluster.route(from, to).transport;
        self.wiring.paths(transport, a, b).unwrap_or_default()
    }

    /// The one that a channel takes. A collective's channels follow the rails, if there are any.
    /// Otherwise they are equally large, so each takes the path that would have most left for it.
    pub fn path(
        &self,
        cluster: &Cluster,
        from: Rank,
        to: Rank,
        channel: u32,
        is_message: bool,
    ) -> Option<Path<'_>> {
        let mut paths = self.paths(cluster, from, to);
        if !is_message && !cluster.rails.is_empty() && !paths.is_empty() {
            let rail = cluster.rails[channel as usize % cluster.rails.len()].0;
            let place = (paths.iter()).position(|path| path.end.is_some_and(|end| end.0 == rail));
            return Some(paths.swap_remove(place.unwrap_or(0)));
        }
        let mut users = vec![1; paths.len()];
        let mut taken = 0;
        for _ in 0..=channel >> u32::from(cluster.islands.is_two_way && !is_message) {
            let left = |&index: &usize| Reverse(self.wiring.share(&paths[index]) / users[index]);
            taken = (0..paths.len()).min_by_key(left)?;
            users[taken] += 1;
        }
        Some(paths.swap_remove(taken))
    }

    /// Finds a pair with no transport. Ranks with like ports and rules are alike, so it tries few
    /// pairs.
    pub fn check_routes(&self, cluster: &Cluster) -> Result<(), Error> {
        let networks = |rank: Rank, with_local: bool| -> Vec<usize> {
            let ports = zip(
                &cluster.member(rank).ports,
                &cluster.placement(rank).networks,
            );
            let usable = ports.filter(|(port, _)| with_local || !port.local);
            usable.map(|(_, &network)| network).collect()
        };
        let mut everywhere = networks(Rank(0), false);
        // Two ranks of each kind stand for it: within each host, and from different hosts.
        let mut within = BTreeMap::<usize, BTreeMap<_, Vec<Rank>>>::new();
        let mut across = BTreeMap::<_, Vec<Rank>>::new();
        for rank in cluster.ranks() {
            let host = cluster.placement(rank).host;
            let far = networks(rank, false);
            everywhere.retain(|network| far.contains(network));
            let kinds = within.entry(host).or_default();
            let alike = kinds.entry(networks(rank, true)).or_default();
            if alike.len() < 2 {
                alike.push(rank);
            }
            let alike = across.entry((far, self.matches[host])).or_default();
            let is_elsewhere = |&other: &Rank| cluster.placement(other).host != host;
            if alike.len() < 2 && alike.iter().all(is_elsewhere) {
                alike.push(rank);
            }
        }
        self.check_graph(cluster)?;
        if !everywhere.is_empty() && self.rules.is_empty() {
            return Ok(());
        }
        let within = within.into_values();
        let within = within.map(|kinds| kinds.into_values().flatten().collect::<Vec<_>>());
        for ranks in within.chain([across.into_values().flatten().collect()]) {
            for (index, &a) in ranks.iter().enumerate() {
                let mut others = ranks[index + 1..].iter();
                if let Some(&b) = others.find(|&&b| self.find_ports(cluster, a, b).is_none()) {
                    return Err(self.no_transport(cluster, a.min(b), a.max(b)));
                }
            }
        }
        Ok(())
    }

    /// Finds two hosts that the graph does not join.
    fn check_graph(&self, cluster: &Cluster) -> Result<(), Error> {
        let hosts = match self.wiring.graph.networks.is_empty() {
            true => Vec::new(),
            false => cluster.hosts(),
        };
        if self.wiring.has_only_rails(hosts.len()) {
            return Ok(());
        }
        let mut ranks = hosts.concat();
        let kind = |&rank: &Rank| {
            (
                cluster.placement(rank).host,
                &cluster.placement(rank).networks,
            )
        };
        ranks.sort_by_key(kind);
        ranks.dedup_by_key(|rank| kind(rank));
        for (index, &a) in ranks.iter().enumerate() {
            let mut others = ranks[index + 1..].iter();
            if let Some(&b) = others.find(|&&b| self.find_ports(cluster, a, b).is_none()) {
                return Err(self.no_transport(cluster, a.min(b), a.max(b)));
            }
        }
        Ok(())
    }

    /// By the first transport of their rule that joins them, or without a rule, by the first port of
    /// the lower rank that reaches the other.
    fn find_ports(&self, cluster: &Cluster, a: Rank, b: Rank) -> Option<(usize, usize)> {
        if a > b {
            return self
                .find_ports(cluster, b, a)
                .map(|(low, high)| (high, low));
        }
        let low = cluster.placement(a);
        let high = cluster.placement(b);
        // The cost model asks for every operand of every step, and this is the usual answer.
        if low.host == high.host
            && self.rules.is_empty()
            && (low.networks.first()).is_some_and(|first| high.networks.first() == Some(first))
        {
            return Some((0, 0));
        }
        let usable =
            |rank, port: usize| low.host == high.host || !cluster.member(rank).ports[port].local;
        let ports = &cluster.member(a).ports;
        let passes = |port: usize| {
            let paths = || (self.wiring).paths(&ports[port].transport, low.host, high.host);
            low.host == high.host || paths().is_none_or(|paths| !paths.is_empty())
        };
        let mut joined = (0..low.networks.len())
            .flat_map(|i| (0..high.networks.len()).map(move |j| (i, j)))
            .filter(|&(i, j)| low.networks[i] == high.networks[j] && usable(a, i) && usable(b, j))
            .filter(|&(i, _)| passes(i));
        let Some(rule) = self.rule_between(cluster, a, b) else {
            return joined.next();
        };
        let by = |name: &String| joined.clone().find(|&(i, _)| ports[i].transport == *name);
        rule.transports.iter().find_map(by)
    }

    fn no_transport(&self, cluster: &Cluster, first: Rank, second: Rank) -> Error {
        let offers = |rank| {
            let member = cluster.member(rank);
            let ports: Vec<String> = member.ports.iter().map(describe).collect();
            match ports.as_slice() {
                [] => format!("on host {}, with no transport", member.host),
                _ => format!("on host {}, with {}", member.host, ports.join(" and ")),
            }
        };
        let rule = self.rule_between(cluster, first, second);
        Error::NoTransport {
            first,
            first_offers: offers(first),
            second,
            second_offers: offers(second),
            rule: rule.map(|rule| rule.to_string().into()),
        }
    }
}

fn describe(port: &PortModel) -> String {
    let mut text = port.transport.clone();
    if !port.domain.is_empty() {
        text += &format!(" in domain {}", port.domain);
    }
    if port.local {
        text += " within its host";
    }
    text
}
