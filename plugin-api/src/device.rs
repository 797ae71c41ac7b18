use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use crate::abi::{
    Allocation, Callback, DeviceProperties, Event, Flag, IpcHandle, LaunchArguments, MemoryKind,
    Reduction, Relocation, Stream, Submission, Text,
};
use crate::{Host, Result};

/// An open device. Each method keeps the contract of the function of the same name in
/// [`DeviceTable`](crate::abi::DeviceTable); dropping it is `close`.
///
/// # Safety of the methods
///
/// The caller of an `unsafe` method promises that its streams and events are live ones of this
/// device, and that its addresses stay valid until the work has run.
#[expect(clippy::missing_safety_doc, reason = "stated once, for the trait")]
pub trait Device: Sized + Send + Sync + 'static {
    /// Counts the devices, or says why there are none.
    fn count() -> Result<u32>;
    /// The calling thread's device, if the application uses this runtime.
    fn current() -> Option<u32>;
    /// Whether the application has at least loaded this runtime, when there is no `current`.
    fn is_loaded() -> bool {
        false
    }
    /// Opens a device and loads its kernels.
    fn open(host: &Host, ordinal: u32) -> Result<Self>;
    /// Describes the device.
    fn properties(&self) -> Result<DeviceProperties>;
    /// Makes this the calling thread's current device.
    fn make_current(&self) -> Result<()>;

    /// Allocates memory.
    fn alloc(&self, kind: MemoryKind, bytes: u64) -> Result<Allocation>;
    /// Frees memory.
    unsafe fn free(&self, kind: MemoryKind, allocation: &Allocation) -> Result<()>;
    /// Makes host memory reachable, and gives its device address.
    unsafe fn map_host(&self, host: *mut c_void, bytes: u64) -> Result<u64>;
    /// Undoes `map_host`.
    unsafe fn unmap_host(&self, host: *mut c_void) -> Result<()>;

    /// Makes a stream.
    fn stream_create(&self) -> Result<Stream>;
    /// Destroys a stream.
    unsafe fn stream_destroy(&self, stream: Stream) -> Result<()>;
    /// Waits for all work in a stream.
    unsafe fn stream_synchronize(&self, stream: Stream) -> Result<()>;
    /// Makes an event.
    fn event_create(&self) -> Result<Event>;
    /// Destroys an event.
    unsafe fn event_destroy(&self, event: Event) -> Result<()>;
    /// Moves the event to the present end of a stream.
    unsafe fn event_record(&self, event: Event, stream: Stream) -> Result<()>;
    /// Whether the event is reached.
    unsafe fn event_query(&self, event: Event) -> Result<bool>;
    /// Makes later work in a stream wait for the event.
    unsafe fn event_wait(&self, event: Event, stream: Stream) -> Result<()>;

    /// Enqueues a copy.
    unsafe fn copy(&self, stream: Stream, destination: u64, source: u64, bytes: u64) -> Result<()>;
    /// Enqueues a reduction.
    unsafe fn reduce(&self, stream: Stream, reduction: &Reduction) -> Result<()>;
    /// Enqueues stores to flags.
    unsafe fn write_flags(&self, stream: Stream, flags: &[Flag]) -> Result<()>;
    /// Enqueues waits for flags.
    unsafe fn wait_flags(&self, stream: Stream, flags: &[Flag]) -> Result<()>;
}

/// The capability of [`FusedTable`](crate::abi::FusedTable).
pub trait Fused: Device {
    /// Enqueues a whole submission.
    ///
    /// # Safety
    ///
    /// The submission must keep the rules that its types state, and its addresses must stay valid
    /// for as long as it can run.
    unsafe fn launch(&self, stream: Stream, submission: &Submission) -> Result<()>;
}

/// The extension of [`RelocationTable`](crate::abi::RelocationTable).
pub trait Relocatable: Fused {
    /// Enqueues a whole submission, whose memory may move between runs.
    ///
    /// # Safety
    ///
    /// As for [`Fused::launch`], for the addresses as each run finds them.
    unsafe fn launch_relocatable(
        &self,
        stream: Stream,
        submission: &Submission,
        relocations: &[Relocation],
    ) -> Result<()>;
}

/// The extension of [`PreparedTable`](crate::abi::PreparedTable).
pub trait Prepared: Fused {
    /// A submission, in the form that the device runs.
    type Launch: Send;

    /// Translates a submission. `buffers` has an entry for each operand.
    ///
    /// # Safety
    ///
    /// The submission must keep the rules that its types state.
    unsafe fn prepare(&self, submission: &Submission, buffers: &[u8]) -> Result<Self::Launch>;

