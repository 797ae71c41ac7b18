//! An open device, and what all of its queues share.

use std::fmt;
use std::sync::Arc;

use anyccl_host::{DeviceContext, Error, Float8, LiveStream, Result};

use crate::memory::{Arena, MemoryLimit};
use crate::turns::{Turn, Turns};

/// An open device. Two are equal only if they are the same value.
pub struct Device {
    /// Its number among its plugin's devices.
    pub ordinal: u32,
    /// Whether its memory is the host's. Its default stream is then the calling thread.
    pub is_host: bool,
    /// The format of its 8-bit floats.
    pub float8: Float8,
    /// Its memory.
    pub arena: Arena,
    /// Its plugin's side.
    pub context: Arc<DeviceContext>,
    first_use: Turns,
}

impl Device {
    /// Takes over a context that has had no work.
    pub fn new(
        context: Arc<DeviceContext>,
        ordinal: u32,
        is_host: bool,
        float8: Float8,
        limit: MemoryLimit,
    ) -> Self {
        Self {
            ordinal,
            is_host,
            float8,
            arena: Arena::new(context.clone(), is_host, limit),
            context,
            first_use: Turns::default(),
        }
    }

    /// Waits for a turn to put work on a stream that may have had none.
    pub fn first_use(&self) -> Turn<'_> {
        self.first_use.take()
    }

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
