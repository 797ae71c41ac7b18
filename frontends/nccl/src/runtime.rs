//! NCCL's interface has no place for a context, so the process has one runtime.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use anyccl::{Error, HostAddresses, Result, Runtime, Settings};
use parking_lot::Mutex;

use crate::config::{Encryption, Versioned};

/// The key of `ncclSetEncryption`.
static KEY: Mutex<Option<Vec<u8>>> = Mutex::new(None);

/// The runtime, and the environment from which its settings were read. It is made on first use,
/// because programs set `NCCL_*` variables after they have loaded the library.
static FIRST: OnceLock<(Result<Runtime>, Variables)> = OnceLock::new();

type Variables = BTreeMap<String, String>;

/// The runtime, with the settings that a new communicator gets.
pub fn runtime() -> Result<Runtime> {
    let make = || {
        let variables = environment();
        (load(variables.clone()).and_then(Runtime::new), variables)
    };
    // It is not made inside the cell, on which a child that is forked meanwhile would hang.
    let made = FIRST.get().is_none().then(make);
    let (first, variables) = FIRST.get_or_init(|| made.unwrap_or_else(make));
    let mut runtime = first.clone()?;
    let updated = with_uncached(variables);
    if updated != *variables {
        runtime = runtime.with_settings(load(updated)?);
    }
    Ok(match &*KEY.lock() {
        Some(key) => runtime.with_settings(runtime.settings().with_encryption(Some(key))),
        None => runtime,
    })
}

/// The settings of [`runtime`]. Asking for them does not make it, so variables can still change.
pub fn settings() -> Result<Settings> {
    match FIRST.get() {
        Some(_) => Ok(runtime()?.settings().clone()),
        None => load(environment()),
    }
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
        .ok_or_else(|| Error::argument("config is NULL"))?;
    // SAFETY: the field is null or a C string.
    let key = || (config.key != 0).then(|| unsafe { CStr::from_ptr(config.key as *const c_char) });
    *KEY.lock() = match config.mode {
        0 => None,
        1 => match key().filter(|key| !key.is_empty()) {
            Some(key) => Some(key.to_bytes().to_vec()),
            None => return Err(Error::argument("config.psk is NULL or empty")),
        },
        mode => {
            return Err(Error::argument(format!(
                "config.mode must be 0 or 1, not {mode}"
            )));
        }
    };
    Ok(())
}

fn load(variables: Variables) -> Result<Settings> {
    Ok(Settings::from_variables(variables)?.with_native_float8())
}

fn environment() -> Variables {
    anyccl_process::variables().into_iter().collect()
}

/// `first`, with the present values of the variables that NCCL reads again for each communicator.
/// vLLM changes them for the communicator that it shares with a trainer.
fn with_uncached(first: &Variables) -> Variables {
    let now = environment();
    let listed = now.get("NCCL_NO_CACHE").map_or("", String::as_str);
    let is_uncached = |name: &str| {
        let mut names = listed.split(',').map(str::trim).chain(["NCCL_ALGO"]);
        name.starts_with("NCCL_") && names.any(|each| each == name || each == "ALL")
    };
    let kept = first.iter().filter(|(name, _)| !is_uncached(name));
    let read_again = now.iter().filter(|(name, _)| is_uncached(name));
    let variables = kept.chain(read_again);
    (variables.map(|(name, value)| (name.clone(), value.clone()))).collect()
}
