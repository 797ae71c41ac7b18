//! Groups the ranks of a cluster into islands, picks the leaders of each, and attaches the slow
//! islands to fast ones.

use std::collections::HashMap;

use anyccl_planner::{Cluster, FEW_RANKS, Islands, Rank, RouteKind};

use crate::islands;
use crate::layout::{Layout, lay_out};
use crate::router::Router;

/// The most islands that are attached to one. Each takes two links of every leader there.
const MOST_ATTACHED: usize = 8;
/// Attaching adds two hops, so it must make long calls this many times faster.
const WORTH_OF_ATTACHING: f64 = 1.25;

pub(crate) fn find_islands(cluster: &Cluster, router: &Router) -> Islands {
    let fabrics = fabrics(cluster);
    let many_hosts = cluster.ranks().any(|rank| cluster.placement(rank).host > 0);
    let layout = lay_out(cluster, router);
    let place = |host| {
        let in_ring = |layout: &Layout| layout.order.iter().position(|&each| each == host);
        layout.as_ref().and_then(in_ring).unwrap_or(host)
    };
    let key = |rank: Rank| match many_hosts {
        true => place(cluster.placement(rank).host),
        false => fabrics[rank.index()].index(),
    };
    let mut order: Vec<Rank> = cluster.ranks().collect();
    order.sort_by_key(|&rank| (key(rank), fabrics[rank.index()]));
    let groups: Vec<&[Rank]> = order.chunk_by(|&a, &b| key(a) == key(b)).collect();
    let leaders = groups.iter().map(|members| {
        let outsider = cluster.ranks().find(|&rank| key(rank) != key(members[0]));
        leaders(cluster, members, outsider)
    });
    let (leaders, speeds): (Vec<_>, Vec<_>) = leaders.unzip();
    let mut islands = islands::new(&groups, leaders);
    if let Some(layout) = &layout {
        islands.is_two_way = layout.is_two_way;
        islands::span(&mut islands, |island| {
            place(layout.parents[layout.order[island]])
        });
    } else if many_hosts
        && cluster.size() > FEW_RANKS
        && !cluster.constraints().reproducible
        && let Some(carriers) = carriers(&speeds)
    {
        islands::attach(&mut islands, &carriers);
    }
    islands
}

/// For islands of these speeds, the one that each is attached to, if attaching any is worthwhile.
///
/// An island that takes part in the exchange moves nearly twice the message each way. One that is
/// attached moves it once, and so does its carrier for it.
fn carriers(speeds: &[u64]) -> Option<Vec<u32>> {
    let mut sorted = speeds.to_vec();
    sorted.sort_unstable();
    let time = |attached: usize| {
        let others = sorted.len() - attached;
        let moved = 2.0 - 2.0 / others as f64 + attached.div_ceil(others) as f64;
        (moved / sorted[attached].max(1) as f64).max(1.0 / sorted[0].max(1) as f64)
    };
    let attached = (1..sorted.len())
        .filter(|&count| count <= MOST_ATTACHED * (sorted.len() - count))
        .filter(|&count| sorted[count - 1] < sorted[count])
        .filter(|&count| time(count) * WORTH_OF_ATTACHING <= time(0))
        .min_by(|&a, &b| time(a).total_cmp(&time(b)))?;
    let mut carriers = Vec::from_iter(0..speeds.len() as u32);
    let (fast, slow): (Vec<u32>, Vec<u32>) =
        (carriers.iter()).partition(|&&island| speeds[island as usize] >= sorted[attached]);
    // The first goes to the island before it, which keeps their blocks in order.
    let turns = fast.iter().cycle().skip(slow[0].saturating_sub(1) as usize);
    for (&island, &carrier) in slow.iter().zip(turns) {
        carriers[island as usize] = carrier;
    }
    Some(carriers)
}

/// For each rank, the first rank of its host that it exchanges with in its own device's memory.
fn fabrics(cluster: &Cluster) -> Vec<Rank> {
    let mut firsts = HashMap::<usize, Vec<Rank>>::new();
    let on_host = |rank| cluster.member(rank).device.is_host;
    let joins = |a, b| (on_host(a) && on_host(b)) || cluster.route(a, b).kind == RouteKind::Device;
    let fabric = |rank: Rank| {
        let firsts = firsts.entry(cluster.placement(rank).host).or_default();
        let joined = firsts.iter().copied().find(|&first| joins(first, rank));
        joined.unwrap_or_else(|| {
            firsts.push(rank);
            rank
        })
    };
    cluster.ranks().map(fabric).collect()
}

/// The members whose port towards `outsider` is at least half as fast as the best, with distinct
/// ports first, and what they carry together.
fn leaders(cluster: &Cluster, members: &[Rank], outsider: Option<Rank>) -> (Vec<Rank>, u64) {
    let Some(outsider) = outsider else {
        return (members.to_vec(), 0);
    };
    let port = |rank| cluster.port_to(rank, outsider);
    let speed = |rank| u64::min(port(rank).0.speed, cluster.member(rank).device.host_speed);
    let best = members.iter().map(|&rank| speed(rank)).max().unwrap_or(0);
    let mut users = HashMap::new();
    let mut leaders = Vec::new();
    let mut together: u64 = 0;
    for &rank in members.iter().filter(|&&rank| speed(rank) >= best / 2) {
        let (earlier, left) = users.entry(port(rank).1).or_insert((0, port(rank).0.speed));
        leaders.push((*earlier, rank));
        *earlier += 1;
        together = together.saturating_add(speed(rank).min(*left));
        *left = left.saturating_sub(speed(rank));
    }
    leaders.sort();
    (leaders.iter().map(|&(_, rank)| rank).collect(), together)
}
