//! Whether a rank of a communicator still works, as its threads and its device see it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, OnceLock};

use anyccl_host::{DeviceFlag, DeviceSlice, Error, Result};
use anyccl_plugin_api::abi::{FLAG_RELEASED, Health};
use anyccl_process::Process;

use crate::memory::{Allocator, Block};

/// A rank's first failure, the words through which its device learns of it, and its graphs.
///
/// It ends in two steps. [`stop`](Self::stop) leaves every stream where it waits, so that no failed
/// call's output is read. [`Links::release`](crate::Links::release) then lets the streams run on.
/// No method waits for a peer or calls a device.
pub struct State {
    process: Process,
    /// Holds the `Words`.
    words: Block,
    /// The first failure, and what the other ranks are told of it.
    failure: OnceLock<(Error, Option<Error>)>,
    /// A better explanation of the first failure.
    explanation: OnceLock<Error>,
    /// Whether a stream has ever waited on a link's flags, and whether on a gate.
    has_link_waits: AtomicBool,
    has_gates: AtomicBool,
    is_released: AtomicBool,
    /// The queue's lock orders it.
    is_suspended: AtomicBool,
    /// The graphs that have captured a call, and those of them that use links.
    graphs: AtomicUsize,
    link_graphs: AtomicUsize,
    /// The number of eager submissions since the first capture.
    submitted: AtomicU64,
    /// The number of submissions whose output the network writes. The queue's lock orders it.
    landings: AtomicU64,
}

/// Counts as a graph until it is dropped.
pub(crate) struct GraphGuard {
    state: Arc<State>,
    uses_links: bool,
}

/// What the device can see. A *gate* is a word that a stream waits on, and that a failure lowers.
#[repr(C)]
struct Words {
    health: Health,
    /// The last of `submitted` that the device has finished.
    completed: AtomicU64,
    /// The last of `landings` that the device has reached.
    started: AtomicU64,
    /// The data of calls that have none. Only the device uses it.
    spare: AtomicU64,
    /// One until the rank stops.
    sound: AtomicU64,
    /// The same, until its streams are released.
    gate: AtomicU64,
    /// The least `sound` of some ranks, as of the last time that they reduced it.
    verdict: AtomicU64,
}

impl State {
    /// The state of a rank that works.
    pub fn new(allocator: &dyn Allocator) -> Result<Arc<Self>> {
        let state = Self {
            process: Process::current(),
            words: allocator.alloc_flags(size_of::<Words>() as u64)?,
            failure: OnceLock::new(),
            explanation: OnceLock::new(),
            has_link_waits: AtomicBool::new(false),
            has_gates: AtomicBool::new(false),
            is_released: AtomicBool::new(false),
            is_suspended: AtomicBool::new(false),
            graphs: AtomicUsize::new(0),
            link_graphs: AtomicUsize::new(0),
            submitted: AtomicU64::new(0),
            landings: AtomicU64::new(0),
        };
        // Launching work publishes these.
        let words = state.words();
        for word in [&words.sound, &words.gate, &words.verdict] {
            word.store(1, Relaxed);
        }
        words.health.wrong_link.store(FLAG_RELEASED, Relaxed);
        Ok(Arc::new(state))
    }

    /// Records a failure, and the `peer_error` that the other ranks get, unless there has been one.
    /// Returns the first failure, and whether it is this one.
    pub fn stop(&self, error: Error, peer_error: Option<Error>) -> (&Error, bool) {
        let words = self.words();
        // Before anyone can see the failure, and so release the streams.
        words.sound.store(0, Release);
        let _ = words.gate.compare_exchange(1, 0, Release, Relaxed);
        let mut is_first = false;
        let (first, _) = self.failure.get_or_init(|| {
            is_first = true;
            (error, peer_error)
        });
        (first, is_first)
    }

    /// Has `explanation` stand for the first failure from now on. Returns false if one already does.
    pub fn refine(&self, explanation: Error) -> bool {
        self.explanation.set(explanation).is_ok()
    }

