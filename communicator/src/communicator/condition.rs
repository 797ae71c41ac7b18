//! Whether a communicator still works.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use anyccl_planner::{Rank, Topology};
use anyccl_process::Instant;
use anyccl_scheduler::{Links, State};
use parking_lot::{Mutex, RwLock};

use super::losses::Deaths;
use super::{Departures, Farewell, Hold, Names, Stalled};
use crate::control::{self, Alarm};
use crate::diagnosis::{self, Balance, Calls, Sighting};
use crate::vendor::Tie;
use crate::{Device, Error, ErrorKind, Result, Settings};

/// What the caller, the control thread, the progress threads and graphs share. None of its
/// methods waits for a peer or calls a device.
pub(crate) struct Condition {
    pub rank: Rank,
    /// A short name for the communicator, which is the same on every rank.
    pub name: String,
    /// Tells this from every other rank of every communicator.
    pub token: u64,
    pub timeout: Option<Duration>,
    /// Where the timeout came from.
    pub timeout_origin: String,
    pub warn_after: Duration,
    pub names: RwLock<Names>,
    pub departures: Departures,
    pub(super) deaths: Deaths,
    pub calls: Calls,
    pub balance: Mutex<Balance>,
    pub hold: Hold,
    /// What is known of its stall, while it has one.
    pub sighting: Mutex<Option<Sighting>>,
    /// Wakes the control thread.
    pub alarm: Alarm,
    pub topology: OnceLock<Arc<Topology>>,
    /// Whether its ranks can reduce 8-bit floats together.
    pub float8: OnceLock<Result<()>>,
    /// What fails with it, if a vendor's library serves any of its ranks.
    pub tie: OnceLock<Tie>,
    /// The hosts that are known before the topology is.
    hosts: Mutex<HashMap<Rank, String>>,
    pub(super) this: Weak<Self>,
    pub state: Arc<State>,
    pub links: Arc<Links>,
    /// What the other ranks are told after all, of a rank that has stopped by itself.
    late_news: OnceLock<Error>,
    /// The peer whose chunk belonged to another call.
    pub(super) disputed: OnceLock<Rank>,
    /// The sender and the receiver, if the dispute is over data that was never received.
    pub unreceived: OnceLock<(Rank, Rank)>,
    farewell: Mutex<Option<Farewell>>,
    /// The caller's wait outside any link.
    pub(super) waiting: Mutex<Option<Stalled>>,
    /// Whether the present stall has had its warning, and the failure its trace. They order nothing.
    pub(super) has_warned: AtomicBool,
    pub(super) has_traced: AtomicBool,
    pub(super) trace_file: Option<String>,
    /// Whether the program has been given the failure. It orders nothing.
    pub(super) has_reported: AtomicBool,
}

impl Condition {
    pub fn new(
        (rank, size): (Rank, u32),
        name: String,
        device: &Device,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let state = State::new(device.arena())?;
        let alarm = Alarm::new()?;
        let token = u64::from_le_bytes(control::random()?);
        let trace_file = settings
            .trace_file
            .as_ref()
            .map(|pattern| anyccl_settings::expand(pattern));
        let condition = Arc::new_cyclic(|this| Self {
            rank,
            name,
            token,
            timeout: settings.timeout,
            timeout_origin: settings.timeout_origin.clone(),
            warn_after: settings.warn_after,
            names: RwLock::default(),
            departures: Departures::default(),
            deaths: Deaths::default(),
            calls: Calls::new(size, device.is_host(), trace_file.is_some()),
            balance: Mutex::default(),
            hold: Hold::new(settings, device),
            sighting: Mutex::default(),
            alarm,
            topology: OnceLock::new(),
            float8: OnceLock::new(),
            tie: OnceLock::new(),
            hosts: Mutex::new([(rank, settings.host.clone())].into()),
            this: this.clone(),
            links: Links::new(state.clone()),
            state,
            late_news: OnceLock::new(),
            disputed: OnceLock::new(),
            unreceived: OnceLock::new(),
            farewell: Mutex::default(),
            waiting: Mutex::default(),
            has_warned: AtomicBool::new(false),
            has_traced: AtomicBool::new(false),
            trace_file,
            has_reported: AtomicBool::new(false),
        });
        diagnosis::register(&condition);
        Ok(condition)
    }

    /// The number by which users know a rank.
    pub fn name_of(&self, rank: Rank) -> Rank {
        match self.tie.get() {
            Some(tie @ Tie::Rail { whole, .. }) if let Some(whole) = whole.upgrade() => {
                whole.name_of(tie.name(rank))
            }
            _ => self.names.read().of(rank),
        }
    }

