//! Turns the raw arguments of a table's function into references, so that its body is safe code.

use std::ffi::c_void;

use crate::abi::{Callback, Event, MemoryKind, Stream};

/// The type that a body sees for an argument of the type `Raw`.
pub(super) trait Argument {
    type Raw;

    /// # Safety
    ///
    /// `raw` must be what the implementation says, for as long as the result lives.
    unsafe fn from_raw(raw: Self::Raw) -> Self;
}

/// Where a function stores a result.
pub(super) struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn write(self, value: T) {
        // SAFETY: only `from_raw` makes an `Out`, and it requires a writable pointer.
        unsafe { self.0.write(value) }
    }
}

/// A writable pointer.
impl<T> Argument for Out<T> {
    type Raw = *mut T;

    unsafe fn from_raw(raw: *mut T) -> Self {
        Self(raw)
    }
}

/// A pointer to a value that nothing changes.
impl<T> Argument for &T {
    type Raw = *const T;

    unsafe fn from_raw(raw: *const T) -> Self {
        // SAFETY: it points to a `T` that does not change during the call.
        unsafe { &*raw }
    }
}

/// A handle from `into_handle::<T>` that no other thread uses.
impl<T> Argument for &mut T {
    type Raw = *mut c_void;

    unsafe fn from_raw(raw: *mut c_void) -> Self {
        // SAFETY: it is a live `Box<T>`, and this call is its only user.
        unsafe { &mut *raw.cast() }
    }
}

/// A handle from `into_handle::<T>`, or null.
impl<T> Argument for Option<&T> {
    type Raw = *mut c_void;

    unsafe fn from_raw(raw: *mut c_void) -> Self {
        // SAFETY: unless it is null it is a live `Box<T>`, which is only ever shared.
        unsafe { raw.cast::<T>().as_ref() }
    }
}

/// Any value, which the body gets unchanged.
macro_rules! unchanged {
    ($($(<$generic:ident>)? for $type:ty),*) => {$(
        impl$(<$generic>)? Argument for $type {
            type Raw = Self;

            unsafe fn from_raw(raw: Self) -> Self {
                raw
            }
        }
    )*};
}
unchanged!(for u32, for u64, for usize, <T> for *const T, <T> for *mut T);
unchanged!(for Callback, for Event, for MemoryKind, for Stream);
