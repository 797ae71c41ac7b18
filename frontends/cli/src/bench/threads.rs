//! Counts the threads that the libraries have added to this process.

use std::fs;

/// The threads at one moment.
#[derive(Clone, Copy)]
pub struct ThreadCount {
    /// anyccl's own threads, which are known by their names.
    pub own: usize,
    pub others: usize,
}

impl ThreadCount {
    pub fn take() -> Self {
        let tasks = fs::read_dir("/proc/self/task").into_iter().flatten();
        let names = tasks.filter_map(|task| fs::read(task.ok()?.path().join("comm")).ok());
        let (own, others): (Vec<_>, Vec<_>) = names.partition(|name| name.starts_with(b"anyccl-"));
        Self {
            own: own.len(),
            others: others.len(),
        }
    }

    /// All of anyccl's threads, and the others that have come since `start`.
    pub fn since(start: Self) -> Self {
        let now = Self::take();
        Self {
            others: now.others.saturating_sub(start.others),
            ..now
        }
    }
}
