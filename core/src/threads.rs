//! The core's threads, and what becomes of them in a forked child.

use std::sync::Once;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{Builder, JoinHandle};

use crate::{Error, Result};

/// The process in which something was made. A forked child has none of its parent's threads, and
/// shares its links, so it must leave what it inherits alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process(u32);

/// Orders nothing: it changes only in a new child, which has one thread.
static FORKS: AtomicU32 = AtomicU32::new(0);

impl Process {
    pub fn current() -> Self {
        extern "C" fn count() {
            FORKS.fetch_add(1, Relaxed);
        }
        static HANDLER: Once = Once::new();
        // SAFETY: the handler lives as long as this library, whose unloading removes it.
        HANDLER.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(count));
        });
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        FORKS.load(Relaxed) == self.0
    }
}

pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    Builder::new()
        .name(name.into())
        .spawn(body)
        .map_err(|error| {
            let fix = "raise `ulimit -u`, or the container's limit on processes";
            Error::system("start a thread", format_args!("{error}; {fix}"))
        })
}
