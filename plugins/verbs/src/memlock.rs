//! The limit on locked memory, which every registration and queue counts against.

use std::io;

use anyccl_plugin_api::{Error, Result};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::memory::{Nic, Scratch};

/// With less, a job would get past start-up and then fail on its first few links.
pub(crate) const LEAST_BYTES: u64 = 64 << 20;

/// Raises the soft limit as far as it goes.
pub(crate) fn raise() {
    let mut limit = getrlimit(Resource::Memlock);
    limit.current = limit.maximum;
    // A limit that stays too low is reported where it bites.
    let _ = setrlimit(Resource::Memlock, limit);
}

/// Refuses a limit that is too low. Only a trial shows whether the kernel holds this process to it.
pub(crate) fn check(nic: &Nic) -> Result<()> {
    let Some(limit @ ..LEAST_BYTES) = getrlimit(Resource::Memlock).current else {
        return Ok(());
    };
    let trial = Scratch::new(nic, limit as usize + 1).map(drop);
    trial.map_err(|error| Error::unavailable(format!("{error}{}", advice(&error, LEAST_BYTES))))
}

/// The end of a message about `error`, which came of locking `bytes` more: empty, unless the limit
/// may be the cause.
pub(crate) fn advice(error: &io::Error, bytes: u64) -> String {
    let is_the_cause = matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    let (Some(limit), true) = (getrlimit(Resource::Memlock).current, is_the_cause) else {
        return String::new();
    };
    format!(
        ": the limit on locked memory is {} KiB, and RDMA needs at least {} KiB; lift it with \
         `ulimit -l unlimited`, `memlock` in limits.conf, systemd's `LimitMEMLOCK=infinity` or \
         Docker's `--ulimit memlock=-1`",
        limit >> 10,
        pinned_kib().unwrap_or(0) + bytes.div_ceil(1 << 10),
    )
}

fn pinned_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let (_, rest) = status.split_once("VmPin:")?;
    rest.split_whitespace().next()?.parse().ok()
}
