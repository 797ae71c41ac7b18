//! What one window of an algorithm asks of the hardware, and from that, the time of a call of any
//! size.

use super::hardware::{self, Time};
use super::limits;
use crate::algorithm::Path;

/// The demands of one window. `moving` times are for each unit of the window.
#[derive(Debug, Default)]
pub(super) struct Profile {
    /// The demands of the first channel, of the first two together, and so on.
    pub channels: Vec<Demands>,
    /// The lanes and links that may be the slowest of a channel.
    pub alone: Vec<Time>,
    /// All the steps of the busiest rank in one channel.
    pub rank_work: Time,
    /// The slowest hop within an island.
    pub near: Hop,
    /// The slowest hop of all.
    pub far: Hop,
    /// What bounds the path more tightly, if it was measured.
    pub stages: Option<Stages>,
    /// The most that a step takes for a unit on one of its links.
    pub copy: f64,
    /// Whether a window is so long a chain that its steps and its transfers overlap.
    pub is_long_chain: bool,
    /// [`hardware::OVERLAP`], or zero among few ranks.
    pub overlap: f64,
    pub launch: f64,
    /// The most lanes that a rank has in one channel.
    pub lanes: usize,
    /// The worst of the host ranks, if there are any.
    pub thread: Option<Thread>,
    /// Whether the path passes a host rank.
    pub waits_for_thread: bool,
}

/// The parts of a hop, with `moving` times for each unit of its own chunk.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Hop {
    pub step: Time,
    pub link: Time,
    pub latency: f64,
}

/// The slowest hops of all stages together, with `moving` times for each unit of the window.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stages {
    pub sum: Hop,
    /// How many of them send. A sample of the ranks may miss some.
    pub hops: u32,
}

/// What one channel asks of the thread of a host rank that runs it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Thread {
    pub work: Time,
    /// What it touches of the slots of its links, for each unit of the window.
    pub slot_bytes: f64,
    /// What it moves over its links, for each unit of the window.
    pub link_bytes: f64,
    /// How many such threads the rank has.
    pub count: u32,
    /// As [`hardware::most_speedup`].
    pub most_speedup: f64,
}

/// Each list of times has those of the shared resources that may be the busiest.
#[derive(Debug)]
pub(super) struct Demands {
    pub whole: Vec<Time>,
    /// For each role, what its steps take that receive nothing, and what the others take.
    pub steps: Vec<Vec<Time>>,
    /// For each role, what the chunks that it sends take.
    pub transfers: Vec<Vec<Time>>,
    /// The most memory that a rank needs, in slots.
    pub slots: u64,
}

