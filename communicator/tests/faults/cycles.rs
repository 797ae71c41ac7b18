//! Communicators that come and go leave nothing behind.

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyccl::{Op, Rank, Runtime};

use crate::process::{Ranks, hear, join_on_cpu, say};
use crate::{ROLE, again, number};

/// Cycles that fill caches and pools first.
const WARM_UP: u64 = 10;

#[test]
fn create_and_destroy_over_shm_leave_all_flat() {
    cycle("shm", false);
}

#[test]
fn create_and_destroy_over_tcp_leave_all_flat() {
    cycle("tcp", false);
}

#[test]
fn create_and_abort_over_shm_leave_all_flat() {
    cycle("shm", true);
}

#[test]
fn create_and_abort_over_tcp_leave_all_flat() {
    cycle("tcp", true);
}

fn cycle(transport: &str, aborts: bool) {
    if let Ok(rank) = env::var(ROLE) {
        return run_rank(Rank(rank.parse().unwrap()), aborts);
    }
    let mut ranks = Ranks::start(["0", "1"].map(|rank| {
        let mut command = again(&[]);
        command.env(ROLE, rank).env("ANYCCL_TRANSPORTS", transport);
        // The allocator's own arenas and caches would count as used.
        command.env(
            "GLIBC_TUNABLES",
            "glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0",
        );
        command
            .env("NCCL_SOCKET_IFNAME", "lo")
            .env("NCCL_DEBUG", "NONE");
        command
    }));
    // Relays ids, and lets the ranks meet, until they report.
    loop {
        let lines = ranks.hear_all();
        if lines[0].starts_with("Usage") {
            return println!("{transport}, aborting: {aborts}\n{}", lines.join("\n"));
        }
        ranks.tell_all(&lines[0]);
    }
}

fn run_rank(rank: Rank, aborts: bool) {
    let runtime = Runtime::from_env().unwrap();
    // It keeps the device open between the cycles, as a program's buffers would.
    let _device = runtime.device("cpu", 0).unwrap();
    let run = |cycles| {
        for _ in 0..cycles {
            one_cycle(&runtime, rank, aborts);
        }
        // A rendezvous's thread ends a moment after its ranks have left.
        thread::sleep(Duration::from_millis(300));
    };
    run(WARM_UP);
    let before = Usage::now();
    let cycles = number("FAULT_CYCLES", 100);
    let start = Instant::now();
    run(cycles);
    let took = start.elapsed();
    let deadline = Instant::now() + Duration::from_secs(30);
    while !Usage::now().is_within(&before, cycles) {
        assert!(
            Instant::now() < deadline,
            "{before:?} has grown to {:?}",
            Usage::now()
        );
        thread::sleep(Duration::from_millis(100));
    }
    say(format_args!(
        "{before:?}, and after {cycles} cycles in {took:.1?} {:?}",
        Usage::now()
    ));
    hear();
}

fn one_cycle(runtime: &Runtime, rank: Rank, aborts: bool) {
    let comm = join_on_cpu(runtime, rank, 2);
    let mut data = [rank.0 + 1; 1000];
    comm.all_reduce(&mut data, Op::Sum).unwrap();
    assert_eq!(data, [3; 1000]);
    if aborts {
        // Rank 1 aborts a call that rank 0 never makes.
        say("ready");
        hear();
        thread::scope(|scope| {
            if rank == Rank(1) {
                scope.spawn(|| comm.all_reduce(&mut data, Op::Sum).unwrap_err());
                thread::sleep(Duration::from_micros(200));
            }
            comm.abort();
        });
    }
}

#[derive(Debug)]
struct Usage {
    descriptors: usize,
    threads: usize,
    mappings: usize,
    heap_bytes: usize,
}

impl Usage {
    fn now() -> Self {
        let count = |folder| fs::read_dir(folder).unwrap().count();
        // SAFETY: it takes no arguments, and only reads.
        let heap = unsafe { libc::mallinfo2() };
        Self {
            descriptors: count("/proc/self/fd"),
            threads: count("/proc/self/task"),
            mappings: fs::read_to_string("/proc/self/maps")
                .unwrap()
                .lines()
                .count(),
            heap_bytes: heap.uordblks + heap.hblkhd,
        }
    }

    /// The C library keeps some stacks. The least allocation has 32 bytes, so one
    /// that leaks in each cycle is too much.
    fn is_within(&self, before: &Self, cycles: u64) -> bool {
        self.descriptors <= before.descriptors
            && self.threads <= before.threads
            && self.mappings <= before.mappings + 24
            && self.heap_bytes < before.heap_bytes + 32 * cycles as usize
    }
}
