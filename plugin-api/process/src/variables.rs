//! The process's environment variables.

use std::ffi::{CStr, c_char};
use std::ptr::null;

unsafe extern "C" {
    static mut environ: *const *const c_char;
}

/// All of them, as names and values.
///
/// `std::env::vars` finds none in a library that was opened with `RTLD_DEEPBIND`, where `environ` may
/// name a copy that the program has replaced with its own. So this asks the program for it.
pub fn variables() -> Vec<(String, String)> {
    let mut all = Vec::new();
    // SAFETY: the program's handle needs no closing. Its `environ` is null or a list of C strings that
    // ends with a null pointer, and whoever changes that must see to it that nobody is reading.
    unsafe {
        let list = libc::dlsym(libc::dlopen(null(), libc::RTLD_LAZY), c"environ".as_ptr());
        // A static program has no such symbols, and only one `environ`.
        let mut next = list
            .cast::<*const *const c_char>()
            .as_ref()
            .map_or(environ, |&own| own);
        while let Some(&entry) = next.as_ref().filter(|entry| !entry.is_null()) {
            let entry = CStr::from_ptr(entry).to_string_lossy();
            all.extend((entry.split_once('=')).map(|(name, value)| (name.into(), value.into())));
            next = next.add(1);
        }
    }
    all
}
