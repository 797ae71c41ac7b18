//! Lays rings, trees and stripes along the graph of the network.

use std::cmp::Reverse;
use std::collections::HashMap;

use anyccl_planner::{Cluster, Rank};

use crate::Graph;
use crate::graph::Path;
use crate::router::Router;

/// The search for a ring at one speed gives up after so many steps.
const MOST_TRIES: u32 = 20_000;
/// A network that is this many times slower than the fastest gets no stripe.
const SLOWEST_RAIL: u64 = 8;
const MOST_RAILS: usize = 8;

/// The order of the hosts in a ring, and a tree over them.
pub(crate) struct Layout {
    pub order: Vec<usize>,
    /// For each host, the one above it. The first is the root, and its own parent.
    pub parents: Vec<usize>,
    /// Whether hosts reach their two neighbours by different ports, so that a ring can run both ways.
    pub is_two_way: bool,
}

/// The best path for each pair of hosts.
struct Pairs<'a>(Vec<Vec<Path<'a>>>);

/// `None` means that the network is regular.
pub(crate) fn lay_out(cluster: &Cluster, router: &Router) -> Option<Layout> {
    let networks = &router.wiring.graph.networks;
    if networks.is_empty() {
        return None;
    }
    let firsts = Vec::from_iter(cluster.hosts().iter().map(|ranks| ranks[0]));
    let count = firsts.len();
    let has_sites = networks.iter().any(|network| network.uplinks.len() > 1);
    if !(3..=Graph::MOST_HOSTS).contains(&count)
        || router.wiring.has_only_rails(count) && !has_sites
    {
        return None;
    }
    let row =
        |&from: &Rank| Vec::from_iter(firsts.iter().map(|&to| best(cluster, router, from, to)));
    let pairs = Pairs(firsts.iter().map(row).collect());
    let order = pairs.ring();
    let port =
        |from: usize, step: usize| pairs.0[order[from]][order[(from + step) % count]].wires[0];
    // Without a limit the tree is a chain. With that chain's speed as the limit, it is only as deep
    // as it has to be.
    let parents = pairs.tree(pairs.tree(u64::MAX).1).0;
    Some(Layout {
        is_two_way: (0..count).any(|host| port(host, 1) != port(host, count - 1)),
        order,
        parents,
    })
}

/// The networks over which every pair of hosts stripes, each with its speed, fastest first. It is
/// empty unless several of them join all hosts.
pub(crate) fn rails(cluster: &Cluster, router: &Router) -> Vec<(usize, u64)> {
    let wiring = &router.wiring;
    if wiring.graph.networks.len() < 2 {
        return Vec::new();
    }
    let hosts = cluster.hosts();
    let mut speeds = vec![u64::MAX; wiring.graph.networks.len()];
    for (from, to) in hosts.iter().zip(hosts.iter().cycle().skip(1)) {
        let paths = router.paths(cluster, from[0], to[0]);
        if paths.len() < speeds.len() {
            return Vec::new();
        }
        for (speed, path) in speeds.iter_mut().zip(paths) {
            *speed = path.speed().min(*speed);
        }
    }
    let mut rails = Vec::from_iter(speeds.into_iter().enumerate());
    rails.sort_by_key(|rail| Reverse(rail.1));
    let fastest = rails[0].1;
    rails.retain(|rail| rail.1 > fastest / SLOWEST_RAIL);
    rails.truncate(MOST_RAILS);
    rails
}

fn best<'a>(cluster: &Cluster, router: &'a Router, from: Rank, to: Rank) -> Path<'a> {
    if from == to {
        return Path::default();
    }
    router.path(cluster, from, to, 0, false).unwrap_or_else(|| {
        // These numbers are no wire's of the graph.
        let ends = [(from, to), (to, from)].map(|(rank, peer)| cluster.port_to(rank, peer));
        Path {
            wires: ends.map(|(port, number)| (!number, port.speed)).into(),
            end: Some((0, "")),
            ..Path::default()
        }
    })
}

impl Pairs<'_> {
    /// A relayed pair takes the wires of two others.
    fn speed(&self, from: usize, to: usize) -> u64 {
        let path = &self.0[from][to];
        path.speed() / if path.end.is_some() { 1 } else { 2 }
    }

    /// The ring whose slowest hop is fastest. It stays in a site for as long as it can.
    fn ring(&self) -> Vec<usize> {
        let hosts = 0..self.0.len();
        let pairs = hosts.clone().flat_map(|a| (0..a).map(move |b| (a, b)));
        let mut speeds = Vec::from_iter(pairs.map(|(a, b)| Reverse(self.speed(a, b))));
        speeds.sort_unstable();
        speeds.dedup();
        let mut rings = speeds.into_iter().filter_map(|Reverse(least)| {
            let mut ring = vec![0];
            (self.extend(&mut ring, least, &mut { MOST_TRIES })).then_some(ring)
        });
        rings.next().unwrap_or_else(|| hosts.collect())
    }

    fn extend(&self, ring: &mut Vec<usize>, least: u64, tries: &mut u32) -> bool {
        let last = ring[ring.len() - 1];
        if ring.len() == self.0.len() {
            return self.speed(last, 0) >= least;
        }
        let fits = |next: &usize| self.speed(last, *next) >= least && !ring.contains(next);
        let mut candidates = Vec::from_iter((0..self.0.len()).filter(fits));
        candidates.sort_by_key(|&to| (self.0[last][to].leaves_site, Reverse(self.speed(last, to))));
        for next in candidates {
            let Some(left) = tries.checked_sub(1) else {
                break;
            };
            *tries = left;
            ring.push(next);
            if self.extend(ring, least, tries) {
                return true;
            }
            ring.pop();
        }
        false
    }

    /// A spanning tree by Prim's method, and the speed of its busiest wire. It enters each site
    /// once, and of edges that are fast `enough`, takes the one nearest to the root.
    fn tree(&self, enough: u64) -> (Vec<usize>, u64) {
        let mut parents = vec![0; self.0.len()];
        let mut depths = vec![(0, 0)];
        let mut outside = Vec::from_iter(1..self.0.len());
        let mut uses = HashMap::new();
        let mut slowest = u64::MAX;
        loop {
            let edges = depths.iter().flat_map(|&(from, depth)| {
                let uses = &uses;
                outside.iter().map(move |&to| {
                    let both_ways = [&self.0[from][to], &self.0[to][from]];
                    let wires = both_ways.iter().flat_map(|path| &path.wires);
                    let left =
                        wires.map(|(wire, speed)| speed / (uses.get(wire).unwrap_or(&0) + 1));
                    let speed = Reverse(left.fold(enough, u64::min));
                    let path = both_ways[0];
                    (path.leaves_site, speed, path.end.is_none(), depth, from, to)
                })
            });
            let Some((_, Reverse(speed), _, depth, from, to)) = edges.min() else {
                return (parents, slowest);
            };
            for (wire, _) in self.0[from][to].wires.iter().chain(&self.0[to][from].wires) {
                *uses.entry(*wire).or_insert(0) += 1;
            }
            slowest = slowest.min(speed);
            parents[to] = from;
            depths.push((to, depth + 1));
            outside.retain(|&host| host != to);
        }
    }
}
