//! How much of a window each rank owns in two-shot.

use std::collections::BTreeMap;

use super::hardware::{self, Time};
use crate::{Cluster, DataType, LinkClass, LinkKey, Place, RouteKind, Step};

/// The weight of a rank that owns everything.
const WHOLE: f64 = 1024.0;

/// A rank that owns `w` of the message moves `1 + (n - 2) w` of it each way. This finds the shares
/// with which all owners take equally long; a rank that takes longer with no share gets none.
pub(crate) fn shard_weights(cluster: &Cluster) -> Vec<u64> {
    let size = cluster.size() as usize;
    if size <= 2 {
        return vec![1; size];
    }
    let speeds = speeds(cluster);
    let mut fastest_first = speeds.clone();
    fastest_first.sort_by(|a, b| b.total_cmp(a));
    let spread = (size - 2) as f64;
    let mut sum = 0.0;
    let mut time = f64::INFINITY;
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
fn speeds(cluster: &Cluster) -> Vec<f64> {
    const BYTES: u64 = 1 << 20;
    let mut loads = BTreeMap::new();
    let mut uses = vec![Vec::new(); cluster.size() as usize];
    for rank in cluster.ranks() {
        let mut charge = |resource, time: Time| {
            *loads.entry(resource).or_insert(0.0) += time.moving;
        };
        for peer in cluster.ranks().filter(|&peer| peer != rank) {
            let link = Place::Link(LinkKey {
                peer,
                class: LinkClass(0),
                channel: 0,
            });
            let exchange = Step::copy(BYTES, link, link);
            let mut charge_own = |resource, time| {
                uses[rank.index()].push(resource);
                charge(resource, time);
            };
            hardware::work(cluster, rank, &exchange, DataType::U8, &mut charge_own);
            hardware::transfer(cluster, rank, peer, 0, BYTES, &mut charge);
            if cluster.route(rank, peer).kind == RouteKind::Pumped {
                uses[rank.index()].extend(hardware::port_sides(cluster, rank, peer));
            }
        }
    }
    let speed = |used: &Vec<_>| {
        let loads = used.iter().filter_map(|resource| loads.get(resource));
        1.0 / loads.copied().fold(f64::MIN_POSITIVE, f64::max)
    };
    uses.iter().map(speed).collect()
}
