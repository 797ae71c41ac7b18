//! Numbers the hosts, devices and ports that ranks report, and picks what runs each rank's plans.

use std::collections::HashMap;
use std::hash::Hash;

use anyccl_planner::{DeviceModel, Executor, Member, Placement};

use crate::Graph;

/// It also fills `hosts` with the number of each host.
pub fn placements<'a>(
    members: &'a [Member],
    graph: &Graph,
    hosts: &mut HashMap<&'a String, usize>,
) -> Vec<Placement> {
    let mut devices = HashMap::new();
    let mut ports = HashMap::new();
    let mut networks = HashMap::new();
    let mut on_device = vec![0; members.len()];
    let mut on_host = vec![0; members.len()];
    let mut in_process = HashMap::new();
    let mut placements = Vec::with_capacity(members.len());
    for member in members {
        let host = number(hosts, &member.host);
        let DeviceModel { plugin, id, .. } = &member.device;
        let device = number(&mut devices, (host, plugin, id));
        on_host[host] += 1;
        on_device[device] += 1;
        *in_process.entry((device, member.process)).or_insert(0) += 1;
        let own = member.ports.iter();
        placements.push(Placement {
            host,
            host_ranks: 0,
            device,
            ports: (own.clone())
                .map(|port| number(&mut ports, (host, &port.transport, &port.name)))
                .collect(),
            networks: own
                .map(|port| number(&mut networks, (&port.transport, &port.domain)))
                .collect(),
            is_multihomed: graph.multihomed.contains(&member.host),
            executor: Executor::Host,
            takes_turns: false,
        });
    }
    for (placement, member) in placements.iter_mut().zip(members) {
        placement.host_ranks = on_host[placement.host];
        if member.device.is_host {
            continue;
        }
        let threads = in_process[&(placement.device, member.process)];
        placement.takes_turns = member.device.time_sliced && on_device[placement.device] > threads;
        // Streams of one process can share a hardware queue, where one's wait holds up the other.
        placement.executor = match member.device.fused && (!placement.takes_turns || threads > 1) {
            true => Executor::Fused,
            false => Executor::Basic,
        };
    }
    placements
}

fn number<K: Hash + Eq>(known: &mut HashMap<K, usize>, key: K) -> usize {
    let next = known.len();
    *known.entry(key).or_insert(next)
}
