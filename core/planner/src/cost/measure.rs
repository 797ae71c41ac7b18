//! Adds up the steps that an algorithm describes for one window into a [`Profile`].

use std::collections::{BTreeMap, HashMap};
use std::mem::discriminant;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyccl_plugin_api::abi::LINK_SLOTS;

use super::hardware::{self, Resource, Time};
use super::profile::{Demands, Profile, Thread};
use super::sample::{MEASURED_CHANNELS, Sample, sample};
use super::stages::stages;
use crate::cluster::{FEW_RANKS, FULL_WEIGHT};
use crate::instance::{Form, Instance, UNIT_BYTES};
use crate::window::{ROLES, sender_of};
use crate::{
    DataType, Executor, LinkKey, Operand, Operation, Rank, Reducer, RouteKind, Shape, Step,
};

/// The units in a chunk of the measured window: enough that no shard is empty.
const MEASURED_CHUNK: u64 = 1 << 13;
/// A longer chain is taken to repeat its first so many stages.
const MEASURED_STAGES: u32 = 32;

/// The profiles that have been measured on one cluster.
#[derive(Debug, Default)]
pub(super) struct Profiles {
    cache: Mutex<HashMap<Key, Arc<Profile>>>,
    sample: OnceLock<Sample>,
}

/// The algorithm and its form, the call without its size, and the units in the measured window.
type Key = (Form, Operation, DataType, u64);

impl Profiles {
    pub fn of(&self, instance: &Instance) -> Arc<Profile> {
        let instance = &instance.representative();
        let shape = instance.shape;
        let ranks = self.sample.get_or_init(|| sample(instance.cluster));
        // With fewer units than ranks some shards are empty, which saves their steps. With less than
        // a page for each rank, a processor's steps are cheaper.
        let size = instance.cluster.size();
        let is_host = |&rank| instance.cluster.executor(rank) == Executor::Host;
        let each = match size > FEW_RANKS && ranks.keys().any(is_host) {
            true => hardware::PAGE_BYTES / UNIT_BYTES,
            false => 1,
        };
        let units = instance.span().units().next_power_of_two();
        let units = match units < each * u64::from(size) && !is_long_chain(instance) {
            true => units,
            false => instance.window(MEASURED_CHUNK),
        };
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let entry = cache.entry((instance.form(), shape.operation, shape.data_type, units));
        Arc::clone(entry.or_insert_with(|| Arc::new(measure(instance, ranks, units))))
    }
}

fn is_long_chain(instance: &Instance) -> bool {
    instance.algorithm().is_chain(instance.shape.operation)
        && instance.cluster.size() > MEASURED_STAGES
}

/// The profile of a window of `units`, as `ranks` see it.
fn measure(instance: &Instance, ranks: &Sample, units: u64) -> Profile {
    let cluster = instance.cluster;
    // A window that joins blocks has them all, and so shows the average load of a call.
    let blocks = instance.span().count / instance.shape.count;
    let shape = Shape {
        count: (units * instance.span().unit).div_ceil(blocks),
        ..instance.shape
    };
    let mut instance = Instance { shape, ..*instance };
    let units = instance.span().units();
    let mut repeats = 1.0;
    if is_long_chain(&instance) {
        instance.stage_limit = MEASURED_STAGES + 1;
        repeats =
            f64::from(instance.algorithm().path(&instance, 1).hops) / f64::from(MEASURED_STAGES);
    }
    let mut tally = Tally {
        instance,
        ranks,
        repeats,
        profile: Profile::default(),
        steps: Default::default(),
        transfers: Default::default(),
    };
    let mut slots = vec![0; ranks.len()];
    let most = MEASURED_CHANNELS << u32::from(instance.is_pruned());
    let period = match cluster.rails.len() as u32 {
        0 if cluster.has_several_networks => MEASURED_CHANNELS,
        0 => instance.algorithm().period(cluster).min(most),
        rails => MEASURED_CHANNELS / rails * rails,
    };
    for channel in 0..period {
        for (&rank, slots) in ranks.keys().zip(&mut slots) {
            *slots += tally.add(rank, channel);
        }
        let mut whole = Loads::new();
        let parts = tally.steps.iter().flatten().chain(&tally.transfers);
        for (&resource, &time) in parts.flatten() {
            *whole.entry(resource).or_default() += time;
        }
        let busiest = |loads: &Loads| possible_maxima(loads.values().copied(), units);
        tally.profile.channels.push(Demands {
            whole: busiest(&whole),
            steps: tally.steps.iter().flatten().map(busiest).collect(),
            transfers: tally.transfers.iter().map(busiest).collect(),
            slots: slots.iter().copied().fold(0, u64::max),
        });
    }
    let mut profile = tally.profile;
    if cluster.size() > FEW_RANKS {
        profile.overlap = hardware::OVERLAP;
        profile.is_long_chain = instance.algorithm().is_chain(shape.operation);
        if instance.is_pruned() {
            instance.shape.count = instance.span().count;
            let reducer = shape.operation.reducer().unwrap_or(Reducer::Sum);
            instance.shape.operation = Operation::AllReduce(reducer);
        }
        // Windows that join blocks differ, so this one's stages say nothing of theirs.
        if !profile.is_long_chain && !instance.joins_blocks() {
            profile.stages = Some(stages(&instance, ranks.keys().copied()));
        }
    }
    profile.alone = possible_maxima(profile.alone.iter().copied(), units);
    profile.rank_work.moving /= units as f64;
    profile
}

