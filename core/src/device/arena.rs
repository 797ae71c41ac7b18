//! A device's memory: bounded, grown only by callers' threads, and freed only when it is safe.
//!
//! Freeing GPU memory waits for every running kernel, and ours may be waiting for a peer that is
//! itself waiting for this thread. So dropping a [`Block`] only retires it, which any thread may
//! do. [`Arena::collect`] frees what is retired once no communicator has work on the device.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyccl_plugin_api::abi::{Allocation, IpcHandle, MemoryKind};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::plugin::{Connection, DeviceContext, OwnedEvent};
use crate::{Error, ErrorKind, Result};

pub(crate) struct Arena {
    context: Arc<DeviceContext>,
    limit: u64,
    /// The bytes of links and scratch that are not freed yet. It orders nothing.
    used: AtomicU64,
    retired: Arc<Mutex<Vec<Memory>>>,
    activity: Arc<Activity>,
}

/// The work that freeing memory would wait for.
#[derive(Default)]
struct Activity {
    fences: Mutex<Vec<Fence>>,
    /// Shared while work is enqueued, and exclusive while memory is freed.
    gate: RwLock<()>,
}

/// By plugin. A GPU runtime's pinned memory is common to all of a process's devices.
static GPU_ACTIVITY: Mutex<BTreeMap<String, Arc<Activity>>> = Mutex::new(BTreeMap::new());

/// Memory that stays valid at least until it is dropped, and until the device is done with it.
pub(crate) struct Block {
    pub allocation: Allocation,
    memory: Option<Memory>,
    retired: Arc<Mutex<Vec<Memory>>>,
}

struct Memory {
    allocation: Allocation,
    source: Source,
    /// What it counts against the limit.
    charged: u64,
}

enum Source {
    Allocated(MemoryKind),
    Mapped(Connection),
    Shared,
}

/// The end of a communicator's work on the device.
struct Fence {
    event: Arc<OwnedEvent>,
    /// What the communicator left behind, to drop when its work is done.
    remains: Option<Box<dyn Send>>,
}

impl Arena {
    pub fn new(context: Arc<DeviceContext>, limit: u64, is_host: bool) -> Self {
        let activity = match is_host {
            true => Arc::default(),
            false => GPU_ACTIVITY
                .lock()
                .entry(context.plugin.name.clone())
                .or_default()
                .clone(),
        };
        Self {
            context,
            limit,
            used: AtomicU64::new(0),
            retired: Arc::default(),
            activity,
        }
    }

    /// Memory for a link or for scratch.
    pub fn alloc(&self, kind: MemoryKind, bytes: u64) -> Result<Block> {
        self.charge(bytes, || {
            let allocation = self.context.alloc(kind, bytes);
            let allocation = allocation.map_err(|error| self.exhausted(kind, bytes, error))?;
            Ok((allocation, Source::Allocated(kind)))
        })
    }

    /// The user's own memory, which the limit does not cover.
    pub fn alloc_buffer(&self, bytes: u64) -> Result<Block> {
        let kind = MemoryKind::Device;
        self.charge(0, || {
            Ok((self.context.alloc(kind, bytes)?, Source::Allocated(kind)))
        })
    }

    /// Makes a connection's mapping reachable from the device.
    ///
    /// # Safety
    ///
    /// `host` must be the address of that mapping, and `bytes` its size.
    pub unsafe fn map(&self, connection: Connection, host: u64, bytes: u64) -> Result<Block> {
        self.charge(bytes, || {
            // SAFETY: the block keeps the connection, and so the mapping, until it is unmapped.
            let device = unsafe { self.context.map_host(host, bytes) };
            let device = device.map_err(|error| self.exhausted(MemoryKind::Host, bytes, error))?;
            Ok((
                Allocation {
                    device,
                    host,
                    bytes,
                },
                Source::Mapped(connection),
            ))
        })
    }

    /// Device memory that another rank can attach.
    pub fn share(&self, bytes: u64) -> Result<(Block, IpcHandle)> {
        let mut handle = IpcHandle { bytes: [0; _] };
        let block = self.charge(bytes, || {
            let device;
            (device, handle) = self.context.share(bytes)?;
            Ok((on_device(device, bytes), Source::Shared))
        })?;
        Ok((block, handle))
    }

    /// Memory that another rank shares, and that counts against that rank's limit.
    pub fn attach(&self, handle: &IpcHandle, bytes: u64) -> Result<Block> {
        self.charge(0, || {
            Ok((
                on_device(self.context.attach(handle)?, bytes),
                Source::Shared,
            ))
        })
    }

