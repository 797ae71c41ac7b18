//! What ends a wait for other ranks.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyccl_settings::Settings;

use crate::{Error, ErrorKind, Result};

/// How long a rank waits for late ranks when they make a communicator.
#[derive(Clone, Debug)]
pub struct WaitLimits {
    /// Until a warning.
    pub warn_after: Duration,
    /// Until an error.
    pub timeout: Duration,
    /// What errors call the timeout.
    pub origin: String,
}

/// Lets another thread end a join or a split that is waiting for other ranks. Clones are the same.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

/// How much longer a rank waits than the rendezvous or a shrink's leader, who can say who is absent.
pub(crate) const FOLLOWERS_LEEWAY: Duration = Duration::from_secs(2);

impl WaitLimits {
    pub(crate) fn of(settings: &Settings) -> Self {
        Self {
            warn_after: settings.warn_after,
            timeout: settings.start_up_timeout(),
            origin: settings.timeout_origin.clone(),
        }
    }
}

impl fmt::Display for WaitLimits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} allows {:?}", self.origin, self.timeout)
    }
}

impl Cancel {
    /// Makes the join or split return [`ErrorKind::Aborted`].
    pub fn cancel(&self) {
        // It orders nothing.
        self.0.store(true, Relaxed);
    }

    /// Fails once it has been cancelled.
    pub fn check(&self) -> Result<()> {
        match self.0.load(Relaxed) {
            true => Err(Error::new(ErrorKind::Aborted, "start-up was cancelled")),
            false => Ok(()),
        }
    }
}
