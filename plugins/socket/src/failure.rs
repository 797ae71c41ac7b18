use std::fmt::Display;
use std::io::{self, ErrorKind};

use anyccl_plugin_api::Error;
use rustix::process::{Resource, getrlimit};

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

/// Says why a thread could not start, and which limit to raise.
pub fn explain_thread(error: io::Error) -> Error {
    Error::failed(anyccl_process::explain_thread(error))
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
