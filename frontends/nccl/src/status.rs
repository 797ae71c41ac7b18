//! Result codes, the last error's text, and the guard that keeps panics out of C.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};

use anyccl::nonblocking::{Launched, without_panic};
use anyccl::{Error, ErrorKind, Result};
use parking_lot::Mutex;

/// `ncclResult_t`.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Code(c_int);

impl Code {
    pub const SUCCESS: Self = Self(0);
    const DEVICE: Self = Self(1);
    const SYSTEM: Self = Self(2);
    const INTERNAL: Self = Self(3);
    const INVALID_ARGUMENT: Self = Self(4);
    const INVALID_USAGE: Self = Self(5);
    const REMOTE: Self = Self(6);
    pub const IN_PROGRESS: Self = Self(7);
    const TIMEOUT: Self = Self(8);

    pub fn text(self) -> &'static CStr {
        match self {
            Self::SUCCESS => c"no error",
            Self::DEVICE => c"the device reported an error (see ncclGetLastError)",
            Self::SYSTEM => c"a system call failed, or the call was aborted (see ncclGetLastError)",
            Self::INTERNAL => c"internal error in anyccl (see ncclGetLastError)",
            Self::INVALID_ARGUMENT => c"invalid argument (see ncclGetLastError)",
            Self::INVALID_USAGE => c"invalid usage (see ncclGetLastError)",
            Self::REMOTE => c"a peer exited, failed or did not answer (see ncclGetLastError)",
            Self::IN_PROGRESS => c"operation in progress",
            Self::TIMEOUT => c"timeout",
            // The search for the real library knows this one by the name in here.
            _ => c"result code unknown to anyccl",
        }
    }
}

impl From<()> for Code {
    fn from((): ()) -> Self {
        Self::SUCCESS
    }
}

impl From<Launched> for Code {
    fn from(launched: Launched) -> Self {
        match launched {
            Launched::Done => Self::SUCCESS,
            Launched::InBackground => Self::IN_PROGRESS,
        }
    }
}

/// Runs the body of the exported function `name`.
#[inline]
pub fn guard<T: Into<Code>>(name: &str, body: impl FnOnce() -> Result<T>) -> Code {
    match without_panic(body) {
        Ok(outcome) => outcome.into(),
        Err(error) => report(name, &error),
    }
}

/// Makes `error` the last error and gives its code.
#[cold]
pub fn report(name: &str, error: &Error) -> Code {
    let text = format!("{name}: {error}");
    let previous = std::mem::replace(&mut *LAST_ERROR.lock(), text.clone());
    // Watchdogs poll a failed communicator, which would fill the log.
    if previous != text {
        tracing::warn!("{text}");
    }
    match error.kind() {
        ErrorKind::InvalidArgument => Code::INVALID_ARGUMENT,
        ErrorKind::InvalidUsage | ErrorKind::Unsupported => Code::INVALID_USAGE,
        ErrorKind::System | ErrorKind::Aborted => Code::SYSTEM,
        ErrorKind::Device => Code::DEVICE,
        // Programs built for NCCL 2.28 do not know the code for a timeout.
        ErrorKind::Remote | ErrorKind::Timeout => Code::REMOTE,
        ErrorKind::Internal => Code::INTERNAL,
    }
}

/// The process's last error, copied so that another thread's error cannot change it under the
/// reader.
pub fn last_error() -> *const c_char {
    const BYTES: usize = 4096;
    thread_local! {
        static COPY: Cell<[u8; BYTES]> = const { Cell::new([0; BYTES]) };
    }
    let mut copy = [0; BYTES];
    for (to, from) in copy[..BYTES - 1].iter_mut().zip(LAST_ERROR.lock().bytes()) {
        *to = from;
    }
    COPY.set(copy);
    COPY.with(|copy| copy.as_ptr().cast_const().cast())
}

static LAST_ERROR: Mutex<String> = Mutex::new(String::new());
