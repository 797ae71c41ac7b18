//! What a library needs to live in someone else's process, which may fork, be stopped for hours, or
//! run out of threads. Both anyccl and its plugins use it.
//!
//! A forked child has none of its parent's threads, but a copy of every lock, descriptor and shared
//! mapping. [`Process`] tells a child from its parent, [`PerProcess`] gives it fresh state, and
//! [`CloseOnFork`] and [`SharedMap`] are not inherited at all.

mod backoff;
mod clock;
mod close_on_fork;
mod pages;
mod peer;
mod sleep;
mod thread;
mod variables;
mod yielding;

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

use parking_lot::{Mutex, MutexGuard};

pub use backoff::Backoff;
pub use clock::Instant;
pub use close_on_fork::{CloseOnFork, SharedMap};
pub use pages::{Pages, discard, forbid_huge_pages};
pub use peer::peer_credentials;
pub use sleep::sleep_on;
pub use thread::explain_thread;
pub use variables::variables;

/// The process in which something was made. A forked child has none of its parent's threads, and
/// shares its links, so it must leave what it inherits alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

/// A locked value that starts afresh in a forked child. The child never touches its parent's value
/// or lock, which a thread that it lacks may have held.
pub struct PerProcess<T> {
    /// Null, or from a `Box` that only `drop` frees.
    current: AtomicPtr<(Process, Mutex<T>)>,
    owns: PhantomData<Mutex<T>>,
}

/// Orders nothing: it changes only in a new child, which has one thread.
static FORKS: AtomicU32 = AtomicU32::new(0);

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        extern "C" fn count() {
            FORKS.fetch_add(1, Relaxed);
        }
        // Not a `Once`, on which a child would hang if its parent forked while another thread was
        // in it. Threads that race each add a handler, and a fork that counts twice does no harm.
        static IS_HANDLED: AtomicBool = AtomicBool::new(false);
        if !IS_HANDLED.load(Acquire) {
            // SAFETY: the handler lives as long as this library, whose unloading removes it.
            unsafe { libc::pthread_atfork(None, None, Some(count)) };
            IS_HANDLED.store(true, Release);
        }
        Self(FORKS.load(Relaxed))
    }

    /// False in a forked child. It makes no system call.
    #[inline]
    pub fn is_current(self) -> bool {
        FORKS.load(Relaxed) == self.0
    }
}

impl<T: Default> PerProcess<T> {
    /// The value is made when it is first locked.
    pub const fn new() -> Self {
        Self {
            current: AtomicPtr::new(null_mut()),
            owns: PhantomData,
        }
    }

    /// Waits only for threads of this process.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        loop {
            let seen = self.current.load(Acquire);
            // SAFETY: it is null, or a box that stays allocated for as long as `self` is borrowed.
            if let Some((process, value)) = unsafe { seen.as_ref() }
                && process.is_current()
            {
                return value.lock();
            }
            let fresh = Box::into_raw(Box::new((Process::current(), Mutex::default())));
            // Publishes the new box's contents. A parent's box is leaked.
            let swapped = self.current.compare_exchange(seen, fresh, AcqRel, Acquire);
            if swapped.is_err() {
                // SAFETY: another thread was first, so nobody else has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let current = *self.current.get_mut();
        // SAFETY: it is null or a live box, and `&mut self` shows that no guard is left.
        if unsafe { current.as_ref() }.is_some_and(|(process, _)| process.is_current()) {
            // SAFETY: it came from `Box::into_raw`, and is not used again.
            drop(unsafe { Box::from_raw(current) });
        }
    }
}

impl<T> std::fmt::Debug for PerProcess<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PerProcess").finish_non_exhaustive()
    }
}
