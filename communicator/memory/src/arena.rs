//! Allocates a device's memory within a limit. Only callers' threads allocate.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyccl_host::{DeviceContext, Error, ErrorKind, OwnedEvent, Result};
use anyccl_plugin_api::abi::{Allocation, IpcHandle, MemoryKind};
use anyccl_process::{Backoff, Instant, Pages};
use anyccl_scheduler::{Allocator, Block, Queue};
use parking_lot::RwLockReadGuard;

use crate::reclaim::{Account, Memory, Obstacle, Reclaimer, Source};

/// The allocator of one device.
pub struct Arena {
    account: Arc<Account>,
    is_host: bool,
    limit: MemoryLimit,
    reclaimer: Arc<Reclaimer>,
}

/// How much memory links and scratch may hold, and what happens when it runs out.
pub struct MemoryLimit {
    /// The limit.
    pub bytes: u64,
    /// How long an allocation waits for the calls that keep retired memory from being freed.
    pub patience: Duration,
    /// For errors: the name of the setting that raises the limit.
    pub setting: &'static str,
    /// For errors: the names of the settings that shrink links.
    pub link_settings: &'static str,
}

/// Retires its memory when the last block in it is dropped.
struct Owned {
    memory: Option<Memory>,
    reclaimer: Arc<Reclaimer>,
}

impl Arena {
    /// The allocator of a device, which is the host or not.
    pub fn new(context: Arc<DeviceContext>, is_host: bool, limit: MemoryLimit) -> Self {
        Self {
            reclaimer: match is_host {
                true => Arc::default(),
                false => Reclaimer::of_gpus(),
            },
            account: Arc::new(Account {
                context,
                used: AtomicU64::new(0),
            }),
            is_host,
            limit,
        }
    }

    /// Memory for a link or for scratch.
    pub fn alloc(&self, kind: MemoryKind, bytes: u64) -> Result<Block> {
        let allocation = self.charge(kind, bytes, || self.context().alloc(kind, bytes))?;
        Ok(self.own(self.memory(allocation, Source::Allocated(kind), bytes)))
    }

    /// Host memory that both the device and anyccl's threads use, which starts with `zeros` zeros.
    ///
    /// Those threads run until the process is gone, but a GPU runtime unmaps the memory that it has
    /// allocated in an exit handler. So the pages are anyccl's own, and the runtime only pins them,
    /// if it can.
    pub fn alloc_host(&self, bytes: u64, zeros: u64) -> Result<Block> {
        if !self.is_host && self.context().limits.maps_host() {
            let pages = Pages::new(bytes).map_err(|error| Error::system("map memory", error))?;
            let (host, bytes) = pages.extent();
            // SAFETY: `Pages` keeps this range mapped until it is dropped.
            return unsafe { self.pin(host, bytes, pages) };
        }
        let block = self.alloc(MemoryKind::Host, bytes)?;
        // SAFETY: the block is new host memory of `bytes`, which nothing else uses yet.
        unsafe { (block.allocation.host as *mut u8).write_bytes(0, zeros.min(bytes) as usize) };
        Ok(block)
    }

    /// The user's own memory, which the limit does not cover. It may have more than `bytes`.
    pub fn alloc_buffer(&self, bytes: u64) -> Result<Block> {
        // The program may have been unable to free the last one, and may never make another call.
        if self.reclaimer.has_garbage() {
            self.collect();
        }
        let memory = self.retry(|| match self.context().alloc(MemoryKind::Device, bytes) {
            Ok(allocation) => Ok(self.memory(allocation, Source::Buffer, 0)),
            Err(error) => self.reclaimer.reuse(&self.account, bytes).ok_or(error),
        })?;
        Ok(self.own(memory))
    }

    /// Makes a range of host memory reachable from the device.
    ///
    /// # Safety
    ///
    /// The range must stay mapped for as long as `owner` lives.
    pub unsafe fn pin(
        &self,
        host: u64,
        bytes: u64,
        owner: impl Send + Sync + 'static,
    ) -> Result<Block> {
        // SAFETY: the block keeps `owner` until the device has let go of the range.
        let map = || unsafe { self.context().map_host(host, bytes) };
        let allocation = Allocation {
            device: self.charge(MemoryKind::Host, bytes, map)?,
            host,
            bytes,
        };
        Ok(self.own(self.memory(allocation, Source::Pinned(Box::new(owner)), bytes)))
    }

    /// Device memory that another rank can attach.
    pub fn share(&self, bytes: u64) -> Result<(Block, IpcHandle)> {
        let share = || self.context().share(bytes);
        let (device, handle) = self.charge(MemoryKind::Device, bytes, share)?;
        let memory = self.memory(on_device(device, bytes), Source::Shared, bytes);
        Ok((self.own(memory), handle))
    }

    /// Memory that another rank shares, and that counts against that rank's limit.
    pub fn attach(&self, handle: &IpcHandle) -> Result<Block> {
        let device = self.context().attach(handle)?;
        Ok(self.own(self.memory(on_device(device, 0), Source::Shared, 0)))
    }

    /// Frees no memory from now on while that could wait for a new queue's work.
    pub fn add_queue(&self, queue: &Queue) {
        let topology = &queue.topology;
        let own = topology.member(queue.rank());
        let members = topology.ranks().map(|rank| topology.member(rank));
        let local = members.filter(|other| other.host == own.host && other.process == own.process);
        let has_local_peer = local.count() > 1;
        let state = queue.state.clone();
        let find_obstacle = move |is_busy| match (is_busy, state.has_failed()) {
            (true, true) => Some(Obstacle::Failure),
            (true, false) => Some(Obstacle::Work),
            (false, has_failed) => {
                let may_wait = has_failed || has_local_peer && !state.is_suspended();
                (state.has_graphs() && may_wait).then_some(Obstacle::Graph)
            }
        };
        (self.reclaimer).add_fence(queue.fence.clone(), Box::new(find_obstacle));
    }

