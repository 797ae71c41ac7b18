//! Turns the safe traits into tables. Only the export macros use this.

mod argument;
pub mod device;
pub mod extension;
pub mod net;
mod vendor;

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use abi_stable::{StableAbi, type_layout::TypeLayout};
pub use inventory;

use crate::abi::{self, Status};
use crate::{Error, Result};
use argument::Out;

/// A plugin that is linked into the program, instead of loaded from a file.
#[derive(Debug)]
pub struct Builtin {
    /// The plugin's name.
    pub name: &'static str,
    /// Its entry point.
    pub entry: extern "C" fn(level: u32) -> *const abi::Plugin,
    /// Gives its extensions.
    pub extension: abi::ExtensionEntry,
}

inventory::collect!(Builtin);

impl Builtin {
    /// Every plugin that is linked into this program or shared library.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        inventory::iter::<Self>.into_iter()
    }
}

/// Exports a [`Device`](crate::Device) as the plugin `NAME`, with the capabilities that follow it:
/// any of `vendor`, `fused`, `ipc`, `dma_buf` and `graphs`, as in
/// `export_device!("cuda", Cuda, fused, ipc)`. Extensions follow a semicolon, as in
/// `export_device!("cuda", Cuda, fused; features)`.
#[macro_export]
macro_rules! export_device {
    ($($arguments:tt)*) => {
        $crate::export_plugin!(device, DeviceTable, $($arguments)*);
    };
}

/// Exports a [`Net`](crate::Net) as the plugin `NAME`, with the capabilities that follow it:
/// `messages`, `mapping` or both, and perhaps `direct`, as in `export_net!("tcp", Tcp, messages)`.
#[macro_export]
macro_rules! export_net {
    ($($arguments:tt)*) => {
        $crate::export_plugin!(net, NetTable, $($arguments)*);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! export_plugin {
    (
        $kind:ident, $table:ident, $name:literal, $type:ty $(, $capability:ident)* $(,)?
        $(; $($extension:ident),+)?
    ) => {
        const _: () = {
            use $crate::{abi, export};

            const TABLE: abi::$table = abi::$table {
                $($capability: &const { export::$kind::$capability::<$type>() },)*
                ..export::$kind::table::<$type>()
            };
            static PLUGIN: abi::Plugin = abi::Plugin {
                $kind: &TABLE,
                ..export::plugin(concat!(env!("CARGO_PKG_VERSION"), "\0"))
            };

            #[unsafe(export_name = concat!("anyccl_plugin_", $name))]
            extern "C" fn entry(level: u32) -> *const abi::Plugin {
                if level < PLUGIN.level { std::ptr::null() } else { &PLUGIN }
            }

            #[unsafe(export_name = concat!("anyccl_layout_", $name))]
            extern "C" fn layout(_level: u32) -> &'static export::TypeLayout {
                <abi::Plugin as export::StableAbi>::LAYOUT
            }

            #[unsafe(export_name = concat!("anyccl_extension_", $name))]
            unsafe extern "C" fn extension(
                _name: *const std::ffi::c_char,
                _version: u32,
            ) -> *const std::ffi::c_void {
                $($(
                    let table = &const { export::extension::$extension::<$type>() };
                    // SAFETY: the core passes a terminated name.
                    if let Some(table) = unsafe { export::extension::offer(table, _name, _version) } {
                        return table;
                    }
                )+)?
                std::ptr::null()
            }

            export::inventory::submit!($crate::Builtin { name: $name, entry, extension });
        };
    };
}

/// The root table of a plugin that is neither a device nor a network yet.
pub const fn plugin(version: &'static str) -> abi::Plugin {
    abi::Plugin {
        level: abi::ABI_LEVEL,
        version: version.as_ptr().cast(),
        last_error,
        device: std::ptr::null(),
        net: std::ptr::null(),
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

extern "C" fn last_error() -> *const c_char {
    let text = LAST_ERROR.try_with(|text| text.borrow().as_ptr());
    text.unwrap_or(c"".as_ptr())
}

/// Runs a plugin's method, whose `false` means "would block", so that no panic crosses the ABI.
fn poll(method: impl FnOnce() -> Result<bool>) -> Status {
    let error = match catch_unwind(AssertUnwindSafe(method)) {
        Ok(Ok(true)) => return abi::STATUS_OK,
        Ok(Ok(false)) => return abi::STATUS_WOULD_BLOCK,
        Ok(Err(error)) => error,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied());
            let message = format!("the plugin panicked: {}", text.unwrap_or("no message"));
            Error::new(abi::STATUS_INTERNAL, message)
        }
    };
    let text = CString::new(error.message.replace('\0', " ")).unwrap_or_default();
    // While the thread ends there is nowhere to keep the text, and the status must do.
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
    error.status
}

fn run(method: impl FnOnce() -> Result<()>) -> Status {
    poll(|| method().map(|()| true))
}

/// Runs a method and stores its value.
fn give<T>(out: Out<T>, method: impl FnOnce() -> Result<T>) -> Status {
    run(|| method().map(|value| out.write(value)))
}

fn into_handle<T>(value: T) -> *mut c_void {
    Box::into_raw(Box::new(value)).cast()
}

/// Drops what `into_handle` made.
///
/// # Safety
///
/// `handle` must come from `into_handle::<T>`, and not be used again.
unsafe extern "C" fn drop_handle<T>(handle: *mut c_void) {
    // SAFETY: `into_handle` made it of a `Box<T>`, and this is its last use.
    let value = unsafe { Box::from_raw(handle.cast::<T>()) };
    // There is no status to return, and the panic hook has already printed the message.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
}

/// Defines the `extern "C"` function for one entry of a table. The body sees the context as `&T`,
/// and each other argument as the [`Argument`](argument::Argument) that it names.
macro_rules! entry {
    ($type:ident: $bound:path, |$this:ident $(, $name:ident: $argument:ty)*| $body:expr) => {{
        unsafe extern "C" fn entry<$type: $bound>(
            context: *mut std::ffi::c_void,
            $($name: <$argument as super::argument::Argument>::Raw),*
        ) -> $crate::abi::Status {
            // SAFETY: every table's functions take the context that `open` made of a `Box<T>`.
            let $this = unsafe { &*context.cast::<$type>() };
            $(
                // SAFETY: the entry names the kind of argument that the table's contract states,
                // which holds until the function returns.
                let $name: $argument = unsafe { super::argument::Argument::from_raw($name) };
            )*
            $body
        }
        entry::<$type>
    }};
}
use entry;
