//! The status of a program that ends after a failure that no call reported to it.

use anyccl::{Error, ErrorKind};

use crate::{Outcome, report};

/// Has the process end with status 1, once Python has run its exit handlers and closed its files.
/// A GPU runtime's own handlers, which could wait for a blocked stream, were registered earlier and
/// so never run.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_fail_at_exit() -> Outcome {
    extern "C" fn fail() {
        // SAFETY: null means all of C's streams, and nothing is used after `_exit`.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1);
        }
    }
    // SAFETY: `ctypes` never unloads this library, so the handler outlives the program.
    report(|| match unsafe { libc::atexit(fail) } {
        0 => Ok(()),
        _ => Err(Error::new(ErrorKind::System, "cannot set the exit status")),
    })
}
