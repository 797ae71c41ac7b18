//! Waits that happen in Python.

use std::time::Duration;

use crate::{Outcome, Text, report, runtime};

/// Warns or fails as a call would, once `who` has waited for `awaited` for so many seconds.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_wait(
    who: Text,
    awaited: Text,
    timeout: f64,
    seconds: f64,
    has_warned: &mut bool,
) -> Outcome {
    report(|| {
        let waited = Duration::from_secs_f64(seconds);
        runtime(timeout)?.check_wait(&who.read(), &awaited.read(), waited, has_warned)
    })
}