    /// Whether it has stopped.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    /// The best explanation of the first failure.
    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        let (first, _) = self.failure.get()?;
        Some(self.explanation().unwrap_or(first))
    }

    /// What [`refine`](Self::refine) was given.
    pub fn explanation(&self) -> Option<&Error> {
        self.explanation.get()
    }

    /// What the other ranks are to be told of the first failure.
    pub fn peer_error(&self) -> Option<&Error> {
        self.failure.get()?.1.as_ref()
    }

    /// Fails if it has stopped, or belongs to another process.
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

    /// Whether it has given up its links and scratch memory for now.
    #[inline]
    pub fn is_suspended(&self) -> bool {
        self.is_suspended.load(Relaxed)
    }

    /// Fails if it is suspended.
    #[inline]
    pub fn check_awake(&self) -> Result<()> {
        match self.is_suspended() {
            true => Err(Error::usage(
                "the communicator is suspended; resume it first",
            )),
            false => Ok(()),
        }
    }

    pub(crate) fn set_suspended(&self, is_suspended: bool) {
        self.is_suspended.store(is_suspended, Relaxed);
    }

    /// Returns true to the one caller that is to release the streams.
    pub fn claim_release(&self) -> bool {
        !self.is_released.swap(true, SeqCst)
    }

    /// Whether the release of the streams has been claimed.
    pub fn is_released(&self) -> bool {
        self.is_released.load(Relaxed)
    }

    /// Must succeed after the ends' demand is raised, and before a stream waits on their flags.
    pub(crate) fn expect_link_waits(&self) -> Result<()> {
        self.expect_waits(&self.has_link_waits)
    }

    /// Must succeed before a stream is given work that a gate will follow.
    pub(crate) fn expect_gates(&self) -> Result<()> {
        match self.has_gates.load(Relaxed) {
            true => self.status(),
            false => self.expect_waits(&self.has_gates),
        }
    }

    /// Must succeed after the ends have counted their loans, and before any is made.
    pub(crate) fn expect_loans(&self) -> Result<()> {
        // As in `expect_waits`.
        fence(SeqCst);
        self.status()
    }

    pub(crate) fn has_link_waits(&self) -> bool {
        self.has_link_waits.load(SeqCst)
    }

    /// Whether a stream may be waiting at a gate.
    pub fn has_gates(&self) -> bool {
        self.has_gates.load(SeqCst)
    }

    /// Where a fused executor reports a wrong tag, and learns of an abort.
    #[inline]
    pub fn health(&self) -> &Health {
        &self.words().health
    }

    /// Where the device finds that.
    pub fn health_address(&self) -> u64 {
        self.words.allocation.device
    }

    /// A byte that means nothing, for calls with no data to move.
    pub fn spare_byte(&self) -> DeviceSlice {
        self.words.word(&self.words().spare).slice(0, 1)
    }

    /// The input and the output with which ranks reduce whether they are all sound.
    pub(crate) fn verdict_words(&self) -> [DeviceSlice; 2] {
        let words = self.words();
        [&words.sound, &words.verdict].map(|word| self.words.word(word))
    }

    /// Whether some rank had stopped by the last such reduction.
    pub fn has_bad_verdict(&self) -> bool {
        // Acquires nothing but the word.
        self.words().verdict.load(Acquire) == 0
    }

    /// A wait that lasts while this rank has failed, and one that lasts after a bad verdict.
    pub(crate) fn failure_gates(&self) -> [DeviceFlag; 2] {
        let words = self.words();
        [&words.gate, &words.verdict].map(|word| self.words.word(word).flag(1))
    }

    /// A wait that lasts once an executor has reported a wrong tag, since no address is so high.
    pub(crate) fn mismatch_gate(&self) -> DeviceFlag {
        let word = self.words.word(&self.health().wrong_link);
        word.flag(FLAG_RELEASED)
    }

    pub(crate) fn open_gates(&self) {
        let words = self.words();
        for gate in [&words.gate, &words.verdict, &words.health.wrong_link] {
            // Publishes the failure to whoever sees the stream run on.
            gate.store(FLAG_RELEASED, Release);
        }
    }

    pub(crate) fn add_graph(self: &Arc<Self>, uses_links: bool) -> GraphGuard {
        // The allocator's gate publishes the first to whoever frees memory, and waking the progress
        // threads publishes the second.
        self.graphs.fetch_add(1, Relaxed);
        self.link_graphs.fetch_add(uses_links.into(), Relaxed);
        let state = self.clone();
        GraphGuard { state, uses_links }
    }

    /// The flag that must follow an eager submission once there has been a capture, since the
    /// host then no longer knows the links' positions.
    pub(crate) fn add_submission(&self) -> DeviceFlag {
        let count = self.submitted.fetch_add(1, Relaxed) + 1;
        self.words.word(&self.words().completed).flag(count)
    }

    /// The flag that must precede a submission whose output the network writes.
    pub(crate) fn add_start(&self) -> (u64, DeviceFlag) {
        let count = self.landings.fetch_add(1, Relaxed) + 1;
        (count, self.words.word(&self.words().started).flag(count))
    }

    /// The number of the last such flag that the device has stored: see [`Landing`](crate::Landing).
    #[inline]
    pub fn started(&self) -> u64 {
        // Acquires the end of the stream's earlier work.
        self.words().started.load(Acquire)
    }

    /// Whether a graph exists that has captured one of its calls.
    pub fn has_graphs(&self) -> bool {
        self.graphs.load(Relaxed) > 0
    }

    /// Whether one of those uses links.
    pub fn has_link_graphs(&self) -> bool {
        // Acquires the last chunks that the device published.
        self.link_graphs.load(Acquire) > 0
    }

    /// Whether captured links may be in use.
    pub fn may_replay(&self) -> bool {
        // The second acquires the last chunks that the device published.
        self.has_link_graphs()
            || self.words().completed.load(Acquire) < self.submitted.load(Relaxed)
    }

    fn expect_waits(&self, flag: &AtomicBool) -> Result<()> {
        // `Links::release` has the same fence. So either that sees this flag and the demand, or
        // this sees the failure.
        flag.store(true, SeqCst);
        fence(SeqCst);
        self.status()
    }

    #[inline]
    fn words(&self) -> &Words {
        // SAFETY: the block is zeroed host memory of this size that lives as long as `self`, and
        // every field is atomic.
        unsafe { &*(self.words.allocation.host as *const Words) }
    }
}

impl Drop for GraphGuard {
    fn drop(&mut self) {
        // Publishes the graph's last chunks.
        (self.state.link_graphs).fetch_sub(self.uses_links.into(), Release);
        self.state.graphs.fetch_sub(1, Release);
    }
}
