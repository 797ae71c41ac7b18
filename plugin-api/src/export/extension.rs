//! The extension tables. Each function is named in the export macros, after the semicolon.

use std::ffi::{CStr, c_char, c_void};

use crate::Features;
use crate::abi::{Extension, FeatureTable};

/// The table of [`Features`].
pub const fn features<D: Features>() -> FeatureTable {
    FeatureTable {
        bytes: size_of::<FeatureTable>(),
        flags: D::FLAGS,
    }
}

/// `table`, if it is the one that is asked for.
///
/// # Safety
///
/// `name` must be terminated.
pub unsafe fn offer<T: Extension>(
    table: &'static T,
    name: *const c_char,
    version: u32,
) -> Option<*const c_void> {
    // SAFETY: the name is terminated, and is not kept.
    let is_asked = version == T::VERSION && unsafe { CStr::from_ptr(name) } == T::NAME;
    is_asked.then(|| std::ptr::from_ref(table).cast())
}
