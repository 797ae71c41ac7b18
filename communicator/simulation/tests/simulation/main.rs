//! Seeded runs of whole jobs, with the real state machines of the control plane and the diagnosis.
//!
//! A failure prints its seed, and `SIMULATION_SEED=N SIMULATION_RUNS=1` repeats it. More runs, such
//! as `SIMULATION_RUNS=100000`, search further.

mod calls;
mod diagnosis;
mod failures;
mod network;
mod rank;
mod scale;
mod sharing;
mod world;

use std::panic::{RefUnwindSafe, catch_unwind};
use std::time::Duration;

use anyccl_planner::Rank;
use fastrand::Rng;
use world::{Fault, Plan};

/// By then every rank has started, unless a fault is in the way.
const STARTED: Duration = Duration::from_secs(4);

fn for_each_seed(run: impl Fn(Rng) + RefUnwindSafe) {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first: u64 = number("SIMULATION_SEED", 0);
    let seeds = first..first + number("SIMULATION_RUNS", 250);
    let failed = seeds.filter(|&seed| catch_unwind(|| run(Rng::with_seed(seed))).is_err());
    let failed = Vec::from_iter(failed.take(5));
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

/// A job of at least `least` ranks with no programs or faults. Most are small, to be quick.
fn plan(rng: &mut Rng, least: usize) -> Plan {
    let most = if rng.u32(..32) == 0 { 40 } else { 9 };
    let size = rng.usize(least..=most);
    let hosts = rng.usize(1..=size);
    let is_in_blocks = rng.bool();
    let host_of = |rank| match is_in_blocks {
        true => rank * hosts / size,
        false => rank % hosts,
    };
    Plan {
        hosts: (0..size).map(host_of).collect(),
        programs: vec![Vec::new(); size],
        recovers: false,
        shows_tags: false,
        silence: Duration::from_secs(4),
        timeout: Duration::from_secs(30),
        longest_delay: Duration::from_millis(rng.u64(..300)),
        faults: Vec::new(),
    }
}

fn any_rank(rng: &mut Rng, plan: &Plan) -> Rank {
    Rank(rng.u32(..plan.hosts.len() as u32))
}

fn up_to(rng: &mut Rng, time: Duration) -> Duration {
    Duration::from_millis(rng.u64(..=time.as_millis() as u64))
}

/// Resets the sockets of a few ranks before `end`.
fn add_resets(rng: &mut Rng, plan: &mut Plan, end: Duration) {
    for _ in 0..rng.u32(..4) {
        let fault = (up_to(rng, end), Fault::Reset(any_rank(rng, plan)));
        plan.faults.push(fault);
    }
}
