//! Which islands hand their part of a call to their vendor's library, and which calls they hand.
//!
//! Here an island is the ranks that one vendor communicator joins, or else a single rank. The
//! first ranks of each island are *owners*, as many as the smallest island has. The owners with the
//! same place form a *rail*, which carries their share of a call between the islands.

mod offer;
mod segment;

pub use offer::{Offer, Willingness, vendor_islands};
pub use segment::{Location, Move, Segment};

use crate::instance::UNIT_BYTES;
use crate::{DataType, Error, Operation, Rank, Reducer, RouteKind, Shape, Topology};

/// How the ranks of a communicator share calls with vendors' libraries.
#[derive(Debug)]
pub struct Handover {
    islands: Vec<Vec<Rank>>,
    /// For each rank, its island and its place there.
    seats: Vec<(u32, u32)>,
    /// For each rail, the ranks whose blocks it carries: by place, then by island.
    loads: Vec<Vec<Rank>>,
    /// The first rail, which stands for all in the cost model.
    rail: Topology,
    always: bool,
}

/// Who runs a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// anyccl, by its own plan.
    Own,
    /// The vendor's library alone.
    Vendor,
    /// Both, in segments that take this many elements of each block.
    Phases(u64),
}

/// What a rail carries of one segment, at the least and at the most.
const SEGMENT_BYTES: [u64; 2] = [1 << 20, 32 << 20];
/// With a set chunk size, a rail carries this many chunks of a segment.
const CHUNKS_IN_SEGMENT: u64 = 4;
/// Estimates of what a vendor's library takes for a group, and for each call in it.
const VENDOR_GROUP: f64 = 15e-6;
const VENDOR_CALL: f64 = 1e-6;
/// An estimate of what it takes to pass a segment from one stream to the other, and back.
const CHANGE_OF_STREAM: f64 = 15e-6;
/// The model knows nothing of what vendors gain from their switches, so a near tie goes to them.
const BENEFIT_OF_DOUBT: f64 = 1.25;

impl Handover {
    /// `served` are the islands whose libraries have started, each with its ranks in order. With
    /// `always`, the cost model never keeps a call from them.
    pub fn new(topology: &Topology, served: &[Vec<Rank>], always: bool) -> Result<Self, Error> {
        let mut alone = vec![true; topology.size() as usize];
        served
            .iter()
            .flatten()
            .for_each(|r| alone[r.index()] = false);
        let alone = topology.ranks().filter(|rank| alone[rank.index()]);
        let mut islands: Vec<_> = alone.map(|rank| vec![rank]).collect();
        islands.extend_from_slice(served);
        islands.sort();

        let mut seats = vec![(0, 0); topology.size() as usize];
        let mut loads = vec![Vec::new(); islands.iter().map(Vec::len).min().unwrap_or(1)];
        let rails = loads.len();
        for (island, members) in (0..).zip(&islands) {
            for (place, &rank) in (0..).zip(members) {
                seats[rank.index()] = (island, place);
                loads[place as usize % rails].push(rank);
            }
        }
        for load in &mut loads {
            load.sort_by_key(|rank| seats[rank.index()].1);
        }
        let owners = islands
            .iter()
            .map(|ranks| topology.member(ranks[0]).clone());
        Ok(Self {
            rail: Topology::new(owners.collect(), topology.policy().clone())?,
            islands,
            seats,
            loads,
            always,
        })
    }

    /// Whether one library serves all ranks.
    pub fn is_one_island(&self) -> bool {
        self.islands.len() == 1
    }

    /// The ranks of the island of `rank`, in the order of their places.
    pub fn island(&self, rank: Rank) -> &[Rank] {
        &self.islands[self.seats[rank.index()].0 as usize]
    }

    /// The ranks of the rail of `rank`, in their order there. Empty unless it is an owner.
    pub fn rail(&self, rank: Rank) -> Vec<Rank> {
        let place = self.seats[rank.index()].1 as usize;
        let islands = self.islands.iter().filter(|_| place < self.loads.len());
        islands.map(|members| members[place]).collect()
    }

