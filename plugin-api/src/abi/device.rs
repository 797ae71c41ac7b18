use std::ffi::c_void;

use abi_stable::StableAbi;

use super::{Arithmetic, HostTable, MAX_OPERANDS, Status, Submission, Text, VendorTable};

/// An ordered queue of device work: the runtime's own handle, such as a `cudaStream_t`, so that an
/// application's streams can be used. Zero is the runtime's default stream.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, StableAbi)]
pub struct Stream(pub usize);

/// A point in a stream that can be waited for: the runtime's own handle, like a `Stream`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, StableAbi)]
pub struct Event(pub usize);

/// Device memory is host memory, and `copy` and `reduce` on stream zero run at once, on the calling
/// thread.
pub const DEVICE_IS_HOST: u32 = 1;
/// Processes that share the device take turns, so a kernel that spins delays the others.
pub const DEVICE_IS_TIME_SLICED: u32 = 2;

/// The application has nothing to do with the plugin's runtime.
pub const RUNTIME_UNUSED: i32 = -1;
/// The application has loaded the plugin's runtime, but has chosen no device, and may never.
pub const RUNTIME_LOADED: i32 = -2;

/// What the planner and the user need to know about a device. Speeds are estimates.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, StableAbi)]
pub struct DeviceProperties {
    /// The model, for people. Not empty.
    pub name: Text,
    /// The same in every process that opens this device, and different for the host's others.
    /// Not empty.
    pub id: Text,
    /// The PCI address, such as `0000:3b:00.0`, or empty.
    pub pci_address: Text,
    /// `DEVICE_*` bits.
    pub flags: u32,
    /// How many lanes it runs side by side. Not zero.
    pub lanes: u32,
    /// Bytes a second that one lane moves within the device's own memory. Not zero.
    pub lane_speed: u64,
    /// Bytes a second that the whole device moves to host memory, and as many back. Not zero.
    pub host_speed: u64,
    /// Bytes a second that the whole device reads from a peer's memory. Zero without `IpcTable`.
    pub peer_speed: u64,
}

/// Where memory lies.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, StableAbi)]
pub enum MemoryKind {
    /// On the device.
    Device = 0,
    /// On the host, pinned, and coherent between the host and running device work.
    Host = 1,
}

/// Memory from `alloc`, aligned to 256 bytes or more. Its contents are undefined.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, StableAbi)]
pub struct Allocation {
    /// Its address on the device.
    pub device: u64,
    /// Its address on the host. Zero if the host cannot reach it.
    pub host: u64,
    /// Its size.
    pub bytes: u64,
}

/// A source or destination of a `Reduction`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, StableAbi)]
pub struct Span {
    /// A device address, of any alignment.
    pub address: u64,
    /// `OPERAND_*` bits.
    pub flags: u32,
}

/// One reduction, as `Arithmetic` defines it. A destination either is exactly a source, or
/// overlaps none.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Reduction {
    /// How the sources combine.
    pub arithmetic: Arithmetic,
    /// The number of elements.
    pub count: u64,
    /// The divisor, or zero for none.
    pub divisor: u32,
    /// How many of `sources` are used. At least one.
    pub source_count: u32,
    /// How many of `destinations` are used. At least one.
    pub destination_count: u32,
    /// What is read.
    pub sources: [Span; MAX_OPERANDS],
    /// What is written.
    pub destinations: [Span; MAX_OPERANDS],
}

/// An aligned 64-bit word in host memory, and a value for it.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Flag {
    /// The word's device address.
    pub address: u64,
    /// At most `FLAG_RELEASED`.
    pub value: u64,
}

