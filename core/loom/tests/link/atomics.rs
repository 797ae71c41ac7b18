//! loom's atomics, which note each line that asks for an ordering, and can withhold it from one.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::panic::Location;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

// loom runs all of a model's threads on the test's own.
thread_local! {
    /// The lines of the protocol that have asked for `Acquire` or `Release`.
    pub static ORDERED: RefCell<BTreeSet<u32>> = RefCell::default();
    /// The line of the protocol that gets `Relaxed` instead.
    pub static WEAKENED: Cell<Option<u32>> = Cell::default();
}

#[derive(Default)]
pub struct AtomicU64(loom::sync::atomic::AtomicU64);

impl AtomicU64 {
    #[track_caller]
    pub fn load(&self, ordering: Ordering) -> u64 {
        self.0.load(granted(ordering))
    }

    #[track_caller]
    pub fn store(&self, value: u64, ordering: Ordering) {
        self.0.store(value, granted(ordering));
    }
}

#[track_caller]
pub fn fence(ordering: Ordering) {
    match granted(ordering) {
        Relaxed => {}
        ordering => loom::sync::atomic::fence(ordering),
    }
}

#[track_caller]
fn granted(ordering: Ordering) -> Ordering {
    let caller = Location::caller();
    if !matches!(ordering, Acquire | Release) || !caller.file().ends_with("protocol.rs") {
        return ordering;
    }
    ORDERED.with_borrow_mut(|lines| lines.insert(caller.line()));
    match WEAKENED.get() == Some(caller.line()) {
        true => Relaxed,
        false => ordering,
    }
}
