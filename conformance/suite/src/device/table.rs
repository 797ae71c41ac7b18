//! A plugin file as a [`Device`], so that the checks reach it only through its exported tables.

use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;
use std::sync::OnceLock;

use anyccl_plugin_api::abi::*;
use anyccl_plugin_api::{Device, DmaBuf, Fused, Graphs, Host, Ipc, Result};

use crate::calling::calling;
use crate::plugin::{Loaded, subject, table, with_host};

static PLUGIN: OnceLock<&Loaded> = OnceLock::new();

/// A device of the plugin under test, or of the file that [`load`](Self::load) has loaded. Its
/// methods panic if the file lacks their table.
pub struct PluginFile(*mut c_void);

// SAFETY: the ABI lets any thread call any function of a device, several at once.
unsafe impl Send for PluginFile {}
// SAFETY: the ABI allows calls on one device from several threads at once.
unsafe impl Sync for PluginFile {}

/// Defines methods that pass their arguments on, and give the value of one more, if any.
macro_rules! forward {
    ($table:expr; $(
        [$($safety:tt)?] $name:ident($($argument:ident: $type:ty),*) $(-> $value:ty)?;
    )*) => {$(
        #[allow(unused_parens, reason = "they are the unit type where there is no value")]
        $($safety)? fn $name(&self, $($argument: $type),*) -> Result<($($value)?)> {
            // SAFETY: the context is open, and the method's contract is the function's.
            get(stringify!($name), |_out: *mut ($($value)?)| unsafe {
                ($table.$name)(self.0, $($argument,)* $(_out as *mut $value)?)
            })
        }
    )*};
}

impl PluginFile {
    /// Loads the plugin for good. Only a process's first call counts.
    pub fn load(file: &Path) {
        PLUGIN.get_or_init(|| Box::leak(Box::new(Loaded::new(file))));
    }

    pub(crate) fn context(&self) -> *mut c_void {
        self.0
    }
}

impl Device for PluginFile {
    fn count() -> Result<u32> {
        // SAFETY: `out` is writable.
        get("count", |out| unsafe { (device().count)(out) })
    }

    fn current() -> Option<u32> {
        // SAFETY: `out` is writable.
        let current = get("current", |out| unsafe { (device().current)(out) });
        current.unwrap().try_into().ok()
    }

    fn open(host: &Host, ordinal: u32) -> Result<Self> {
        // SAFETY: the table outlives the call, and `out` is writable.
        let open = |host: &_| get("open", |out| unsafe { (device().open)(host, ordinal, out) });
        with_host(host, open).map(Self)
    }

    unsafe fn event_query(&self, event: Event) -> Result<bool> {
        // SAFETY: the context is open, and the event is a live one of its.
        plugin().poll("event_query", || unsafe {
            (device().event_query)(self.0, event)
        })
    }

    unsafe fn write_flags(&self, stream: Stream, flags: &[Flag]) -> Result<()> {
        // SAFETY: the context is open, the stream is live, and the flags' words outlive the work.
        get("write_flags", |_| unsafe {
            (device().write_flags)(self.0, stream, flags.as_ptr(), flags.len())
        })
    }

    unsafe fn wait_flags(&self, stream: Stream, flags: &[Flag]) -> Result<()> {
        // SAFETY: the context is open, the stream is live, and the flags' words outlive the work.
        get("wait_flags", |_| unsafe {
            (device().wait_flags)(self.0, stream, flags.as_ptr(), flags.len())
        })
    }

    forward! {
        device();
        [] properties() -> DeviceProperties;
        [] make_current();
        [] alloc(kind: MemoryKind, bytes: u64) -> Allocation;
        [unsafe] free(kind: MemoryKind, allocation: &Allocation);
        [unsafe] map_host(host: *mut c_void, bytes: u64) -> u64;
        [unsafe] unmap_host(host: *mut c_void);
        [] stream_create() -> Stream;
        [unsafe] stream_destroy(stream: Stream);
        [unsafe] stream_synchronize(stream: Stream);
        [] event_create() -> Event;
        [unsafe] event_destroy(event: Event);
        [unsafe] event_record(event: Event, stream: Stream);
        [unsafe] event_wait(event: Event, stream: Stream);
        [unsafe] copy(stream: Stream, destination: u64, source: u64, bytes: u64);
        [unsafe] reduce(stream: Stream, reduction: &Reduction);
    }
}

impl Fused for PluginFile {
    forward! {
        table(device().fused);
        [unsafe] launch(stream: Stream, submission: &Submission);
    }
}

impl Ipc for PluginFile {
    fn reaches(&self, id: &Text) -> Result<bool> {
        // SAFETY: `out` is writable.
        get("reaches", |out| unsafe {
            (table(device().ipc).reaches)(self.0, id, out)
        })
        .map(|yes| yes == 1)
    }

    fn share(&self, bytes: u64) -> Result<(u64, IpcHandle)> {
        let mut address = 0;
        // SAFETY: the pointers are writable.
        let handle = get("share", |out| unsafe {
            (table(device().ipc).share)(self.0, bytes, &mut address, out)
        })?;
        Ok((address, handle))
    }

    forward! {
        table(device().ipc);
        [] attach(handle: &IpcHandle) -> u64;
        [unsafe] release(address: u64);
    }
}

impl DmaBuf for PluginFile {
    fn export(&self, address: u64, bytes: u64) -> Result<(OwnedFd, u64)> {
        let export = table(device().dma_buf).export_range;
        let mut offset = 0;
        // SAFETY: the pointers are writable, and the descriptor is ours to close.
        unsafe {
            let descriptor = get("export_range", |out| {
                export(self.0, address, bytes, out, &mut offset)
            })?;
            Ok((OwnedFd::from_raw_fd(descriptor), offset))
        }
    }
}

impl Graphs for PluginFile {
    forward! {
        table(device().graphs);
        [unsafe] capture_id(stream: Stream) -> u64;
        [unsafe] retain(stream: Stream, release: Callback);
        [unsafe] record_on_replay(event: Event, stream: Stream);
        [unsafe] wait_on_replay(event: Event, stream: Stream);
    }
}

impl Drop for PluginFile {
    fn drop(&mut self) {
        // SAFETY: the context is open, and is not used again.
        calling("close", || unsafe { (device().close)(self.0) });
    }
}

/// The plugin under test, unless another has been chosen.
fn plugin() -> &'static Loaded {
    PLUGIN.get_or_init(subject)
}

pub(crate) fn device() -> &'static DeviceTable {
    table(plugin().root.device)
}

fn get<T>(name: &'static str, call: impl FnOnce(*mut T) -> Status) -> Result<T> {
    plugin().get(name, call)
}
