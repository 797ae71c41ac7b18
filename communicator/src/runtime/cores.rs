//! How much of its host's processor a rank may count on.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

/// Unless the user asks for them: more threads of one rank only compete for memory bandwidth.
const MOST_THREADS: u32 = 8;

/// The cores that a rank may run on.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Cores {
    /// A quota may make it less than the range holds.
    pub count: u32,
    /// The lowest of their numbers. Launchers bind ranks to the same cores, or to different ones.
    first: Option<usize>,
}

/// The fewest cores that a process has had to itself in any communicator. A communicator of a few
/// ranks does not show the others that share their host.
pub(crate) struct CoreShare(AtomicU32);

impl Cores {
    pub fn own() -> Self {
        let allowed = sched_getaffinity(None).ok();
        Self {
            count: std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
            first: allowed.and_then(|set| (0..CpuSet::MAX_CPU).find(|&core| set.is_set(core))),
        }
    }

    /// How many cores the ranks of a host have between them.
    pub fn together(on_host: impl Iterator<Item = Self>) -> u32 {
        let sets: BTreeMap<_, _> = on_host.map(|cores| (cores.first, cores.count)).collect();
        sets.values().fold(0, |sum, &n| sum.saturating_add(n))
    }
}

impl Default for CoreShare {
    fn default() -> Self {
        Self(AtomicU32::new(MOST_THREADS))
    }
}

impl CoreShare {
    /// The threads for a rank with `own` cores. `on_host` has those of all of its host's ranks.
    pub(crate) fn threads(&self, own: Cores, on_host: impl Iterator<Item = Cores>) -> u32 {
        let sharers = on_host.filter(|other| other.first == own.first).count();
        let share = (own.count / sharers.max(1) as u32).max(1);
        // It orders nothing.
        self.0.fetch_min(share, Relaxed).min(share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn threads(share: &CoreShare, count: u32, firsts: &[usize]) -> u32 {
        let cores = |&first| Cores {
            count,
            first: Some(first),
        };
        share.threads(cores(&firsts[0]), firsts.iter().map(cores))
    }

    #[test]
    fn only_ranks_on_the_same_cores_divide_them() {
        let fresh = |count, firsts| threads(&CoreShare::default(), count, firsts);
        assert_eq!(fresh(16, &[0; 8]), 2);
        assert_eq!(fresh(4, &[0, 4, 8, 12]), 4);
        assert_eq!(fresh(8, &[0, 8, 0, 8]), 4);
        assert_eq!(fresh(2, &[0; 5]), 1);
        assert_eq!(fresh(224, &[0]), MOST_THREADS);
    }

    #[test]
    fn ranks_that_are_bound_apart_add_their_cores_up() {
        let together = |count, firsts: &[usize]| {
            let firsts = firsts.iter().copied().map(Some);
            Cores::together(firsts.map(|first| Cores { count, first }))
        };
        assert_eq!(together(16, &[0; 8]), 16);
        assert_eq!(together(1, &[0, 1, 2, 3]), 4);
        assert_eq!(together(8, &[0, 8, 0, 8]), 16);
    }

    #[test]
    fn a_communicator_of_fewer_ranks_gets_no_more_threads() {
        let share = CoreShare::default();
        assert_eq!(threads(&share, 16, &[0; 8]), 2);
        assert_eq!(threads(&share, 16, &[0; 2]), 2);
    }
}
