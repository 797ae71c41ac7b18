//! Pinned buffers for programs that do not fit in a kernel's arguments. The pool grows instead of
//! waiting, since the kernels that hold its buffers may be waiting for this very launch.
//!
//! A prepared program stays in its buffers until another needs them, so a repeated call copies nothing.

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
    /// With their kernels' numbers of blocks.
    running: Vec<(Buffer, u32)>,
    /// The graph holds the other reference.
    in_graphs: Vec<(Buffer, Arc<()>)>,
}

#[derive(Clone, Copy)]
struct Buffer {
    /// On both the host and the device.
    address: u64,
    /// Device memory of the same size, or zero until a program has needed it.
    workspace: u64,
    /// The id of the program in it.
    holds: u64,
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
        program: &Program,
        run: impl FnOnce(&[u64]) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the stream is a live one of this GPU's.
        let capture = unsafe { entered.capture(stream) }?;
        let graph = capture
            .map(|capture| retain(entered, capture))
            .transpose()?;
        let (segments, id) = (program.segments(), program.id());
        let bytes = (RECEIPT_BYTES + size_of_val(segments)).next_power_of_two() as u64;
        let alloc = |kind, bytes| alloc(entered, kind, bytes);
        let mut buffer = (self.0.lock()).take(alloc, bytes, id, program.needs_workspace())?;
        // SAFETY: the buffer is large enough and aligned, and nothing else uses it.
        unsafe {
            let start = buffer.address as *mut u8;
            start.write_bytes(0, RECEIPT_BYTES);
            if id == 0 || buffer.holds != id {
                let words = start.add(RECEIPT_BYTES).cast::<u64>();
                words.copy_from_nonoverlapping(segments.as_ptr(), segments.len());
            }
        }
        buffer.holds = id;

        // A launch blocks while its stream's queue is full, so the lock must not be held.
        let launched = run(&program.staged_arguments(buffer.address, buffer.workspace));
        let mut pool = self.0.lock();
        let buffers = pool.by_size.entry(bytes).or_default();
        match (&launched, graph) {
            (Ok(()), Some(graph)) => buffers.in_graphs.push((buffer, graph)),
            (Ok(()), None) => buffers.running.push((buffer, program.grid().blocks)),
            (Err(_), _) => buffers.idle.push(buffer),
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
    /// Prefers a buffer that holds the program `id`, then an empty one, and then the longest idle.
    fn take(
        &mut self,
        alloc: impl Fn(MemoryKind, u64) -> Result<u64>,
        bytes: u64,
        id: u64,
        needs_workspace: bool,
    ) -> Result<Buffer> {
        let mut alloc = |kind, bytes| {
            alloc(kind, bytes).inspect(|&address| self.allocations.push((kind, address)))
        };
        let Buffers {
            idle,
            running,
            in_graphs,
        } = self.by_size.entry(bytes).or_default();
        let find = |idle: &[Buffer], id| idle.iter().rposition(|buffer| buffer.holds == id);
        if find(idle, id).is_none() {
            let returned = running.extract_if(.., |(buffer, blocks)| buffer.has_receipts(*blocks));
            idle.extend(returned.map(|(buffer, _)| buffer));
        }
        if idle.is_empty() {
            let returned = in_graphs.extract_if(.., |(_, graph)| Arc::get_mut(graph).is_some());
            idle.extend(returned.map(|(buffer, _)| buffer));
        }
        if idle.is_empty() {
            let slab_bytes = bytes.max(SLAB_BYTES);
            let slab = alloc(MemoryKind::Host, slab_bytes)?;
            idle.extend((0..slab_bytes / bytes).map(|index| Buffer {
                address: slab + index * bytes,
                workspace: 0,
                holds: 0,
            }));
        }
        let place = find(idle, id).or_else(|| find(idle, 0)).unwrap_or(0);
        if needs_workspace && idle[place].workspace == 0 {
            idle[place].workspace = alloc(MemoryKind::Device, bytes)?;
        }
        Ok(idle.remove(place))
    }
}

impl Buffer {
    fn has_receipts(&self, blocks: u32) -> bool {
        (0..blocks as usize).all(|block| {
            // SAFETY: a buffer starts with a receipt for each block.
            let receipt = unsafe { &*(self.address as *const AtomicU32).add(block) };
            // Acquires the block's last use of the buffer.
            receipt.load(Ordering::Acquire) != 0
        })
    }
}

/// A reference, whose other one the graph drops at its end.
fn retain(entered: &impl Streams, capture: Capture) -> Result<Arc<()>> {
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
    Ok(reference)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_program_finds_itself_staged_until_others_need_its_buffer() {
        const BYTES: u64 = SLAB_BYTES / 2;
        let (mut slab, mut pool) = (vec![1u32; SLAB_BYTES as usize / 4], Pool::default());
        let address = slab.as_mut_ptr() as u64;
        let found = [1, 2, 1, 2, 2, 1, 3, 1, 2].map(|id| {
            let buffer = pool.take(|_, _| Ok(address), BYTES, id, false).unwrap();
            let running = &mut pool.by_size.get_mut(&BYTES).unwrap().running;
            running.push((
                Buffer {
                    holds: id,
                    ..buffer
                },
                1,
            ));
            buffer.holds
        });
        assert_eq!(found, [0, 0, 1, 2, 2, 1, 2, 1, 3]);
        assert_eq!(pool.allocations.len(), 1);
    }
}
