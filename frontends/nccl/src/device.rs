//! The device that a call means, which like CUDA's current one belongs to the calling thread.

use std::cell::Cell;
use std::ffi::c_void;

use anyccl::{Device, Result};

use crate::runtime;

thread_local! {
    static CONTEXT: Cell<*mut c_void> = const { Cell::new(std::ptr::null_mut()) };
}

/// Has this thread open its devices in the application's context, or with null in the plugin's own.
pub fn set_context(context: *mut c_void) {
    CONTEXT.set(context);
}

pub fn current() -> Result<Device> {
    let (plugin, ordinal) = runtime()?.default_choice()?;
    open(&plugin, ordinal)
}

pub fn open(plugin: &str, ordinal: u32) -> Result<Device> {
    match CONTEXT.get() {
        context if context.is_null() => runtime()?.device(plugin, ordinal),
        // SAFETY: the header asks for a context that stays live while it is set.
        context => unsafe { runtime()?.device_in(plugin, ordinal, context) },
    }
}