    /// `rank N on host H`, as far as the host is known.
    pub fn describe(&self, rank: Rank) -> String {
        let name = self.name_of(rank);
        match self.host(rank) {
            Some(host) => format!("{name} on host {host}"),
            None => name.to_string(),
        }
    }

    pub fn host(&self, rank: Rank) -> Option<String> {
        match self
            .topology
            .get()
            .filter(|topology| rank.0 < topology.size())
        {
            Some(topology) => Some(topology.member(rank).host.clone()),
            None => self.hosts.lock().get(&rank).cloned(),
        }
    }

    pub fn note_host(&self, rank: Rank, host: String) {
        self.hosts.lock().insert(rank, host);
    }

    pub fn has_failed(&self) -> bool {
        self.state.has_failed()
    }

    pub fn failure(&self) -> Option<&Error> {
        self.state.failure()
    }

    /// The failure, if there has been one.
    #[inline]
    pub fn status(&self) -> Result<()> {
        self.state.status()
    }

    /// Fails the communicator on every rank. Gives its first failure, which may be an earlier one.
    pub fn fail(&self, error: Error) -> Error {
        let error = error.within(self.describe(self.rank));
        // A mistake that ranks make together is the same kind of error on all of them.
        let kind = match error.kind() {
            kind @ (ErrorKind::InvalidUsage | ErrorKind::Timeout) => kind,
            _ => ErrorKind::Remote,
        };
        let news = Error::new(kind, &error);
        self.stop(error, Some(news))
    }

    /// Takes on a failure that another rank has reported.
    pub fn learn(&self, error: Error) {
        match error.kind() {
            ErrorKind::InvalidUsage => self.conclude(error),
            _ => drop(self.stop(error.clone(), Some(error))),
        }
    }

    /// Stops this rank only, and releases its streams. The others fail if they need more of it.
    pub fn shut(&self, farewell: Farewell) {
        self.give_up(farewell);
        self.release();
    }

    /// Like `shut`, but `release` must follow.
    pub(super) fn give_up(&self, farewell: Farewell) {
        let verb = match farewell {
            Farewell::Finished => "destroyed",
            Farewell::Revoked => "revoked",
            _ => "aborted",
        };
        let message = format!("{} has {verb} the communicator", self.describe(self.rank));
        self.record(Error::new(ErrorKind::Aborted, message), None);
        self.leave(farewell);
    }

    /// What to tell the other ranks of the failure.
    pub fn news(&self) -> Option<Error> {
        let late = self.late_news.get().filter(|_| self.has_failed());
        self.state.news().or(late).cloned()
    }

    /// Fails the other ranks too, after `shut`.
    pub fn add_news(&self, news: Error) {
        let _ = self.late_news.set(news);
        let _ = self.hold.news_at.set(Instant::now());
        self.alarm.ring();
    }

    /// Has the other ranks told that this one will do no more.
    pub fn leave(&self, farewell: Farewell) {
        let mut own = self.farewell.lock();
        if own.is_none_or(Farewell::stays) {
            *own = Some(farewell);
        }
        drop(own);
        self.alarm.ring();
    }

    pub fn farewell(&self) -> Option<Farewell> {
        *self.farewell.lock()
    }

    pub fn has_departed(&self, rank: Rank) -> bool {
        self.departures.get(rank).is_some()
    }

    /// Records a failure, and what the other ranks are told of it. Gives the first failure.
    pub fn stop(&self, error: Error, news: Option<Error>) -> Error {
        let (error, is_first) = self.record(error, news);
        // A rail's streams are released with those of its whole.
        if is_first && !matches!(self.tie.get(), Some(Tie::Rail { .. })) {
            self.watch_held_streams();
        }
        error
    }

    /// Gives the first failure, and whether it is this one.
    fn record(&self, error: Error, news: Option<Error>) -> (Error, bool) {
        let (error, first) = self.state.stop(error, news);
        let news = self.state.news();
        if first {
            let is_rail = matches!(self.tie.get(), Some(Tie::Rail { .. }));
            if news.is_some() && self.farewell().is_none() && !is_rail {
                let rank = self.name_of(self.rank);
                tracing::warn!("the communicator of {rank} has failed: {error}");
            }
            if news.is_some() {
                let _ = self.hold.news_at.set(Instant::now());
            }
            self.alarm.ring();
            self.links.stop_pumps();
            if let Some(tie) = self.tie.get() {
                tie.stop(error, news);
            }
        }
        (error.clone(), first)
    }
}
