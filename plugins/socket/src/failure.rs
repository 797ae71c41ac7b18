use std::fmt::Display;
use std::io::{self, ErrorKind};

use anyccl_plugin_api::Error;
use rustix::process::{Resource, getrlimit};

/// The largest stack, and the heap that glibc reserves for a new thread.
const ROOM_FOR_A_THREAD: u64 = 160 << 20;

/// Says what failed, and for an exhausted limit, which one it is and how to raise it.
pub fn explain(action: impl Display, error: impl Into<io::Error>) -> Error {
    let error = error.into();
    let message = format!("{action}: {error}");
    let advice = match error.raw_os_error().unwrap_or_default() {
        libc::ECONNREFUSED
        | libc::ECONNRESET
        | libc::ECONNABORTED
        | libc::EPIPE
        | libc::ETIMEDOUT
        | libc::EHOSTDOWN
        | libc::EHOSTUNREACH
        | libc::ENETUNREACH => return Error::peer_lost(message),
        libc::EMFILE => descriptor_advice("open descriptors"),
        libc::ETOOMANYREFS => descriptor_advice("descriptors on their way between processes"),
        libc::ENFILE => "the host has run out of open files; raise the sysctl fs.file-max".into(),
        libc::ENOMEM | libc::ENOBUFS | libc::ENOSPC => {
            "memory has run out; raise the job's memory limit, `ulimit -v` or the sysctl \
             vm.max_map_count"
                .into()
        }
        libc::EFBIG => "the limit on file size is too low; raise it with `ulimit -f`".into(),
        libc::EADDRINUSE => "another job or program has that port, which `ss -ltnp` shows".into(),
        libc::EADDRNOTAVAIL => "check that the interface has its address, and that the sysctl \
             net.ipv4.ip_local_port_range leaves ports free"
            .into(),
        _ => return Error::failed(message),
    };
    Error::failed(format!("{message}: {advice}"))
}

/// Says why a thread could not start. The kernel gives one error for too many threads and for no
/// room for a stack, so the limits tell which it was.
pub fn explain_thread(error: io::Error) -> Error {
    let limits = [(Resource::As, "-v", 0), (Resource::Data, "-d", 5)];
    let reached = limits.into_iter().find_map(|(resource, flag, field)| {
        let limit = getrlimit(resource).current?;
        let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
        let pages = sizes.split(' ').nth(field).and_then(|n| n.parse().ok());
        let used = pages.map_or(limit, |n: u64| n * rustix::param::page_size() as u64);
        (limit.saturating_sub(used) < ROOM_FOR_A_THREAD).then_some((flag, limit >> 10))
    });
    Error::failed(match reached {
        Some((flag, kib)) => format!(
            "cannot start a thread: {error}: the limit of {kib} KiB of memory leaves no room for \
             its stack; raise it with `ulimit {flag}`"
        ),
        None => format!(
            "cannot start a thread: {error}; raise `ulimit -u`, or the container's limit on \
             processes"
        ),
    })
}

/// Whether the call did nothing and should be made again later.
pub fn would_block(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

/// Linux reports a new connection's own network error from `accept`.
pub(crate) fn broke_off(error: &io::Error) -> bool {
    use libc::*;
    matches!(
        error.raw_os_error().unwrap_or_default(),
        ECONNABORTED | EPROTO | ENETDOWN | ENETUNREACH | EHOSTDOWN | EHOSTUNREACH | ENONET
    )
}

fn descriptor_advice(what: &str) -> String {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    format!("the limit of {limit} {what} is reached; raise it with `ulimit -n`")
}
