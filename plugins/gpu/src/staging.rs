//! Pinned buffers for programs that do not fit in a kernel's arguments. The pool grows instead of
//! waiting, since the kernels that hold its buffers may be waiting for this very launch.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyccl_kernel::Program;
use anyccl_kernel::layout::RECEIPT_BYTES;
use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::{Callback, MemoryKind, Stream};
use parking_lot::Mutex;

use crate::{Capture, Memory, Streams, alloc};

/// Pinning is slow, so smaller buffers are cut from allocations of this size.
const SLAB_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct Staging(Mutex<Pool>);

#[derive(Default)]
struct Pool {
    /// Sizes are powers of two.
    by_size: BTreeMap<u64, Buffers>,
    allocations: Vec<(MemoryKind, u64)>,
}

#[derive(Default)]
struct Buffers {
    idle: Vec<Buffer>,
    in_use: Vec<(Buffer, User)>,
}

#[derive(Clone, Copy)]
struct Buffer {
    /// On both the host and the device.
    address: u64,
    /// Device memory of the same size, or zero until a program has needed it.
    workspace: u64,
}

enum User {
    Kernel {
        blocks: u32,
    },
    /// The graph holds the other reference.
    Graph(Arc<()>),
}

impl Staging {
    /// Stages a program, and has `run` launch the kernel with the arguments that find it.
    ///
    /// # Safety
    ///
    /// The stream must be live, and the one that `run` launches on.
    pub unsafe fn launch(
        &self,
        entered: &(impl Memory + Streams),
        stream: Stream,
        program: &mut Program,
        run: impl FnOnce(&[u64]) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the stream is a live one of this GPU's.
        let user = match unsafe { entered.capture(stream) }? {
            Some(capture) => User::graph(entered, capture)?,
            None => User::Kernel {
                blocks: program.grid().blocks,
            },
        };
        let segments = program.segments();
        let bytes = (RECEIPT_BYTES + size_of_val(segments)).next_power_of_two() as u64;
        let needs_workspace = program.needs_workspace();
        let buffer = self.0.lock().take(entered, bytes, needs_workspace)?;
        // SAFETY: the buffer is large enough and aligned, and nothing else uses it.
        unsafe {
            let start = buffer.address as *mut u8;
            start.write_bytes(0, RECEIPT_BYTES);
            let words = start.add(RECEIPT_BYTES).cast::<u64>();
            words.copy_from_nonoverlapping(segments.as_ptr(), segments.len());
        }

        // A launch blocks while its stream's queue is full, so the lock must not be held.
        let launched = run(program.staged_arguments(buffer.address, buffer.workspace));
        let mut pool = self.0.lock();
        let buffers = pool.by_size.entry(bytes).or_default();
        match launched {
            Ok(()) => buffers.in_use.push((buffer, user)),
            Err(_) => buffers.idle.push(buffer),
        }
        launched
    }

    /// # Safety
    ///
    /// No kernel that was staged may run any more.
    pub unsafe fn free(&self, entered: &impl Memory) {
        for (kind, address) in std::mem::take(&mut *self.0.lock()).allocations {
            // SAFETY: the pool allocated it, and no staged kernel can still run. A failure leaves
            // nothing else to try.
            let _ = unsafe { entered.free(kind, address) };
        }
    }
}

impl Pool {
    fn take(&mut self, entered: &impl Memory, bytes: u64, needs_workspace: bool) -> Result<Buffer> {
        let mut alloc = |kind, bytes| {
            alloc(entered, kind, bytes).inspect(|&address| self.allocations.push((kind, address)))
        };
        let Buffers { idle, in_use } = self.by_size.entry(bytes).or_default();
        if idle.is_empty() {
            let returned = in_use.extract_if(.., |(buffer, user)| user.is_done(buffer));
            idle.extend(returned.map(|(buffer, _)| buffer));
        }
        if idle.is_empty() {
            let slab_bytes = bytes.max(SLAB_BYTES);
            let slab = alloc(MemoryKind::Host, slab_bytes)?;
            idle.extend((0..slab_bytes / bytes).map(|index| Buffer {
                address: slab + index * bytes,
                workspace: 0,
            }));
        }
        let last = idle.len() - 1;
        if needs_workspace && idle[last].workspace == 0 {
            idle[last].workspace = alloc(MemoryKind::Device, bytes)?;
        }
        Ok(idle.remove(last))
    }
}

impl User {
    fn graph(entered: &impl Streams, capture: Capture) -> Result<Self> {
        // The runtime forbids calling it from here, and the pool may be gone by then.
        unsafe extern "C" fn release(reference: *mut c_void) {
            // SAFETY: it comes from `into_raw` below, and is released once.
            drop(unsafe { Arc::from_raw(reference.cast::<()>()) });
        }
        let reference = Arc::new(());
        let callback = Callback {
            function: release,
            data: Arc::into_raw(reference.clone()).cast_mut().cast(),
        };
        // SAFETY: the capture is in progress, and any thread may drop an `Arc`.
        unsafe { entered.retain(capture, callback) }?;
        Ok(Self::Graph(reference))
    }

    fn is_done(&mut self, buffer: &Buffer) -> bool {
        match self {
            Self::Graph(reference) => Arc::get_mut(reference).is_some(),
            Self::Kernel { blocks } => (0..*blocks as usize).all(|block| {
                // SAFETY: a buffer starts with a receipt for each block.
                let receipt = unsafe { &*(buffer.address as *const AtomicU32).add(block) };
                // Acquires the block's last use of the buffer.
                receipt.load(Ordering::Acquire) != 0
            }),
        }
    }
}
