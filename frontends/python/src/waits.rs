//! Waits that happen in Python.

use std::ffi::c_char;
use std::time::Duration;

use crate::{Outcome, report, runtime, text};

/// Warns or fails as a call would, once `who` has waited for `awaited` for so many seconds.
///
/// # Safety
///
/// `who` and `awaited` must be terminated text.
#[unsafe(no_mangle)]
unsafe extern "C" fn anyccl_py_wait(
    who: *const c_char,
    awaited: *const c_char,
    timeout: f64,
    seconds: f64,
    has_warned: &mut bool,
) -> Outcome {
    // SAFETY: `ctypes` terminates the bytes that it passes.
    let [who, awaited] = [who, awaited].map(|each| unsafe { text(each) }.unwrap_or_default());
    report(|| {
        let waited = Duration::from_secs_f64(seconds);
        runtime(timeout)?.check_wait(&who, &awaited, waited, has_warned)
    })
}
