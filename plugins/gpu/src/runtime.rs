//! What a plugin supplies: its runtime's calls, each with as little logic as it can have.
//!
//! The caller of an `unsafe` method promises that its handles are live ones of this device, and
//! that its addresses stay valid until the work has run. A method with the name of one of
//! [`Device`](anyccl_plugin_api::Device) or its capabilities keeps that one's contract.

#![expect(clippy::missing_safety_doc, reason = "stated once, for the module")]

use std::ffi::{CStr, c_void};
use std::os::fd::OwnedFd;

use anyccl_kernel::Grid;
use anyccl_plugin_api::abi::{Callback, Event, Flag, MemoryKind, Stream};
use anyccl_plugin_api::{Error, Host, Result};

/// The runtime's name for device memory, which only another process can open.
pub type Exported = [u8; 64];

/// An allocation in a GPU's own memory, whoever made it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    /// The runtime's number for it, which no later one gets.
    pub id: u64,
    /// Its address.
    pub start: u64,
    /// Its size.
    pub bytes: u64,
}

/// Memory. Host memory from `alloc` has one address, on the host and the device.
pub trait Memory {
    /// Allocates memory, and gives its address.
    fn alloc(&self, kind: MemoryKind, bytes: usize) -> Result<u64>;
    /// Allocates device memory that stays coherent while other GPUs' kernels use it.
    fn alloc_shared(&self, bytes: usize) -> Result<u64>;
    /// Frees memory from either.
    unsafe fn free(&self, kind: MemoryKind, address: u64) -> Result<()>;
    /// Pins host memory, coherently.
    unsafe fn register(&self, host: *mut c_void, bytes: usize) -> Result<()>;
    /// The device address of pinned memory.
    unsafe fn registered_address(&self, host: *mut c_void) -> Result<u64>;
    /// Undoes `register`.
    unsafe fn unregister(&self, host: *mut c_void) -> Result<()>;
    /// The address at which a kernel reaches this memory. Ordinary host memory has none.
    fn kernel_address(&self, address: u64) -> Result<Option<u64>>;
    /// Enqueues the runtime's own copy.
    unsafe fn copy(&self, stream: Stream, to: u64, from: u64, bytes: usize) -> Result<()>;
    /// The allocation in this GPU's own memory that holds an address, unless that is managed.
    fn extent(&self, address: u64) -> Result<Option<Extent>>;
    /// Names the allocation that starts at an address.
    fn export(&self, address: u64) -> Result<Exported>;
    /// Opens another process's memory.
    fn import(&self, exported: &Exported) -> Result<u64>;
    /// Undoes `import`.
    unsafe fn close(&self, address: u64) -> Result<()>;
    /// A dma-buf that holds the range, and the range's offset in it.
    fn dma_buf(&self, address: u64, bytes: usize) -> Result<(OwnedFd, u64)>;
}

/// Says what an allocation that failed had asked for.
pub(crate) fn cannot_allocate(kind: MemoryKind, bytes: u64, error: Error) -> Error {
    let what = match kind {
        MemoryKind::Device => "GPU",
        MemoryKind::Host => "pinned host",
    };
    Error::failed(format!(
        "cannot allocate {bytes} bytes of {what} memory: {error}"
    ))
}

pub(crate) fn alloc(entered: &impl Memory, kind: MemoryKind, bytes: u64) -> Result<u64> {
    let address = entered.alloc(kind, bytes as usize);
    address.map_err(|error| cannot_allocate(kind, bytes, error))
}

/// A capture in progress.
#[derive(Clone, Copy, Debug)]
pub struct Capture {
    /// Not zero.
    pub id: u64,
    /// The runtime's handle of the graph.
    pub graph: usize,
}

/// Streams, events, flags and graphs.
#[expect(missing_docs, reason = "`Device` documents these methods")]
pub trait Streams {
    fn stream_create(&self) -> Result<Stream>;
    unsafe fn stream_destroy(&self, stream: Stream) -> Result<()>;
    unsafe fn stream_synchronize(&self, stream: Stream) -> Result<()>;
    fn event_create(&self) -> Result<Event>;
    unsafe fn event_destroy(&self, event: Event) -> Result<()>;
    unsafe fn event_query(&self, event: Event) -> Result<bool>;
    unsafe fn event_record(&self, event: Event, stream: Stream, when: When) -> Result<()>;
    unsafe fn event_wait(&self, event: Event, stream: Stream, when: When) -> Result<()>;
    unsafe fn enqueue_flags(&self, stream: Stream, verb: Verb, flags: &[Flag]) -> Result<()>;
    /// The capture that a stream is in.
    unsafe fn capture(&self, stream: Stream) -> Result<Option<Capture>>;
    /// Has `release` called once the graph and all made from it are gone. On failure it never is.
    unsafe fn retain(&self, capture: Capture, release: Callback) -> Result<()>;
}

/// What a stream does with flags. `kernel.hip` relies on the numbers.
#[repr(u64)]
#[derive(Clone, Copy)]
pub enum Verb {
    /// Stores their values.
    Write,
    /// Waits for them.
    Wait,
}

/// When a use of an event takes effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    /// At the call. In a capture it orders only the graph's own work.
    Now,
    /// Whenever the graph that is being captured is launched.
    OnReplay,
}

/// The runtime's handle of loaded code.
#[derive(Clone, Copy, Debug)]
pub struct Module(pub usize);

/// The runtime's handle of an entry of a [`Module`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Kernel(pub usize);

/// The kernels of `anyccl-kernel`.
pub trait Kernels {
    /// Loads the code.
    fn load(&self, host: &Host) -> Result<Module>;
    /// Undoes `load`.
    unsafe fn unload(&self, module: Module) -> Result<()>;
    /// Finds an entry, and leaves nothing of it to be loaded later.
    unsafe fn kernel(&self, module: Module, name: &CStr) -> Result<Kernel>;
    /// Enqueues a kernel. `arguments` may be shorter than what it declares.
    unsafe fn launch<T: ?Sized>(
        &self,
        kernel: Kernel,
        grid: Grid,
        stream: Stream,
        arguments: &T,
    ) -> Result<()>;
}

impl Capture {
    /// The error for a stream whose capture has gone wrong.
    pub fn invalidated() -> Error {
        Error::invalid(
            "an earlier error has invalidated the stream's graph capture: end the capture",
        )
    }

    /// The error for a stream that should be in a capture.
    pub fn missing() -> Error {
        Error::invalid("the stream is not being captured")
    }
}
