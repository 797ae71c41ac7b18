use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::iter::zip;

use crate::graph::Path;
use crate::{Cluster, Error, Executor, PortModel, Rank, Rule};

/// How two ranks exchange chunks. It is the same in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route<'a> {
    /// The name of the net plugin.
    pub transport: &'a str,
    /// Where the links lie.
    pub kind: RouteKind,
}

/// Where the links between two ranks lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum RouteKind {
    /// Both ends map the counters in host memory, and the payload in the sender's device memory.
    Device,
    /// Both ends map the whole link in host memory.
    Mapped,
    /// Each end has its own ring, and progress threads move the slots.
    Pumped,
}

impl Cluster {
    /// How two different ranks exchange chunks: by the first transport of their rule that joins
    /// them, or without a rule, by the first port of the lower rank that reaches the other.
    pub fn route(&self, a: Rank, b: Rank) -> Route<'_> {
        let (mine, theirs) = self.ports_between(a, b);
        let port = &self.member(a).ports[mine];
        let kind = if !port.mapped || !self.member(b).ports[theirs].mapped {
            RouteKind::Pumped
        } else if self.devices_reach(a, b) {
            RouteKind::Device
        } else {
            RouteKind::Mapped
        };
        Route {
            transport: &port.transport,
            kind,
        }
    }

    /// Whether the links between two ranks have slots in device memory too: two kernels share
    /// device memory.
    pub fn has_annex(&self, a: Rank, b: Rank) -> bool {
        let is_fused = |rank| self.executor(rank) == Executor::Fused;
        is_fused(a) && is_fused(b) && self.route(a, b).kind == RouteKind::Device
    }

    /// The rule of the policy that two ranks follow, if one matches their hosts.
    pub fn rule_between(&self, a: Rank, b: Rank) -> Option<&Rule> {
        let a = self.placement(a);
        let b = self.placement(b);
        let place = a.rules.first_with(&b.rules, a.host == b.host)?;
        Some(&self.policy().rules[place])
    }

    /// The paths of two ranks' route, if the graph has its transport and they are on two hosts.
    pub(crate) fn paths(&self, from: Rank, to: Rank) -> Vec<Path<'_>> {
        let [a, b] = [from, to].map(|rank| self.placement(rank).host);
        if a == b || self.wiring.graph.networks.is_empty() {
            return Vec::new();
        }
        let transport = self.route(from, to).transport;
        self.wiring.paths(transport, a, b).unwrap_or_default()
    }

    /// The one that a channel takes. A collective's channels follow the rails, if there are any.
    /// Otherwise they are equally large, so each takes the path that would have most left for it.
    pub(crate) fn path(
        &self,
        from: Rank,
        to: Rank,
        channel: u32,
        is_message: bool,
    ) -> Option<Path<'_>> {
        let mut paths = self.paths(from, to);
        if !is_message && !self.rails.is_empty() && !paths.is_empty() {
            let rail = self.rails[channel as usize % self.rails.len()].0;
            let place = (paths.iter()).position(|path| path.end.is_some_and(|end| end.0 == rail));
            return Some(paths.swap_remove(place.unwrap_or(0)));
        }
        let mut users = vec![1; paths.len()];
        let mut taken = 0;
        for _ in 0..=channel >> u32::from(self.islands.is_two_way && !is_message) {
            let left = |&index: &usize| Reverse(self.wiring.share(&paths[index]) / users[index]);
            taken = (0..paths.len()).min_by_key(left)?;
            users[taken] += 1;
        }
        Some(paths.swap_remove(taken))
    }

    /// The port by which `rank` reaches `peer`, and its number among the ports of all ranks.
    pub(crate) fn port_to(&self, rank: Rank, peer: Rank) -> (&PortModel, usize) {
        let index = self.ports_between(rank, peer).0;
        let number = self.placement(rank).ports[index];
        (&self.member(rank).ports[index], number)
    }

    /// The places of the route's ports in the lists of `a` and of `b`.
    fn ports_between(&self, a: Rank, b: Rank) -> (usize, usize) {
        self.find_ports(a, b)
            .expect("every pair of different ranks was checked for a transport")
    }

    /// Finds a pair with no transport. Ranks with like ports and rules are alike, so it tries few
    /// pairs.
    pub(crate) fn check_routes(&self) -> Result<(), Error> {
        let networks = |rank: Rank, with_local: bool| -> Vec<usize> {
            let ports = zip(&self.member(rank).ports, &self.placement(rank).networks);
            let usable = ports.filter(|(port, _)| with_local || !port.local);
            usable.map(|(_, &network)| network).collect()
        };
        let mut everywhere = networks(Rank(0), false);
        // Two ranks of each kind stand for it: within each host, and from different hosts.
        let mut within = BTreeMap::<usize, BTreeMap<_, Vec<Rank>>>::new();
        let mut across = BTreeMap::<_, Vec<Rank>>::new();
        for rank in self.ranks() {
            let host = self.placement(rank).host;
            let far = networks(rank, false);
            everywhere.retain(|network| far.contains(network));
            let kinds = within.entry(host).or_default();
            let alike = kinds.entry(networks(rank, true)).or_default();
            if alike.len() < 2 {
                alike.push(rank);
            }
            let alike = across.entry((far, self.placement(rank).rules)).or_default();
            let is_elsewhere = |&other: &Rank| self.placement(other).host != host;
            if alike.len() < 2 && alike.iter().all(is_elsewhere) {
                alike.push(rank);
            }
        }
        self.check_graph()?;
        if !everywhere.is_empty() && self.policy().rules.is_empty() {
            return Ok(());
        }
        let within = within.into_values();
        let within = within.map(|kinds| kinds.into_values().flatten().collect::<Vec<_>>());
        for ranks in within.chain([across.into_values().flatten().collect()]) {
            for (index, &a) in ranks.iter().enumerate() {
                let mut others = ranks[index + 1..].iter();
                if let Some(&b) = others.find(|&&b| self.find_ports(a, b).is_none()) {
                    return Err(self.no_transport(a.min(b), a.max(b)));
                }
            }
        }
        Ok(())
    }

    /// Finds two hosts that the graph does not join.
    fn check_graph(&self) -> Result<(), Error> {
        let hosts = match self.wiring.graph.networks.is_empty() {
            true => Vec::new(),
            false => self.hosts(),
        };
        if self.wiring.has_only_rails(hosts.len()) {
            return Ok(());
        }
        let mut ranks = hosts.concat();
        let kind = |&rank: &Rank| (self.placement(rank).host, &self.placement(rank).networks);
        ranks.sort_by_key(kind);
        ranks.dedup_by_key(|rank| kind(rank));
        for (index, &a) in ranks.iter().enumerate() {
            let mut others = ranks[index + 1..].iter();
            if let Some(&b) = others.find(|&&b| self.find_ports(a, b).is_none()) {
                return Err(self.no_transport(a.min(b), a.max(b)));
            }
        }
        Ok(())
    }

    fn find_ports(&self, a: Rank, b: Rank) -> Option<(usize, usize)> {
        if a > b {
            return self.find_ports(b, a).map(|(low, high)| (high, low));
        }
        let low = self.placement(a);
        let high = self.placement(b);
        // The cost model asks for every operand of every step, and this is the usual answer.
        if low.host == high.host
            && self.policy().rules.is_empty()
            && (low.networks.first()).is_some_and(|first| high.networks.first() == Some(first))
        {
            return Some((0, 0));
        }
        let usable =
            |rank, port: usize| low.host == high.host || !self.member(rank).ports[port].local;
        let ports = &self.member(a).ports;
        let passes = |port: usize| {
            let paths = || (self.wiring).paths(&ports[port].transport, low.host, high.host);
            low.host == high.host || paths().is_none_or(|paths| !paths.is_empty())
        };
        let mut joined = (0..low.networks.len())
            .flat_map(|i| (0..high.networks.len()).map(move |j| (i, j)))
            .filter(|&(i, j)| low.networks[i] == high.networks[j] && usable(a, i) && usable(b, j))
            .filter(|&(i, _)| passes(i));
        let Some(rule) = self.rule_between(a, b) else {
            return joined.next();
        };
        let by = |name: &String| joined.clone().find(|&(i, _)| ports[i].transport == *name);
        rule.transports.iter().find_map(by)
    }

    fn devices_reach(&self, a: Rank, b: Rank) -> bool {
        let first = &self.member(a).device;
        let second = &self.member(b).device;
        self.placement(a).host == self.placement(b).host
            && first.plugin == second.plugin
            && first.reaches.contains(&second.id)
            && second.reaches.contains(&first.id)
    }

    fn no_transport(&self, first: Rank, second: Rank) -> Error {
        let offers = |rank| {
            let member = self.member(rank);
            let ports: Vec<String> = member.ports.iter().map(describe).collect();
            match ports.as_slice() {
                [] => format!("on host {}, with no transport", member.host),
                _ => format!("on host {}, with {}", member.host, ports.join(" and ")),
            }
        };
        let rule = self.rule_between(first, second);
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
