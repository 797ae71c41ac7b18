//! A device's memory: bounded, and grown only by callers' threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyccl_host::{Connection, DeviceContext, OwnedEvent};
use anyccl_plugin_api::abi::{Allocation, IpcHandle, MemoryKind};
use anyccl_socket::Instant;
use parking_lot::RwLockReadGuard;

use super::pages::Pages;
use super::reclaim::{Account, Memory, Obstacle, Reclaimer, Source, Submitter};
use crate::backoff::Backoff;
use crate::{Error, ErrorKind, Result, Settings};

pub(crate) struct Arena {
    account: Arc<Account>,
    is_host: bool,
    limit: u64,
    /// How long an allocation waits for the calls that keep retired memory from being freed.
    patience: Duration,
    reclaimer: Arc<Reclaimer>,
}

/// Memory that stays valid at least until it is dropped, and until the device is done with it.
pub(crate) struct Block {
    pub allocation: Allocation,
    /// What it counts against the limit.
    charged: u64,
    whole: Arc<Owned>,
}

/// Retires its memory when the last block in it is dropped.
struct Owned {
    memory: Option<Memory>,
    reclaimer: Arc<Reclaimer>,
}

impl Arena {
    pub fn new(context: Arc<DeviceContext>, settings: &Settings, is_host: bool) -> Self {
        Self {
            reclaimer: match is_host {
                true => Arc::default(),
                false => Reclaimer::of_plugin(&context.plugin.name),
            },
            account: Arc::new(Account {
                context,
                used: AtomicU64::new(0),
            }),
            is_host,
            limit: settings.memory_limit,
            patience: settings.warn_after,
        }
    }

    /// Memory for a link or for scratch.
    pub fn alloc(&self, kind: MemoryKind, bytes: u64) -> Result<Block> {
        let allocation = self.charge(kind, bytes, || self.context().alloc(kind, bytes))?;
        Ok(self.own(self.memory(allocation, Source::Allocated(kind), bytes)))
    }

    /// Host memory that both the device and anyccl's threads use.
    ///
    /// Those threads run until the process is gone, but a GPU runtime unmaps the memory that it has
    /// allocated in an exit handler. So the pages are anyccl's own, and the runtime only pins them.
    pub fn alloc_host(&self, bytes: u64) -> Result<Block> {
        if self.is_host {
            return self.alloc(MemoryKind::Host, bytes);
        }
        let pages = Pages::new(bytes)?;
        let (host, bytes) = (pages.address, pages.bytes);
        // SAFETY: the block keeps the pages until the device has let go of them.
        let pin = || unsafe { self.context().map_host(host, bytes) };
        let allocation = Allocation {
            device: self.charge(MemoryKind::Host, bytes, pin)?,
            host,
            bytes,
        };
        Ok(self.own(self.memory(allocation, Source::Pinned(pages), bytes)))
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

    /// Makes a connection's mapping reachable from the device.
    ///
    /// # Safety
    ///
    /// `host` must be the address of that mapping, and `bytes` its size.
    pub unsafe fn map(&self, connection: Connection, host: u64, bytes: u64) -> Result<Block> {
        // SAFETY: the block keeps the connection, and so the mapping, until it is unmapped.
        let map = || unsafe { self.context().map_host(host, bytes) };
        let allocation = Allocation {
            device: self.charge(MemoryKind::Host, bytes, map)?,
            host,
            bytes,
        };
        Ok(self.own(self.memory(allocation, Source::Mapped(connection), bytes)))
    }

    /// Device memory that another rank can attach. Links get it through [`Slabs`](super::Slabs).
    pub(super) fn share(&self, bytes: u64) -> Result<(Block, IpcHandle)> {
        let share = || self.context().share(bytes);
        let (device, handle) = self.charge(MemoryKind::Device, bytes, share)?;
        let memory = self.memory(on_device(device, bytes), Source::Shared, bytes);
        Ok((self.own(memory), handle))
    }

    /// Memory that another rank shares, and that counts against that rank's limit.
    pub(super) fn attach(&self, handle: &IpcHandle) -> Result<Block> {
        let device = self.context().attach(handle)?;
        Ok(self.own(self.memory(on_device(device, 0), Source::Shared, 0)))
    }

    /// An event that a communicator keeps recorded after its last work.
    pub fn fence(&self) -> Result<Arc<OwnedEvent>> {
        let event = Arc::new(self.context().event()?);
        self.reclaimer.add_fence(event.clone());
        Ok(event)
    }

    /// Has `submitter` asked before memory is freed, until its fence is bequeathed.
    pub fn consult(&self, fence: &Arc<OwnedEvent>, submitter: Box<dyn Submitter>) {
        self.reclaimer.update_fence(fence, Some(submitter), None);
    }

    /// Takes over what a communicator's last work may still use.
    pub fn bequeath(&self, fence: &Arc<OwnedEvent>, remains: Box<dyn Send>) {
        self.reclaimer.update_fence(fence, None, Some(remains));
    }

    /// Hold this from before work is enqueued until its fence is recorded.
    pub fn enqueuing(&self) -> RwLockReadGuard<'_, ()> {
        self.reclaimer.enqueuing()
    }

