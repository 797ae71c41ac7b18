//! A device as users see it, and its memory.

mod buffer;
mod host_reducer;
mod turns;
mod unweighted;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyccl_host::{
    DeviceContext, DeviceSlice, Error, ErrorKind, Float8, LiveStream, OwnedStream, Result,
};
use anyccl_memory::{Arena, MemoryLimit};
use anyccl_plugin_api::abi::{self, DeviceProperties, Stream};
use anyccl_settings::Settings;
pub use buffer::Buffer;
pub(crate) use host_reducer::HostReducer;
pub(crate) use turns::Turn;
use turns::Turns;
pub(crate) use unweighted::without_weights;

/// A GPU, or the host's processor. Clones are the same device.
#[derive(Clone)]
pub struct Device(Arc<Open>);

struct Open {
    properties: DeviceProperties,
    costs: abi::DeviceCosts,
    /// For moving data in and out of buffers.
    transfers: OwnedStream,
    has_transferred: AtomicBool,
    float8: Float8,
    first_use: Turns,
    arena: Arc<Arena>,
    core: Arc<anyccl_scheduler::Device>,
}

impl Device {
    /// The name of its plugin.
    pub fn plugin(&self) -> &str {
        &self.0.core.context.plugin.name
    }

    /// Its number among its plugin's devices.
    pub fn ordinal(&self) -> u32 {
        self.0.core.ordinal
    }

    /// Whether its memory is the host's, so that calls can take slices.
    pub fn is_host(&self) -> bool {
        self.0.core.is_host
    }

    /// What its plugin says about it.
    pub fn properties(&self) -> &DeviceProperties {
        &self.0.properties
    }

    /// Makes it the calling thread's current device, as its runtime understands that.
    pub fn make_current(&self) -> Result<()> {
        self.0.core.context.make_current()
    }

    /// Makes a stream that is not ordered against any other.
    pub fn stream(&self) -> Result<OwnedStream> {
        self.0.core.context.stream()
    }

    /// Enqueues a copy, within the device or to or from host memory.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of this device. Both ranges must stay valid until the stream
    /// has passed the copy, and must not overlap.
    pub unsafe fn copy(&self, stream: Stream, to: u64, from: u64, bytes: u64) -> Result<()> {
        // SAFETY: the stream is live, and both ranges outlast the copy, which is their only use.
        let (stream, [to, from]) = unsafe {
            let slice = |address| DeviceSlice::new(address, bytes);
            (LiveStream::new(stream), [to, from].map(slice))
        };
        self.context().copy(stream, to, from)
    }

    /// Moves an event to the present end of a stream.
    ///
    /// # Safety
    ///
    /// Both must be live ones of this device.
    pub unsafe fn record(&self, event: abi::Event, stream: Stream) -> Result<()> {
        // SAFETY: both handles are live for this call, and neither is kept.
        unsafe { self.context().record(event, LiveStream::new(stream)) }
    }

    /// Waits for all work in a stream.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of this device.
    pub unsafe fn synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: the stream is live for this call, and is not kept.
        self.context()
            .synchronize(unsafe { LiveStream::new(stream) })
    }

    pub(crate) fn new(context: DeviceContext, ordinal: u32, settings: &Settings) -> Result<Self> {
        let properties = context.properties()?;
        let costs = context.costs()?;
        let context = Arc::new(context);
        let is_host = properties.flags & abi::DEVICE_IS_HOST != 0;
        let float8 = match settings.native_float8 {
            true => context.use_native_float8()?,
            false => Float8::Ocp,
        };
        let lacking = context.limits.lacking_types;
        // The processor, which would reduce them, knows only OCP's 8-bit floats.
        let lacks_own = float8 != Float8::Ocp && lacking >> abi::DataType::F8E4M3 as u32 != 0;
        if lacks_own || lacking != 0 && (is_host || context.has_fused()) {
            let message = format!(
                "plugin {} lacks data types, but is the host, has a fused executor, or has a format \
                 of its own for them",
                context.plugin.name
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let limit = MemoryLimit {
            bytes: settings.memory_limit,
            patience: settings.warn_after,
            setting: "ANYCCL_MEMORY_LIMIT",
            link_settings: "ANYCCL_CHUNK_BYTES or ANYCCL_LANES",
        };
        let transfers = context.stream()?;
        let arena = Arc::new(Arena::new(context.clone(), is_host, limit));
        let core = anyccl_scheduler::Device {
            ordinal,
            is_host,
            allocator: arena.clone(),
            context,
        };
        Ok(Self(Arc::new(Open {
            properties,
            costs,
            transfers,
            has_transferred: AtomicBool::new(false),
            float8,
            first_use: Turns::default(),
            arena,
            core: Arc::new(core),
        })))
    }

    /// The device as the scheduler knows it.
    pub(crate) fn core(&self) -> &Arc<anyccl_scheduler::Device> {
        &self.0.core
    }

    pub(crate) fn context(&self) -> &Arc<DeviceContext> {
        &self.0.core.context
    }

    pub(crate) fn costs(&self) -> abi::DeviceCosts {
        self.0.costs
    }

    pub(crate) fn float8(&self) -> Float8 {
        self.0.float8
    }

    pub(crate) fn arena(&self) -> &Arc<Arena> {
        &self.0.arena
    }

    /// Waits for a turn to put work on a stream that may have had none.
    pub(crate) fn first_use(&self) -> Turn<'_> {
        self.0.first_use.take()
    }

    /// Copies, and waits for it.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid, and must not overlap.
    pub(crate) unsafe fn transfer(&self, to: u64, from: u64, bytes: u64) -> Result<()> {
        let stream = match self.is_host() {
            true => Stream(0),
            false => self.0.transfers.raw(),
        };
        let is_fresh = !self.is_host() && !self.0.has_transferred.load(Acquire);
        let turn = is_fresh.then(|| self.first_use());
        // SAFETY: the stream is ours, and the ranges outlive the wait.
        unsafe {
            self.copy(stream, to, from, bytes)?;
            self.0.has_transferred.fetch_or(bytes > 0, Release);
            drop(turn);
            self.synchronize(stream)
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.core.fmt(f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
