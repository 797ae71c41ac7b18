//! Names the plugin's function in which a rule crashed or hung.

use std::cell::Cell;

thread_local! {
    /// The function of the plugin's that this thread is in.
    static CALL: Cell<&'static str> = const { Cell::new("") };
}

/// Makes a call of the plugin's function of that name, which a crash or a hang then names.
pub(crate) fn calling<T>(name: &'static str, call: impl FnOnce() -> T) -> T {
    CALL.set(name);
    let value = call();
    CALL.set("");
    value
}

/// Each signal then has its default effect. That includes `SIGPIPE`, which Rust ignores, but which
/// ends a C program.
pub(crate) fn name_the_call_on_signals() {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGTERM};
    extern "C" fn handler(signal: libc::c_int) {
        let call = CALL.get();
        // SAFETY: each of these may be called in a handler, and the texts are static.
        unsafe {
            if !call.is_empty() {
                for part in ["it was in the plugin's `", call, "`\n"] {
                    libc::write(2, part.as_ptr().cast(), part.len());
                }
            }
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    for signal in [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGTERM] {
        // SAFETY: the handler has the right type.
        unsafe { libc::signal(signal, handler as *const () as usize) };
    }
}
