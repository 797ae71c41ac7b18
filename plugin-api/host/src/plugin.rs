//! Finds plugins, checks them, and wraps their tables. Raw handles stop here.

mod device;
mod loader;
mod net;
mod vendor;

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};

use anyccl_plugin_api::abi::{self, Status};
pub use device::OwnedStream;
pub(crate) use device::{DeviceContext, OwnedEvent};
pub(crate) use loader::Catalogue;
pub(crate) use net::{Connection, Listener, NetContext, Region};
pub(crate) use vendor::VendorCommunicator;

use crate::{Error, ErrorKind, Result};

/// A plugin that passed its checks. It is never unloaded.
#[derive(Clone, Debug)]
pub(crate) struct Plugin {
    pub name: String,
    root: &'static abi::Plugin,
    extensions: Option<abi::ExtensionEntry>,
}

impl Plugin {
    pub fn version(&self) -> String {
        // SAFETY: the ABI promises static, terminated text.
        unsafe { text(self.root.version) }
    }

    pub fn device(&self) -> Option<&'static abi::DeviceTable> {
        // SAFETY: the ABI promises null or a static table.
        unsafe { self.root.device.as_ref() }
    }

    pub fn net(&self) -> Option<&'static abi::NetTable> {
        // SAFETY: the ABI promises null or a static table.
        unsafe { self.root.net.as_ref() }
    }

    pub fn extension<T: abi::Extension>(&self) -> Option<&'static T> {
        // SAFETY: the entry is the plugin's own, which is never unloaded.
        unsafe { T::find(self.extensions?) }
    }

    /// Turns the status of this thread's last call into a result.
    #[inline]
    fn check(&self, status: Status) -> Result<()> {
        match status {
            abi::STATUS_OK => Ok(()),
            status => Err(self.error(status)),
        }
    }

    /// Like `check`, for a call that gives `false` when it would block.
    #[inline]
    fn poll(&self, status: Status) -> Result<bool> {
        match status {
            abi::STATUS_WOULD_BLOCK => Ok(false),
            status => self.check(status).map(|()| true),
        }
    }

    /// Calls a function that stores its value through a pointer.
    fn get<T: Default>(&self, call: impl FnOnce(*mut T) -> Status) -> Result<T> {
        let mut value = T::default();
        self.check(call(&mut value)).map(|()| value)
    }

    #[cold]
    fn error(&self, status: Status) -> Error {
        let kind = match status {
            abi::STATUS_INVALID => ErrorKind::InvalidArgument,
            abi::STATUS_UNSUPPORTED => ErrorKind::Unsupported,
            abi::STATUS_PEER_LOST => ErrorKind::Remote,
            abi::STATUS_FAILED | abi::STATUS_UNAVAILABLE => match self.device() {
                Some(_) => ErrorKind::Device,
                None => ErrorKind::System,
            },
            _ => ErrorKind::Internal,
        };
        // SAFETY: the text is valid until this thread next calls the plugin, and is copied.
        let reason = unsafe { text((self.root.last_error)()) };
        Error::new(kind, format_args!("plugin {}: {reason}", self.name))
    }
}

/// Lends `open` a host table that holds `options`.
fn with_host<T>(options: &BTreeMap<String, String>, open: impl FnOnce(&abi::HostTable) -> T) -> T {
    let terminated = |text: &String| CString::new(text.replace('\0', "")).unwrap_or_default();
    let options = options.iter().map(|(n, v)| (terminated(n), terminated(v)));
    let options: Vec<_> = options.collect();
    let settings = options.iter().map(|(name, value)| abi::Setting {
        name: name.as_ptr(),
        value: value.as_ptr(),
    });
    let settings: Vec<_> = settings.collect();
    open(&abi::HostTable {
        log,
        settings: settings.as_ptr(),
        setting_count: settings.len(),
    })
}

unsafe extern "C" fn log(level: u32, message: *const c_char) {
    // SAFETY: the ABI promises terminated text.
    let message = unsafe { text(message) };
    match level {
        abi::LOG_WARN => tracing::warn!("{message}"),
        abi::LOG_INFO => tracing::info!(target: "INIT", "{message}"),
        _ => tracing::trace!(target: "INIT", "{message}"),
    }
}

/// # Safety
///
/// `text` must be null or terminated.
unsafe fn text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned()
}
