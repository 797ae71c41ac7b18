//! Frees memory, but only when that cannot wait for a call of ours.
//!
//! Freeing GPU memory waits for every running kernel, and holds up the launches of other threads
//! meanwhile. Our kernels may be waiting for a peer that needs such a launch, or this very thread.
//! So memory that is given up is only retired, which any thread may do, and
//! [`Reclaimer::collect`] frees it once no communicator has work on the device.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use anyccl_host::{DeviceContext, OwnedEvent};
use anyccl_plugin_api::abi::{Allocation, MemoryKind};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

/// Retired memory, and the work that freeing it would wait for.
#[derive(Default)]
pub(crate) struct Reclaimer {
    retired: Mutex<Vec<Memory>>,
    fences: Mutex<Vec<Fence>>,
    /// Shared while work is enqueued, and exclusive while memory is freed.
    gate: RwLock<()>,
}

/// A device, and how much of its limit is used.
pub(crate) struct Account {
    pub context: Arc<DeviceContext>,
    /// The bytes of links and scratch that are not freed yet. It orders nothing.
    pub used: AtomicU64,
}

/// One allocation of a plugin's.
pub(crate) struct Memory {
    pub allocation: Allocation,
    pub source: Source,
    /// What it counts against the limit.
    pub charged: u64,
    pub account: Arc<Account>,
}

pub(crate) enum Source {
    /// The user's own memory.
    Buffer,
    Allocated(MemoryKind),
    /// Host memory, with whatever keeps it mapped.
    Pinned(Box<dyn Send + Sync>),
    Shared,
}

/// Says what a queue puts in the way of freeing, given whether its fence shows unfinished work.
type FindObstacle = Box<dyn Fn(bool) -> Option<Obstacle> + Send>;

/// The end of a queue's work on the device.
struct Fence {
    event: Arc<OwnedEvent>,
    owner: Owner,
}

enum Owner {
    Live(FindObstacle),
    /// What the queue left behind, to drop when its work is done. Its replays now end at once.
    Ended {
        _remains: Box<dyn Send>,
    },
}

/// Why memory cannot be freed now. Of several, the first counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Obstacle {
    /// The work of a rank that has failed, which may last until the program ends it.
    Failure,
    /// The only one that passes by itself. A buffer can then be used again, even beside a graph.
    Work,
    /// A graph whose replay might not end without this process's help. A replay takes no lock of
    /// ours, so it can start between the look at the fences and the freeing.
    Graph,
}

impl Reclaimer {
    /// That of all the process's GPUs. A runtime's pinned memory is common to its GPUs, and two
    /// plugins may drive one GPU.
    pub fn of_gpus() -> Arc<Self> {
        static SHARED: LazyLock<Arc<Reclaimer>> = LazyLock::new(Arc::default);
        SHARED.clone()
    }

    pub fn add_fence(&self, event: Arc<OwnedEvent>, find: FindObstacle) {
        let owner = Owner::Live(find);
        self.fences.lock().push(Fence { event, owner });
    }

    /// Notes that a fence's queue has ended, and keeps what its last work may still use.
    pub fn end_fence(&self, event: &Arc<OwnedEvent>, _remains: Box<dyn Send>) {
        let mut fences = self.fences.lock();
        if let Some(fence) = fences.iter_mut().find(|f| Arc::ptr_eq(&f.event, event)) {
            fence.owner = Owner::Ended { _remains };
        }
    }

    pub fn enqueuing(&self) -> RwLockReadGuard<'_, ()> {
        self.gate.read_recursive()
    }

    pub(crate) fn retire(&self, memory: Memory) {
        self.retired.lock().push(memory);
    }

    /// Whether `collect` has anything to free, or another thread's may be freeing now.
    pub fn has_garbage(&self) -> bool {
        let is_ended = |fence: &Fence| matches!(fence.owner, Owner::Ended { .. });
        !self.retired.lock().is_empty()
            || self.gate.is_locked_exclusive()
            || self.fences.lock().iter().any(is_ended)
    }

    /// Frees all that is retired, or says why it cannot.
    pub(crate) fn collect(&self) -> Result<(), Obstacle> {
        let _gate = self.gate.try_write().ok_or(Obstacle::Work)?;
        let mut fences = self.fences.lock();
        if let Some(obstacle) = fences.iter().filter_map(Fence::obstacle).min() {
            return Err(obstacle);
        }
        // This retires what ended queues have left.
        fences.retain(|fence| Arc::strong_count(&fence.event) > 1);
        drop(fences);
        let retired = std::mem::take(&mut *self.retired.lock());
        retired.into_iter().for_each(Memory::free);
        Ok(())
    }

    /// The smallest retired buffer of an account that has at least `bytes`, if all calls are done.
    /// Using it again needs no call of the device, so a graph is no obstacle.
    pub(crate) fn reuse(&self, account: &Arc<Account>, bytes: u64) -> Option<Memory> {
        // Before the look at the fences, so that they follow its last use.
        let memory = {
            let mut retired = self.retired.lock();
            let fitting = retired.iter().enumerate().filter(|(_, memory)| {
                matches!(memory.source, Source::Buffer)
                    && Arc::ptr_eq(&memory.account, account)
                    && memory.allocation.bytes >= bytes
            });
            let (index, _) = fitting.min_by_key(|(_, memory)| memory.allocation.bytes)?;
            retired.swap_remove(index)
        };
        if self.fences.lock().iter().any(Fence::is_busy) {
            self.retire(memory);
            return None;
        }
        Some(memory)
    }
}

impl Fence {
    /// A device that has failed runs nothing more.
    fn is_busy(&self) -> bool {
        self.event.is_reached() == Ok(false)
    }

    fn obstacle(&self) -> Option<Obstacle> {
        match &self.owner {
            Owner::Live(find) => find(self.is_busy()),
            Owner::Ended { .. } => self.is_busy().then_some(Obstacle::Work),
        }
    }
}

impl Memory {
    fn free(self) {
        let allocation = &self.allocation;
        let context = &self.account.context;
        // SAFETY: its blocks are dropped, and `collect` has seen that the device is quiet.
        let freed = unsafe {
            match &self.source {
                Source::Buffer => context.free(MemoryKind::Device, allocation),
                Source::Allocated(kind) => context.free(*kind, allocation),
                Source::Pinned(_owner) => context.unmap_host(allocation.host),
                Source::Shared => context.release(allocation.device),
            }
        };
        if let Err(error) = freed {
            tracing::info!(target: "ALLOC", "cannot free {:#x}: {error}", allocation.device);
        }
        self.account.used.fetch_sub(self.charged, Relaxed);
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Work => "until the calls that are running on the device have ended",
            Self::Graph => {
                "until the graphs of ranks that share this process, or that have failed, are \
                 destroyed"
            }
            Self::Failure => "until the communicator that has failed is aborted or destroyed",
        })
    }
}
