//! When a lost rank fails the ranks that do not wait for it.
//!
//! A rank that the others have evicted fails all of them. One that exited with success fails only
//! those that need it. A death could be either a crash or an `_exit` after a last broadcast. So the
//! others may still take what it sent, and fail when they do anything else or ask for an error.

use std::sync::atomic::Ordering::Relaxed;

use anyccl_control::{Exit, ExitReason};

use crate::{Chunks, Error, GRACE, Instant, Recorder, Result, Snapshot};

/// The control thread's part.
#[derive(Default)]
pub(crate) struct Losses {
    /// The last [`activity`], and since when it has been that.
    seen: Option<(u64, Instant)>,
}

impl Losses {
    pub fn inspect(
        &mut self,
        recorder: &Recorder,
        snapshot: &Snapshot,
        is_stalled: bool,
    ) -> Result<()> {
        let members = &recorder.members;
        let lost = members.lost();
        if lost.is_empty() && self.seen.is_none() {
            return Ok(());
        }
        let is_fatal = |exit: &&Exit| match exit.reason {
            // Nothing shows whether a vendor's library waits for it.
            ExitReason::Died if snapshot.uses_vendor => true,
            ExitReason::Died => is_stalled && !recorder.calls.only_receives(members.rank),
            reason => reason.is_eviction(),
        };
        let mut settled = lost.iter().filter(|exit| snapshot.now - exit.at > GRACE);
        if let Some(exit) = settled.clone().find(is_fatal) {
            return Err(members.exit_error(exit.rank, exit.reason));
        }
        let knows_of_death = settled.any(|exit| exit.reason == ExitReason::Died);
        recorder.knows_of_death.store(knows_of_death, Relaxed);
        let activity = activity(snapshot.chunks);
        self.seen.take_if(|seen| seen.0 != activity);
        let (_, since) = self.seen.get_or_insert((activity, snapshot.now));
        let is_idle = snapshot.now - *since > GRACE;
        (recorder.idle_at).store(if is_idle { activity } else { 0 }, Relaxed);
        Ok(())
    }
}

impl Recorder {
    /// Fails if a rank has died, unless the last group only receives.
    #[inline]
    pub fn check_deaths_unless_receiving(&self) -> Result<()> {
        match self.knows_of_death.load(Relaxed) && !self.calls.only_receives(self.members.rank) {
            true => self.first_death().map_or(Ok(()), Err),
            false => Ok(()),
        }
    }

    /// Fails if a rank has died, unless this one has just been receiving.
    #[inline]
    pub fn check_deaths(&self, chunks: impl FnOnce() -> Chunks) -> Result<()> {
        let is_idle = || self.idle_at.load(Relaxed) == activity(chunks());
        match self.knows_of_death.load(Relaxed) && is_idle() {
            true => self.first_death().map_or(Ok(()), Err),
            false => Ok(()),
        }
    }

    #[cold]
    fn first_death(&self) -> Option<Error> {
        let mut lost = self.members.lost().into_iter();
        let exit = lost.find(|exit| exit.reason == ExitReason::Died)?;
        Some(self.members.exit_error(exit.rank, exit.reason))
    }
}

/// A number above zero that grows whenever a call starts or a chunk moves.
fn activity(chunks: Chunks) -> u64 {
    1 + chunks.moved + chunks.demanded
}