impl Profile {
    /// The time of `rounds` windows of `units` in each of `channels`. The first window passes
    /// through the roles one after another. The others follow at the pace of the busiest resource,
    /// or as fast as the path clears.
    pub fn seconds(&self, path: &Path, channels: u32, units: f64, rounds: u64) -> f64 {
        let measured = self.channels.len().min(channels as usize);
        let demands = &self.channels[measured - 1];
        let repeats = f64::from(channels) / measured as f64;
        // One of the channels is crowded at a time.
        let load = units * (1.0 + path.crowding / f64::from(channels));
        let at = |time: &Time| time.fixed * path.density + time.moving * load;
        let longest = |times: &[Time]| times.iter().map(at).fold(0.0, f64::max);
        let in_turn =
            |roles: &[Vec<Time>]| roles.iter().map(|role| longest(role)).sum::<f64>() * repeats;

        let hops = f64::from(path.hops);
        let crossings = f64::from(path.crossings);
        let waiting = crossings * self.far.latency + (hops - crossings) * self.near.latency;
        let carried = path.volume * units;
        // So many of something that the path has, of which some are far.
        let along = |count: f64, far_count: f64, near: Time, far: Time| {
            let all = |time: Time| count * time.fixed + carried * time.moving;
            let near_share = (1.0 - far_count / count).max(0.0);
            all(far) - near_share * (all(far) - all(near))
        };
        // A crossing has a step at each end.
        let steps = along(
            path.steps.into(),
            2.0 * crossings,
            self.near.step,
            self.far.step,
        );
        let links = along(hops, crossings, self.near.link, self.far.link);
        let all_units = units * f64::from(channels) * rounds as f64;
        let thread = self.thread.map(|each| each.for_call(channels, all_units));
        let on_thread = thread.map_or(0.0, |each| each.seconds(channels, units));
        let on_owner = path.crowding * units * self.copy;
        let busiest = (longest(&demands.whole) * repeats).max(longest(&self.alone) + on_owner);
        let busiest = busiest.max(on_thread);
        let (first, pace) = if self.is_long_chain {
            let window = together(busiest, waiting + steps + links);
            (window, window)
        } else {
            // The ranks whose blocks a window has keep more of its steps than the others.
            let fixed = self.rank_work.fixed * (3.0 + path.density) / 4.0;
            let on_path = if self.waits_for_thread {
                on_thread
            } else {
                0.0
            };
            let on_rank = (fixed + self.rank_work.moving * units).max(on_path) + on_owner;
            let clearing = (waiting + steps.max(on_rank) + links) / f64::from(path.in_flight);
            let [waiting, steps, links] = self.stages.map_or([waiting, steps, links], |stages| {
                let Hop {
                    step,
                    link,
                    latency,
                } = stages.sum;
                let all = (hops / f64::from(stages.hops.max(1))).max(1.0);
                [
                    waiting.min(all * latency),
                    steps.min(all * at(&step)),
                    links.min(all * at(&link)),
                ]
            });
            // A shared resource serves some lanes while others wait for their chunks.
            let shared = in_turn(&demands.steps) - self.overlap * waiting;
            let all_steps = steps.max(on_rank).max(shared).max(on_thread);
            let all_links = links.max(in_turn(&demands.transfers));
            let hidden = self.overlap * (all_steps - steps).min(all_links - links);
            let first = waiting + all_steps + all_links - hidden;
            (first, together(busiest, clearing))
        };

        let setup = self.launch + self.lanes as f64 * f64::from(channels) * hardware::LANE_SETUP;
        let helpers = hardware::helpers(thread.map_or(1, |each| each.count));
        setup + helpers + first + (rounds - 1) as f64 * pace
    }

    /// The units beyond which a chunk only lengthens the queue of a slow wire.
    pub fn longest_chunk(&self) -> u64 {
        let units =
            limits::LONGEST_CHUNK_SECONDS.max(2.0 * self.far.latency) / self.far.link.moving;
        1 << (units as u64).max(1).ilog2()
    }

    /// The most memory that `channels` take on a rank, in slots.
    pub fn slots(&self, channels: u32) -> u64 {
        let measured = self.channels.len();
        let whole = channels as usize / measured;
        let rest = channels as usize % measured;
        let rest = rest
            .checked_sub(1)
            .map_or(0, |index| self.channels[index].slots);
        whole as u64 * self.channels[measured - 1].slots + rest
    }
}

/// The time of two things that go on at once, and get in each other's way if they take as long.
fn together(one: f64, other: f64) -> f64 {
    let (slower, faster) = (one.max(other), one.min(other));
    slower + hardware::INTERFERENCE * faster * faster / slower
}

impl Thread {
    pub fn worse(self, other: Self) -> Self {
        Self {
            work: self.work.max(other.work),
            slot_bytes: self.slot_bytes.max(other.slot_bytes),
            link_bytes: self.link_bytes.max(other.link_bytes),
            count: self.count.min(other.count),
            most_speedup: self.most_speedup.min(other.most_speedup),
        }
    }

    /// With as many threads as a call of so many units in all gets.
    fn for_call(self, channels: u32, units: f64) -> Self {
        let worthwhile = (self.link_bytes * units / limits::THREAD_BYTES as f64) as u32;
        let count = self.count.min(channels).min(worthwhile).max(1);
        Self { count, ..self }
    }

    /// The time of one window of `units` in each of `channels`, on the thread that has the most.
    fn seconds(self, channels: u32, units: f64) -> f64 {
        let own = f64::from(channels.div_ceil(self.count));
        let factor = hardware::cache_factor(own * self.slot_bytes * units);
        let crowding = (f64::from(self.count) / self.most_speedup).max(1.0);
        crowding * own * (self.work.fixed + self.work.moving * units * factor)
    }
}
