//! Measures how far this process's resident memory grows.

use std::fs;

/// The resident size at one moment. It is `None` if the kernel reports no peak.
pub struct Baseline(Option<u64>);

impl Baseline {
    pub fn take() -> Self {
        // Forgets the earlier peak. If that is refused, the growth can only come out too large.
        let _ = fs::write("/proc/self/clear_refs", "5");
        Self(status_bytes("VmRSS:"))
    }

    /// The bytes by which the peak since then lies above it.
    pub fn growth(&self) -> Option<u64> {
        Some(status_bytes("VmHWM:")?.saturating_sub(self.0?))
    }
}

fn status_bytes(field: &str) -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field))?;
    let kibibytes: u64 = line.trim().strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes << 10)
}