type Loads = BTreeMap<Resource, Time>;
/// By link, and whether the rank sends on it.
type Ends = BTreeMap<(LinkKey, bool), Traffic>;

struct Tally<'a> {
    instance: Instance<'a>,
    ranks: &'a Sample,
    /// How many steps of a window each one that is described stands for.
    repeats: f64,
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
    /// Adds one rank's part of one channel, and returns the memory that it needs, in slots.
    fn add(&mut self, rank: Rank, channel: u32) -> u64 {
        let instance = self.instance;
        let profile = &mut self.profile;
        let data_type = instance.shape.data_type;
        let weight = instance.cluster.channel_weight(channel);
        let window = instance.span().between(0, weight, FULL_WEIGHT);
        let lanes = instance.describe(rank, channel, window).lanes;
        let alike_ranks = self.ranks[&rank];
        let is_on_path = !instance.algorithm().works_ahead(instance.cluster, rank);
        let mut ends = Ends::new();
        let mut rank_work = Time::default();
        for (lane, loads) in lanes.iter().zip(&mut self.steps) {
            let mut lane_work = Time::default();
            for alike in lane.steps.chunk_by(cost_the_same) {
                let (step, count) = (&alike[0], alike.len() as f64 * self.repeats);
                let loads = &mut loads[usize::from(step.link_ends().any(|(_, sends)| !sends))];
                let mut charge = |resource: Resource, time: Time| {
                    *loads.entry(resource).or_default() +=
                        time.times(count * resource.users(alike_ranks));
                };
                let time = hardware::work(instance.cluster, rank, step, data_type, &mut charge);
                lane_work += time.times(count);
                let units = (step.count * data_type.bytes()) as f64 / UNIT_BYTES as f64;
                let each = Time {
                    moving: time.moving / units,
                    ..time
                };
                let peers = || step.link_ends().map(|(key, _)| key.peer);
                if is_on_path {
                    profile.far.step = profile.far.step.max(each);
                    if peers().all(|peer| is_near(&instance, rank, peer)) {
                        profile.near.step = profile.near.step.max(each);
                    }
                    profile.copy = (each.moving / peers().count().max(1) as f64).max(profile.copy);
                }
                for (end, operand) in step.link_operands() {
                    let traffic = ends.entry(end).or_default();
                    traffic.chunks += count;
                    traffic.bytes +=
                        (count * (step.count * operand.element_bytes(data_type)) as f64) as u64;
                }
            }
            profile.alone.push(lane_work);
            rank_work += lane_work;
        }
        if instance.cluster.executor(rank) == Executor::Host {
            let steps: usize = lanes.iter().map(|lane| lane.steps.len()).sum();
            let steps = steps as f64 * self.repeats;
            let thread = thread(&instance, rank, rank_work, steps, &ends);
            profile.thread = Some(profile.thread.map_or(thread, |other| other.worse(thread)));
        }
        let used = lanes.iter().filter(|lane| !lane.steps.is_empty());
        profile.lanes = profile.lanes.max(used.count());
        if is_on_path {
            profile.rank_work = profile.rank_work.max(rank_work);
            profile.waits_for_thread |= instance.cluster.executor(rank) == Executor::Host;
        }
        profile.launch = profile.launch.max(hardware::launch(instance.cluster, rank));

        let host = |rank| instance.cluster.placement(rank).host;
        let hosts = Vec::from_iter(self.ranks.keys().map(|&rank| host(rank)));
        for (&(key, sends), &traffic) in &ends {
            if sends {
                self.add_link([rank, key.peer], key, traffic, alike_ranks);
            } else if !hosts.contains(&host(key.peer)) {
                self.add_link([key.peer, rank], key, traffic, alike_ranks);
            }
        }
        let scratch: u64 = lanes.iter().map(|lane| lane.scratch_bytes).sum();
        (ends.len() * LINK_SLOTS) as u64
            + scratch.div_ceil(MEASURED_CHUNK * instance.unit_in_slot())
    }

    fn add_link(
        &mut self,
        [from, to]: [Rank; 2],
        key: LinkKey,
        traffic: Traffic,
        alike_ranks: f64,
    ) {
        let cluster = self.instance.cluster;
        let profile = &mut self.profile;
        let loads = &mut self.transfers[sender_of(key.class)];
        let all_chunks = |time: Time| Time {
            fixed: time.fixed * traffic.chunks,
            ..time
        };
        let mut slowest = 0.0;
        let mut charge = |resource: Resource, time: Time| {
            slowest = time.moving.max(slowest);
            *loads.entry(resource).or_default() +=
                all_chunks(time).times(resource.users(alike_ranks));
        };
        let time = hardware::transfer(cluster, from, to, key.channel, traffic.bytes, &mut charge);
        profile.alone.push(all_chunks(time));
        let share = cluster.channel_weight(key.channel.into()) as f64 / FULL_WEIGHT as f64;
        let moving = match cluster.size() {
            ..=FEW_RANKS => time.moving,
            _ => time.moving.max(slowest),
        };
        let moving = share * moving / traffic.bytes as f64 * self.instance.unit_in_slot() as f64;
        let works_ahead = |rank| self.instance.algorithm().works_ahead(cluster, rank);
        let moving = if works_ahead(from) || works_ahead(to) {
            0.0
        } else {
            moving
        };
        profile.far.link = profile.far.link.max(Time { moving, ..time });
        if is_near(&self.instance, from, to) {
            profile.near.link = profile.near.link.max(Time { moving, ..time });
        }
        let latency = hardware::latency(cluster, from, to, key.channel);
        profile.far.latency = profile.far.latency.max(latency);
        if cluster.islands.island_of(from) == cluster.islands.island_of(to) {
            profile.near.latency = profile.near.latency.max(latency);
        }
    }
}

