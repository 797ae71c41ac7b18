//! The core's threads, and what becomes of them in a forked child.

use std::sync::Once;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{Builder, JoinHandle};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::{Error, Result};

/// The process in which something was made. A forked child has none of its parent's threads, and
/// shares its links, so it must leave what it inherits alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process(u32);

/// A value that starts afresh in a forked child, and is never dropped there.
pub(crate) struct PerProcess<T: Default>(Mutex<(Process, T)>);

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

impl<T: Default> PerProcess<T> {
    pub fn lock(&self) -> MappedMutexGuard<'_, T> {
        let mut held = self.0.lock();
        if !held.0.is_current() {
            std::mem::forget(std::mem::replace(
                &mut *held,
                (Process::current(), T::default()),
            ));
        }
        MutexGuard::map(held, |(_, value)| value)
    }
}

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        Self(Mutex::new((Process::current(), T::default())))
    }
}

impl<T: Default> Drop for PerProcess<T> {
    fn drop(&mut self) {
        drop(self.lock());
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