    /// Enqueues it.
    ///
    /// # Safety
    ///
    /// As for [`Fused::launch`], for the addresses after their shifts.
    unsafe fn launch_prepared(
        &self,
        stream: Stream,
        launch: &mut Self::Launch,
        arguments: &LaunchArguments,
    ) -> Result<()>;
}

/// The extension of [`RegistrationTable`](crate::abi::RegistrationTable).
pub trait Registration: Fused {
    /// Describes a range within one allocation of this device's.
    fn identify(&self, address: u64, bytes: u64) -> Result<crate::abi::MemoryProperties>;
    /// Names the allocation that holds `address`, and gives the address's offset in it.
    fn export_memory(&self, address: u64) -> Result<(IpcHandle, u64)>;
}

/// The extension of [`OneSidedTable`](crate::abi::OneSidedTable).
pub trait OneSided: Device {
    /// Enqueues a call that serves a mailbox.
    ///
    /// # Safety
    ///
    /// The stream must be live. The mailbox, the health and the ranges of each command must stay
    /// valid for as long as the call can use them.
    unsafe fn serve(&self, stream: Stream, mailbox: u64, health: u64, ticket: u64) -> Result<()>;
}

/// The extension of [`AddressTable`](crate::abi::AddressTable).
pub trait Addresses: Device {
    /// Whether the address is in memory of a device's that the host is not meant to use.
    fn is_device_memory(address: u64) -> bool;
}

/// The extension of [`BusTable`](crate::abi::BusTable).
pub trait Bus: Device {
    /// The `PEER_LINK_*` to the device with that id.
    fn peer_link(&self, id: &Text) -> Result<u32>;
    /// What a NIC's access to its memory takes.
    fn bus(&self) -> Result<crate::abi::BusProperties>;
}

/// The extension of [`LimitTable`](crate::abi::LimitTable).
pub trait Limits: Device {
    /// What the device lacks.
    fn limits(&self) -> Result<crate::abi::DeviceLimits>;
}

/// The extension of [`CostTable`](crate::abi::CostTable).
pub trait Costs: Device {
    /// What its operations take.
    fn costs(&self) -> Result<crate::abi::DeviceCosts>;
}

/// The extension of [`ContextTable`](crate::abi::ContextTable).
pub trait Context: Device {
    /// Opens a device within the application's context.
    ///
    /// # Safety
    ///
    /// `native` must be a live context of the runtime.
    unsafe fn open_in(host: &Host, ordinal: u32, native: NonNull<c_void>) -> Result<Self>;
}

/// The extension of [`Float8Table`](crate::abi::Float8Table).
pub trait Float8: Device {
    /// Takes the vendor's format of 8-bit floats, and gives that `FLOAT8_*` value.
    fn use_native(&self) -> Result<u32>;
}

/// The extension of [`FeatureTable`](crate::abi::FeatureTable).
pub trait Features: Device {
    /// `FEATURE_*` bits.
    const FLAGS: u64;
}

/// The capability of [`IpcTable`](crate::abi::IpcTable).
pub trait Ipc: Device {
    /// Whether this device can attach memory of the device with that id.
    fn reaches(&self, id: &Text) -> Result<bool>;
    /// Allocates memory for others to attach.
    fn share(&self, bytes: u64) -> Result<(u64, IpcHandle)>;
    /// Attaches shared memory.
    fn attach(&self, handle: &IpcHandle) -> Result<u64>;
    /// Undoes one `share` or `attach`.
    ///
    /// # Safety
    ///
    /// No work of the caller's may still use the memory.
    unsafe fn release(&self, address: u64) -> Result<()>;
}

/// The capability of [`DmaBufTable`](crate::abi::DmaBufTable).
pub trait DmaBuf: Device {
    /// A dma-buf that holds a range of device memory, and the range's offset in it.
    fn export(&self, address: u64, bytes: u64) -> Result<(OwnedFd, u64)>;
}

/// The capability of [`GraphTable`](crate::abi::GraphTable). Its `unsafe` methods ask what those
/// of [`Device`] ask.
#[expect(clippy::missing_safety_doc, reason = "stated once, for the trait")]
pub trait Graphs: Fused {
    /// A number that identifies the capture that `stream` is in, or zero.
    unsafe fn capture_id(&self, stream: Stream) -> Result<u64>;
    /// Has `release` called once the captured graph can never run again.
    unsafe fn retain(&self, stream: Stream, release: Callback) -> Result<()>;
    /// Captures a record that takes effect at each replay.
    unsafe fn record_on_replay(&self, event: Event, stream: Stream) -> Result<()>;
    /// Captures a wait for the event as it is when a replay is launched.
    unsafe fn wait_on_replay(&self, event: Event, stream: Stream) -> Result<()>;
}