    /// Who runs a call. All of its ranks get the same answer.
    pub fn way(&self, topology: &Topology, shape: &Shape) -> Way {
        use DataType::*;
        // Vendors differ on the format of 8-bit floats, and older GPUs cannot reduce them.
        if matches!(shape.data_type, F8E4M3 | F8E5M2) {
            return Way::Own;
        }
        // NCCL scales the inputs of an average first, which loses small values and rounds large
        // ones. No library promises what its maximum and minimum do with a NaN.
        let reducer = shape.operation.reducer();
        if shape.has_floats()
            && matches!(
                reducer,
                Some(Reducer::Average | Reducer::Max | Reducer::Min)
            )
        {
            return Way::Own;
        }
        if self.is_one_island() {
            return Way::Vendor;
        }
        // An integer average truncates, so it cannot be made of the islands' averages.
        if reducer == Some(Reducer::Average) || shape.operation.peer().is_some() {
            return Way::Own;
        }
        let [least, most] = match topology.policy().chunk_bytes {
            Some(chunk) => [(chunk * CHUNKS_IN_SEGMENT).min(SEGMENT_BYTES[1]); 2],
            None => SEGMENT_BYTES,
        };
        let budgets = (0..).map(|step| least << step).take_while(|&b| b <= most);
        let ways = budgets.map(|budget| {
            let length = self.length(shape, budget);
            (length, self.seconds(topology, shape, length))
        });
        let own = || topology.estimate(shape, Rank(0)).as_secs_f64();
        match ways.min_by(|a, b| a.1.total_cmp(&b.1)) {
            Some((length, time)) if self.always || time <= own() * BENEFIT_OF_DOUBT => {
                Way::Phases(length)
            }
            _ => Way::Own,
        }
    }

    /// How much of each block a segment takes, if a rail is to carry `budget` bytes of it.
    fn length(&self, shape: &Shape, budget: u64) -> u64 {
        let (units, unit) = (budget / UNIT_BYTES, UNIT_BYTES / shape.data_type.bytes());
        let length = match shape.operation {
            Operation::ReduceScatter(_) | Operation::AllGather => {
                (units / self.loads[0].len() as u64).max(1) * unit
            }
            _ => units.max(1) * unit * self.loads.len() as u64,
        };
        length.min(shape.count)
    }

    /// The time of the phases, as the first owner of the largest island sees them.
    fn seconds(&self, topology: &Topology, shape: &Shape, length: u64) -> f64 {
        let largest = self.islands.iter().max_by_key(|members| members.len());
        let largest = largest.expect("there are ranks");
        let segment = self.segment(shape, length, 0, largest[0]);
        let speeds = self.islands.iter().filter(|m| m.len() > 1).map(|members| {
            let device = &topology.member(members[0]).device;
            device.peer_speed.max(device.host_speed)
        });
        let speed = speeds.min().unwrap_or(1).max(1) as f64;
        let in_island = |moves: &[Move]| {
            let each = moves.iter().map(|Move { shape, .. }| {
                let (inputs, outputs) = shape.operation.blocks(largest.len() as u32);
                let bytes = shape.count * shape.data_type.bytes() * inputs.max(outputs);
                VENDOR_CALL + bytes as f64 / speed
            });
            VENDOR_GROUP + each.sum::<f64>()
        };
        let inside = in_island(&segment.inward) + in_island(&segment.outward);
        // All but the first differ only in their roots, so the last stands for them.
        let time = |each: &Move| self.rail.estimate(&each.shape, Rank(0)).as_secs_f64();
        let across = segment.across.split_first().map_or(0.0, |(first, rest)| {
            time(first) + rest.last().map_or(0.0, time) * rest.len() as f64
        });
        let across = CHANGE_OF_STREAM + across * self.rails_on_one_port(topology);
        inside + across + (shape.count.div_ceil(length) - 1) as f64 * inside.max(across)
    }

    fn rails_on_one_port(&self, topology: &Topology) -> f64 {
        let sharing = self.islands.iter().enumerate().map(|(island, members)| {
            let next = &self.islands[(island + 1) % self.islands.len()];
            let pairs = members.iter().zip(next).take(self.loads.len());
            let pumped = pairs.filter(|&(&a, &b)| topology.route(a, b).kind == RouteKind::Pumped);
            let ports =
                pumped.map(|(&a, &b)| topology.placement(a).ports[topology.ports_between(a, b).0]);
            let mut ports: Vec<_> = ports.collect();
            ports.sort_unstable();
            ports.chunk_by(|a, b| a == b).map(<[_]>::len).max()
        });
        sharing.flatten().max().unwrap_or(1) as f64
    }
}
