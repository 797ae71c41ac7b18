//! Shares a rank's memory among the algorithms. Links live as long as the communicator, so each
//! algorithm has one slot size and a most number of copies for calls of all sizes.

use super::choice::{objection, plainest, tune};
use super::limits;
use super::profile::Profile;
use crate::algorithms::{ALGORITHMS, MOST_DIRECT_RANKS};
use crate::call::{Call, UNIT_BYTES};
use crate::{DataType, Operation, Reducer, Shape, Topology};

/// What an algorithm may use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    pub copies: u32,
    pub slot_bytes: u64,
}

const LEAST: Room = Room {
    copies: 1,
    slot_bytes: limits::SMALLEST_SLOT,
};

/// The room of `ALGORITHMS[algorithm]`.
pub(crate) fn room(topology: &Topology, algorithm: usize) -> Room {
    let rooms = topology.memo.rooms.get_or_init(|| share_out(topology));
    rooms.get(algorithm).copied().unwrap_or(LEAST)
}

fn share_out(topology: &Topology) -> Vec<Room> {
    let large = Shape {
        operation: Operation::AllReduce(Reducer::Sum),
        data_type: DataType::F32,
        count: limits::LARGE_MESSAGE / 4,
    };
    let growth = u64::from(topology.size()).div_ceil(limits::RANKS_AT_BASE_MEMORY);
    let growth = growth.min(limits::MOST_MEMORY_GROWTH);
    let modest = growth * limits::OTHER_MEMORY / (ALGORITHMS.len() as u64 - 1);
    let mut rooms = vec![LEAST; ALGORITHMS.len()];
    let mut contenders = Vec::new();
    for (index, algorithm) in ALGORITHMS.iter().enumerate() {
        if algorithm.is_direct() && topology.size() > MOST_DIRECT_RANKS {
            continue;
        }
        let call = Call::new(topology, large, index);
        rooms[index] = fit(&call, modest).0;
        if objection(&call).is_none() {
            contenders.push((index, fit(&call, growth * limits::FAVOURITE_MEMORY)));
        }
    }
    if let Some((index, (room, _))) = plainest(contenders, |(_, (_, seconds))| *seconds) {
        rooms[index] = room;
    }
    rooms
}

/// The best use of `memory` for a call, and the time that it then takes.
fn fit(call: &Call, memory: u64) -> (Room, f64) {
    let (topology, policy) = (call.topology, call.topology.policy());
    let profile = Profile::of(call);
    let mut largest = limits::largest_chunk(topology, topology.ranks());
    if call.algorithm().is_for_latency() && topology.size() > 1 {
        largest /= limits::LATENCY_SLOT_DIVISOR;
    }
    let neighbours = topology.ranks().zip(topology.ranks().skip(1));
    let annex = neighbours.map(|(a, b)| limits::annex_share(topology, a, b));
    largest -= annex.max().unwrap_or(0);
    let fitting = |copies| (memory / profile.slots(copies).max(1)).min(largest);
    let attempt = |copies: u32| {
        let slot_bytes = policy
            .chunk_bytes
            .unwrap_or(fitting(copies))
            .max(limits::SMALLEST_SLOT);
        let room = Room {
            copies,
            slot_bytes: slot_bytes / UNIT_BYTES * UNIT_BYTES,
        };
        (room, tune(call, &profile, room).seconds)
    };
    if let Some(copies) = policy.lanes {
        return attempt(copies);
    }
    let affordable = limits::COPIES
        .into_iter()
        .filter(|&copies| fitting(copies) >= limits::SMALLEST_SHARED_SLOT);
    plainest(affordable.map(attempt).collect(), |(_, seconds)| *seconds)
        .unwrap_or_else(|| attempt(1))
}
