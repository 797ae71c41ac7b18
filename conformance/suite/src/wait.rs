//! Waiting, for as long as the user allows.

use std::time::{Duration, Instant};

use crate::options::OPTIONS;

/// How long something that must not happen is watched for.
pub(crate) const A_WHILE: Duration = Duration::from_millis(20);

/// How long something that must happen may take.
pub(crate) fn limit() -> Duration {
    const SECONDS: f64 = 30.0;
    let scaled = OPTIONS.get().map(|options| options.seconds(SECONDS));
    scaled.unwrap_or(Duration::from_secs_f64(SECONDS))
}

/// Panics unless the condition, which `what` states, comes to hold.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    let limit = limit();
    assert!(
        within(limit, condition),
        "gave up after {limit:.0?} of waiting until {what}"
    );
}

/// Like `eventually`, for a value that `poll` comes to give.
#[track_caller]
pub(crate) fn await_value<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let mut value = None;
    eventually(what, || {
        value = poll();
        value.is_some()
    });
    value.unwrap()
}

/// Whether the condition comes to hold in that time.
pub(crate) fn within(time: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    loop {
        // Read first, so that a process that was not scheduled for long gets one more try.
        let waited = start.elapsed();
        if condition() {
            return true;
        }
        if waited > time {
            return false;
        }
        let pause = (waited / 1000).clamp(Duration::from_micros(20), Duration::from_millis(1));
        std::thread::sleep(pause);
    }
}
