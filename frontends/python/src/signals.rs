//! Runs Python's signal handlers while a call blocks the main thread.
//!
//! A handler that raises, as that of Ctrl-C does, fails the call's communicators, since the other
//! ranks have a part of the call. The call then ends, and `_native.py` raises the exception.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use anyccl::{Error, Result};
use anyccl_process::Backoff;

use crate::handle::Handle;

type Object = *mut c_void;

// The interpreter that loads this library has them.
unsafe extern "C" {
    fn PyGILState_Ensure() -> c_int;
    fn PyGILState_Release(state: c_int);
    fn PyErr_CheckSignals() -> c_int;
    fn PyErr_Fetch(kind: *mut Object, value: *mut Object, traceback: *mut Object);
    fn PyErr_Restore(kind: Object, value: Object, traceback: Object);
}

/// A thread's calls. It has several only while a handler makes one.
#[derive(Default)]
struct Calls {
    handles: Vec<*const Handle>,
    /// Where the innermost call's handles begin.
    innermost: usize,
    next_check: Option<Instant>,
    /// What a handler has raised, until Python takes it.
    exception: Option<[Object; 3]>,
}

/// Puts the thread's state back as it was before a call, also after a panic.
struct Return {
    innermost: usize,
    hook: Option<fn()>,
}

thread_local!(static CALLS: RefCell<Calls> = RefCell::default());

/// Each check takes the GIL from the program's other threads.
const CHECK_EVERY: Duration = Duration::from_millis(50);

/// Runs a `call` that may block, and that locks the communicators of `handles` while it does.
pub fn interruptible<'a>(
    handles: impl IntoIterator<Item = &'a Handle>,
    call: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (innermost, is_locked) = CALLS.with_borrow_mut(|calls| {
        let first = calls.handles.len();
        (calls.handles).extend(handles.into_iter().map(std::ptr::from_ref));
        calls.next_check = None;
        let (outer, own) = calls.handles.split_at(first);
        let is_locked = outer.iter().any(|handle| own.contains(handle));
        (std::mem::replace(&mut calls.innermost, first), is_locked)
    });
    let hook = Backoff::set_hook(Some(run_handlers));
    let _return = Return { innermost, hook };
    if is_locked {
        return Err(Error::argument(
            "a signal handler cannot use the group or communicator whose call it has interrupted",
        ));
    }
    call()?;
    // The call may have ended well before it noticed the failure.
    match CALLS.with_borrow(|calls| calls.exception) {
        Some(_) => Err(Error::usage("a signal has interrupted the call")),
        None => Ok(()),
    }
}

/// Whether the caller is a handler that has interrupted a call with this handle.
pub fn is_interrupting(handle: &Handle) -> bool {
    CALLS.with_borrow(|calls| calls.handles.contains(&std::ptr::from_ref(handle)))
}

/// Raises what a handler has raised during the last call, if anything.
///
/// # Safety
///
/// The caller must hold the GIL, and look for an exception afterwards.
#[unsafe(no_mangle)]
unsafe extern "C" fn anyccl_py_raise_interruption() {
    if let Some([kind, value, traceback]) = CALLS.with_borrow_mut(|calls| calls.exception.take()) {
        // SAFETY: `ctypes.PyDLL` holds the GIL, and the references are those of `PyErr_Fetch`.
        unsafe { PyErr_Restore(kind, value, traceback) };
    }
}

fn run_handlers() {
    let now = Instant::now();
    let is_due = CALLS.with_borrow_mut(|calls| {
        let is_due = calls.next_check.take_if(|next| now >= *next).is_some();
        calls.next_check.get_or_insert(now + CHECK_EVERY);
        is_due && calls.exception.is_none()
    });
    // Other threads run no handlers, and one that asks for the GIL may be ended on the spot.
    // SAFETY: neither function takes an argument or can fail.
    if !is_due || unsafe { libc::gettid() != libc::getpid() } {
        return;
    }
    let [mut kind, mut value, mut traceback] = [null_mut(); 3];
    // SAFETY: Python has called this library on this thread, and the GIL is held where it must be.
    unsafe {
        let state = PyGILState_Ensure();
        if PyErr_CheckSignals() < 0 {
            PyErr_Fetch(&raw mut kind, &raw mut value, &raw mut traceback);
        }
        PyGILState_Release(state);
    }
    if kind.is_null() {
        return;
    }
    CALLS.with_borrow_mut(|calls| {
        calls.exception = Some([kind, value, traceback]);
        for &handle in &calls.handles[calls.innermost..] {
            // SAFETY: `interruptible` borrows the handles for as long as they are listed.
            if let Ok(comm) = unsafe { &*handle }.comm() {
                comm.fail("a signal has interrupted its call");
            }
        }
    });
}

impl Drop for Return {
    fn drop(&mut self) {
        Backoff::set_hook(self.hook);
        CALLS.with_borrow_mut(|calls| {
            calls.handles.truncate(calls.innermost);
            calls.innermost = self.innermost;
        });
    }
}
