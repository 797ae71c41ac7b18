//! An open device, and what all of its queues share.

use std::fmt;
use std::sync::Arc;

use anyccl_host::{DeviceContext, Error, LiveStream, Result};

use crate::memory::Allocator;

/// An open device. Two are equal only if they are the same value.
pub struct Device {
    /// Its number among its plugin's devices.
    pub ordinal: u32,
    /// Whether its memory is the host's. Its default stream is then the calling thread.
    pub is_host: bool,
    /// Its memory.
    pub allocator: Arc<dyn Allocator>,
    /// Its plugin's side.
    pub context: Arc<DeviceContext>,
}

impl Device {
    /// The graph capture that all of `streams` are in, if any.
    pub fn capture(&self, streams: &[LiveStream]) -> Result<Option<u64>> {
        let mut captures = streams.iter().map(|&stream| self.context.capture(stream));
        let first = captures.next().transpose()?.flatten();
        for capture in captures {
            if capture? != first {
                return Err(Error::usage(
                    "a device's streams in one group must all be captured by one graph, or by none",
                ));
            }
        }
        Ok(first)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.context.plugin.name, self.ordinal)
    }
}
