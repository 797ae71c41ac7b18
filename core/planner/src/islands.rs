use std::collections::HashMap;
use std::ops::Range;

use crate::{Rank, RouteKind, Topology};

/// The groups of ranks that a faster fabric joins: the hosts, or on a single host, the sets of
/// devices that reach each other's memory.
#[derive(Debug, Default)]
pub(crate) struct Islands {
    /// All ranks, island by island. Within one, devices that reach each other are neighbours.
    order: Vec<Rank>,
    /// For each rank, its place in `order`.
    positions: Vec<u32>,
    /// For each rank, its island.
    homes: Vec<u32>,
    ranges: Vec<Range<u32>>,
    /// For each island, the ranks that take turns to speak for it.
    leaders: Vec<Vec<Rank>>,
    aligned: bool,
}

impl Islands {
    pub fn find(topology: &Topology) -> Self {
        let fabrics = fabrics(topology);
        let many_hosts = topology.seats.iter().any(|seat| seat.host > 0);
        let key = |rank: Rank| match many_hosts {
            true => topology.seat(rank).host,
            false => fabrics[rank.index()].index(),
        };
        let mut order: Vec<Rank> = topology.ranks().collect();
        order.sort_by_key(|&rank| (key(rank), fabrics[rank.index()]));

        let mut islands = Self {
            positions: vec![0; order.len()],
            homes: vec![0; order.len()],
            ..Self::default()
        };
        let mut position = 0;
        for members in order.chunk_by(|&a, &b| key(a) == key(b)) {
            let start = position;
            for rank in members {
                islands.positions[rank.index()] = position;
                islands.homes[rank.index()] = islands.ranges.len() as u32;
                position += 1;
            }
            islands.ranges.push(start..position);
            let outsider = topology.ranks().find(|&rank| key(rank) != key(members[0]));
            islands.leaders.push(leaders(topology, members, outsider));
        }
        let width = islands.ranges[0].len();
        let fits = |(index, range): (usize, &Range<u32>)| {
            range.start as usize == index * width && range.len() <= width
        };
        islands.aligned = order.is_sorted()
            && (islands.ranges.len() == 1 || width.is_power_of_two())
            && islands.ranges.iter().enumerate().all(fits);
        islands.order = order;
        islands
    }

    pub fn count(&self) -> u32 {
        self.ranges.len() as u32
    }

    /// The island of `rank`.
    pub fn home(&self, rank: Rank) -> u32 {
        self.homes[rank.index()]
    }

    pub fn members(&self, island: u32) -> &[Rank] {
        let range = &self.ranges[island as usize];
        &self.order[range.start as usize..range.end as usize]
    }

    /// How many ranks some consecutive islands have together.
    pub fn ranks_in(&self, islands: Range<u32>) -> u32 {
        self.ranges[islands.end as usize - 1].end - self.ranges[islands.start as usize].start
    }

    /// The rank that speaks for `island` in one copy of an algorithm.
    pub fn leader(&self, island: u32, copy: u32) -> Rank {
        let leaders = &self.leaders[island as usize];
        leaders[copy as usize % leaders.len()]
    }

    /// Whether each island is a subtree of the fixed tree over rank numbers, all at one level.
    pub fn aligned(&self) -> bool {
        self.aligned
    }

    /// The rank at `position`, in a line of all ranks with each island rotated by `turn`. Rotation
    /// lets the copies of an algorithm leave an island by different ports.
    pub fn at(&self, position: u32, turn: u32) -> Rank {
        let range = self.range_of(self.order[position as usize]);
        let within = (position - range.start + turn) % range.len() as u32;
        self.order[(range.start + within) as usize]
    }

    /// The inverse of [`Self::at`].
    pub fn position(&self, rank: Rank, turn: u32) -> u32 {
        let range = self.range_of(rank);
        let length = range.len() as u32;
        let within = self.positions[rank.index()] - range.start;
        range.start + (within + length - turn % length) % length
    }

    fn range_of(&self, rank: Rank) -> &Range<u32> {
        &self.ranges[self.home(rank) as usize]
    }
}

/// For each rank, the first rank of its host that it exchanges with in its own device's memory.
fn fabrics(topology: &Topology) -> Vec<Rank> {
    let mut firsts = HashMap::<usize, Vec<Rank>>::new();
    let on_host = |rank| topology.member(rank).device.is_host;
    let joins = |a, b| (on_host(a) && on_host(b)) || topology.route(a, b).kind == RouteKind::Device;
    let fabric = |rank: Rank| {
        let firsts = firsts.entry(topology.seat(rank).host).or_default();
        let joined = firsts.iter().copied().find(|&first| joins(first, rank));
        joined.unwrap_or_else(|| {
            firsts.push(rank);
            rank
        })
    };
    topology.ranks().map(fabric).collect()
}

/// The members whose way out is at least half as fast as the best, with distinct ports first.
fn leaders(topology: &Topology, members: &[Rank], outsider: Option<Rank>) -> Vec<Rank> {
    let Some(outsider) = outsider else {
        return members.to_vec();
    };
    let way_out = |rank| topology.ports_between(rank, outsider).0;
    let speed = |rank| {
        let member = topology.member(rank);
        member.ports[way_out(rank)]
            .speed
            .min(member.device.host_speed)
    };
    let best = members.iter().map(|&rank| speed(rank)).max().unwrap_or(0);
    let mut users = HashMap::new();
    let mut leaders = Vec::new();
    for &rank in members.iter().filter(|&&rank| speed(rank) >= best / 2) {
        let earlier = users
            .entry(topology.seat(rank).ports[way_out(rank)])
            .or_insert(0);
        leaders.push((*earlier, rank));
        *earlier += 1;
    }
    leaders.sort();
    leaders.into_iter().map(|(_, rank)| rank).collect()
}
