//! What the scheduler needs of a device's memory.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyccl_host::{DeviceSlice, OwnedEvent, Result};
use anyccl_plugin_api::abi::Allocation;
use parking_lot::RwLockReadGuard;

/// Gives out a device's memory, and frees it only once the fences of its queues show that the work
/// is done.
///
/// # Safety
///
/// Each block must have the kind, the size and the contents that its method states.
pub unsafe trait Allocator: Send + Sync {
    /// Device memory of at least `bytes`.
    fn alloc_scratch(&self, bytes: u64) -> Result<Block>;

    /// Host memory of at least `bytes`, which are zeros, for both the device and the host's threads.
    fn alloc_flags(&self, bytes: u64) -> Result<Block>;

    /// Keeps memory from being freed. Hold it from before work is enqueued until its fence is
    /// recorded.
    fn enqueuing(&self) -> RwLockReadGuard<'_, ()>;

    /// Notes that a fence's queue has ended, and keeps what its last work may still use.
    fn end_fence(&self, fence: &Arc<OwnedEvent>, remains: Box<dyn Send>);
}

/// Memory that stays valid at least until it is dropped, and until the device is done with it.
pub struct Block {
    /// Where it lies.
    pub allocation: Allocation,
    /// What it counts against the limit on memory.
    pub charged: u64,
    whole: Arc<dyn Send + Sync>,
}

impl Block {
    /// The memory that `owner` keeps.
    ///
    /// # Safety
    ///
    /// It must stay valid until the device has finished all work that was enqueued before `owner`
    /// is dropped.
    pub unsafe fn new(allocation: Allocation, charged: u64, owner: Arc<dyn Send + Sync>) -> Self {
        Self {
            allocation,
            charged,
            whole: owner,
        }
    }

    /// All of it, for work that is enqueued while the block lives.
    pub fn slice(&self) -> DeviceSlice {
        // SAFETY: `new` was promised that the memory outlasts such work.
        unsafe { DeviceSlice::new(self.allocation.device, self.allocation.bytes) }
    }

    /// Where the device finds a word of a block of host memory. It panics for any other word.
    pub fn word(&self, word: &AtomicU64) -> DeviceSlice {
        let offset = (word.as_ptr() as u64).wrapping_sub(self.allocation.host);
        self.slice().slice(offset, 8)
    }

    /// A part of a block of device memory, which keeps all of it. The part at the start stands for
    /// the whole in statistics.
    pub fn part(&self, offset: u64, bytes: u64) -> Self {
        Self {
            allocation: Allocation {
                device: self.allocation.device + offset,
                host: 0,
                bytes,
            },
            charged: if offset == 0 { self.charged } else { 0 },
            whole: self.whole.clone(),
        }
    }
}
