//! When a lost rank fails the ranks that do not wait for it.
//!
//! A rank that the others have given up fails all of them. One that exited with success fails only
//! those that need it. A death could be either a crash or an `_exit` after a last broadcast. So the
//! others may still take what it sent, and fail when they do anything else or ask for an error.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyccl_socket::Instant;

use super::{Condition, Farewell, GRACE, Stalled, gone};
use crate::{Error, Result};

/// What the control thread shows the caller. The atomics order nothing: a stale value only delays
/// the error.
#[derive(Default)]
pub(crate) struct Deaths {
    /// Whether a rank has been dead for longer than [`GRACE`].
    is_known: AtomicBool,
    /// The [`activity`] that has since stayed the same for as long, or else zero.
    quiet_at: AtomicU64,
}

/// The control thread's part.
#[derive(Default)]
pub(super) struct Losses {
    /// The last [`activity`], and since when it has been that.
    seen: Option<(u64, Instant)>,
}

impl Losses {
    pub fn inspect(&mut self, condition: &Condition, stall: Option<&Stalled>) -> Result<()> {
        let is_fatal = |how: Farewell| match how {
            // Nothing shows whether a vendor's library waits for it.
            Farewell::Died if condition.tie.get().is_some() => true,
            Farewell::Died => stall.is_some() && !condition.calls.only_receives(condition.rank),
            how => how.is_verdict(),
        };
        if let Some(error) = first_loss(condition, is_fatal) {
            return Err(error);
        }
        let is_known = death(condition).is_some();
        condition.deaths.is_known.store(is_known, Relaxed);
        if is_known || !condition.departures.lost().is_empty() {
            let now = activity(condition);
            self.seen.take_if(|seen| seen.0 != now);
            let (_, since) = self.seen.get_or_insert((now, Instant::now()));
            let quiet_at = if since.elapsed() > GRACE { now } else { 0 };
            condition.deaths.quiet_at.store(quiet_at, Relaxed);
        }
        Ok(())
    }
}

impl Condition {
    /// Fails the communicator if a rank has died, unless the last group only receives.
    #[inline]
    pub fn check_deaths_unless_receiving(&self) -> Result<()> {
        match self.deaths.is_known.load(Relaxed) && !self.calls.only_receives(self.rank) {
            true => self.fail_for_death(),
            false => Ok(()),
        }
    }

    /// Fails the communicator if a rank has died, unless this one has just been receiving.
    #[inline]
    pub(super) fn check_deaths(&self) -> Result<()> {
        let is_quiet = || self.deaths.quiet_at.load(Relaxed) == activity(self);
        match self.deaths.is_known.load(Relaxed) && is_quiet() {
            true => self.fail_for_death(),
            false => Ok(()),
        }
    }

    #[cold]
    fn fail_for_death(&self) -> Result<()> {
        death(self).map_or(Ok(()), |error| Err(self.fail(error)))
    }
}

/// A number above zero that grows whenever a call starts or a chunk moves.
fn activity(condition: &Condition) -> u64 {
    let (moved, demanded, _) = condition.links.chunks();
    1 + moved + demanded
}

fn death(condition: &Condition) -> Option<Error> {
    first_loss(condition, |how| how == Farewell::Died)
}

fn first_loss(condition: &Condition, counts: impl Fn(Farewell) -> bool) -> Option<Error> {
    let mut lost = condition.departures.lost().into_iter();
    let (rank, how, _) = lost.find(|&(_, how, at)| at.elapsed() > GRACE && counts(how))?;
    Some(gone(condition, rank, how))
}
