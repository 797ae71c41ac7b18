//! A device as users see it, and its memory.

mod addresses;
mod arena;
mod buffer;
mod pages;
mod reclaim;
mod slabs;
mod turns;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

pub use addresses::HostAddresses;
use anyccl_plugin_api::abi::{self, DeviceProperties, Stream};
pub(crate) use arena::{Arena, Block};
pub use buffer::Buffer;
pub(crate) use reclaim::Submitter;
pub(crate) use slabs::{Location, Slabs};
use turns::{Turn, Turns};

use crate::{Element, Result, Settings};
use anyccl_host::Float8;
use anyccl_host::{DeviceContext, OwnedStream};

/// A GPU, or the host's processor. Clones are the same device.
#[derive(Clone)]
pub struct Device(Arc<Open>);

struct Open {
    ordinal: u32,
    properties: DeviceProperties,
    float8: Float8,
    /// For moving data in and out of buffers.
    transfers: OwnedStream,
    has_transferred: AtomicBool,
    arena: Arena,
    first_use: Turns,
    context: Arc<DeviceContext>,
}

impl Device {
    /// The name of its plugin.
    pub fn plugin(&self) -> &str {
        &self.0.context.plugin.name
    }

    /// Its number among its plugin's devices.
    pub fn ordinal(&self) -> u32 {
        self.0.ordinal
    }

    /// Whether its memory is the host's, so that calls can take slices.
    pub fn is_host(&self) -> bool {
        self.0.properties.flags & abi::DEVICE_IS_HOST != 0
    }

    /// What its plugin says about it.
    pub fn properties(&self) -> &DeviceProperties {
        &self.0.properties
    }

    /// Makes it the calling thread's current device, as its runtime understands that.
    pub fn make_current(&self) -> Result<()> {
        self.0.context.make_current()
    }

    /// Allocates `len` zeroed elements.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::zeroed(self, len)
    }

    /// Makes a stream that is not ordered against any other.
    pub fn stream(&self) -> Result<OwnedStream> {
        self.0.context.stream()
    }

    /// Enqueues a copy, within the device or to or from host memory.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of this device. Both ranges must stay valid until the stream
    /// has passed the copy, and must not overlap.
    pub unsafe fn copy(&self, stream: Stream, to: u64, from: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.context.copy(stream, to, from, bytes) }
    }

    /// Moves an event to the present end of a stream.
    ///
    /// # Safety
    ///
    /// Both must be live ones of this device.
    pub unsafe fn record(&self, event: abi::Event, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.context.record(event, stream) }
    }

    /// Waits for all work in a stream.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of this device.
    pub unsafe fn synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.context.synchronize(stream) }
    }

    pub(crate) fn new(context: DeviceContext, ordinal: u32, settings: &Settings) -> Result<Self> {
        let (properties, context) = (context.properties()?, Arc::new(context));
        let is_host = properties.flags & abi::DEVICE_IS_HOST != 0;
        Ok(Self(Arc::new(Open {
            ordinal,
            properties,
            float8: match settings.native_float8 {
                true => context.use_native_float8()?,
                false => Float8::Ocp,
            },
            transfers: context.stream()?,
            has_transferred: AtomicBool::new(false),
            first_use: Turns::default(),
            arena: Arena::new(context.clone(), settings, is_host),
            context,
        })))
    }

    pub(crate) fn context(&self) -> &Arc<DeviceContext> {
        &self.0.context
    }

    pub(crate) fn float8(&self) -> Float8 {
        self.0.float8
    }

    pub(crate) fn arena(&self) -> &Arena {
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
    unsafe fn transfer(&self, to: u64, from: u64, bytes: u64) -> Result<()> {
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
        write!(f, "{}:{}", self.plugin(), self.ordinal())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
