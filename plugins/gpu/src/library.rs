//! Calling a runtime that is loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::TEXT_BYTES;
use libloading::os::unix::{Library, RTLD_LAZY};

/// Calls one of a library's `functions`, and has its `check` turn a failure into an error that
/// names the function.
#[macro_export]
macro_rules! call {
    ($library:ident.$name:ident($($argument:expr),* $(,)?)) => {
        $library.check(stringify!($name), ($library.functions.$name)($($argument),*))
    };
}

/// The library of that name, if the process has loaded it.
pub fn already_loaded(name: &str) -> Option<Library> {
    // SAFETY: no initialiser runs, since nothing is loaded.
    unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
}

/// Something of a library that the application may load at any time. Looking for a library searches
/// the disk, so it looks again only when the process has loaded another.
pub struct Awaited<T> {
    found: OnceLock<T>,
    /// How many files had been loaded at the last look that failed. It orders nothing.
    missed_at: AtomicU64,
}

impl<T> Awaited<T> {
    /// It does not search until it is first asked.
    pub const fn missing() -> Self {
        Self {
            found: OnceLock::new(),
            missed_at: AtomicU64::new(0),
        }
    }

    /// What `find` gives, now or earlier.
    pub fn get(&self, find: impl FnOnce() -> Option<T>) -> Option<&T> {
        if let Some(found) = self.found.get() {
            return Some(found);
        }
        let loads = loads();
        if self.missed_at.load(Relaxed) == loads {
            return None;
        }
        let Some(found) = find() else {
            self.missed_at.store(loads, Relaxed);
            return None;
        };
        Some(self.found.get_or_init(|| found))
    }
}

/// How many files the process has ever loaded.
fn loads() -> u64 {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader gives a whole structure, and `out` is the number below.
        unsafe { out.cast::<u64>().write((*info).dlpi_adds) };
        1
    }
    let mut loads = 0u64;
    // SAFETY: `first` writes only that number.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut loads).cast()) };
    loads
}

/// The text that `fill` writes to the buffer of the length that it is given.
pub fn text(fill: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    let mut bytes = [0u8; TEXT_BYTES];
    fill(bytes.as_mut_ptr().cast(), TEXT_BYTES as c_int - 1)?;
    let text = CStr::from_bytes_until_nul(&bytes).unwrap_or_default();
    Ok(text.to_string_lossy().into_owned())
}
