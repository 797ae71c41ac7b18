//! Whether a communicator still works.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use anyccl_planner::{Rank, Topology};
use anyccl_plugin_api::abi::{FLAG_RELEASED, Flag, Health};
use anyccl_process::Process;
use anyccl_socket::Instant;
use parking_lot::{Mutex, RwLock};

use super::losses::Deaths;
use super::{Departures, Farewell, Hold, Names, Stalled};
use crate::control::{self, Alarm};
use crate::device::Block;
use crate::diagnosis::{self, Balance, Calls, Sighting};
use crate::link::{End, Pump};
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
    process: Process,
    pub(super) this: Weak<Self>,
    /// Holds the `Words`.
    words: Block,
    /// The first failure, and what the other ranks are told of it.
    failure: OnceLock<(Error, Option<Error>)>,
    /// What the other ranks are told after all, of a rank that has stopped by itself.
    late_news: OnceLock<Error>,
    /// The peer whose chunk belonged to another call, and then what the ranks found out about it.
    pub(super) disputed: OnceLock<Rank>,
    pub(super) finding: OnceLock<Error>,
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
    pub ends: RwLock<Vec<Arc<End>>>,
    pub(super) pumps: Mutex<Vec<Weak<Pump>>>,
    live_graphs: AtomicUsize,
    graph_tokens: Arc<()>,
    /// The number of eager submissions since the first capture.
    submitted: AtomicU64,
}

/// Counts as a live graph until it is dropped.
pub(crate) struct LiveGraph(Arc<Condition>);

/// What the device can see.
#[repr(C)]
struct Words {
    health: Health,
    /// The last of `submitted` that the device has finished.
    completed: AtomicU64,
    /// Only the device uses it.
    spare: AtomicU64,
    /// One until the communicator stops.
    sound: AtomicU64,
    /// The same, until its streams are released.
    gate: AtomicU64,
    /// The least `sound` of the rank's island, as of its last call in phases.
    verdict: AtomicU64,
}

