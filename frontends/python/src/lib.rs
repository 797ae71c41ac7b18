//! The C functions that `anyccl/_native.py` calls through `ctypes`, and that nobody else should.
//!
//! It links neither Python nor PyTorch, and calls only Python's stable ABI, so one build serves
//! every release of both. `ctypes` releases the GIL for each call. A function that can fail returns
//! null, or text of the form `KIND message` that lasts until the thread's next failure.

mod calls;
mod exit;
mod handle;
mod notes;
mod signals;
mod status;
mod waits;

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyccl::{Error, ErrorKind, Launch, PerProcess, Result, Runtime, Settings, UniqueId};

/// Null, or the kind and text of an error.
type Outcome = *const c_char;

type IdBytes = [u8; UniqueId::BYTES];

/// A `bytes` or `None` that a function is passed. Only `ctypes` makes one, so reading it is safe.
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    /// `None` reads as empty.
    fn read(self) -> String {
        if self.0.is_null() {
            return String::new();
        }
        // SAFETY: a `bytes` is terminated, and outlives the call.
        unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into()
    }
}

/// Makes an id: that of the launcher's job if `is_launched`, or one with a rendezvous in this
/// process.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_id(is_launched: bool, timeout: f64, id: &mut IdBytes) -> Outcome {
    report(|| {
        let runtime = runtime(timeout)?;
        let made = match is_launched.then(Launch::detect).transpose()? {
            Some(Some(launch)) => runtime.id_for(&launch),
            Some(None) => runtime.local_id(),
            None => runtime.unique_id(),
        };
        *id = made?.to_bytes();
        Ok(())
    })
}

/// Writes `RANK SIZE LOCAL_RANK PORT HOST`, or nothing if `environment` is that of no launcher. Its
/// entries are `NAME=VALUE`, one a line.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_launch(environment: Text, to: &mut [u8; 512]) -> Outcome {
    report(|| {
        let environment = environment.read();
        let variables = environment.lines().filter_map(|line| line.split_once('='));
        let variables = variables.map(|(name, value)| (name.into(), value.into()));
        let line = Launch::from_variables(variables)?.map(|launch| {
            let place = format!("{} {} {}", launch.rank.0, launch.size, launch.local_rank);
            let host = launch.host.unwrap_or_default();
            format!("{place} {} {host}", launch.port)
        });
        write_text(&line.unwrap_or_default(), to);
        Ok(())
    })
}

/// Writes a setting's value, as far as it fits with a terminator.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_setting(name: Text, value: &mut [u8; 512]) -> Outcome {
    report(|| {
        write_text(&Settings::load()?.value_of(&name.read()), value);
        Ok(())
    })
}

/// Fails unless a device plugin of that name has a device on this host.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_check_plugin(plugin: Text, timeout: f64) -> Outcome {
    report(|| runtime(timeout)?.device_count(&plugin.read()).map(drop))
}

/// A timeout is a setting of the runtime, so there is one for each. They share their devices and
/// their part of the cores. Zero is no timeout.
fn runtime(timeout: f64) -> Result<Runtime> {
    static RUNTIMES: PerProcess<Vec<(f64, Runtime)>> = PerProcess::new();
    let settings = Settings::load()?;
    let mut runtimes = RUNTIMES.lock();
    if let Some((_, runtime)) = runtimes.iter().find(|(other, _)| *other == timeout) {
        return Ok(runtime.clone());
    }
    let settings = limit(settings, timeout, "the group's timeout");
    let runtime = match runtimes.first() {
        Some((_, first)) => first.with_settings(settings),
        None => Runtime::new(settings)?,
    };
    runtimes.push((timeout, runtime.clone()));
    Ok(runtime)
}

/// The settings with a timeout of so many seconds, unless that is zero or the user's is shorter.
fn limit(settings: Settings, timeout: f64, origin: &str) -> Settings {
    match std::time::Duration::try_from_secs_f64(timeout) {
        Ok(time) if !time.is_zero() => settings.with_timeout(time, origin),
        _ => settings,
    }
}

/// Writes a warning to anyccl's log.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_warn(warning: Text) -> Outcome {
    report(|| {
        tracing::warn!("{}", warning.read());
        Ok(())
    })
}

/// Keeps a panic, or an error's memory, from crossing into Python.
fn report(body: impl FnOnce() -> Result<()>) -> Outcome {
    thread_local!(static LAST: RefCell<CString> = RefCell::default());
    let panicked = |_| Err(Error::new(ErrorKind::Internal, "anyccl has panicked"));
    let Err(error) = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked) else {
        return std::ptr::null();
    };
    let line = format!("{:?} {error}", error.kind()).replace('\0', " ");
    LAST.with_borrow_mut(|last| {
        *last = CString::new(line).unwrap_or_default();
        last.as_ptr()
    })
}

fn write_text<const N: usize>(text: &str, to: &mut [u8; N]) {
    let len = text.floor_char_boundary(N - 1);
    to[..len].copy_from_slice(&text.as_bytes()[..len]);
    to[len] = 0;
}
