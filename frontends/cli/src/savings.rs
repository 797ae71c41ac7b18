//! What the cost model expects of compression, for `anyccl plan --data`.

use anyccl::planner::{Graph, Policy, RouteKind, Shape, Topology};
use anyccl::{Rank, Settings};
use anyccl_codec::{Capacity, Codec, SMALLEST_CHUNK, Trial};
use anyccl_plans::simulate;
use anyhow::Result;
use serde::Serialize;

use crate::bench::{Case, Data, sample};

/// The bytes a second that the codec is taken to encode.
const CODEC_SPEED: f64 = 6e9;

/// Compression of one call.
#[derive(Serialize)]
pub struct Savings {
    /// The part of its size that the input keeps. Partial sums may keep more.
    pub ratio: f64,
    /// What rank 0 gives to networks, and what compression takes off that.
    pub network_bytes: u64,
    pub bytes_saved: u64,
    /// The time of the same algorithm, on wires that seem that much faster.
    pub simulated_us: Option<f64>,
}

pub fn predict(
    topology: &Topology,
    settings: &Settings,
    (case, shape): (&Case, &Shape),
    data: &Data,
) -> Result<Savings> {
    let sample = sample(case, data)?;
    let trial = Trial {
        bytes: sample.len(),
        frame_bytes: Codec::default().encode(&sample).len().min(sample.len()),
        seconds: sample.len() as f64 / CODEC_SPEED,
        is_alone: false,
    };
    let ratio = trial.frame_bytes as f64 / trial.bytes as f64;
    // As on `tcp`, each stream has a thread for each direction.
    let rank = Rank(0);
    let ports = &topology.member(rank).ports;
    let streams = ports.iter().filter(|port| !port.mapped);
    let threads = 2.0 * f64::from(streams.fold(1, |most, port| port.streams.max(most)));
    let gain = |speed: u64| {
        let speed = speed as f64;
        trial.gain(Capacity {
            speed,
            threads,
            coders: threads,
            copies: true,
        })
    };
    let is_used = |speed| settings.compression().unwrap_or(gain(speed) > 0.0);

    let choice = topology.choose(shape)?;
    let (mut network_bytes, mut compressed_bytes) = (0u64, 0u64);
    for each in choice.plan(rank).lanes.iter().flat_map(|lane| &lane.loops) {
        for step in &each.steps {
            for ((link, sends), operand) in step.link_operands() {
                let route = topology.route(rank, link.peer);
                let port = ports.iter().find(|port| port.transport == route.transport);
                let Some(port) = port.filter(|_| sends && route.kind == RouteKind::Pumped) else {
                    continue;
                };
                let chunk = step.count * operand.element_bytes(shape.data_type);
                let bytes = chunk.saturating_mul(each.rounds);
                network_bytes = network_bytes.saturating_add(bytes);
                if chunk >= SMALLEST_CHUNK as u64 && is_used(port.speed) {
                    compressed_bytes = compressed_bytes.saturating_add(bytes);
                }
            }
        }
    }

    let seeming = |speed: &mut u64| {
        let wire = trial.bytes as f64 / *speed as f64;
        if compressed_bytes > 0 && is_used(*speed) {
            *speed = (trial.bytes as f64 / (wire - gain(*speed))) as u64;
        }
    };
    let mut members = Vec::from_iter(topology.ranks().map(|rank| topology.member(rank).clone()));
    let ports = members.iter_mut().flat_map(|member| &mut member.ports);
    (ports.filter(|port| !port.mapped)).for_each(|port| seeming(&mut port.speed));
    let mut graph: Graph = topology.graph().clone();
    for network in &mut graph.networks {
        let wires = network.ports.iter_mut().map(|port| &mut port.wire);
        (wires.chain(&mut network.uplinks)).for_each(|wire| seeming(&mut wire.speed));
    }
    let policy = Policy {
        algorithms: choice.algorithm().into(),
        ..settings.policy()
    };
    let topology = Topology::on(members, graph, policy, anyccl_plan_simulator::seconds)?;
    let simulation = simulate(&topology, shape);
    Ok(Savings {
        ratio,
        network_bytes,
        bytes_saved: (compressed_bytes as f64 * (1.0 - ratio)) as u64,
        simulated_us: simulation.ok().map(|each| each.time.as_secs_f64() * 1e6),
    })
}
