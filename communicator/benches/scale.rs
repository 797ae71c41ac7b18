//! How long many local ranks take to start and all-reduce, and what they cost when idle.
//!
//! `cargo bench -p anyccl --bench scale -- [RANKS]` runs 128 ranks, or as many as it is told.

#[path = "../tests/faults/process.rs"]
mod process;

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use anyccl::{Op, Rank, Runtime};
use {anyccl_cpu as _, anyccl_shm as _, anyccl_tcp as _};

use process::{Ranks, hear, join_on_cpu, now, say, seconds};

const RANK: &str = "SCALE_RANK";
/// Lets threads that linger after a call fall asleep.
const SETTLING: Duration = Duration::from_secs(2);
const IDLE: Duration = Duration::from_secs(10);

fn main() {
    let size = env::args()
        .find_map(|word| word.parse().ok())
        .unwrap_or(128);
    if let Ok(rank) = env::var(RANK) {
        return run_rank(Rank(rank.parse().unwrap()), size);
    }
    let start = now();
    let mut ranks = Ranks::start((0..size).map(|rank| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.arg(size.to_string()).env(RANK, rank.to_string());
        command.env("NCCL_SOCKET_IFNAME", "lo");
        command
    }));
    let started = now() - start;
    ranks.hear_all();
    let reduced = now() - start;
    println!(
        "{size} ranks: all running after {started:.2} s, all-reduce done after {reduced:.2} s"
    );

    ranks.tell_all("idle");
    let shares = Vec::from_iter(
        ranks
            .hear_all()
            .iter()
            .map(|share| share.parse::<f64>().unwrap()),
    );
    let mean = shares.iter().sum::<f64>() / f64::from(size);
    let most = shares.iter().copied().fold(0.0, f64::max);
    println!("an idle communicator: {mean:.3}% of a core for each rank, and at most {most:.3}%");
}

fn run_rank(rank: Rank, size: u32) {
    let comm = join_on_cpu(&Runtime::from_env().unwrap(), rank, size);
    let mut data = vec![rank.0; 1024];
    comm.all_reduce(&mut data, Op::Sum).unwrap();
    assert_eq!(data, [size * (size - 1) / 2; 1024]);
    say("done");
    hear();
    thread::sleep(SETTLING);
    let start = now();
    let used = seconds(libc::CLOCK_PROCESS_CPUTIME_ID);
    thread::sleep(IDLE);
    say(100.0 * (seconds(libc::CLOCK_PROCESS_CPUTIME_ID) - used) / (now() - start));
    hear();
}
