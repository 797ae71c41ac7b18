use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;

use anyccl_plugin_api::abi::{
    self, Allocation, DeviceProperties, Flag, IpcHandle, MemoryKind, Reduction, Stream, Submission,
};

use crate::element::Float8;
use crate::plugin::{Plugin, with_host};
use crate::{Error, ErrorKind, Result};

/// An open device.
///
/// The caller of an `unsafe` method promises that its stream is a live one of this device, and that
/// its addresses stay valid until the work has run.
#[derive(Debug)]
pub struct DeviceContext {
    pub plugin: Plugin,
    pub(crate) table: &'static abi::DeviceTable,
    pub(crate) handle: *mut c_void,
    /// `FEATURE_*` bits.
    features: u64,
}

// SAFETY: the ABI lets any thread call any function of a device, several at once.
unsafe impl Send for DeviceContext {}
// SAFETY: as above.
unsafe impl Sync for DeviceContext {}

/// A stream that is destroyed on drop, once its work is done.
#[derive(Debug)]
pub struct OwnedStream {
    context: Arc<DeviceContext>,
    raw: Stream,
}

#[derive(Debug)]
pub struct OwnedEvent {
    context: Arc<DeviceContext>,
    raw: abi::Event,
}

/// Calls an entry of a table with the context, and checks its status or gets its value.
macro_rules! call {
    ($this:expr, $table:expr, $entry:ident($($argument:expr),*)) => {
        // SAFETY: the context is open, and the enclosing method's types and contract supply
        // what the table asks of the other arguments.
        $this.plugin.check(unsafe { ($table.$entry)($this.handle, $($argument),*) })
    };
    ($this:expr, $table:expr, $entry:ident($($argument:expr),*) -> value) => {
        // SAFETY: as above, and `out` is writable.
        $this.plugin.get(|out| unsafe { ($table.$entry)($this.handle, $($argument,)* out) })
    };
}

impl Plugin {
    pub fn device_count(&self) -> Result<u32> {
        let table = self.device_table()?;
        // SAFETY: `out` is writable.
        self.get(|out| unsafe { (table.count)(out) })
    }

    /// The calling thread's device, if the application uses this plugin's runtime.
    pub fn current_device(&self) -> Option<u32> {
        self.current()?.try_into().ok()
    }

    /// Whether the application has loaded this plugin's runtime, and chosen no device.
    pub fn runtime_is_idle(&self) -> bool {
        self.current() == Some(abi::RUNTIME_LOADED)
    }

    /// Whether the address is in memory of this plugin's devices that the host is not to use.
    pub fn is_device_memory(&self, address: u64) -> bool {
        let table = self.extension::<abi::AddressTable>();
        // SAFETY: it takes any address.
        table.is_some_and(|table| unsafe { (table.is_device_memory)(address) } != 0)
    }

    pub fn open_device(
        &self,
        ordinal: u32,
        options: &BTreeMap<String, String>,
    ) -> Result<DeviceContext> {
        let table = self.device_table()?;
        // SAFETY: the host table outlives the call, and `out` is writable.
        let open = |host: &_| self.get(|out| unsafe { (table.open)(host, ordinal, out) });
        Ok(DeviceContext {
            handle: with_host(options, open)?,
            plugin: self.clone(),
            table,
            features: self
                .extension::<abi::FeatureTable>()
                .map_or(0, |table| table.flags),
        })
    }

    fn current(&self) -> Option<i32> {
        let table = self.device()?;
        // SAFETY: `out` is writable.
        self.get(|out| unsafe { (table.current)(out) }).ok()
    }

    fn device_table(&self) -> Result<&'static abi::DeviceTable> {
        let wrong = || Error::argument(format_args!("plugin {} is not a device", self.name));
        self.device().ok_or_else(wrong)
    }
}

impl DeviceContext {
    pub fn properties(&self) -> Result<DeviceProperties> {
        call!(self, self.table, properties() -> value)
    }

    pub fn make_current(&self) -> Result<()> {
        call!(self, self.table, make_current())
    }

    /// Takes the vendor's format of 8-bit floats. The device must have had no work.
    pub fn use_native_float8(&self) -> Result<Float8> {
        let Some(table) = self.plugin.extension::<abi::Float8Table>() else {
            return Ok(Float8::Ocp);
        };
        match call!(self, table, use_native() -> value)? {
            abi::FLOAT8_OCP => Ok(Float8::Ocp),
            abi::FLOAT8_FNUZ => Ok(Float8::Fnuz),
            other => {
                let name = &self.plugin.name;
                let message = format!("plugin {name} has the unknown 8-bit float format {other}");
                Err(Error::new(ErrorKind::Internal, message))
            }
        }
    }

