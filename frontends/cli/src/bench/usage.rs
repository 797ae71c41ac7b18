//! Measures the memory and the threads that the libraries add to this process.

use std::fs;

/// What the process had before a communicator was made.
pub struct Baseline {
    /// `None` if the kernel does not report it.
    resident_bytes: Option<u64>,
    other_threads: usize,
}

impl Baseline {
    pub fn take() -> Self {
        // Forgets the earlier peak. If that is refused, the growth can only come out too large.
        let _ = fs::write("/proc/self/clear_refs", "5");
        Self {
            resident_bytes: status_bytes("VmRSS:"),
            other_threads: threads().1,
        }
    }

    /// The bytes by which the peak resident size since then lies above it.
    pub fn growth(&self) -> Option<u64> {
        Some(status_bytes("VmHWM:")?.saturating_sub(self.resident_bytes?))
    }

    /// All of anyccl's threads, and the others that have come since.
    pub fn added_threads(&self) -> (usize, usize) {
        let (own, others) = threads();
        (own, others.saturating_sub(self.other_threads))
    }
}

fn status_bytes(field: &str) -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field))?;
    let kibibytes: u64 = line.trim().strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes << 10)
}

/// Counts anyccl's own threads, which are known by their names, and the others.
fn threads() -> (usize, usize) {
    let tasks = fs::read_dir("/proc/self/task").into_iter().flatten();
    let names = tasks.filter_map(|task| fs::read(task.ok()?.path().join("comm")).ok());
    let (own, others): (Vec<_>, Vec<_>) = names.partition(|name| name.starts_with(b"anyccl-"));
    (own.len(), others.len())
}
