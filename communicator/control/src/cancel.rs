//! How another thread ends a wait for other ranks.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Error, ErrorKind, Result};

/// Lets another thread end a join or a split that is waiting for other ranks. Clones are the same.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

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
