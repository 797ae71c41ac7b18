//! Adds up the steps that an algorithm describes for one window into a [`Profile`].

use std::collections::{BTreeMap, BTreeSet};

use anyccl_plugin_api::abi::LINK_SLOTS;

use super::hardware::{self, Resource, Time};
use super::profile::{Demands, Profile, Thread};
use crate::call::{Call, UNIT_BYTES};
use crate::window::{ROLES, Span, sender_of};
use crate::{Executor, LinkKey, Rank, RouteKind, Shape, Topology};

/// The units in a chunk of the measured window: enough that no shard is empty.
pub const MEASURED_CHUNK: u64 = 1 << 13;
/// Copies beyond these are taken to repeat them.
const MEASURED_COPIES: u32 = 8;
/// In a larger communicator only some hosts are measured.
const MEASURED_RANKS: usize = 32;

/// The profile of a window of `units`.
pub(super) fn measure(call: &Call, units: u64) -> Profile {
    let topology = call.topology;
    let shape = Shape {
        count: units * Span::whole(&call.shape).unit,
        ..call.shape
    };
    let mut ranks = topology
        .memo
        .sample
        .get_or_init(|| sample(topology))
        .clone();
    ranks.extend(shape.operation.root().filter(|root| !ranks.contains(root)));
    let mut tally = Tally {
        call: Call { shape, ..*call },
        ranks: &ranks,
        profile: Profile::default(),
        steps: Default::default(),
        transfers: Default::default(),
    };
    let mut slots = vec![0; ranks.len()];
    for copy in 0..call.algorithm().period(topology).min(MEASURED_COPIES) {
        for (&rank, slots) in ranks.iter().zip(&mut slots) {
            *slots += tally.add(rank, copy);
        }
        let mut whole = Loads::new();
        for (&resource, &time) in tally
            .steps
            .iter()
            .flatten()
            .chain(&tally.transfers)
            .flatten()
        {
            *whole.entry(resource).or_default() += time;
        }
        let busiest = |loads: &Loads| contenders(loads.values().copied(), units);
        tally.profile.copies.push(Demands {
            whole: busiest(&whole),
            steps: tally.steps.iter().flatten().map(busiest).collect(),
            transfers: tally.transfers.iter().map(busiest).collect(),
            slots: slots.iter().copied().fold(0, u64::max),
        });
    }
    let mut profile = tally.profile;
    profile.alone = contenders(profile.alone.iter().copied(), units);
    profile.rank_work.moving /= units as f64;
    profile
}

type Loads = BTreeMap<Resource, Time>;
/// By link, and whether the rank sends on it.
type Ends = BTreeMap<(LinkKey, bool), Traffic>;

struct Tally<'a> {
    call: Call<'a>,
    ranks: &'a [Rank],
    profile: Profile,
    /// For each role, the steps that receive nothing, and the others.
    steps: [[Loads; 2]; ROLES],
    transfers: [Loads; ROLES],
}

/// What passes one end of a link.
#[derive(Clone, Copy, Default)]
struct Traffic {
    chunks: f64,
    bytes: u64,
}

impl Tally<'_> {
    /// Adds one rank's part of one copy, and returns the memory that it needs, in slots.
    fn add(&mut self, rank: Rank, copy: u32) -> u64 {
        let (call, profile) = (self.call, &mut self.profile);
        let data_type = call.shape.data_type;
        let drafts = call.describe(rank, copy, Span::whole(&call.shape)).drafts;
        let mut ends = Ends::new();
        let mut rank_work = Time::default();
        for (draft, loads) in drafts.iter().zip(&mut self.steps) {
            let mut lane = Time::default();
            for step in &draft.steps {
                let loads = &mut loads[usize::from(step.link_ends().any(|(_, sends)| !sends))];
                let mut charge = |resource, time| *loads.entry(resource).or_default() += time;
                let time = hardware::work(call.topology, rank, step, data_type, &mut charge);
                lane += time;
                let units = (step.count * data_type.bytes()) as f64 / UNIT_BYTES as f64;
                profile.step = profile.step.max(Time {
                    moving: time.moving / units,
                    ..time
                });
                for (operands, sends) in [(&step.sources, false), (&step.destinations, true)] {
                    for operand in operands {
                        let Some(key) = operand.link() else { continue };
                        let traffic = ends.entry((key, sends)).or_default();
                        traffic.chunks += 1.0;
                        traffic.bytes += step.count * operand.element_bytes(data_type);
                    }
                }
            }
            profile.alone.push(lane);
            rank_work += lane;
        }
        if call.topology.executor(rank) == Executor::Host {
            let steps = drafts.iter().map(|draft| draft.steps.len()).sum();
            let thread = thread(&call, rank, rank_work, steps, &ends);
            profile.thread = Some(profile.thread.map_or(thread, |other| other.worse(thread)));
        }
        let lanes = drafts.iter().filter(|draft| !draft.steps.is_empty());
        profile.lanes = profile.lanes.max(lanes.count());
        profile.rank_work = profile.rank_work.max(rank_work);
        profile.launch = profile.launch.max(hardware::launch(call.topology, rank));

        for (&(key, sends), &traffic) in &ends {
            if sends {
                self.add_link(rank, key.peer, sender_of(key.class), traffic);
            } else if !self.ranks.contains(&key.peer) {
                self.add_link(key.peer, rank, sender_of(key.class), traffic);
            }
        }
        let scratch: u64 = drafts.iter().map(|draft| draft.scratch_bytes).sum();
        (ends.len() * LINK_SLOTS) as u64 + scratch.div_ceil(MEASURED_CHUNK * call.unit_in_slot())
    }

    fn add_link(&mut self, from: Rank, to: Rank, role: usize, traffic: Traffic) {
        let (topology, profile) = (self.call.topology, &mut self.profile);
        let loads = &mut self.transfers[role];
        let all_chunks = |time: Time| Time {
            fixed: time.fixed * traffic.chunks,
            ..time
        };
        let mut charge = |resource, time| *loads.entry(resource).or_default() += all_chunks(time);
        let time = hardware::transfer(topology, from, to, traffic.bytes, &mut charge);
        profile.alone.push(all_chunks(time));
        let moving = time.moving / traffic.bytes as f64 * self.call.unit_in_slot() as f64;
        profile.link = profile.link.max(Time { moving, ..time });
        let latency = hardware::latency(topology, from, to);
        profile.far = profile.far.max(latency);
        if topology.islands.home(from) == topology.islands.home(to) {
            profile.near = profile.near.max(latency);
        }
    }
}

