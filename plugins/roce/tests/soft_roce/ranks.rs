//! Ranks as threads, since the guest takes seconds to start a process.

use std::thread;

use anyccl::{Communicator, Rank, Result, Runtime, Settings};

use crate::{host, tree};

/// Runs `body` on a rank for each list of devices, each as a host of its own.
pub fn on_hosts<T: Send>(
    devices: &[&str],
    more: &[(&str, &str)],
    body: impl Fn(Communicator) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let plugins = tree().join("lib/anyccl");
    let runtime = |devices: &&str| {
        let mut variables = host(devices, devices);
        variables.push(("ANYCCL_PLUGIN_PATH", plugins.to_str().unwrap()));
        variables.push(("ANYCCL_TRANSPORTS", "roce"));
        variables.extend(more);
        Runtime::new(Settings::load_with(&variables).unwrap()).unwrap()
    };
    let runtimes: Vec<_> = devices.iter().map(runtime).collect();
    let id = runtimes[0].unique_id().unwrap();
    let size = devices.len() as u32;
    let rank = |rank: u32| {
        let runtime = &runtimes[rank as usize];
        let device = runtime.device("cpu", 0)?;
        body(Communicator::join(runtime, &device, &id, Rank(rank), size)?)
    };
    thread::scope(|scope| {
        let ranks: Vec<_> = (0..size).map(|r| scope.spawn(move || rank(r))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

/// Repeats itself, since the guest is slow at arithmetic, but no chunk is a multiple of its period.
pub fn multiples_of(factor: u32, count: usize) -> Vec<u32> {
    let period: Vec<_> = (1..=1021).map(|at| at * factor).collect();
    let mut multiples = period.repeat(count.div_ceil(period.len()));
    multiples.truncate(count);
    multiples
}
