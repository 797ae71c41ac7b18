//! What this process holds of the host's resources.

use std::fs;

use rustix::process::{Resource, getrlimit, setrlimit};

use crate::outcome::{LOWER_HUGE, skip};
use crate::wait::{limit, within};

/// How often something is made and released in search of a leak.
const CYCLES: u64 = 16;
/// A leak of memory is found if each cycle loses this much.
pub(crate) const LEAK_BYTES: usize = 4 << 20;

/// Panics if `cycle` leaves something behind each time. Its first runs may fill caches and pools.
pub(crate) fn assert_no_leak(what: &str, mut cycle: impl FnMut()) {
    let counts = || {
        let entries = |folder| fs::read_dir(folder).expect("/proc").count() as u64;
        let maps = fs::read_to_string("/proc/self/maps").expect("/proc");
        // Private ones come and go with the allocator's arenas and its cache of stacks.
        let is_shared = |line: &&str| line.split(' ').nth(1).is_some_and(|m| m.ends_with('s'));
        let shared = maps.lines().filter(is_shared).count() as u64;
        let resident = size_in("/proc/self/status", "VmRSS:");
        [
            ("descriptors", entries("/proc/self/fd"), 1),
            ("threads", entries("/proc/self/task"), 1),
            ("shared mappings", shared, 1),
            ("bytes", resident, LEAK_BYTES as u64),
        ]
    };
    (0..3).for_each(|_| cycle());
    let before = counts();
    (0..CYCLES).for_each(|_| cycle());
    let mut leak = None;
    // Longer than the `patience` for which a net may keep what it needs to resume a connection.
    within(limit() / 3, || {
        let mut both = before.into_iter().zip(counts());
        leak = both.find(|((_, old, unit), (_, new, _))| *new >= old + unit * CYCLES * 3 / 4);
        leak.is_none()
    });
    if let Some(((name, old, _), (_, new, _))) = leak {
        panic!("{CYCLES} rounds of {what} leaked {} {name}", new - old);
    }
}

/// Panics if `cycle`, which repeats something `rounds` times, loses a little with each of them.
///
/// A pool or a cache stops growing, so one run without growth clears the plugin.
pub(crate) fn assert_no_steady_growth(what: &str, rounds: u64, mut cycle: impl FnMut()) {
    const RUNS: u64 = 24;
    let counts = || {
        let entries = |folder| fs::read_dir(folder).expect("/proc").count() as u64;
        let resident = size_in("/proc/self/status", "VmRSS:");
        // SAFETY: it has no preconditions. `mallinfo2` would need glibc 2.33.
        let heap = unsafe { libc::mallinfo() }.uordblks.cast_unsigned();
        [
            ("descriptors", entries("/proc/self/fd"), 1),
            ("threads", entries("/proc/self/task"), 1),
            ("bytes of the heap", heap.into(), 16 * rounds),
            ("resident bytes", resident, 256 * rounds),
        ]
    };
    cycle();
    let first = counts();
    let mut last = first;
    let mut growing = Vec::from_iter(0..first.len());
    for _ in 0..RUNS {
        cycle();
        let now = counts();
        growing.retain(|&index| now[index].1 >= last[index].1 + now[index].2);
        if growing.is_empty() {
            return;
        }
        last = now;
    }
    let ((name, old, _), (_, new, _)) = (first[growing[0]], last[growing[0]]);
    let rounds = RUNS * rounds;
    panic!("{rounds} rounds of {what} leaked {} {name}", new - old);
}

/// Skips the rule unless the host has that much memory to spare.
pub(crate) fn need_memory(bytes: usize) {
    let free = size_in("/proc/meminfo", "MemAvailable:");
    if free / 4 * 3 < bytes as u64 {
        let (bytes, free) = (bytes >> 20, free >> 20);
        skip(format!(
            "it takes {bytes} MiB, and {free} are free; {LOWER_HUGE}"
        ));
    }
}

/// Raises the limit on open files as far as this process may.
pub(crate) fn allow_all_descriptors() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    // If it stays too low, the call that needs more says so.
    _ = setrlimit(Resource::Nofile, limit);
}

/// The shared libraries that are loaded.
pub(crate) fn libraries() -> std::collections::BTreeSet<String> {
    let maps = fs::read_to_string("/proc/self/maps").expect("/proc");
    let file = |line: &str| Some(line[line.find('/')?..].to_owned());
    let files = maps.lines().filter_map(file);
    files.filter(|file| file.contains(".so")).collect()
}

/// Zero on a kernel that does not give it.
fn size_in(file: &str, label: &str) -> u64 {
    let text = fs::read_to_string(file).expect("/proc");
    let line = text.lines().find_map(|line| line.strip_prefix(label));
    let kibibytes = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    kibibytes.unwrap_or(0) << 10
}