    pub fn has_fused(&self) -> bool {
        !self.table.fused.is_null()
    }

    pub fn has_feature(&self, feature: u64) -> bool {
        self.features & feature != 0
    }

    /// Whether `wait_flags` may go into a stream that is in this capture.
    pub fn can_wait_in(&self, capture: Option<u64>) -> bool {
        capture.is_none() || self.has_feature(abi::FEATURE_CAPTURES_WAITS)
    }

    pub fn has_ipc(&self) -> bool {
        !self.table.ipc.is_null()
    }

    pub fn capabilities(&self) -> Vec<&'static str> {
        let all = [
            ("vendor", !self.table.vendor.is_null()),
            ("fused", self.has_fused()),
            ("ipc", self.has_ipc()),
            ("dma-buf", !self.table.dma_buf.is_null()),
            ("graphs", !self.table.graphs.is_null()),
        ];
        all.iter().filter(|c| c.1).map(|c| c.0).collect()
    }

    pub fn alloc(&self, kind: MemoryKind, bytes: u64) -> Result<Allocation> {
        call!(self, self.table, alloc(kind, bytes.max(1)) -> value)
    }

    pub unsafe fn free(&self, kind: MemoryKind, allocation: &Allocation) -> Result<()> {
        call!(self, self.table, free(kind, allocation))
    }

    pub unsafe fn map_host(&self, host: u64, bytes: u64) -> Result<u64> {
        call!(self, self.table, map_host(host as *mut c_void, bytes) -> value)
    }

    pub unsafe fn unmap_host(&self, host: u64) -> Result<()> {
        call!(self, self.table, unmap_host(host as *mut c_void))
    }

    pub fn stream(self: &Arc<Self>) -> Result<OwnedStream> {
        let raw = call!(self, self.table, stream_create() -> value)?;
        let context = self.clone();
        Ok(OwnedStream { context, raw })
    }

    pub fn event(self: &Arc<Self>) -> Result<OwnedEvent> {
        let raw = call!(self, self.table, event_create() -> value)?;
        let context = self.clone();
        Ok(OwnedEvent { context, raw })
    }

    pub unsafe fn record(&self, event: abi::Event, stream: Stream) -> Result<()> {
        call!(self, self.table, event_record(event, stream))
    }

    pub unsafe fn synchronize(&self, stream: Stream) -> Result<()> {
        call!(self, self.table, stream_synchronize(stream))
    }

    pub unsafe fn copy(&self, stream: Stream, to: u64, from: u64, bytes: u64) -> Result<()> {
        if to == from || bytes == 0 {
            return Ok(());
        }
        call!(self, self.table, copy(stream, to, from, bytes))
    }

    pub unsafe fn reduce(&self, stream: Stream, reduction: &Reduction) -> Result<()> {
        call!(self, self.table, reduce(stream, reduction))
    }

    pub unsafe fn write_flags(&self, stream: Stream, flags: &[Flag]) -> Result<()> {
        if flags.is_empty() {
            return Ok(());
        }
        call!(
            self,
            self.table,
            write_flags(stream, flags.as_ptr(), flags.len())
        )
    }

    pub unsafe fn wait_flags(&self, stream: Stream, flags: &[Flag]) -> Result<()> {
        if flags.is_empty() {
            return Ok(());
        }
        call!(
            self,
            self.table,
            wait_flags(stream, flags.as_ptr(), flags.len())
        )
    }

    pub unsafe fn launch(&self, stream: Stream, submission: &Submission) -> Result<()> {
        let table = self.optional(self.table.fused, "a fused executor")?;
        call!(self, table, launch(stream, submission))
    }

    pub fn reaches(&self, id: &str) -> bool {
        let id = abi::Text::from(id);
        let reaches = |table: &abi::IpcTable| call!(self, table, reaches(&id) -> value);
        self.ipc().and_then(reaches) == Ok(1)
    }

    pub fn share(&self, bytes: u64) -> Result<(u64, IpcHandle)> {
        let (table, mut address) = (self.ipc()?, 0);
        let mut handle = IpcHandle { bytes: [0; _] };
        call!(self, table, share(bytes, &mut address, &mut handle))?;
        Ok((address, handle))
    }

    pub fn attach(&self, handle: &IpcHandle) -> Result<u64> {
        let table = self.ipc()?;
        call!(self, table, attach(handle) -> value)
    }

    pub unsafe fn release(&self, address: u64) -> Result<()> {
        let table = self.ipc()?;
        call!(self, table, release(address))
    }

    /// A dma-buf that holds a range of device memory, and the range's offset in it.
    pub fn export(&self, address: u64, bytes: u64) -> Result<(OwnedFd, u64)> {
        let table = self.optional(self.table.dma_buf, "dma-buf export")?;
        let mut descriptor = -1;
        let offset = call!(self, table, export_range(address, bytes, &mut descriptor) -> value)?;
        if descriptor < 0 {
            let message = format!("plugin {} exported no descriptor", self.plugin.name);
            return Err(Error::new(ErrorKind::Internal, message));
        }
        // SAFETY: the ABI hands the descriptor over.
        Ok((unsafe { OwnedFd::from_raw_fd(descriptor) }, offset))
    }

    /// The capture that `stream` is in, if any.
    pub unsafe fn capture(&self, stream: Stream) -> Result<Option<u64>> {
        if self.table.graphs.is_null() {
            return Ok(None);
        }
        let table = self.graphs()?;
        let id = call!(self, table, capture_id(stream) -> value)?;
        Ok(Some(id).filter(|&id| id != 0))
    }

    /// Drops `value` once the graph that `stream` is captured into can never run again.
    pub unsafe fn retain<T: Send>(&self, stream: Stream, value: T) -> Result<()> {
        unsafe extern "C" fn release<T>(data: *mut c_void) {
            // SAFETY: `data` is the box made below, and this is called once.
            drop(unsafe { Box::from_raw(data.cast::<T>()) });
        }
        let table = self.graphs()?;
        let callback = abi::Callback {
            function: release::<T>,
            data: Box::into_raw(Box::new(value)).cast(),
        };
        let retained = call!(self, table, retain(stream, callback));
        // SAFETY: after a failure the plugin never calls it.
        retained.inspect_err(|_| unsafe { release::<T>(callback.data) })
    }

    fn ipc(&self) -> Result<&'static abi::IpcTable> {
        self.optional(self.table.ipc, "shared device memory")
    }

    fn graphs(&self) -> Result<&'static abi::GraphTable> {
        self.optional(self.table.graphs, "graph capture")
    }

    pub(crate) fn optional<T>(&self, table: *const T, what: &str) -> Result<&'static T> {
        // SAFETY: the ABI promises null or a static table.
        unsafe { table.as_ref() }.ok_or_else(|| {
            let message = format!("plugin {} does not have {what}", self.plugin.name);
            Error::new(ErrorKind::Unsupported, message)
        })
    }
}

