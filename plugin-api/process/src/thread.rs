use std::io;

use rustix::process::{Resource, getrlimit};

/// The largest stack, and the heap that glibc reserves for a new thread.
const ROOM_FOR_A_THREAD: u64 = 160 << 20;

/// Says why a thread could not start. The kernel gives one error for too many threads and for no
/// room for a stack, so the limits tell which it was.
pub fn explain_thread(error: io::Error) -> String {
    let limits = [(Resource::As, "-v", 0), (Resource::Data, "-d", 5)];
    let reached = limits.into_iter().find_map(|(resource, flag, field)| {
        let limit = getrlimit(resource).current?;
        let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
        let pages = sizes.split(' ').nth(field).and_then(|n| n.parse().ok());
        let used = pages.map_or(limit, |n: u64| n * rustix::param::page_size() as u64);
        (limit.saturating_sub(used) < ROOM_FOR_A_THREAD).then_some((flag, limit >> 10))
    });
    match reached {
        Some((flag, kib)) => format!(
            "cannot start a thread: {error}: the limit of {kib} KiB of memory leaves no room for \
             its stack; raise it with `ulimit {flag}`"
        ),
        None => format!(
            "cannot start a thread: {error}; raise `ulimit -u`, or the container's limit on \
             processes"
        ),
    }
}
