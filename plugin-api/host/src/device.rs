//! Wraps the tables of a device plugin.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};

use anyccl_plugin_api::abi::{
    self, Allocation, DeviceProperties, IpcHandle, MAX_FLAGS, MemoryKind, Reduction, Submission,
};

use crate::element::Float8;
use crate::handles::{DeviceFlag, DeviceSlice, LiveStream};
use crate::plugin::{Plugin, with_host};
use crate::{Error, ErrorKind, Result};

/// An open device.
#[derive(Debug)]
pub struct DeviceContext {
    /// The plugin that it belongs to.
    pub plugin: Plugin,
    pub(crate) table: &'static abi::DeviceTable,
    pub(crate) handle: *mut c_void,
    /// What it lacks.
    pub limits: abi::DeviceLimits,
    /// `FEATURE_*` bits.
    features: u64,
    pub(crate) prepared: Option<&'static abi::PreparedTable>,
}

// SAFETY: the ABI lets any thread call any function of a device, several at once.
unsafe impl Send for DeviceContext {}
// SAFETY: the ABI lets threads share a device, and the other fields never change.
unsafe impl Sync for DeviceContext {}

/// Calls an entry of a table with the context, and checks its status or gets its value.
macro_rules! call {
    ($this:expr, $table:expr, $entry:ident($($argument:expr),*)) => {
        // SAFETY: the context is open, and the enclosing method's types and contract supply
        // what the table asks of the other arguments.
        $this.plugin.check(unsafe { ($table.$entry)($this.handle, $($argument),*) })
    };
    ($this:expr, $table:expr, $entry:ident($($argument:expr),*) -> value) => {
        // SAFETY: the context is open, `out` is writable, and the enclosing method's types and
        // contract supply what the table asks of the other arguments.
        $this.plugin.get(|out| unsafe { ($table.$entry)($this.handle, $($argument,)* out) })
    };
}
pub(crate) use call;

impl Plugin {
    /// How many devices it has here, or why it has none.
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

    /// Opens a device with these options.
    pub fn open_device(
        &self,
        ordinal: u32,
        options: &BTreeMap<String, String>,
    ) -> Result<DeviceContext> {
        let table = self.device_table()?;
        // SAFETY: the host table outlives the call, and `out` is writable.
        let open = |host: &_| self.get(|out| unsafe { (table.open)(host, ordinal, out) });
        self.adopt(table, with_host(options, open)?)
    }

