//! A loaded plugin, and what all calls of its tables share.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};

use anyccl_plugin_api::abi::{self, Status};

use crate::{Error, ErrorKind, Result};

/// A plugin that passed its checks. It is never unloaded.
#[derive(Clone, Debug)]
pub struct Plugin {
    /// The NAME of `libanyccl_NAME.so`.
    pub name: String,
    root: &'static abi::Plugin,
    extensions: Option<abi::ExtensionEntry>,
}

impl Plugin {
    /// Wraps a plugin's root table, and the entry for its extensions if it has one.
    ///
    /// # Safety
    ///
    /// Both must come from one plugin that keeps the ABI's contracts, and is never unloaded.
    pub unsafe fn new(
        name: String,
        root: &'static abi::Plugin,
        extensions: Option<abi::ExtensionEntry>,
    ) -> Self {
        Self {
            name,
            root,
            extensions,
        }
    }

    /// Its own version.
    pub fn version(&self) -> String {
        // SAFETY: the ABI promises static, terminated text.
        unsafe { text(self.root.version) }
    }

    /// Its table, if it is a device plugin.
    pub fn device(&self) -> Option<&'static abi::DeviceTable> {
        // SAFETY: the ABI promises null or a static table.
        unsafe { self.root.device.as_ref() }
    }

    /// Its table, if it is a net plugin.
    pub fn net(&self) -> Option<&'static abi::NetTable> {
        // SAFETY: the ABI promises null or a static table.
        unsafe { self.root.net.as_ref() }
    }

    /// An optional table, if it has that.
    pub fn extension<T: abi::Extension>(&self) -> Option<&'static T> {
        // SAFETY: the entry is the plugin's own, which is never unloaded.
        unsafe { T::find(self.extensions?) }
    }

    /// Turns the status of this thread's last call into a result.
    #[inline]
    pub(crate) fn check(&self, status: Status) -> Result<()> {
        match status {
            abi::STATUS_OK => Ok(()),
            status => Err(self.error(status)),
        }
    }

    /// Like `check`, for a call that gives `false` when it would block.
    #[inline]
    pub(crate) fn poll(&self, status: Status) -> Result<bool> {
        match status {
            abi::STATUS_WOULD_BLOCK => Ok(false),
            status => self.check(status).map(|()| true),
        }
    }

    /// Calls a function that stores its value through a pointer.
    pub(crate) fn get<T: Default>(&self, call: impl FnOnce(*mut T) -> Status) -> Result<T> {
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
pub(crate) fn with_host<T>(
    options: &BTreeMap<String, String>,
    open: impl FnOnce(&abi::HostTable) -> T,
) -> T {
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
pub(crate) unsafe fn text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: it is not null, and so is terminated.
    unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned()
}
