use std::collections::BTreeMap;
use std::iter::zip;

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

    fn find_ports(&self, a: Rank, b: Rank) -> Option<(usize, usize)> {
        if a > b {
            return self.find_ports(b, a).map(|(low, high)| (high, low));
        }
        let low = self.placement(a);
        let high = self.placement(b);
        let usable =
            |rank, port: usize| low.host == high.host || !self.member(rank).ports[port].local;
        let mut joined = (0..low.networks.len())
            .flat_map(|i| (0..high.networks.len()).map(move |j| (i, j)))
            .filter(|&(i, j)| low.networks[i] == high.networks[j] && usable(a, i) && usable(b, j));
        let Some(rule) = self.rule_between(a, b) else {
            return joined.next();
        };
        let ports = &self.member(a).ports;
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