/// What every device plugin provides.
///
/// Any thread may call any function, several at once. Calls leave the thread's current device as
/// it was. The four operations only enqueue: they run in stream order, each seeing all that the
/// earlier ones wrote. Only `close`, `free`, `unmap_host` and `stream_synchronize` may wait for
/// device work, since other streams may be waiting for a peer.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct DeviceTable {
    /// Counts the devices. `STATUS_UNAVAILABLE` says why there are none.
    pub count: unsafe extern "C" fn(count: *mut u32) -> Status,
    /// The calling thread's device, if the application uses this plugin's runtime, else
    /// `RUNTIME_LOADED` or `RUNTIME_UNUSED`. It must not load or start the runtime.
    pub current: unsafe extern "C" fn(ordinal: *mut i32) -> Status,
    /// Opens a device, and loads every kernel that will be needed.
    pub open: unsafe extern "C" fn(
        host: *const HostTable,
        ordinal: u32,
        context: *mut *mut c_void,
    ) -> Status,
    /// Closes a device whose work is done and whose memory, streams and events are released.
    pub close: unsafe extern "C" fn(context: *mut c_void),
    /// Describes the device.
    pub properties:
        unsafe extern "C" fn(context: *mut c_void, properties: *mut DeviceProperties) -> Status,
    /// Makes this the calling thread's current device, as the runtime understands it.
    pub make_current: unsafe extern "C" fn(context: *mut c_void) -> Status,

    /// Allocates `bytes`, which is not zero.
    pub alloc: unsafe extern "C" fn(
        context: *mut c_void,
        kind: MemoryKind,
        bytes: u64,
        allocation: *mut Allocation,
    ) -> Status,
    /// Frees an allocation that no work uses.
    pub free: unsafe extern "C" fn(
        context: *mut c_void,
        kind: MemoryKind,
        allocation: *const Allocation,
    ) -> Status,
    /// Makes whole pages of host memory as reachable as `MemoryKind::Host`.
    pub map_host: unsafe extern "C" fn(
        context: *mut c_void,
        host: *mut c_void,
        bytes: u64,
        device: *mut u64,
    ) -> Status,
    /// Undoes `map_host`.
    pub unmap_host: unsafe extern "C" fn(context: *mut c_void, host: *mut c_void) -> Status,

    /// Makes a stream that is not ordered against any other, the default stream included.
    pub stream_create: unsafe extern "C" fn(context: *mut c_void, stream: *mut Stream) -> Status,
    /// Destroys a stream whose work is done.
    pub stream_destroy: unsafe extern "C" fn(context: *mut c_void, stream: Stream) -> Status,
    /// Waits for all work in a stream.
    pub stream_synchronize: unsafe extern "C" fn(context: *mut c_void, stream: Stream) -> Status,
    /// Makes an event, which counts as reached until it is recorded.
    pub event_create: unsafe extern "C" fn(context: *mut c_void, event: *mut Event) -> Status,
    /// Destroys an event. Waits for it that are already enqueued still hold.
    pub event_destroy: unsafe extern "C" fn(context: *mut c_void, event: Event) -> Status,
    /// Moves the event to the present end of a stream.
    pub event_record:
        unsafe extern "C" fn(context: *mut c_void, event: Event, stream: Stream) -> Status,
    /// `STATUS_OK` once the event is reached, and `STATUS_WOULD_BLOCK` before.
    pub event_query: unsafe extern "C" fn(context: *mut c_void, event: Event) -> Status,
    /// Makes later work in a stream wait for the event as it is now recorded.
    pub event_wait:
        unsafe extern "C" fn(context: *mut c_void, event: Event, stream: Stream) -> Status,

    /// Copies between ranges that do not overlap. Either may also be ordinary host memory, which
    /// the caller keeps until the stream has passed the copy; the call may then wait.
    pub copy: unsafe extern "C" fn(
        context: *mut c_void,
        stream: Stream,
        destination: u64,
        source: u64,
        bytes: u64,
    ) -> Status,
    /// Reduces.
    pub reduce: unsafe extern "C" fn(
        context: *mut c_void,
        stream: Stream,
        reduction: *const Reduction,
    ) -> Status,
    /// Stores flags in order. Whoever sees one also sees all that the stream wrote before it.
    pub write_flags: unsafe extern "C" fn(
        context: *mut c_void,
        stream: Stream,
        flags: *const Flag,
        count: usize,
    ) -> Status,
    /// Holds the stream until each flag in turn is at least its value. Later work sees all that
    /// was written before those flags.
    pub wait_flags: unsafe extern "C" fn(
        context: *mut c_void,
        stream: Stream,
        flags: *const Flag,
        count: usize,
    ) -> Status,

    /// Optional.
    pub vendor: *const VendorTable,
    /// Optional.
    pub fused: *const FusedTable,
    /// Optional.
    pub ipc: *const IpcTable,
    /// Optional.
    pub dma_buf: *const DmaBufTable,
    /// Optional, and only with `fused`.
    pub graphs: *const GraphTable,
}