    /// Frees what is retired, unless that could wait for a communicator. Says whether it did.
    pub fn collect(&self) -> bool {
        self.reclaimer.collect().is_ok()
    }

    fn context(&self) -> &Arc<DeviceContext> {
        &self.account.context
    }

    /// Has `make` take `bytes` of memory within the limit.
    fn charge<T>(&self, kind: MemoryKind, bytes: u64, make: impl Fn() -> Result<T>) -> Result<T> {
        let used = &self.account.used;
        self.retry(|| {
            let add = |used: u64| used.checked_add(bytes).filter(|&sum| sum <= self.limit);
            let reserved = used.fetch_update(Relaxed, Relaxed, add);
            let before = reserved.map_err(|used| self.over_limit(used, bytes))?;
            make().map_err(|error| {
                used.fetch_sub(bytes, Relaxed);
                exhausted(kind, bytes, before, error)
            })
        })
    }

    /// Tries again after a failure, once retired memory is freed. It waits for running calls, as
    /// the runtime's own free would have, but not for ever: they may be waiting for this thread.
    fn retry<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        // Another thread may free it between the attempt and the second look.
        let had_garbage = self.reclaimer.has_garbage();
        let first = attempt();
        if first.is_ok() || !had_garbage && !self.reclaimer.has_garbage() {
            return first;
        }
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        let mut collected = self.reclaimer.collect();
        while collected == Err(Obstacle::Work) && start.elapsed() < self.patience {
            backoff.pause();
            collected = self.reclaimer.collect();
        }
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
             raise ANYCCL_MEMORY_LIMIT, or destroy communicators that are no longer used",
            self.limit
        );
        Error::new(ErrorKind::System, message)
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
        Block {
            allocation: memory.allocation,
            charged: memory.charged,
            whole: Arc::new(Owned {
                memory: Some(memory),
                reclaimer: self.reclaimer.clone(),
            }),
        }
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

impl Block {
    /// What it counts against the limit.
    pub fn charged(&self) -> u64 {
        self.charged
    }

    /// A part of a block of device memory, which keeps all of it. The part at the start stands for
    /// the whole in statistics.
    pub(super) fn part(&self, offset: u64, bytes: u64) -> Self {
        Self {
            allocation: on_device(self.allocation.device + offset, bytes),
            charged: if offset == 0 { self.charged } else { 0 },
            whole: self.whole.clone(),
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

/// Says what could not be had, and what may help.
fn exhausted(kind: MemoryKind, bytes: u64, used: u64, error: Error) -> Error {
    let (what, fix) = match kind {
        MemoryKind::Host => ("pinned host", "raise `ulimit -l` or the job's memory limit"),
        MemoryKind::Device => ("device", "leave more of the device's memory free"),
    };
    Error::new(
        error.kind(),
        format_args!(
            "cannot get {bytes} bytes of {what} memory, with {used} in links and scratch \
             ({error}); {fix}, or lower ANYCCL_CHUNK_BYTES or ANYCCL_LANES"
        ),
    )
}

fn on_device(device: u64, bytes: u64) -> Allocation {
    Allocation {
        device,
        host: 0,
        bytes,
    }
}