impl Drop for DeviceContext {
    fn drop(&mut self) {
        // SAFETY: every stream, event and allocation keeps the context alive, so none is left.
        unsafe { (self.table.close)(self.handle) }
    }
}

impl OwnedStream {
    /// The runtime's own handle.
    pub fn raw(&self) -> Stream {
        self.raw
    }

    /// Waits for all work in the stream.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { self.context.synchronize(self.raw) }
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // A device that has failed fails these too, and has been reported already.
        let _ = self.synchronize();
        let _ = call!(self.context, self.context.table, stream_destroy(self.raw));
    }
}

impl OwnedEvent {
    pub unsafe fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: the event lives as long as `self`, and the caller promises the stream.
        unsafe { self.context.record(self.raw, stream) }
    }

    /// Makes `stream` wait for the event.
    pub unsafe fn hold(&self, stream: Stream) -> Result<()> {
        call!(
            self.context,
            self.context.table,
            event_wait(self.raw, stream)
        )
    }

    pub unsafe fn record_on_replay(&self, stream: Stream) -> Result<()> {
        let table = self.context.graphs()?;
        call!(self.context, table, record_on_replay(self.raw, stream))
    }

    pub unsafe fn hold_on_replay(&self, stream: Stream) -> Result<()> {
        let table = self.context.graphs()?;
        call!(self.context, table, wait_on_replay(self.raw, stream))
    }

    pub fn is_reached(&self) -> Result<bool> {
        let context = &self.context;
        // SAFETY: the event lives as long as `self`.
        let status = unsafe { (context.table.event_query)(context.handle, self.raw) };
        context.plugin.poll(status)
    }
}

impl Drop for OwnedEvent {
    fn drop(&mut self) {
        let _ = call!(self.context, self.context.table, event_destroy(self.raw));
    }
}
