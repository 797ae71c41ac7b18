use std::ops::Range;

use crate::Rank;

/// The groups of ranks that a faster fabric joins: the hosts, or on a single host, the sets of
/// devices that reach each other's memory.
#[derive(Clone, Debug, Default)]
pub struct Islands {
    /// All ranks, island by island. Within one, devices that reach each other are neighbours.
    pub order: Vec<Rank>,
    /// For each rank, its place in `order`.
    pub positions: Vec<u32>,
    /// For each rank, its island.
    pub island_of: Vec<u32>,
    /// For each island, its part of `order`.
    pub ranges: Vec<Range<u32>>,
    /// For each island, the ranks that take turns as its leader.
    pub leaders: Vec<Vec<Rank>>,
    /// Whether each island is a subtree of the fixed tree over rank numbers, all at one level.
    pub aligned: bool,
    /// Whether odd channels go round the ring the other way.
    pub is_two_way: bool,
    /// On an irregular network: for each position, the one above it in a spanning tree.
    pub parents: Vec<u32>,
    /// See [`Self::merged`]. `None` if no island is attached to another.
    pub merged: Option<Box<Islands>>,
}

impl Islands {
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

    /// How many there are.
    pub fn count(&self) -> u32 {
        self.ranges.len() as u32
    }

    /// The number of the island of `rank`.
    pub fn island_of(&self, rank: Rank) -> u32 {
        self.island_of[rank.index()]
    }

    /// The ranks of an island, in order.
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
