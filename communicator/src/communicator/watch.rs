//! Reads a rank's links for the diagnosis, and has that decide on the caller's waits.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use anyccl_control::{Control, ExitReason};
use anyccl_diagnosis::LinkState;
use anyccl_planner::{Rank, RouteKind};
use anyccl_process::Instant;
use anyccl_scheduler::{Direction, End};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Condition;
use crate::{Cancel, Error, Result};

/// A caller's wait for a peer, outside any link.
pub(crate) struct Wait<'a> {
    condition: &'a Condition,
    wait: anyccl_diagnosis::Wait<'a>,
}

impl<'a> Wait<'a> {
    /// With the timeout of a call.
    pub fn new(condition: &'a Condition) -> Self {
        let timeout = condition.recorder.timeout.lock().0;
        Self::with_timeout(condition, timeout)
    }

    pub fn with_timeout(condition: &'a Condition, timeout: Option<Duration>) -> Self {
        let wait = anyccl_diagnosis::Wait::new(&condition.recorder, timeout, Instant::now());
        Self { condition, wait }
    }

    /// Whether it is more than a moment old.
    pub fn has_lasted(&self) -> bool {
        self.wait.has_lasted()
    }

    /// Fails the communicator if there is no point in waiting for one of `peers` any longer. The
    /// caller must look for what it awaits between any two checks.
    pub fn check(&mut self, peers: impl IntoIterator<Item = Rank>, purpose: &str) -> Result<()> {
        self.condition.status()?;
        let outcome = self.wait.check(peers, purpose, Instant::now());
        outcome.map_err(|error| self.condition.fail(error))
    }
}

impl Condition {
    /// Returns every rank's value, by rank. All ranks must call this in the same order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        control: &Control,
        value: &T,
        timeout: Option<Duration>,
        cancel: &Cancel,
    ) -> Result<Vec<T>> {
        let purpose = "to take part in making a communicator";
        self.all_gather_for(purpose, control, value, timeout, cancel)
    }

    /// The same, with what a late rank is awaited for.
    pub fn all_gather_for<T: Serialize + DeserializeOwned>(
        &self,
        purpose: &str,
        control: &Control,
        value: &T,
        timeout: Option<Duration>,
        cancel: &Cancel,
    ) -> Result<Vec<T>> {
        // Each round has its own wait.
        let mut round = None;
        let keep_waiting = |peer| {
            cancel.check()?;
            round.take_if(|(awaited, _)| *awaited != peer);
            let (_, wait) = round.get_or_insert_with(|| (peer, Wait::with_timeout(self, timeout)));
            wait.check([peer], purpose)
        };
        (self.recorder.calls).during_all_gather(|| control.all_gather(value, keep_waiting))
    }

    /// Fails the communicator if a rank has died, unless the last group only receives.
    #[inline]
    pub fn check_deaths_unless_receiving(&self) -> Result<()> {
        let outcome = self.recorder.check_deaths_unless_receiving();
        outcome.map_err(|error| self.fail(error))
    }

    /// Fails the communicator if a rank has died, unless this one has just been receiving.
    #[inline]
    pub(super) fn check_deaths(&self) -> Result<()> {
        let outcome = self.recorder.check_deaths(|| self.links.chunks());
        outcome.map_err(|error| self.fail(error))
    }
}

pub(super) fn link_states(condition: &Condition) -> Vec<LinkState> {
    // Asking for a loss calls the plugin, so not while the ends are locked.
    let mut lossy = condition.pumps.all();
    lossy.retain(|pump| pump.loss().is_some());
    let state = |end: &Arc<End>| {
        let pump = condition.pumps.of(end);
        let lossy = lossy.iter().find(|pump| Arc::ptr_eq(&pump.end, end));
        LinkState {
            peer: end.key.peer,
            exit: condition.members.exit(end.key.peer),
            broken: pump.and_then(|pump| pump.broken().cloned()),
            loss: lossy.and_then(|pump| pump.loss()).cloned(),
            is_outgoing: end.direction == Direction::Produce,
            is_pumped: end.kind == RouteKind::Pumped,
            position: end.position(),
            needs_peer: end.needs_peer(),
            has_untaken: end.has_untaken(),
            // Last, so that a chunk which the device has just taken counts as progress.
            progress: end.progress(),
        }
    };
    condition.links.ends().iter().map(state).collect()
}

/// Fails if a stream waits for a tag, and its slot holds another.
pub(super) fn check_expected_tags(condition: &Condition) -> Result<()> {
    for end in condition.links.ends().iter() {
        // Of a poisoned link, the peer's own error says more.
        if let Some(expected) = end.unmet_expectation().filter(|_| !end.is_poisoned()) {
            return Err(mismatch(condition, end, expected));
        }
    }
    Ok(())
}

/// Fails if the device has found a wrong tag, which the caller must know as soon as its work ends.
pub(super) fn device_fault(condition: &Condition) -> Result<()> {
    let health = condition.state.health();
    // Acquires the other two words.
    if health.mismatch.load(Acquire) == 0 {
        return Ok(());
    }
    let link = health.wrong_link.load(Relaxed);
    let ends = condition.links.ends();
    Err(
        match ends.iter().find(|end| end.on_device.control == link) {
            Some(end) => mismatch(condition, end, health.expected_tag.load(Relaxed)),
            None if link == 0 => {
                Error::usage("a graph was replayed while one of its communicators was suspended")
            }
            None => Error::usage("the ranks made different calls"),
        },
    )
}

/// The error for a next slot that does not have the `expected` tag, or cannot be trusted.
pub(super) fn mismatch(condition: &Condition, end: &End, expected: u64) -> Error {
    let peer = end.key.peer;
    if end.is_poisoned() {
        return condition.members.root_cause(peer, ExitReason::Aborted);
    }
    let error = Error::usage(format_args!(
        "{} made another call than {}, which expected a chunk of {} bytes from it; the log and \
         later errors show both calls",
        condition.describe(peer),
        condition.describe(condition.rank),
        expected as u32,
    ));
    condition.fail_for_mismatch(peer, error)
}