    /// An event that a communicator keeps recorded after its last work.
    pub fn fence(&self) -> Result<Arc<OwnedEvent>> {
        let event = Arc::new(self.context.event()?);
        self.activity.fences.lock().push(Fence {
            event: event.clone(),
            remains: None,
        });
        Ok(event)
    }

    /// Takes over what a communicator's last work may still use.
    pub fn bequeath(&self, event: &Arc<OwnedEvent>, remains: Box<dyn Send>) {
        let mut fences = self.activity.fences.lock();
        if let Some(fence) = fences.iter_mut().find(|f| Arc::ptr_eq(&f.event, event)) {
            fence.remains = Some(remains);
        }
    }

    /// Hold this from before work is enqueued until its fence is recorded.
    pub fn enqueuing(&self) -> RwLockReadGuard<'_, ()> {
        self.activity.gate.read_recursive()
    }

    /// Frees what is retired, unless a communicator has work on the device. Says whether it did.
    pub fn collect(&self) -> bool {
        let Some(_gate) = self.activity.gate.try_write() else {
            return false;
        };
        let mut fences = self.activity.fences.lock();
        // A device that has failed runs nothing more.
        if fences.iter().any(|f| f.event.is_reached() == Ok(false)) {
            return false;
        }
        fences.retain(|fence| Arc::strong_count(&fence.event) > 1);
        drop(fences);
        let retired = std::mem::take(&mut *self.retired.lock());
        retired.into_iter().for_each(|memory| self.free(memory));
        true
    }

    /// Says what could not be had, and what may help.
    fn exhausted(&self, kind: MemoryKind, bytes: u64, error: Error) -> Error {
        let (what, fix) = match kind {
            MemoryKind::Host => ("pinned host", "raise `ulimit -l` or the job's memory limit"),
            MemoryKind::Device => ("device", "leave more of the device's memory free"),
        };
        Error::new(
            error.kind(),
            format_args!(
                "cannot get {bytes} bytes of {what} memory, with {} in links and scratch ({error}); \
                 {fix}, or lower ANYCCL_CHUNK_BYTES or ANYCCL_LANES",
                self.used.load(Relaxed).saturating_sub(bytes),
            ),
        )
    }

    fn charge(
        &self,
        charged: u64,
        make: impl FnOnce() -> Result<(Allocation, Source)>,
    ) -> Result<Block> {
        let reserve = || {
            let add = |used: u64| used.checked_add(charged).filter(|&sum| sum <= self.limit);
            self.used.fetch_update(Relaxed, Relaxed, add)
        };
        let reserved = reserve().or_else(|_| {
            self.collect();
            reserve()
        });
        reserved.map_err(|used| {
            let message = format!(
                "links and scratch hold {used} bytes and need {charged} more, but the limit is {}; \
                 raise ANYCCL_MEMORY_LIMIT, or destroy communicators that are no longer used",
                self.limit
            );
            Error::new(ErrorKind::System, message)
        })?;
        let (allocation, source) = make().inspect_err(|_| {
            self.used.fetch_sub(charged, Relaxed);
        })?;
        tracing::info!(target: "ALLOC", "{} bytes at {:#x}", allocation.bytes, allocation.device);
        Ok(Block {
            allocation,
            memory: Some(Memory {
                allocation,
                source,
                charged,
            }),
            retired: self.retired.clone(),
        })
    }

    fn free(&self, memory: Memory) {
        let allocation = &memory.allocation;
        // SAFETY: its block is dropped, and `collect` has seen that the device is quiet.
        let freed = unsafe {
            match &memory.source {
                Source::Allocated(kind) => self.context.free(*kind, allocation),
                Source::Mapped(_connection) => self.context.unmap_host(allocation.host),
                Source::Shared => self.context.release(allocation.device),
            }
        };
        if let Err(error) = freed {
            tracing::info!(target: "ALLOC", "cannot free {:#x}: {error}", allocation.device);
        }
        self.used.fetch_sub(memory.charged, Relaxed);
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if !self.collect() || Arc::strong_count(&self.retired) > 1 {
            // Work or a graph outlives every handle to the device, so what it uses must too.
            std::mem::forget((
                self.context.clone(),
                self.retired.clone(),
                self.activity.clone(),
            ));
        }
    }
}

impl Block {
    /// What it counts against the limit.
    pub fn charged(&self) -> u64 {
        self.memory.as_ref().map_or(0, |memory| memory.charged)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.retired.lock().extend(self.memory.take());
    }
}

fn on_device(device: u64, bytes: u64) -> Allocation {
    Allocation {
        device,
        host: 0,
        bytes,
    }
}
