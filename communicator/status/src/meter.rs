//! Turns samples of a rank into times and rates. Sampling costs a call nothing, and sees a GPU's
//! waits as well as a CPU's.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::{Counters, Path, PeerWait};

/// One rank's totals, and what they were of late. Times count from when it was made.
#[derive(Default)]
pub struct Meter {
    totals: Totals,
    /// About one a second, oldest first. The window starts at the first, or else at zero.
    history: VecDeque<Totals>,
    /// The last activity, and when it was first seen.
    activity: (u64, Duration),
}

/// The peer, the transport and the port of a [`Path`].
pub type PathKey = (u32, String, Option<String>);

#[derive(Clone, Default)]
struct Totals {
    sampled_at: Duration,
    waited: Duration,
    waited_for: BTreeMap<u32, Duration>,
    /// The bytes sent, and those sent again.
    paths: BTreeMap<PathKey, (u64, u64)>,
    received: u64,
}

const WINDOW: Duration = Duration::from_secs(10);
const STEP: Duration = Duration::from_secs(1);

impl Meter {
    /// Notes a number that changes whenever the rank makes a call or moves data.
    pub fn note_activity(&mut self, now: Duration, activity: u64) {
        if activity != self.activity.0 {
            self.activity = (activity, now);
        }
    }

    /// Takes the rank to have waited for these peers since the last sample. The moment of a sample
    /// must not depend on what the rank does.
    pub fn sample(&mut self, now: Duration, awaited: &[u32]) {
        let totals = &mut self.totals;
        let time = now.saturating_sub(std::mem::replace(&mut totals.sampled_at, now));
        if !awaited.is_empty() {
            totals.waited += time;
        }
        for &peer in awaited {
            *totals.waited_for.entry(peer).or_default() += time;
        }
        if self.is_step_due(now) {
            if self.history.is_empty() {
                self.history.push_back(Totals::default());
            }
            self.history.push_back(self.totals.clone());
            while self.history[1].sampled_at + WINDOW <= now {
                self.history.pop_front();
            }
        }
    }

    /// Whether a sample at `now` moves the window on, so that the bytes must be up to date.
    pub fn is_step_due(&self, now: Duration) -> bool {
        let last = self.history.back().map(|last| last.sampled_at);
        now >= last.unwrap_or_default() + STEP
    }

    /// Adds to the bytes that a path has sent, and sent again.
    pub fn add_sent(&mut self, path: PathKey, sent: u64, resent: u64) {
        let totals = self.totals.paths.entry(path).or_default();
        *totals = (totals.0 + sent, totals.1 + resent);
    }

    /// Adds to the bytes that the rank has received.
    pub fn add_received(&mut self, bytes: u64) {
        self.totals.received += bytes;
    }

    /// The fields that it knows. The others have their defaults.
    pub fn counters(&self, now: Duration) -> Counters {
        let zero = Totals::default();
        let (new, old) = (&self.totals, self.history.front().unwrap_or(&zero));
        let share = |new_time: Duration, old_time: Duration| {
            let sampled = new.sampled_at - old.sampled_at;
            per_second((new_time - old_time).as_secs_f64(), sampled)
        };
        let mut waits = Vec::from_iter(new.waited_for.iter().map(|(&peer, &time)| PeerWait {
            peer,
            seconds: time.as_secs_f64(),
            share: share(time, old.waited_for.get(&peer).copied().unwrap_or_default()),
        }));
        waits.sort_by(|a, b| b.share.total_cmp(&a.share));
        let mut paths = Vec::from_iter(new.paths.iter().map(|(key, &(sent, resent))| {
            let recent = sent - old.paths.get(key).map_or(0, |before| before.0);
            let (peer, transport, port) = key.clone();
            Path {
                peer,
                transport,
                port,
                bytes_sent: sent,
                bytes_per_second: per_second(recent as f64, now.saturating_sub(old.sampled_at)),
                bytes_resent: resent,
            }
        }));
        paths.sort_by_key(Path::order);
        Counters {
            still_seconds: now.saturating_sub(self.activity.1).as_secs_f64(),
            wait_seconds: new.waited.as_secs_f64(),
            wait_share: share(new.waited, old.waited),
            waits,
            bytes_sent: paths.iter().map(|path| path.bytes_sent).sum(),
            bytes_received: new.received,
            // An empty sum of floats is a negative zero.
            bytes_per_second: (paths.iter()).fold(0.0, |sum, path| sum + path.bytes_per_second),
            bytes_resent: paths.iter().map(|path| path.bytes_resent).sum(),
            paths,
            ..Counters::default()
        }
    }
}

impl Path {
    /// Sorts those with resends first, and then the busiest.
    pub(crate) fn order(&self) -> impl Ord + use<> {
        let rate = self.bytes_per_second as u64;
        std::cmp::Reverse((self.bytes_resent, rate, self.bytes_sent))
    }
}

fn per_second(amount: f64, time: Duration) -> f64 {
    match time.is_zero() {
        true => 0.0,
        false => amount / time.as_secs_f64(),
    }
}
