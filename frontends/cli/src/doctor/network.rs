//! The graph of the network, as a job of these ranks would measure it.

use std::io::{self, Write};
use std::time::Duration;

use anyccl::planner::{Graph, Member, Policy, Topology, Wire};
use anyccl::{Communicator, Device, Rank, Runtime, UniqueId};
use anyhow::Result;

use super::report::rate;
use super::tree::Tree;
use super::within;

/// What `anyccl plan` needs of a cluster.
#[derive(Default)]
pub struct Network {
    pub members: Vec<Member>,
    pub graph: Graph,
}

/// Every rank must call it. The inner error is that of the job's own communicator.
pub fn measure(
    runtime: &Runtime,
    device: &Device,
    tree: &Tree,
    timeout: Duration,
) -> Result<Result<Network>> {
    let runtime = runtime.with_settings(runtime.settings().for_probe(timeout));
    let (rank, size) = (tree.0.rank(), tree.0.size());
    let id = (rank == Rank(0)).then(|| runtime.unique_id()).transpose()?;
    let id: Vec<u8> = tree.broadcast(id.map(|id| id.to_bytes().into()))?;
    let device = device.clone();
    Ok(within(2 * timeout, move || {
        let id = UniqueId::from_bytes(id[..].try_into()?)?;
        let comm = Communicator::join(&runtime, &device, &id, rank, size)?;
        let topology = comm.topology();
        let members = topology.ranks().map(|rank| topology.member(rank).clone());
        Ok(Network {
            graph: comm.measure_network()?,
            members: members.collect(),
        })
    }))
}

impl Network {
    /// In Graphviz's language.
    pub fn drawing(&self) -> Result<String> {
        let (members, graph) = (self.members.clone(), self.graph.clone());
        let simulator = anyccl_plan_simulator::seconds;
        let topology = Topology::on(members, graph, Policy::default(), simulator)?;
        Ok(anyccl_plans::graphviz(&topology))
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let line = |name: String, wire: Wire| {
            let (speed, latency) = (rate(wire.speed as f64), f64::from(wire.latency_ns) / 1e3);
            format!("{name:34}{speed:>13} {latency:9.1} us")
        };
        let networks = self.graph.networks.iter();
        for network in networks.filter(|each| each.ports.len() > 1) {
            let count = network.ports.len();
            writeln!(out, "A {} network of {count} hosts:", network.transport)?;
            for site in 0..network.uplinks.len().max(1) {
                if let Some(&uplink) = network.uplinks.get(site) {
                    writeln!(out, "{}", line(format!("  site {site}'s uplink"), uplink))?;
                }
                for port in network.ports.iter().filter(|port| port.site == site) {
                    let name = format!("    {} {}", port.host, port.name);
                    writeln!(out, "{}", line(name, port.wire))?;
                }
            }
            writeln!(out)?;
        }
        Ok(())
    }
}
