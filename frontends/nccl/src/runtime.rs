//! NCCL's interface has no place for a context, so the process has one runtime.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use anyccl::{HostAddresses, Result, Runtime, Settings};
use parking_lot::Mutex;

use crate::config::{Encryption, Versioned};
use crate::status::invalid_argument;

/// The key of `ncclSetEncryption`.
static KEY: Mutex<Option<Vec<u8>>> = Mutex::new(None);

/// It is made on first use, because programs set `NCCL_*` variables after they have loaded the
/// library.
pub fn runtime() -> Result<Runtime> {
    static RUNTIME: OnceLock<Result<Runtime>> = OnceLock::new();
    let make = || Runtime::new(Settings::load()?.with_native_float8());
    // It is not made inside the cell, on which a child that is forked meanwhile would hang.
    let made = RUNTIME.get().cloned().unwrap_or_else(make);
    let runtime = RUNTIME.get_or_init(|| made).clone()?;
    Ok(match &*KEY.lock() {
        Some(key) => runtime.with_settings(runtime.settings().with_encryption(Some(key))),
        None => runtime,
    })
}

/// What checks the buffers of CPU ranks.
#[inline]
pub fn host_addresses() -> Result<&'static HostAddresses> {
    static ADDRESSES: OnceLock<HostAddresses> = OnceLock::new();
    if let Some(addresses) = ADDRESSES.get() {
        return Ok(addresses);
    }
    // Outside the cell, like the runtime.
    let made = HostAddresses::new(&runtime()?);
    Ok(ADDRESSES.get_or_init(|| made))
}

/// Takes effect for the ids and communicators that are made from now on.
pub fn set_encryption(config: &Versioned<Encryption>) -> Result<()> {
    let config = config
        .read()?
        .ok_or_else(|| invalid_argument("config is NULL"))?;
    // SAFETY: the field is null or a C string.
    let key = || (config.key != 0).then(|| unsafe { CStr::from_ptr(config.key as *const c_char) });
    *KEY.lock() = match config.mode {
        0 => None,
        1 => match key().filter(|key| !key.is_empty()) {
            Some(key) => Some(key.to_bytes().to_vec()),
            None => return Err(invalid_argument("config.psk is NULL or empty")),
        },
        mode => {
            return Err(invalid_argument(format!(
                "config.mode must be 0 or 1, not {mode}"
            )));
        }
    };
    Ok(())
}
