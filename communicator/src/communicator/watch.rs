//! Turns what would be a hang into an error or a warning.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use anyccl_planner::{Rank, RouteKind};
use anyccl_scheduler::{Direction, End};
use anyccl_socket::Instant;

use super::losses::Losses;
use super::{Condition, Farewell, departed};
use crate::{Error, ErrorKind, Result};

/// The control thread's look at the links, a few times a second.
#[derive(Default)]
pub(crate) struct Watch {
    progress: u64,
    since: Option<Instant>,
    losses: Losses,
}

/// A rank's wait, during which no chunk has moved.
#[derive(Clone)]
pub(crate) struct Stalled {
    pub since: Instant,
    /// In order. There is at least one.
    pub peers: Vec<Rank>,
}

/// A caller's wait for a peer, outside any link.
pub(crate) struct Wait<'a> {
    condition: &'a Condition,
    timeout: Option<Duration>,
    since: Instant,
    checked: Instant,
    /// Whether the control thread has been told of it.
    is_shown: bool,
}

/// How long what a departed rank sent may take to arrive, and so may the news of why it left.
pub(crate) const GRACE: Duration = Duration::from_secs(1);
/// How long what a rank has finished may take to arrive, through a cut or on a loaded host.
pub(super) const DELIVERY: Duration = Duration::from_secs(30);
/// Most waits are over before this, and cost the control thread nothing.
const SHOW_AFTER: Duration = Duration::from_millis(100);

impl Watch {
    /// Fails the communicator if it cannot go on, and says for whom it waits.
    pub fn inspect(&mut self, condition: &Condition) -> Option<Stalled> {
        if condition.has_failed() || condition.farewell().is_some() {
            return None;
        }
        condition.calls.note_moved(|| condition.links.chunks().0);
        let found = device_fault(condition).and_then(|()| lost_chunks(condition));
        let found = found.and_then(|()| self.links(condition));
        let found = found.and_then(|stall| {
            condition
                .tie
                .get()
                .map_or(Ok(()), |tie| tie.inspect(condition))?;
            let stall = stall.or_else(|| condition.waiting.lock().clone());
            self.losses.inspect(condition, stall.as_ref())?;
            Ok(stall)
        });
        let stall = found.map_err(|error| condition.fail(error)).ok()?;
        if stall.is_none() {
            condition.has_warned.store(false, Relaxed);
        }
        stall
    }

    fn links(&mut self, condition: &Condition) -> Result<Option<Stalled>> {
        let ends = condition.links.ends();
        let (mut peers, mut given_up) = (Vec::new(), None);
        for end in ends.iter() {
            let peer = end.key.peer;
            // Of a poisoned link, the peer's own news says more.
            if let Some(expected) = end.unmet_expectation().filter(|_| !end.is_poisoned()) {
                return Err(mismatch(condition, end, expected));
            }
            // Both are read before the link, which is then as the peer left it.
            let departure = condition.departures.get(peer);
            let broken = end.broken.get();
            if let Some((error, _)) = broken.filter(|(error, _)| error.kind() != ErrorKind::Remote)
            {
                return Err(lost(condition, peer, error));
            }
            if !end.needs_peer() {
                continue;
            }
            match (departure, broken) {
                // A pumped link may hold more on the way, until it breaks.
                (Some((farewell, _)), _) if end.kind != RouteKind::Pumped || broken.is_some() => {
                    return Err(departed(condition, peer, farewell));
                }
                // Not every network shows that its other end has gone.
                (Some((farewell, at)), None)
                    if self.has_lasted(at, farewell) && !is_own_turn(end) =>
                {
                    given_up = Some((peer, farewell));
                }
                // The peer's own news says more, and is probably on its way.
                (None, Some((error, at))) if at.elapsed() > GRACE => {
                    return Err(lost(condition, peer, error));
                }
                _ => peers.push(peer),
            }
        }

        let progress = ends
            .iter()
            .map(|end| end.progress())
            .fold(0, u64::wrapping_add);
        let moved = std::mem::replace(&mut self.progress, progress) != progress;
        // Judged last, since the device may just have taken chunks that waited long.
        if let Some((peer, farewell)) = given_up.filter(|_| !moved) {
            return Err(departed(condition, peer, farewell));
        }
        if moved || peers.is_empty() {
            self.since = None;
            return Ok(None);
        }
        peers.sort();
        peers.dedup();
        let since = *self.since.get_or_insert_with(Instant::now);
        check_stall(
            condition,
            since,
            condition.timeout,
            peers[0],
            "to take part in a call",
        )?;
        Ok(Some(Stalled { since, peers }))
    }

    /// Whether nothing has moved for so long after a departure that nothing will.
    fn has_lasted(&self, departure: Instant, farewell: Farewell) -> bool {
        // What a rank has finished is still delivered through a cut.
        let is_orderly = matches!(farewell, Farewell::Draining | Farewell::Finished);
        let patience = if is_orderly { DELIVERY } else { GRACE };
        self.since
            .is_some_and(|since| since.max(departure).elapsed() > patience)
    }
}

impl<'a> Wait<'a> {
    pub fn new(condition: &'a Condition, timeout: Option<Duration>) -> Self {
        let now = Instant::now();
        Self {
            condition,
            timeout,
            since: now,
            checked: now,
            is_shown: false,
        }
    }