/// What a window of so many steps, which take `work` by themselves, asks of a host rank's thread.
fn thread(call: &Call, rank: Rank, work: Time, steps: usize, ends: &Ends) -> Thread {
    let units = Span::whole(&call.shape).units() as f64;
    let (mut polls, mut slot_bytes) = (0.0, 0.0);
    for ((key, _), traffic) in ends {
        let chunk = traffic.bytes as f64 / traffic.chunks;
        if call.topology.route(rank, key.peer).kind == RouteKind::Pumped {
            // The kernel copies a chunk as soon as it is posted, so about one is in use.
            (polls, slot_bytes) = (polls + steps as f64, slot_bytes + chunk);
        } else {
            slot_bytes += chunk * LINK_SLOTS as f64;
        }
    }
    Thread {
        work: Time {
            fixed: work.fixed + polls * hardware::HOST_POLL,
            moving: work.moving / units,
        },
        slot_bytes: slot_bytes / units,
        link_bytes: ends.values().map(|traffic| traffic.bytes).sum::<u64>() as f64 / units,
        count: call.topology.member(rank).device.lanes.max(1),
    }
}

/// The times that are the longest at some size, with `moving` for each of `units`.
fn contenders(times: impl Iterator<Item = Time>, units: u64) -> Vec<Time> {
    let mut times: Vec<Time> = times.collect();
    times.sort_by(|a, b| {
        b.fixed
            .total_cmp(&a.fixed)
            .then(b.moving.total_cmp(&a.moving))
    });
    times.dedup_by(|later, kept| later.moving <= kept.moving);
    let per_unit = |time: Time| Time {
        moving: time.moving / units as f64,
        ..time
    };
    times.into_iter().map(per_unit).collect()
}

/// The ranks of whole hosts that stand for all: both ends and the middle, where trees and blocks
/// are busiest, and then one host of each kind, slowest first.
fn sample(topology: &Topology) -> Vec<Rank> {
    if topology.size() as usize <= MEASURED_RANKS {
        return topology.ranks().collect();
    }
    let mut hosts = BTreeMap::<usize, Vec<Rank>>::new();
    for rank in topology.ranks() {
        hosts
            .entry(topology.seat(rank).host)
            .or_default()
            .push(rank);
    }
    let mut kinds = BTreeMap::new();
    for (&host, ranks) in &hosts {
        let members = ranks.iter().map(|&rank| topology.member(rank));
        let ports = members.clone().flat_map(|member| &member.ports);
        let slowest = ports
            .filter(|port| !port.local)
            .map(|port| port.speed)
            .min();
        let first = members
            .map(|member| (member.device.host_speed, member.ports.len()))
            .min();
        kinds.entry((slowest, ranks.len(), first)).or_insert(host);
    }
    let landmarks = [0, topology.size() / 2, topology.size() - 1];
    let mut chosen: BTreeSet<usize> = landmarks.map(|rank| topology.seat(Rank(rank)).host).into();
    chosen.extend(kinds.into_values().take(4));
    chosen
        .iter()
        .flat_map(|host| &hosts[host])
        .copied()
        .collect()
}
