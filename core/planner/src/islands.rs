use std::ops::Range;

use crate::Rank;

/// The groups of ranks that a faster fabric joins: the hosts, or on a single host, the sets of
/// devices that reach each other's memory.
#[derive(Clone, Debug, Default)]
pub(crate) struct Islands {
    /// All ranks, island by island. Within one, devices that reach each other are neighbours.
    order: Vec<Rank>,
    /// For each rank, its place in `order`.
    positions: Vec<u32>,
    /// For each rank, its island.
    island_of: Vec<u32>,
    ranges: Vec<Range<u32>>,
    /// For each island, the ranks that take turns as its leader.
    leaders: Vec<Vec<Rank>>,
    /// Whether each island is a subtree of the fixed tree over rank numbers, all at one level.
    pub aligned: bool,
    /// Whether odd channels go round the ring the other way.
    pub is_two_way: bool,
    /// On an irregular network: for each position, the one above it in a spanning tree.
    pub parents: Vec<u32>,
    /// See [`Self::merged`]. `None` if no island is attached to another.
    merged: Option<Box<Islands>>,
}

impl Islands {
    /// Takes the ranks of each island, and the leaders of each.
    pub fn new(groups: &[&[Rank]], leaders: Vec<Vec<Rank>>) -> Self {
        let order = groups.concat();
        let mut islands = Self {
            positions: vec![0; order.len()],
            island_of: vec![0; order.len()],
            leaders,
            ..Self::default()
        };
        let mut position = 0;
        for (island, &members) in (0..).zip(groups) {
            let start = position;
            for rank in members {
                islands.positions[rank.index()] = position;
                islands.island_of[rank.index()] = island;
                position += 1;
            }
            islands.ranges.push(start..position);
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

    /// Spans the ranks by a binary tree in each island, whose root hangs from that of the island
    /// that `above` gives.
    pub fn span(&mut self, above: impl Fn(usize) -> usize) {
        for (island, range) in self.ranges.iter().enumerate() {
            self.parents.push(self.ranges[above(island)].start);
            (self.parents).extend((1..range.len() as u32).map(|at| range.start + (at - 1) / 2));
        }
    }

    /// Attaches each island to the one that `carrier` gives, which may be itself.
    pub fn attach(&mut self, carrier: &[u32]) {
        let carrier = |rank: Rank| carrier[self.island_of(rank) as usize];
        let mut order = self.order.clone();
        order.sort_by_key(|&rank| carrier(rank));
        let groups = Vec::from_iter(order.chunk_by(|&a, &b| carrier(a) == carrier(b)));
        let leaders = (groups.iter()).map(|group| self.leaders[carrier(group[0]) as usize].clone());
        self.merged = Some(Box::new(Self::new(&groups, leaders.collect())));
    }

    /// The islands that are not attached. Each also has the ranks of those attached to it, which
    /// never lead it.
    pub fn merged(&self) -> &Self {
        self.merged.as_deref().unwrap_or(self)
    }

    /// Whether the island of `rank` is attached to another.
    pub fn is_attached(&self, rank: Rank) -> bool {
        let merged = self.merged();
        self.island_of(merged.leader(merged.island_of(rank), 0)) != self.island_of(rank)
    }

    pub fn count(&self) -> u32 {
        self.ranges.len() as u32
    }

    pub fn island_of(&self, rank: Rank) -> u32 {
        self.island_of[rank.index()]
    }

    pub fn members(&self, island: u32) -> &[Rank] {
        let range = &self.ranges[island as usize];
        &self.order[range.start as usize..range.end as usize]
    }

    /// The positions of the ranks of some consecutive islands.
    pub fn positions_in(&self, islands: Range<u32>) -> Range<u32> {
        self.ranges[islands.start as usize].start..self.ranges[islands.end as usize - 1].end
    }

    /// The rank that exchanges data with other islands on behalf of `island`, in one channel.
    pub fn leader(&self, island: u32, channel: u32) -> Rank {
        let leaders = &self.leaders[island as usize];
        leaders[channel as usize % leaders.len()]
    }

    /// The rank at `position`, in the order of all ranks with each island rotated by `rotation`,
    /// which lets channels leave an island by different ports.
    pub fn at(&self, position: u32, rotation: u32) -> Rank {
        let range = self.range_of(self.order[position as usize]);
        let within = (position - range.start + rotation) % range.len() as u32;
        self.order[(range.start + within) as usize]
    }

    /// The inverse of [`Self::at`].
    pub fn position(&self, rank: Rank, rotation: u32) -> u32 {
        let range = self.range_of(rank);
        let length = range.len() as u32;
        let within = self.positions[rank.index()] - range.start;
        range.start + (within + length - rotation % length) % length
    }

    fn range_of(&self, rank: Rank) -> &Range<u32> {
        &self.ranges[self.island_of(rank) as usize]
    }
}