    /// Frees what is retired, unless that could wait for a communicator. Returns whether it did.
    pub fn collect(&self) -> bool {
        self.reclaimer.collect().is_ok()
    }

    /// Like [`collect`](Self::collect), but waits for running calls, and logs what is in the way.
    pub fn collect_within(&self, patience: Duration) {
        if let Err(obstacle) = self.collect_after_work(patience) {
            tracing::info!(target: "ALLOC", "memory stays allocated {obstacle}");
        }
    }

    /// Waits for running calls, as the runtime's own free would have, but not for ever: they may be
    /// waiting for this thread.
    fn collect_after_work(&self, patience: Duration) -> Result<(), Obstacle> {
        let start = Instant::now();
        let mut backoff = Backoff::default();
        let mut collected = self.reclaimer.collect();
        while collected == Err(Obstacle::Work) && start.elapsed() < patience {
            backoff.pause();
            collected = self.reclaimer.collect();
        }
        collected
    }

    fn context(&self) -> &Arc<DeviceContext> {
        &self.account.context
    }

    /// Has `make` take `bytes` of memory within the limit.
    fn charge<T>(&self, kind: MemoryKind, bytes: u64, make: impl Fn() -> Result<T>) -> Result<T> {
        let used = &self.account.used;
        self.retry(|| {
            let add = |used: u64| {
                used.checked_add(bytes)
                    .filter(|&sum| sum <= self.limit.bytes)
            };
            let reserved = used.fetch_update(Relaxed, Relaxed, add);
            let before = reserved.map_err(|used| self.over_limit(used, bytes))?;
            make().map_err(|error| {
                used.fetch_sub(bytes, Relaxed);
                self.exhausted(kind, bytes, before, error)
            })
        })
    }

    /// Tries again after a failure, once retired memory is freed.
    fn retry<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        // Another thread may free it between the attempt and the second look.
        let had_garbage = self.reclaimer.has_garbage();
        let first = attempt();
        if first.is_ok() || !had_garbage && !self.reclaimer.has_garbage() {
            return first;
        }
        let collected = self.collect_after_work(self.limit.patience);
        attempt().map_err(|error| match collected {
            Ok(()) => error,
            Err(obstacle) => Error::new(
                error.kind(),
                format_args!("{error}; memory that is no longer used stays allocated {obstacle}"),
            ),
        })
    }

    fn over_limit(&self, used: u64, bytes: u64) -> Error {
        let message = format!(
            "links and scratch hold {used} bytes and need {bytes} more, but the limit is {}; \
             raise {}, or destroy communicators that are no longer used",
            self.limit.bytes, self.limit.setting,
        );
        Error::new(ErrorKind::System, message)
    }

    fn exhausted(&self, kind: MemoryKind, bytes: u64, used: u64, error: Error) -> Error {
        let (what, fix) = match kind {
            _ if error.kind() == ErrorKind::Unsupported => return error,
            MemoryKind::Host => ("pinned host", "raise `ulimit -l` or the job's memory limit"),
            MemoryKind::Device => ("device", "leave more of the device's memory free"),
        };
        let message = format!(
            "cannot get {bytes} bytes of {what} memory, with {used} in links and scratch \
             ({error}); {fix}, or lower {}",
            self.limit.link_settings
        );
        Error::new(error.kind(), message)
    }

    fn memory(&self, allocation: Allocation, source: Source, charged: u64) -> Memory {
        tracing::info!(target: "ALLOC", "{} bytes at {:#x}", allocation.bytes, allocation.device);
        Memory {
            allocation,
            source,
            charged,
            account: self.account.clone(),
        }
    }

    fn own(&self, memory: Memory) -> Block {
        let (allocation, charged) = (memory.allocation, memory.charged);
        let owner = Arc::new(Owned {
            memory: Some(memory),
            reclaimer: self.reclaimer.clone(),
        });
        // SAFETY: dropping the owner only retires the memory, which is freed once the fences show
        // that the device has finished all work that was enqueued before.
        unsafe { Block::new(allocation, charged, owner) }
    }
}

// SAFETY: `alloc` and `alloc_host` give the kind and the size that they are asked for, and the
// latter the zeros.
unsafe impl Allocator for Arena {
    fn alloc_scratch(&self, bytes: u64) -> Result<Block> {
        self.alloc(MemoryKind::Device, bytes)
    }

    fn alloc_flags(&self, bytes: u64) -> Result<Block> {
        self.alloc_host(bytes, bytes)
    }

    fn enqueuing(&self) -> RwLockReadGuard<'_, ()> {
        self.reclaimer.enqueuing()
    }

    fn end_fence(&self, fence: &Arc<OwnedEvent>, remains: Box<dyn Send>) {
        self.reclaimer.end_fence(fence, remains);
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if !self.collect() || Arc::strong_count(&self.account) > 1 {
            // Work or a graph outlives every handle to the device, so what it uses must too.
            std::mem::forget((self.account.clone(), self.reclaimer.clone()));
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Some(memory) = self.memory.take() {
            self.reclaimer.retire(memory);
        }
    }
}

fn on_device(device: u64, bytes: u64) -> Allocation {
    Allocation {
        device,
        host: 0,
        bytes,
    }
}
