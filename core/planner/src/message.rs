//! Send and receive: one message, striped over the lanes of a pair of ranks.

use anyccl_plugin_api::abi::LINK_SLOTS;

use crate::cost::hardware::{self, Time};
use crate::cost::limits;
use crate::expand::cut_into_windows;
use crate::instance::UNIT_BYTES;
use crate::span::Span;
use crate::window::ROLES;
use crate::{
    Cluster, DataType, Lane, LinkClass, LinkKey, Operation, Place, Plan, Rank, Shape, Step,
    Strided, Track,
};

/// The class of every link that carries messages. No algorithm has it.
pub const CLASS: LinkClass = LinkClass(255);
/// The role of sending lanes; receiving lanes have the next. No algorithm has them.
const SEND_ROLE: u8 = u8::MAX - ROLES as u8;

/// The links that a pair of ranks has for messages, in each direction.
pub struct Stripes {
    lanes: u64,
    /// The size of each of their slots.
    pub slot_bytes: u64,
}

impl Stripes {
    /// Leaves room for a rank to exchange messages with all others.
    pub fn between(cluster: &Cluster, a: Rank, b: Rank) -> Self {
        let constraints = cluster.constraints();
        let (share, job_size) = share(cluster.size(), a.0.abs_diff(b.0));
        let [near, far] = [a, b].map(|rank| cluster.placement(rank));
        let useful = match near.host != far.host && near.is_multihomed && far.is_multihomed {
            true => limits::MESSAGE_LANES,
            false => hardware::lanes_to_fill(cluster, a, b),
        };
        let affordable = (share / limits::STRIPE_BYTES).clamp(1, limits::MESSAGE_LANES);
        let lanes = constraints.lanes.map_or(useful.min(affordable), u64::from);
        let largest = limits::largest_chunk(cluster, [a, b].into_iter(), job_size);
        let fitting = (share / lanes).clamp(limits::SMALLEST_MESSAGE_SLOT / 2, largest);
        let annex = limits::annex_share(cluster, a, b);
        let chunk = constraints.chunk_bytes.unwrap_or(fitting - annex);
        Self {
            lanes,
            slot_bytes: (chunk / UNIT_BYTES).max(1) * UNIT_BYTES,
        }
    }

    fn lanes_for(&self, bytes: u64) -> u64 {
        let worthwhile = limits::STRIPE_BYTES.min(self.slot_bytes);
        (bytes / worthwhile).clamp(1, self.lanes)
    }
}

/// The bytes that a pair at some `distance` gets for one slot of each of its lanes, and the size of
/// the job whose chunks it uses.
///
/// Both ends must find the same from their ranks alone, whatever else they send. So the pairs that
/// may be stages of a pipeline are told by their distance round the ranks, and served first.
fn share(size: u32, distance: u32) -> (u64, u32) {
    let peers = u64::from(size - 1).max(1);
    let all = limits::MESSAGE_MEMORY / (2 * LINK_SLOTS as u64);
    let all = all.max(peers * limits::SMALLEST_MESSAGE_SLOT);
    if all / peers >= limits::PIPELINE_SHARE {
        return (all / peers, size);
    }
    let stages = (2..=limits::MOST_PIPELINE_STAGES).filter(|&stages| size.is_multiple_of(stages));
    let mut strides = stages.map(|stages| size / stages).chain([1]);
    let neighbours = strides
        .clone()
        .map(|stride| if 2 * stride == size { 1 } else { 2 });
    let neighbours: u64 = neighbours.sum();
    let each = limits::PIPELINE_SHARE.min(all / 2 / neighbours);
    match strides.any(|stride| stride == distance.min(size - distance)) {
        true => (each, 2),
        false => ((all - each * neighbours) / (peers - neighbours), size),
    }
}

/// The plan of a send or a receive.
pub fn plan(cluster: &Cluster, shape: &Shape, rank: Rank) -> Plan {
    let (peer, sends) = match shape.operation {
        Operation::Send(peer) => (peer, true),
        Operation::Receive(peer) => (peer, false),
        _ => unreachable!("only a send or a receive is a message"),
    };
    let element = shape.data_type.bytes();
    let stripes = Stripes::between(cluster, rank, peer);
    let lanes = stripes.lanes_for(shape.count * element);
    let lane = |index: u64| {
        let stripe = Span::whole(shape).part(index, lanes);
        let link = link(peer, index as u16);
        let loops = cut_into_windows(stripe, stripes.slot_bytes / UNIT_BYTES).map(|run| {
            let buffer = Strided {
                offset: run.first.start * element,
                stride: run.first.count * element,
            };
            let (from, to) = match sends {
                true => (Place::Input(buffer), link),
                false => (link, Place::Output(buffer)),
            };
            run.repeat(vec![Step::copy(run.first.count, from, to)])
        });
        Lane {
            track: Track {
                role: SEND_ROLE + u8::from(!sends),
                index: u64::from(peer.0) << 16 | index,
            },
            phase: u8::from(!sends),
            scratch_bytes: 0,
            loops: loops.collect(),
        }
    };
    Plan {
        pipeline: None,
        algorithm: "message",
        lanes: (0..lanes).map(lane).collect(),
    }
}

/// The time that a message takes: one chunk goes all the way, and the rest follow at the pace of
/// the slowest part.
pub fn seconds(cluster: &Cluster, shape: &Shape, from: Rank, to: Rank) -> f64 {
    let bytes = shape.count * shape.data_type.bytes();
    let stripes = Stripes::between(cluster, from, to);
    let lanes = stripes.lanes_for(bytes);
    let rounds = bytes.div_ceil(lanes * stripes.slot_bytes);
    let chunk = bytes.div_ceil(lanes * rounds);
    let send = Step::copy(chunk, Place::Scratch(0), link(to, 0));
    let receive = Step::copy(chunk, link(from, 0), Place::Scratch(0));
    let mut shared: f64 = 0.0;
    let mut charge = |_, time: Time| shared = shared.max(time.total() * lanes as f64);
    let parts = [
        hardware::work(cluster, from, &send, DataType::U8, &mut charge),
        hardware::transfer(cluster, from, to, 0, chunk, &mut charge),
        hardware::work(cluster, to, &receive, DataType::U8, &mut charge),
    ]
    .map(Time::total);
    let pace = parts.into_iter().fold(shared, f64::max);
    let first = parts.iter().sum::<f64>().max(pace);
    let start = hardware::launch(cluster, from).max(hardware::launch(cluster, to));
    start + hardware::latency(cluster, from, to, 0) + first + (rounds - 1) as f64 * pace
}

fn link(peer: Rank, channel: u16) -> Place {
    Place::Link(LinkKey {
        peer,
        class: CLASS,
        channel,
    })
}
