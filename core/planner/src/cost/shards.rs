//! How much of a window each rank owns in two-shot.

use std::collections::BTreeMap;

use super::hardware::{self, Time};
use crate::window::Span;
use crate::{DataType, LinkClass, LinkKey, Operand, Operation, Place, Rank, Step, Topology};

/// The weight of a rank that owns everything.
const WHOLE: f64 = 1024.0;

/// Each rank's share of a window.
pub(crate) struct Shards {
    /// Rank `r` owns from `edges[r]` to `edges[r + 1]`, out of the last edge.
    edges: Vec<u64>,
}

impl Shards {
    pub fn of(topology: &Topology, operation: Operation) -> Self {
        let mut weights = topology
            .memo
            .weights
            .get_or_init(|| weights(topology))
            .clone();
        if let Some(root) = operation.root() {
            // The root's link carries the whole message anyway, so it owns none of it; but of two
            // ranks, the one that needs the result owns all.
            if weights.iter().sum::<u64>() == weights[root.index()] {
                weights.fill(1);
            }
            weights[root.index()] = 0;
            if weights.len() == 2 && operation.reducer().is_some() {
                weights.reverse();
            }
        }
        let mut edges = vec![0];
        for weight in weights {
            edges.push(edges[edges.len() - 1] + weight);
        }
        Self { edges }
    }

    pub fn span(&self, all: Span, owner: Rank) -> Span {
        all.between(
            self.edges[owner.index()],
            self.edges[owner.index() + 1],
            self.total(),
        )
    }

    /// The most units in a window whose shards have at most `chunk`.
    pub fn window(&self, chunk: u64) -> u64 {
        let largest = self
            .edges
            .windows(2)
            .map(|pair| pair[1] - pair[0])
            .fold(1, u64::max);
        chunk * self.total() / largest
    }

    fn total(&self) -> u64 {
        self.edges[self.edges.len() - 1]
    }
}

/// A rank that owns `w` of the message moves `1 + (n - 2) w` of it each way. This finds the shares
/// with which all owners take equally long; a rank that takes longer with no share gets none.
fn weights(topology: &Topology) -> Vec<u64> {
    let size = topology.size() as usize;
    if size <= 2 {
        return vec![1; size];
    }
    let speeds = speeds(topology);
    let mut fastest_first = speeds.clone();
    fastest_first.sort_by(|a, b| b.total_cmp(a));
    let spread = (size - 2) as f64;
    let (mut sum, mut time) = (0.0, f64::INFINITY);
    for (owners, speed) in (1..).zip(fastest_first) {
        if speed * time <= 1.0 {
            break;
        }
        sum += speed;
        time = (spread + f64::from(owners)) / sum;
    }
    let weight = |speed: &f64| ((speed * time - 1.0).max(0.0) / spread * WHOLE + 0.5) as u64;
    speeds.iter().map(weight).collect()
}

/// Each rank's speed while all exchange equal chunks with all: that of the busiest thing it uses.
fn speeds(topology: &Topology) -> Vec<f64> {
    const BYTES: u64 = 1 << 20;
    let mut loads = BTreeMap::new();
    let mut uses = vec![Vec::new(); topology.size() as usize];
    for rank in topology.ranks() {
        let mut charge = |resource, time: Time| {
            *loads.entry(resource).or_insert(0.0) += time.moving;
        };
        for peer in topology.ranks().filter(|&peer| peer != rank) {
            let link = Operand {
                place: Place::Link(LinkKey {
                    peer,
                    class: LinkClass(0),
                    lane: 0,
                }),
                wide: false,
                scaled: false,
                weight: 0,
            };
            let exchange = Step {
                count: BYTES,
                stage: 0,
                divides: false,
                arithmetic: None,
                sources: vec![link],
                destinations: vec![link],
            };
            hardware::work(
                topology,
                rank,
                &exchange,
                DataType::U8,
                &mut |resource, time| {
                    uses[rank.index()].push(resource);
                    charge(resource, time);
                },
            );
            hardware::transfer(topology, rank, peer, BYTES, &mut charge);
            if topology.route(rank, peer).kind == crate::RouteKind::Pumped {
                uses[rank.index()].extend(hardware::port_sides(topology, rank, peer));
            }
        }
    }
    let speed = |used: &Vec<_>| {
        let loads = used.iter().filter_map(|resource| loads.get(resource));
        1.0 / loads.copied().fold(f64::MIN_POSITIVE, f64::max)
    };
    uses.iter().map(speed).collect()
}
