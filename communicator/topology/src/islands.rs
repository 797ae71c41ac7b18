//! Fills in the planner's tables of islands.

use std::ops::Range;

use anyccl_planner::{Islands, Rank};

/// Takes the ranks of each island, and the leaders of each.
pub fn new(groups: &[&[Rank]], leaders: Vec<Vec<Rank>>) -> Islands {
    let order = groups.concat();
    let mut islands = Islands {
        positions: vec![0; order.len()],
        island_of: vec![0; order.len()],
        leaders,
        ..Islands::default()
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
pub fn span(islands: &mut Islands, above: impl Fn(usize) -> usize) {
    for (island, range) in islands.ranges.iter().enumerate() {
        islands.parents.push(islands.ranges[above(island)].start);
        (islands.parents).extend((1..range.len() as u32).map(|at| range.start + (at - 1) / 2));
    }
}

/// Attaches each island to the one that `carrier` gives, which may be itself.
pub fn attach(islands: &mut Islands, carrier: &[u32]) {
    let carrier = |rank: Rank| carrier[islands.island_of(rank) as usize];
    let mut order = islands.order.clone();
    order.sort_by_key(|&rank| carrier(rank));
    let groups = Vec::from_iter(order.chunk_by(|&a, &b| carrier(a) == carrier(b)));
    let leaders = (groups.iter()).map(|group| islands.leaders[carrier(group[0]) as usize].clone());
    islands.merged = Some(Box::new(new(&groups, leaders.collect())));
}
