//! Streams and events that the host has made, and destroys.

use std::sync::Arc;

use anyccl_plugin_api::abi::{self, Stream};

use crate::Result;
use crate::device::{DeviceContext, call};
use crate::handles::{DeviceSlice, LiveStream};

/// A stream that is destroyed on drop, once its work is done.
#[derive(Debug)]
pub struct OwnedStream {
    context: Arc<DeviceContext>,
    raw: Stream,
}

/// An event that is destroyed on drop.
#[derive(Debug)]
pub struct OwnedEvent {
    context: Arc<DeviceContext>,
    raw: abi::Event,
}

impl DeviceContext {
    /// Makes a stream that is not ordered against any other.
    pub fn stream(self: &Arc<Self>) -> Result<OwnedStream> {
        let raw = call!(self, self.table, stream_create() -> value)?;
        let context = self.clone();
        Ok(OwnedStream { context, raw })
    }

    /// Makes an event.
    pub fn event(self: &Arc<Self>) -> Result<OwnedEvent> {
        let raw = call!(self, self.table, event_create() -> value)?;
        let context = self.clone();
        Ok(OwnedEvent { context, raw })
    }
}

impl OwnedStream {
    /// Copies `bytes` to the start of `to`, and waits for that. It panics if they do not fit.
    pub fn upload(&self, to: DeviceSlice, bytes: &[u8]) -> Result<()> {
        let count = bytes.len() as u64;
        // SAFETY: `bytes` outlives the wait below.
        let from = unsafe { DeviceSlice::new(bytes.as_ptr() as u64, count) };
        self.context.copy(self.live(), to.slice(0, count), from)?;
        self.synchronize()
    }

    /// The runtime's own handle.
    pub fn raw(&self) -> Stream {
        self.raw
    }

    /// Waits for all work in the stream.
    pub fn synchronize(&self) -> Result<()> {
        self.context.synchronize(self.live())
    }

    fn live(&self) -> LiveStream {
        // SAFETY: the stream lives as long as `self`, and the callers do not keep the result.
        unsafe { LiveStream::new(self.raw) }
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
    /// Moves it to the present end of `stream`.
    pub fn record(&self, stream: LiveStream) -> Result<()> {
        // SAFETY: the event lives as long as `self`.
        unsafe { self.context.record(self.raw, stream) }
    }

    /// Makes `stream` wait for it.
    pub fn wait_in(&self, stream: LiveStream) -> Result<()> {
        let context = &self.context;
        call!(context, context.table, event_wait(self.raw, stream.raw()))
    }

    /// Has each replay of the graph that captures `stream` record it.
    pub fn record_on_replay(&self, stream: LiveStream) -> Result<()> {
        let context = &self.context;
        let table = context.graphs()?;
        call!(context, table, record_on_replay(self.raw, stream.raw()))
    }

    /// Has each replay of the graph that captures `stream` wait for it.
    pub fn wait_on_replay(&self, stream: LiveStream) -> Result<()> {
        let table = self.context.graphs()?;
        call!(self.context, table, wait_on_replay(self.raw, stream.raw()))
    }

    /// Whether all work before its last recording has ended.
    #[inline]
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