/// Whether the steps and the link between two ranks count for the hops within an island.
fn is_near(instance: &Instance, a: Rank, b: Rank) -> bool {
    let islands = &instance.cluster.islands;
    instance.cluster.size() <= FEW_RANKS || islands.island_of(a) == islands.island_of(b)
}

/// Whether two steps differ only in where their local operands lie, as most of a ring's do.
fn cost_the_same(one: &Step, other: &Step) -> bool {
    let kind = |each: &Operand| (discriminant(&each.place), each.link(), each.wide);
    let are_alike = |a: &[Operand], b: &[Operand]| a.iter().map(kind).eq(b.iter().map(kind));
    one.count == other.count
        && are_alike(&one.sources, &other.sources)
        && are_alike(&one.destinations, &other.destinations)
}

/// What a window of so many steps, which take `work` by themselves, asks of a host rank's thread.
fn thread(instance: &Instance, rank: Rank, work: Time, steps: f64, ends: &Ends) -> Thread {
    let units = instance.span().units() as f64;
    let mut polls = 0.0;
    let mut slot_bytes = 0.0;
    for ((key, _), traffic) in ends {
        let chunk = traffic.bytes as f64 / traffic.chunks;
        if instance.cluster.route(rank, key.peer).kind == RouteKind::Pumped {
            // The kernel copies a chunk as soon as it is posted, so about one is in use.
            polls += steps;
            slot_bytes += chunk;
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
        count: instance.cluster.member(rank).device.lanes.max(1),
        most_speedup: hardware::most_speedup(instance.cluster, rank),
    }
}

/// The times that are the longest at some size, with `moving` for each of `units`.
fn possible_maxima(times: impl Iterator<Item = Time>, units: u64) -> Vec<Time> {
    let mut times: Vec<Time> = times.collect();
    times.sort_by(|a, b| (b.fixed.total_cmp(&a.fixed)).then(b.moving.total_cmp(&a.moving)));
    times.dedup_by(|later, kept| later.moving <= kept.moving);
    let per_unit = |time: Time| Time {
        moving: time.moving / units as f64,
        ..time
    };
    times.into_iter().map(per_unit).collect()
}