/// An executor that runs a whole submission in one launch.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct FusedTable {
    /// Enqueues the submission, whose arrays are valid only during the call. Once it starts, every
    /// lane must be able to advance, whatever the others wait for.
    pub launch: unsafe extern "C" fn(
        context: *mut c_void,
        stream: Stream,
        submission: *const Submission,
    ) -> Status,
}

/// The size of an `IpcHandle`.
pub const IPC_HANDLE_BYTES: usize = 128;

/// Names shared device memory to another rank on the host.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct IpcHandle {
    /// The plugin's own format.
    pub bytes: [u8; IPC_HANDLE_BYTES],
}

/// Device memory that other devices of the same plugin and host can read and write.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct IpcTable {
    /// Sets `reaches` to one if this device can attach memory of the device with that `id`.
    pub reaches:
        unsafe extern "C" fn(context: *mut c_void, id: *const Text, reaches: *mut u32) -> Status,
    /// Allocates memory on this device for others to attach.
    pub share: unsafe extern "C" fn(
        context: *mut c_void,
        bytes: u64,
        address: *mut u64,
        handle: *mut IpcHandle,
    ) -> Status,
    /// Attaches memory that a rank in this process or another has shared, and not yet released.
    pub attach: unsafe extern "C" fn(
        context: *mut c_void,
        handle: *const IpcHandle,
        address: *mut u64,
    ) -> Status,
    /// Undoes one `share` or `attach`, and may wait for device work. The memory stays valid for
    /// whoever in this process still has it attached. Other processes have finished with it, unless
    /// their communicator has failed.
    pub release: unsafe extern "C" fn(context: *mut c_void, address: u64) -> Status,
}

/// Device memory that other drivers, such as a network card's, can reach.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct DmaBufTable {
    /// Exports a range within one allocation of device memory, which may be the application's. It
    /// starts `offset` bytes into the dma-buf. The caller closes `descriptor`.
    pub export_range: unsafe extern "C" fn(
        context: *mut c_void,
        address: u64,
        bytes: u64,
        descriptor: *mut i32,
        offset: *mut u64,
    ) -> Status,
}

/// A function of the core's to call once, on any thread. It does not call the plugin.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Callback {
    /// The function.
    pub function: unsafe extern "C" fn(data: *mut c_void),
    /// Its argument.
    pub data: *mut c_void,
}

/// Support for streams whose work is being captured into a graph, to be replayed later.
///
/// With this table, `launch`, `event_record` and `event_wait` can be captured, and no function of
/// the plugin disturbs a capture on another stream or thread.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct GraphTable {
    /// A number that identifies the capture that `stream` is in, or zero.
    pub capture_id:
        unsafe extern "C" fn(context: *mut c_void, stream: Stream, id: *mut u64) -> Status,
    /// Has `release` called once the graph that `stream` is captured into can never run again.
    /// On failure it is never called.
    pub retain:
        unsafe extern "C" fn(context: *mut c_void, stream: Stream, release: Callback) -> Status,
    /// Captures an `event_record` that takes effect, for work outside the graph, at each replay.
    pub record_on_replay:
        unsafe extern "C" fn(context: *mut c_void, event: Event, stream: Stream) -> Status,
    /// Captures an `event_wait` for the event as it is recorded when a replay is launched.
    pub wait_on_replay:
        unsafe extern "C" fn(context: *mut c_void, event: Event, stream: Stream) -> Status,
}