    /// Like [`open_device`](Self::open_device), within the application's own context.
    ///
    /// # Safety
    ///
    /// `native` must be null, or a live context of this plugin's runtime.
    pub unsafe fn open_device_in(
        &self,
        ordinal: u32,
        native: *mut c_void,
        options: &BTreeMap<String, String>,
    ) -> Result<DeviceContext> {
        let table = self.device_table()?;
        let Some(extension) = self.extension::<abi::ContextTable>() else {
            let message = format!("plugin {} takes no context from the application", self.name);
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        // SAFETY: the host table and `native` outlive the call, and `out` is writable.
        let open =
            |host: &_| self.get(|out| unsafe { (extension.open)(host, ordinal, native, out) });
        self.adopt(table, with_host(options, open)?)
    }

    fn adopt(
        &self,
        table: &'static abi::DeviceTable,
        handle: *mut c_void,
    ) -> Result<DeviceContext> {
        let mut context = DeviceContext {
            handle,
            plugin: self.clone(),
            table,
            limits: Default::default(),
            prepared: self.extension(),
            features: self
                .extension::<abi::FeatureTable>()
                .map_or(0, |table| table.flags),
        };
        if let Some(table) = self.extension::<abi::LimitTable>() {
            context.limits = call!(context, table, describe() -> value)?;
        }
        Ok(context)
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
    /// What the plugin says about it.
    pub fn properties(&self) -> Result<DeviceProperties> {
        call!(self, self.table, properties() -> value)
    }

    /// Makes it the calling thread's current device.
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

    /// What its operations take, as far as its plugin says.
    pub fn costs(&self) -> Result<abi::DeviceCosts> {
        match self.plugin.extension::<abi::CostTable>() {
            Some(table) => call!(self, table, describe() -> value),
            None => Ok(abi::DeviceCosts::default()),
        }
    }

    /// What a NIC's access to its memory takes.
    pub fn bus(&self) -> Result<abi::BusProperties> {
        match self.plugin.extension::<abi::BusTable>() {
            Some(table) => call!(self, table, describe() -> value),
            None => Ok(abi::BusProperties::default()),
        }
    }

    /// The `PEER_LINK_*` to the device with that id. A failure counts as none.
    pub fn peer_link(&self, id: &str) -> u32 {
        match self
            .plugin
            .extension::<abi::BusTable>()
            .filter(|_| self.has_ipc())
        {
            Some(table) => {
                call!(self, table, peer_link(&id.into()) -> value).unwrap_or(abi::PEER_LINK_NONE)
            }
            None => u32::from(self.reaches(id)) * abi::PEER_LINK_FABRIC,
        }
    }

    /// Whether it has a fused executor.
    pub fn has_fused(&self) -> bool {
        !self.table.fused.is_null()
    }

    /// Whether it has one of the `FEATURE_*` bits.
    pub fn has_feature(&self, feature: u64) -> bool {
        self.features & feature != 0
    }

    /// Whether `wait_flags` may go into a stream that is in this capture.
    pub fn can_wait_in(&self, capture: Option<u64>) -> bool {
        capture.is_none() || self.has_feature(abi::FEATURE_CAPTURES_WAITS)
    }

    /// Whether it can share its memory with other ranks.
    pub fn has_ipc(&self) -> bool {
        !self.table.ipc.is_null()
    }

    /// The names of its optional tables.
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

    /// Allocates memory, whose contents are undefined.
    pub fn alloc(&self, kind: MemoryKind, bytes: u64) -> Result<Allocation> {
        call!(self, self.table, alloc(kind, bytes.max(1)) -> value)
    }

    /// Frees memory.
    ///
    /// # Safety
    ///
    /// It must have come from `alloc` with this `kind`, and no work may use it any more.
    pub unsafe fn free(&self, kind: MemoryKind, allocation: &Allocation) -> Result<()> {
        call!(self, self.table, free(kind, allocation))
    }

    /// Makes host memory reachable from the device, and returns its address there.
    ///
    /// # Safety
    ///
    /// The range must stay mapped until `unmap_host`.
    pub unsafe fn map_host(&self, host: u64, bytes: u64) -> Result<u64> {
        call!(self, self.table, map_host(host as *mut c_void, bytes) -> value)
    }

    /// Undoes `map_host`.
    ///
    /// # Safety
    ///
    /// `host` must have been given to that, and no work may use the range any more.
    pub unsafe fn unmap_host(&self, host: u64) -> Result<()> {
        call!(self, self.table, unmap_host(host as *mut c_void))
    }

    /// Moves an event to the present end of a stream.
    ///
    /// # Safety
    ///
    /// The event must be a live one of this device.
    pub unsafe fn record(&self, event: abi::Event, stream: LiveStream) -> Result<()> {
        call!(self, self.table, event_record(event, stream.raw()))
    }

    /// Waits for all work in a stream.
    pub fn synchronize(&self, stream: LiveStream) -> Result<()> {
        call!(self, self.table, stream_synchronize(stream.raw()))
    }

    /// Enqueues a copy between slices of one length, which are the same or apart.
    #[inline]
    pub fn copy(&self, stream: LiveStream, to: DeviceSlice, from: DeviceSlice) -> Result<()> {
        let bytes = from.bytes();
        assert_eq!(to.bytes(), bytes);
        if to == from || bytes == 0 {
            return Ok(());
        }
        let [to, from] = [to, from].map(DeviceSlice::address);
        call!(self, self.table, copy(stream.raw(), to, from, bytes))
    }

    /// Enqueues a reduction.
    ///
    /// # Safety
    ///
    /// Its spans, and its scalar's address, must stay valid until it has run.
    #[inline]
    pub unsafe fn reduce(&self, stream: LiveStream, reduction: &Reduction) -> Result<()> {
        call!(self, self.table, reduce(stream.raw(), reduction))
    }

    /// Enqueues stores of the flags' values, in order.
    pub fn write_flags(&self, stream: LiveStream, flags: &[DeviceFlag]) -> Result<()> {
        flags.chunks(MAX_FLAGS).try_for_each(|some| {
            let (first, count) = (some.as_ptr().cast(), some.len());
            call!(self, self.table, write_flags(stream.raw(), first, count))
        })
    }

    /// Enqueues waits until each flag's word has at least its value.
    pub fn wait_flags(&self, stream: LiveStream, flags: &[DeviceFlag]) -> Result<()> {
        flags.chunks(MAX_FLAGS).try_for_each(|some| {
            let (first, count) = (some.as_ptr().cast(), some.len());
            call!(self, self.table, wait_flags(stream.raw(), first, count))
        })
    }

    /// Enqueues lanes on the fused executor.
    ///
    /// # Safety
    ///
    /// The submission's arrays must outlive the call, and the memory that they name the work.
    pub unsafe fn launch(&self, stream: LiveStream, submission: &Submission) -> Result<()> {
        let table = self.optional(self.table.fused, "a fused executor")?;
        call!(self, table, launch(stream.raw(), submission))
    }

    /// Whether it has [`launch_relocatable`](Self::launch_relocatable).
    pub fn relocates(&self) -> bool {
        self.plugin.extension::<abi::RelocationTable>().is_some()
    }

    /// Like [`launch`](Self::launch), for memory that may move between runs.
    ///
    /// # Safety
    ///
    /// As for that, for the addresses as each run finds them. The relocations must be in order.
    pub unsafe fn launch_relocatable(
        &self,
        stream: LiveStream,
        submission: &Submission,
        relocations: &[abi::Relocation],
    ) -> Result<()> {
        let table = self.plugin.extension::<abi::RelocationTable>();
        let table = table.ok_or_else(|| self.lacks("relocation"))?;
        let first = relocations.as_ptr();
        let count = relocations.len();
        call!(self, table, launch(stream.raw(), submission, first, count))
    }

    /// Whether it can attach the memory of the device with this id.
    pub fn reaches(&self, id: &str) -> bool {
        let id = abi::Text::from(id);
        let reaches = |table: &abi::IpcTable| call!(self, table, reaches(&id) -> value);
        self.ipc().and_then(reaches) == Ok(1)
    }

    /// Allocates memory that other ranks can attach with the handle.
    pub fn share(&self, bytes: u64) -> Result<(u64, IpcHandle)> {
        let table = self.ipc()?;
        let mut address = 0;
        let mut handle = IpcHandle { bytes: [0; _] };
        call!(self, table, share(bytes, &mut address, &mut handle))?;
        Ok((address, handle))
    }

    /// Returns the address of memory that another rank shares.
    pub fn attach(&self, handle: &IpcHandle) -> Result<u64> {
        let table = self.ipc()?;
        call!(self, table, attach(handle) -> value)
    }

    /// Gives up shared memory.
    ///
    /// # Safety
    ///
    /// `address` must have come from `share` or `attach`, and no work may use it any more.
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
    pub fn capture(&self, stream: LiveStream) -> Result<Option<u64>> {
        if self.table.graphs.is_null() {
            return Ok(None);
        }
        let table = self.graphs()?;
        let id = call!(self, table, capture_id(stream.raw()) -> value)?;
        Ok(Some(id).filter(|&id| id != 0))
    }

    /// Drops `value` once the graph that `stream` is captured into can never run again.
    pub fn retain<T: Send + 'static>(&self, stream: LiveStream, value: T) -> Result<()> {
        unsafe extern "C" fn release<T>(data: *mut c_void) {
            // SAFETY: `data` is the box made below, and this is called once.
            drop(unsafe { Box::from_raw(data.cast::<T>()) });
        }
        let table = self.graphs()?;
        let callback = abi::Callback {
            function: release::<T>,
            data: Box::into_raw(Box::new(value)).cast(),
        };
        let retained = call!(self, table, retain(stream.raw(), callback));
        // SAFETY: after a failure the plugin never calls it.
        retained.inspect_err(|_| unsafe { release::<T>(callback.data) })
    }

    fn ipc(&self) -> Result<&'static abi::IpcTable> {
        self.optional(self.table.ipc, "shared device memory")
    }

    pub(crate) fn graphs(&self) -> Result<&'static abi::GraphTable> {
        self.optional(self.table.graphs, "graph capture")
    }

    pub(crate) fn optional<T>(&self, table: *const T, what: &str) -> Result<&'static T> {
        // SAFETY: the ABI promises null or a static table.
        unsafe { table.as_ref() }.ok_or_else(|| self.lacks(what))
    }

    pub(crate) fn lacks(&self, what: &str) -> Error {
        let message = format!("plugin {} does not have {what}", self.plugin.name);
        Error::new(ErrorKind::Unsupported, message)
    }
}

impl Drop for DeviceContext {
    fn drop(&mut self) {
        // SAFETY: every stream, event and allocation keeps the context alive, so none is left.
        unsafe { (self.table.close)(self.handle) }
    }
}