impl Condition {
    pub fn new(
        (rank, size): (Rank, u32),
        name: String,
        device: &Device,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let words = device.arena().alloc_host(size_of::<Words>() as u64)?;
        // SAFETY: the block is fresh host memory of this size, and zeros are valid atomics.
        unsafe { (words.allocation.host as *mut Words).write_bytes(0, 1) };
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
            process: Process::current(),
            this: this.clone(),
            words,
            failure: OnceLock::new(),
            late_news: OnceLock::new(),
            disputed: OnceLock::new(),
            finding: OnceLock::new(),
            unreceived: OnceLock::new(),
            farewell: Mutex::default(),
            waiting: Mutex::default(),
            has_warned: AtomicBool::new(false),
            has_traced: AtomicBool::new(false),
            trace_file,
            ends: RwLock::default(),
            pumps: Mutex::default(),
            has_reported: AtomicBool::new(false),
            live_graphs: AtomicUsize::new(0),
            graph_tokens: Arc::default(),
            submitted: AtomicU64::new(0),
        });
        // Launching work publishes these.
        condition.words().sound.store(1, Relaxed);
        let values = [1, 1, FLAG_RELEASED];
        (condition.gates().iter().zip(values)).for_each(|(gate, value)| gate.store(value, Relaxed));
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
        self.failure.get().is_some()
    }

    pub fn failure(&self) -> Option<&Error> {
        let (first, _) = self.failure.get()?;
        Some(self.finding.get().unwrap_or(first))
    }

    /// The failure, if there has been one.
    #[inline]
    pub fn status(&self) -> Result<()> {
        self.check_process()?;
        self.failure().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Fails in a forked child, which must touch nothing that it shares with its parent.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        match self.process.is_current() {
            true => Ok(()),
            false => Err(Error::usage(
                "the communicator belongs to the process that this one was forked from",
            )),
        }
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
        let first = self.failure.get()?.1.as_ref();
        first.or(self.late_news.get()).cloned()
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

    pub fn watch_over(&self, end: Arc<End>, pump: Option<&Arc<Pump>>) {
        self.ends.write().push(end);
        self.pumps.lock().extend(pump.map(Arc::downgrade));
    }

    pub fn health(&self) -> &Health {
        &self.words().health
    }

    /// The device address of `health`.
    pub fn health_address(&self) -> u64 {
        self.words.allocation.device
    }

    /// The device address of a byte that means nothing, for calls with no data to move.
    pub fn spare_byte(&self) -> u64 {
        self.address_of(&self.words().spare)
    }

    /// The device addresses from which and to which an island's ranks reduce whether they are sound.
    pub fn verdict_words(&self) -> (u64, u64) {
        let words = self.words();
        (
            self.address_of(&words.sound),
            self.address_of(&words.verdict),
        )
    }

    /// Whether a rank of the island had stopped by the end of a call in phases.
    pub fn has_bad_verdict(&self) -> bool {
        // Acquires nothing but the word.
        self.words().verdict.load(Acquire) == 0
    }

    /// A wait that lasts while this rank has failed, and one that lasts after a bad verdict.
    pub fn failure_gates(&self) -> [Flag; 2] {
        let (words, value) = (self.words(), 1);
        let addresses = [&words.gate, &words.verdict].map(|word| self.address_of(word));
        addresses.map(|address| Flag { address, value })
    }

    /// A wait that lasts once an executor has reported a wrong tag, since no address is so high.
    pub fn mismatch_gate(&self) -> Flag {
        Flag {
            address: self.address_of(&self.health().wrong_link),
            value: FLAG_RELEASED,
        }
    }

    /// The words of all those waits.
    pub(super) fn gates(&self) -> [&AtomicU64; 3] {
        let words = self.words();
        [&words.gate, &words.verdict, &words.health.wrong_link]
    }

    fn address_of(&self, word: &AtomicU64) -> u64 {
        self.health_address() + (word.as_ptr() as u64 - self.words.allocation.host)
    }

    pub fn add_graph(self: &Arc<Self>) -> LiveGraph {
        // Published to the progress threads by waking them.
        self.live_graphs.fetch_add(1, Relaxed);
        LiveGraph(self.clone())
    }

    /// The flag that must follow an eager submission once there has been a capture, since the
    /// host then no longer knows the links' positions.
    pub fn add_submission(&self) -> Flag {
        Flag {
            address: self.address_of(&self.words().completed),
            value: self.submitted.fetch_add(1, Relaxed) + 1,
        }
    }

    /// For a graph to keep, whether it has captured links or a vendor's library.
    pub fn graph_token(&self) -> Arc<()> {
        self.graph_tokens.clone()
    }

    /// Whether a graph exists that has captured one of its calls.
    pub fn has_graphs(&self) -> bool {
        // A capture holds the arena's gate, which publishes it to whoever frees memory.
        Arc::strong_count(&self.graph_tokens) > 1
    }

    /// Whether captured links may be in use.
    pub fn may_replay(&self) -> bool {
        // Both acquire the last chunks that the device published.
        self.live_graphs.load(Acquire) > 0
            || self.words().completed.load(Acquire) < self.submitted.load(Relaxed)
    }

    fn words(&self) -> &Words {
        // SAFETY: `new` initialised it, the block lives as long as `self`, and all is atomic.
        unsafe { &*(self.words.allocation.host as *const Words) }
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

    /// Disconnects every pumped link.
    pub(super) fn stop_pumps(&self) {
        let pumps = self.pumps.lock();
        (pumps.iter().filter_map(Weak::upgrade)).for_each(|pump| pump.stop());
    }

    /// Gives the first failure, and whether it is this one.
    fn record(&self, error: Error, news: Option<Error>) -> (Error, bool) {
        let words = self.words();
        // Before anyone can see the failure, and so release the streams.
        words.sound.store(0, Release);
        let _ = words.gate.compare_exchange(1, 0, Release, Relaxed);
        let mut first = false;
        let (error, news) = self.failure.get_or_init(|| {
            first = true;
            (error, news)
        });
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
            self.stop_pumps();
            if let Some(tie) = self.tie.get() {
                tie.stop(error, news.as_ref());
            }
        }
        (error.clone(), first)
    }
}

impl Drop for LiveGraph {
    fn drop(&mut self) {
        // Publishes the graph's last chunks.
        self.0.live_graphs.fetch_sub(1, Release);
    }
}
