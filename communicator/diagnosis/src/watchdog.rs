//! Notices that a rank waits, and decides whether it should go on waiting.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyccl_control::{Exit, ExitReason};

use crate::recorder::Stall;
use crate::{Error, ErrorKind, Instant, LinkState, Rank, Recorder, Result, Snapshot};

/// Watches the waits on links, for the control thread.
#[derive(Default)]
pub(crate) struct Watchdog {
    /// The sum of the links' `progress`.
    progress: u64,
    stalled_since: Option<Instant>,
}

/// A caller's wait for a peer, outside any link.
pub struct Wait<'a> {
    recorder: &'a Recorder,
    timeout: Option<Duration>,
    since: Instant,
    checked: Instant,
    /// Whether the control thread has been shown it.
    is_shown: bool,
}

/// How long what a rank sent before it exited may take to arrive, and so may the reason for that.
pub const GRACE: Duration = Duration::from_secs(1);
/// How long what a rank has finished may take to arrive, through a cut or on a loaded host.
pub const DELIVERY: Duration = Duration::from_secs(30);
/// Most waits are over before this, and cost the control thread nothing.
const SHOW_AFTER: Duration = Duration::from_millis(100);

impl Watchdog {
    /// Fails if the communicator cannot go on. Otherwise returns its stall, if it has one.
    pub fn inspect(&mut self, recorder: &Recorder, snapshot: &Snapshot) -> Result<Option<Stall>> {
        let stall = self.inspect_links(recorder, snapshot)?;
        let stall = stall.or_else(|| recorder.caller_stall.lock().clone());
        if stall.is_none() {
            recorder.has_warned.store(false, Relaxed);
        }
        Ok(stall)
    }

    fn inspect_links(&mut self, recorder: &Recorder, snapshot: &Snapshot) -> Result<Option<Stall>> {
        let Snapshot { now, links, .. } = snapshot;
        let progress = links.iter().map(|link| link.progress);
        let progress = progress.fold(0, u64::wrapping_add);
        let has_moved = std::mem::replace(&mut self.progress, progress) != progress;
        let awaited = links.iter().filter(|link| link.needs_peer && !has_moved);
        let since = self.stalled_since.unwrap_or(*now);
        let stall = Stall::new(since, awaited.map(|link| link.peer));
        self.stalled_since = stall.as_ref().map(|stall| stall.since);
        for link in links {
            self.check(link, recorder, *now)?;
        }
        let Some(stall) = stall else { return Ok(None) };
        let waited = *now - stall.since;
        let timeout = recorder.timeout.lock().0;
        let purpose = "to take part in a call";
        check_time(recorder, waited, timeout, stall.peers[0], purpose)?;
        Ok(Some(stall))
    }

    /// Fails if a link has lost chunks, or will never move those that this rank needs.
    fn check(&self, link: &LinkState, recorder: &Recorder, now: Instant) -> Result<()> {
        let members = &recorder.members;
        let lost = |error: &Error| {
            let peer = members.describe(link.peer);
            Err(error.clone().within(format!("lost the link with {peer}")))
        };
        match (link.exit, &link.broken, &link.loss) {
            // A peer that has exited has lost nothing, and word of that gets time to come.
            (None, _, Some((error, at))) if now - *at > 5 * GRACE => lost(error),
            (_, Some((error, _)), _) if error.kind() != ErrorKind::Remote => lost(error),
            _ if !link.needs_peer => Ok(()),
            (Some(exit), ..) if self.is_exhausted(link, exit, now) => {
                Err(members.root_cause(exit.rank, exit.reason))
            }
            // Word of why the peer has exited says more, and is probably on its way.
            (None, Some((error, at)), _) if now - *at > GRACE => lost(error),
            _ => Ok(()),
        }
    }

    /// Whether a link has delivered all that its peer sent before the `exit`.
    fn is_exhausted(&self, link: &LinkState, exit: Exit, now: Instant) -> bool {
        // What a rank has finished is still delivered through a cut.
        let is_orderly = matches!(exit.reason, ExitReason::Draining | ExitReason::Finished);
        let patience = if is_orderly { DELIVERY } else { GRACE };
        // Not every network shows that its other end has gone.
        let is_silent =
            (self.stalled_since).is_some_and(|since| now - since.max(exit.at) > patience);
        // More may wait behind a chunk that this rank's device has yet to take.
        let is_own_turn = !link.is_outgoing && link.has_untaken;
        !link.is_pumped || link.broken.is_some() || is_silent && !is_own_turn
    }
}

impl<'a> Wait<'a> {
    /// Starts at `now`.
    pub fn new(recorder: &'a Recorder, timeout: Option<Duration>, now: Instant) -> Self {
        Self {
            recorder,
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

    /// Fails if there is no point in waiting for one of `peers` any longer. The caller must look
    /// for what it awaits between any two checks. `purpose` is such as "to receive".
    pub fn check(
        &mut self,
        peers: impl IntoIterator<Item = Rank>,
        purpose: &str,
        now: Instant,
    ) -> Result<()> {
        let looked = std::mem::replace(&mut self.checked, now);
        let waited = now - self.since;
        if waited < SHOW_AFTER && self.timeout.is_none_or(|time| time > SHOW_AFTER) {
            return Ok(());
        }
        let members = &self.recorder.members;
        let stall = Stall::new(self.since, peers);
        self.is_shown = true;
        self.recorder.caller_stall.lock().clone_from(&stall);
        for &peer in stall.iter().flat_map(|stall| &stall.peers) {
            if let Some(exit) = members.exit(peer) {
                let is_draining = exit.reason == ExitReason::Draining;
                if looked - exit.at.max(self.since) > if is_draining { DELIVERY } else { GRACE } {
                    return Err(members.root_cause(peer, exit.reason));
                }
            }
            check_time(self.recorder, waited, self.timeout, peer, purpose)?;
        }
        Ok(())
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if self.is_shown {
            *self.recorder.caller_stall.lock() = None;
        }
    }
}

impl Stall {
    /// `None` if there are no peers.
    fn new(since: Instant, peers: impl IntoIterator<Item = Rank>) -> Option<Self> {
        let mut peers = Vec::from_iter(peers);
        peers.sort();
        peers.dedup();
        (!peers.is_empty()).then_some(Self { since, peers })
    }
}

/// Warns once of a long wait, and fails after the timeout.
fn check_time(
    recorder: &Recorder,
    waited: Duration,
    timeout: Option<Duration>,
    peer: Rank,
    purpose: &str,
) -> Result<()> {
    let members = &recorder.members;
    let text = || {
        // The peer may only be waiting for another.
        let cause = recorder.blocked.lock().as_ref().and_then(|b| b.cause());
        let (late, detail) = cause.unzip();
        // A cycle leads back to this rank.
        let late = late.filter(|late| *late != members.describe(members.rank));
        let late = late.unwrap_or_else(|| members.describe(peer));
        let detail = detail.unwrap_or_default();
        format!("waited {waited:.1?} for {late} {purpose}{detail}")
    };
    if timeout.is_some_and(|timeout| waited > timeout) {
        let origin = recorder.timeout.lock().1.clone();
        let message = format!("{}, which is longer than {origin} allows", text());
        return Err(Error::new(ErrorKind::Timeout, message));
    }
    if waited > members.settings.warn_after && !recorder.has_warned.swap(true, Relaxed) {
        let rank = members.name_of(members.rank);
        tracing::warn!("{rank} has {}, and goes on waiting", text());
        recorder.wants_trace.store(true, Relaxed);
    }
    Ok(())
}
