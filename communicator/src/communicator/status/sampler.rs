//! The thread that samples this process's ranks, and takes the connections of `anyccl status`. It
//! calls no device, and waits for nobody.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyccl_process::{Instant, PerProcess};

use super::ranks::RANKS;
use super::readings;
use super::server::Server;
use super::worker::{Alarm, Worker};
use crate::Result;
use crate::communicator::Condition;

static SAMPLER: PerProcess<Weak<Worker>> = PerProcess::new();

/// The time between samples varies between these, so that it keeps step with no training loop.
const SHORTEST_GAP: Duration = Duration::from_millis(10);
const LONGEST_GAP: Duration = Duration::from_millis(70);
/// Once no rank has made a call for this long, the gaps are so many times as long.
const IDLE_AFTER: Duration = Duration::from_secs(2);
const IDLE_STRETCH: u32 = 10;
/// While a device's calls are timed, the time between looks at its links lies between these. It
/// grows with the time since a call last started or ended.
const SHORTEST_LOOK: Duration = Duration::from_micros(50);
const LONGEST_LOOK: Duration = Duration::from_millis(1);

pub(super) fn start() -> Result<Arc<Worker>> {
    Worker::shared(&SAMPLER, "anyccl-status", run)
}

/// Has the trace show when the device runs the group from which the caller is returning.
#[cold]
pub(crate) fn follow_on_device(rank: &Condition) {
    // The links show only a part of the calls in which a vendor's library has one.
    if !rank.has_library() && rank.recorder.follow_last_group(rank.links.chunks()) {
        let sampler = SAMPLER.lock().upgrade();
        sampler.inspect(|sampler| sampler.wake());
    }
}

fn run(alarm: &Alarm) {
    let server = Server::bind().inspect_err(|error| {
        tracing::info!(target: "INIT", "`anyccl status` cannot ask this process: {error}");
    });
    let server = server.ok();
    let mut can_accept = true;
    let mut phase = 0.0;
    let mut next_sample = Instant::now() + SHORTEST_GAP;
    let mut last_change = Instant::now();
    let mut last_busy = last_change;
    while !alarm.is_stopping() {
        let now = Instant::now();
        if now >= next_sample {
            let ranks = RANKS.lock();
            if ranks.running.iter().filter(|r| !sample(r, now)).count() > 0 {
                last_busy = now;
            }
            // A rank that is still starting has nothing to sample.
            let crowding = ranks.running.iter().filter_map(|r| r.gauges.crowding.get());
            let crowding = crowding.min().filter(|_| now - last_busy < IDLE_AFTER);
            let stretch = crowding.map_or(IDLE_STRETCH, |&times| times.min(IDLE_STRETCH));
            drop(ranks);
            // Steps of the golden ratio spread evenly, and never repeat.
            phase = (phase + 0.618_033_988_749_895_f64).fract();
            next_sample =
                now + (SHORTEST_GAP + (LONGEST_GAP - SHORTEST_GAP).mul_f64(phase)) * stretch;
            can_accept = true;
        }
        let mut time = next_sample - now;
        let timed = look_at_devices();
        if timed != Some(false) {
            last_change = now;
        }
        if timed.is_some() {
            time = time.min(((now - last_change) / 64).clamp(SHORTEST_LOOK, LONGEST_LOOK));
        }
        let server = server.as_ref().filter(|_| can_accept);
        let is_ready = alarm.sleep(time, server.map(Server::descriptor));
        if let Some(server) = server.filter(|_| is_ready) {
            can_accept = server.accept();
        }
    }
}

/// Returns whether the rank is idle.
fn sample(rank: &Condition, now: Instant) -> bool {
    let mut until = rank.gauges.timed_until.lock();
    if until.take_if(|until| now >= *until).is_some() {
        rank.gauges.is_timed.store(false, Relaxed);
    }
    drop(until);
    readings::sample(rank)
}

/// Whether a timed call has started or ended. `None` means that none was unfinished.
fn look_at_devices() -> Option<bool> {
    let ranks = RANKS.lock();
    let working = ranks.running.iter().filter(|rank| !rank.has_failed());
    let looks = working.filter_map(|rank| {
        let mut timeline = rank.recorder.timeline.lock();
        (timeline.is_open()).then(|| timeline.look(rank.links.chunks(), std::time::Instant::now()))
    });
    looks.reduce(|one, other| one | other)
}
