//! How much of its host's processor a rank may count on.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use parking_lot::Mutex;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

/// Unless the user asks for them: more threads of one rank only compete for memory bandwidth.
const MOST_THREADS: f64 = 8.0;

/// The cores that a rank may run on.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Cores {
    /// A quota may make it less than `allowed`.
    pub count: u32,
    allowed: u32,
    /// The lowest of their numbers. Launchers bind ranks to the same cores, or to different ones.
    first: Option<usize>,
    /// Containers have host names of their own, but the cores of one machine.
    machine: u64,
}

/// The fewest cores that a process has had to itself in any communicator. A communicator of a few
/// ranks does not show the others that share their host.
pub(crate) struct CoreShare(Mutex<Share>);

/// A rank's cores, which may be a part of one.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    /// Among the ranks of its host. The plans count on these.
    pub of_host: f64,
    /// Among those of its machine too. Compression counts on these.
    pub of_machine: f64,
}

impl Cores {
    /// A `host` that the user has named is a machine of its own.
    pub fn own(host: &str) -> Self {
        let allowed = sched_getaffinity(None).ok();
        let count = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").ok();
        let name = (boot.is_none() || host != anyccl_settings::host_name()).then_some(host);
        Self {
            count,
            allowed: allowed.map_or(count, |set| set.count()),
            first: allowed.and_then(|set| (0..CpuSet::MAX_CPU).find(|&core| set.is_set(core))),
            machine: BuildHasherDefault::<DefaultHasher>::new().hash_one((boot, name)),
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
        Self(Mutex::new(Share {
            of_host: MOST_THREADS,
            of_machine: MOST_THREADS,
        }))
    }
}

impl CoreShare {
    /// The share of a rank with `own` cores. `all` has every rank's cores, and whether it is on the
    /// same host.
    pub(crate) fn of(&self, own: Cores, all: impl Iterator<Item = (Cores, bool)>) -> Share {
        let (mut on_host, mut on_machine) = (0.0, 0.0);
        for (other, is_near) in all.filter(|(other, _)| other.first == own.first) {
            on_host += f64::from(is_near);
            on_machine += f64::from(other.machine == own.machine);
        }
        let mut least = self.0.lock();
        least.of_host = least.of_host.min(f64::from(own.count) / on_host);
        let share = least.of_host.min(f64::from(own.allowed) / on_machine);
        least.of_machine = least.of_machine.min(share);
        *least
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cores(count: u32, first: usize) -> Cores {
        Cores {
            count,
            allowed: count,
            first: Some(first),
            machine: 0,
        }
    }

    fn on_one_host(share: &CoreShare, count: u32, firsts: &[usize]) -> f64 {
        let all = firsts.iter().map(|&first| (cores(count, first), true));
        share.of(cores(count, firsts[0]), all).of_host
    }

    #[test]
    fn only_ranks_on_the_same_cores_divide_them() {
        let fresh = |count, firsts| on_one_host(&CoreShare::default(), count, firsts);
        assert_eq!(fresh(16, &[0; 8]), 2.0);
        assert_eq!(fresh(4, &[0, 4, 8, 12]), 4.0);
        assert_eq!(fresh(8, &[0, 8, 0, 8]), 4.0);
        assert_eq!(fresh(2, &[0; 5]), 0.4);
        assert_eq!(fresh(224, &[0]), MOST_THREADS);
    }

    #[test]
    fn containers_share_their_machine_and_each_has_its_own_quota() {
        let among = |count, machines: [u64; 4]| {
            let on = |machine| Cores {
                count,
                machine,
                ..cores(8, 0)
            };
            let all = machines.into_iter().zip([true, false, false, false]);
            let all = all.map(|(machine, is_near)| (on(machine), is_near));
            let share = CoreShare::default().of(on(0), all);
            assert_eq!(share.of_host, f64::from(count));
            share.of_machine
        };
        assert_eq!(among(8, [0, 0, 0, 0]), 2.0);
        assert_eq!(among(8, [0, 1, 2, 3]), 8.0);
        assert_eq!(among(3, [0, 0, 1, 1]), 3.0);
    }

    #[test]
    fn ranks_that_are_bound_apart_add_their_cores_up() {
        let together = |count, firsts: &[usize]| {
            Cores::together(firsts.iter().map(|&first| cores(count, first)))
        };
        assert_eq!(together(16, &[0; 8]), 16);
        assert_eq!(together(1, &[0, 1, 2, 3]), 4);
        assert_eq!(together(8, &[0, 8, 0, 8]), 16);
    }

    #[test]
    fn a_communicator_of_fewer_ranks_gets_no_more_threads() {
        let share = CoreShare::default();
        assert_eq!(on_one_host(&share, 16, &[0; 8]), 2.0);
        assert_eq!(on_one_host(&share, 16, &[0; 2]), 2.0);
    }
}
