//! The public side of registered buffers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use anyccl_scheduler::{Block, Counter};

use super::Communicator;
use crate::registration::Registry;
use crate::{Buffer, Element, Error, Result};

/// Keeps a buffer registered with one rank, until either is dropped.
///
/// Dropping it waits for nothing. Calls that have been enqueued still use the buffer.
#[must_use = "dropping it deregisters the buffer"]
pub struct Registration {
    registry: Weak<Registry>,
    number: u64,
    /// Keeps a [`Buffer`]'s memory.
    _memory: Option<Block>,
}

impl Communicator {
    /// Lets large calls move data straight between `buffer` and a peer or the network. Each rank
    /// decides alone. The memory is not freed while the result lives.
    pub fn register<T: Element>(&self, buffer: &Buffer<T>) -> Result<Registration> {
        let block = buffer.block();
        // SAFETY: the registration keeps the block, and drops it after it has deregistered.
        let mut registration =
            unsafe { self.register_raw(buffer.address(), block.allocation.bytes) }?;
        registration._memory = Some(block);
        Ok(registration)
    }

    /// Like [`register`](Self::register), for any memory. Calls copy what no link can use.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until the result or the communicator is dropped.
    pub unsafe fn register_raw(&self, address: u64, bytes: u64) -> Result<Registration> {
        self.0.condition.state.check_process()?;
        let end = address
            .checked_add(bytes)
            .filter(|_| address != 0 || bytes == 0);
        let range = address..end.ok_or_else(|| {
            Error::argument(format_args!("there are no {bytes} bytes at {address:#x}"))
        })?;
        Ok(Registration {
            // SAFETY: dropping the result deregisters it.
            number: unsafe { self.0.registry.register(range) },
            registry: Arc::downgrade(&self.0.registry),
            _memory: None,
        })
    }

    /// The part of the bytes sent and received in [`Statistics`](super::Statistics) that has stayed
    /// in this rank's registered buffers, and out of its links' rings.
    pub fn zero_copy_bytes(&self) -> u64 {
        self.0.counters[Counter::ZeroCopyBytes as usize].load(Relaxed)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(registry) = self.registry.upgrade() {
            registry.deregister(self.number);
        }
    }
}
