//! A descriptor in reserve, with which a process that has no other can tell a dialer so.

use std::sync::{Arc, Weak};

use anyccl_process::PerProcess;
use parking_lot::Mutex;
use socket2::Domain;

use crate::{Stream, open_stream};

/// The listeners of a process share one, which closes with the last of them.
#[derive(Debug, Default)]
pub(crate) struct Spare(Mutex<Option<Stream>>);

impl Spare {
    pub(crate) fn shared() -> Arc<Self> {
        static SHARED: PerProcess<Weak<Spare>> = PerProcess::new();
        let mut shared = SHARED.lock();
        let spare = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&spare);
        spare.refill();
        spare
    }

    /// Frees the descriptor while `borrower` runs. Another thread may take it meanwhile.
    pub(crate) fn lend(&self, borrower: impl FnOnce()) {
        let mut spare = self.0.lock();
        if spare.take().map(drop).is_some() {
            borrower();
        }
        *spare = open_stream(Domain::UNIX).ok();
    }

    /// Replaces one that was lost, if it can.
    pub(crate) fn refill(&self) {
        let mut spare = self.0.lock();
        if spare.is_none() {
            *spare = open_stream(Domain::UNIX).ok();
        }
    }
}