    /// Whether it is more than a moment old.
    pub fn has_lasted(&self) -> bool {
        self.is_shown
    }

    /// Fails the communicator if there is no point in waiting for one of `peers` any longer. The
    /// caller must look for what it awaits between any two checks.
    pub fn check(&mut self, peers: impl IntoIterator<Item = Rank>, purpose: &str) -> Result<()> {
        let (condition, since) = (self.condition, self.since);
        condition.status()?;
        let looked = std::mem::replace(&mut self.checked, Instant::now());
        if self.checked - since < SHOW_AFTER && self.timeout.is_none_or(|time| time > SHOW_AFTER) {
            return Ok(());
        }
        let mut peers: Vec<_> = peers.into_iter().collect();
        peers.sort();
        peers.dedup();
        let outcome = peers
            .iter()
            .try_for_each(|&peer| match condition.departures.get(peer) {
                Some((farewell, at)) if looked > at.max(since) + grace(farewell) => {
                    Err(departed(condition, peer, farewell))
                }
                _ => check_stall(condition, since, self.timeout, peer, purpose),
            });
        self.is_shown = true;
        *condition.waiting.lock() = (!peers.is_empty()).then_some(Stalled { since, peers });
        outcome.map_err(|error| condition.fail(error))
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if self.is_shown {
            *self.condition.waiting.lock() = None;
        }
    }
}

fn grace(farewell: Farewell) -> Duration {
    if farewell == Farewell::Draining {
        DELIVERY
    } else {
        GRACE
    }
}

/// Whether a chunk has come that this rank's device has yet to take. More may wait behind it.
fn is_own_turn(end: &End) -> bool {
    end.direction == Direction::Consume && end.is_published(end.position())
}

fn check_stall(
    condition: &Condition,
    since: Instant,
    timeout: Option<Duration>,
    peer: Rank,
    purpose: &str,
) -> Result<()> {
    let waited = since.elapsed();
    let text = || {
        // The peer may only be waiting for another.
        let culprit = condition.sighting.lock().as_ref().and_then(|s| s.culprit());
        let (late, detail) = culprit.unwrap_or_else(|| (condition.describe(peer), String::new()));
        format!("waited {waited:.1?} for {late} {purpose}{detail}")
    };
    if timeout.is_some_and(|timeout| waited > timeout) {
        let origin = &condition.timeout_origin;
        let message = format!("{}, which is longer than {origin} allows", text());
        return Err(Error::new(ErrorKind::Timeout, message));
    }
    if waited > condition.warn_after && !condition.has_warned.swap(true, Relaxed) {
        let rank = condition.name_of(condition.rank);
        tracing::warn!("{rank} has {}, and goes on waiting", text());
        condition.trace();
    }
    Ok(())
}

/// What the device has found or suffered, which the caller must know as soon as its work ends.
pub(crate) fn device_fault(condition: &Condition) -> Result<()> {
    let health = condition.state.health();
    // Acquires the other two words.
    if health.mismatch.load(Acquire) == 0 {
        return Ok(());
    }
    let (ends, link) = (condition.links.ends(), health.wrong_link.load(Relaxed));
    Err(
        match ends.iter().find(|end| end.on_device.control == link) {
            Some(end) => mismatch(condition, end, health.expected_tag.load(Relaxed)),
            None => Error::usage("the ranks made different calls"),
        },
    )
}

/// The consumer's next slot does not have the `expected` tag, or cannot be trusted.
pub(crate) fn mismatch(condition: &Condition, end: &End, expected: u64) -> Error {
    let peer = end.key.peer;
    if end.is_poisoned() {
        return departed(condition, peer, Farewell::Aborted);
    }
    let error = Error::usage(format_args!(
        "{} made another call than {}, which expected a chunk of {} bytes from it; the log and \
         later errors show both calls",
        condition.describe(peer),
        condition.describe(condition.rank),
        expected as u32,
    ));
    condition.dispute(peer, error)
}

/// Finds chunks that were sent and will never arrive, at a peer that is still there.
fn lost_chunks(condition: &Condition) -> Result<()> {
    for pump in condition.links.pumps() {
        let peer = pump.end.key.peer;
        // A peer that has left has lost nothing, and its news gets time to come.
        if let Some((error, since)) = pump.loss()
            && since.elapsed() > 5 * GRACE
            && !condition.has_departed(peer)
        {
            return Err(lost(condition, peer, error));
        }
    }
    Ok(())
}

/// The `receiver` has made its last call, and has not taken all that the `sender` sent.
pub(super) fn unreceived(condition: &Condition, (sender, receiver): (Rank, Rank)) -> Error {
    let [sender, receiver] = [sender, receiver].map(|rank| condition.describe(rank));
    Error::usage(format_args!(
        "{sender} sent data that {receiver} never received"
    ))
}

/// Has the ranks find the call that sent it, when both have made their last.
pub(super) fn dispute_unreceived(condition: &Condition, pair: (Rank, Rank)) -> Error {
    let _ = condition.unreceived.set(pair);
    let peer = if pair.0 == condition.rank {
        pair.1
    } else {
        pair.0
    };
    condition.dispute(peer, unreceived(condition, pair))
}

fn lost(condition: &Condition, peer: Rank, error: &Error) -> Error {
    let peer = condition.describe(peer);
    error
        .clone()
        .within(format_args!("lost the link with {peer}"))
}
