//! Groups the ranks of a cluster into islands, and picks the leaders of each.

use std::collections::HashMap;

use crate::islands::Islands;
use crate::layout::{Layout, lay_out};
use crate::{Cluster, Rank, RouteKind};

pub(crate) fn find_islands(cluster: &Cluster) -> Islands {
    let fabrics = fabrics(cluster);
    let many_hosts = cluster.ranks().any(|rank| cluster.placement(rank).host > 0);
    let layout = lay_out(cluster);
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
    let mut islands = Islands::new(&groups, leaders.collect());
    if let Some(layout) = &layout {
        islands.is_two_way = layout.is_two_way;
        islands.span(|island| place(layout.parents[layout.order[island]]));
    }
    islands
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
/// ports first.
fn leaders(cluster: &Cluster, members: &[Rank], outsider: Option<Rank>) -> Vec<Rank> {
    let Some(outsider) = outsider else {
        return members.to_vec();
    };
    let port = |rank| cluster.port_to(rank, outsider);
    let speed = |rank| u64::min(port(rank).0.speed, cluster.member(rank).device.host_speed);
    let best = members.iter().map(|&rank| speed(rank)).max().unwrap_or(0);
    let mut users = HashMap::new();
    let mut leaders = Vec::new();
    for &rank in members.iter().filter(|&&rank| speed(rank) >= best / 2) {
        let earlier = users.entry(port(rank).1).or_insert(0);
        leaders.push((*earlier, rank));
        *earlier += 1;
    }
    leaders.sort();
    leaders.into_iter().map(|(_, rank)| rank).collect()
}
