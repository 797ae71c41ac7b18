//! Has the processor do the reductions of the types that a device lacks.
//!
//! The device's stream copies the sources to host memory and raises a flag. A stream of the host's
//! waits for that, reduces, and raises another, after which the device copies the results back.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use anyccl_host::{DeviceContext, DeviceSlice, LiveStream, OwnedEvent, OwnedStream, Result};
use anyccl_plugin_api::abi::{FLAG_RELEASED, MAX_OPERANDS, OPERAND_WIDE, Reduction, Span};
use anyccl_process::Backoff;
use anyccl_scheduler::Block;

use super::Device;

/// The room for one operand. A longer reduction goes in pieces.
const OPERAND_BYTES: u64 = 256 << 10;
const HEADER_BYTES: u64 = 4096;

/// Serves one communicator. Its reductions follow each other, so they can share the memory.
pub(crate) struct HostReducer {
    device: Arc<DeviceContext>,
    host: Arc<DeviceContext>,
    stream: OwnedStream,
    /// Follows the work of `stream`.
    end: OwnedEvent,
    /// The `Header`, the sources and the destinations.
    memory: Block,
    /// The number of pieces so far. The queue's lock orders it.
    pieces: AtomicU64,
}

#[repr(C)]
struct Header {
    /// The last piece whose sources have arrived, and the last that is reduced.
    arrived: AtomicU64,
    reduced: AtomicU64,
    scale: u64,
}

impl HostReducer {
    pub fn new(device: &Device, host: &Device) -> Result<Self> {
        let bytes = HEADER_BYTES + 2 * MAX_OPERANDS as u64 * OPERAND_BYTES;
        Ok(Self {
            device: device.context().clone(),
            host: host.context().clone(),
            stream: host.stream()?,
            end: host.context().event()?,
            memory: device.arena().alloc_host(bytes, HEADER_BYTES)?,
            pieces: AtomicU64::new(0),
        })
    }

    /// # Safety
    ///
    /// The operands must stay valid until `stream` has passed the reduction.
    pub unsafe fn reduce(&self, stream: LiveStream, reduction: &Reduction) -> Result<()> {
        let most = OPERAND_BYTES / reduction.arithmetic.data_type.accumulator().bytes();
        let mut starts = (0..reduction.count).step_by(most as usize);
        starts.try_for_each(|start| {
            let count = most.min(reduction.count - start);
            // SAFETY: the piece lies within the operands, which outlive the work.
            unsafe { self.reduce_piece(stream, reduction, start, count) }
        })
    }

    /// # Safety
    ///
    /// Those elements of each operand must stay valid until `stream` has passed them.
    unsafe fn reduce_piece(
        &self,
        stream: LiveStream,
        whole: &Reduction,
        start: u64,
        count: u64,
    ) -> Result<()> {
        let data_type = whole.arithmetic.data_type;
        let accumulator = data_type.accumulator().bytes();
        let allocation = self.memory.allocation;
        let on_device = self.memory.slice();
        // SAFETY: `self` keeps the block until its stream is idle, and the device's work keeps it
        // from being freed.
        let (on_host, host_stream) = unsafe {
            let all = DeviceSlice::new(allocation.host, allocation.bytes);
            (all, LiveStream::new(self.stream.raw()))
        };
        // Gives an operand's piece and its place in host memory, which the span then names.
        let stage = |span: &mut Span, place: usize| {
            let width = match span.flags & OPERAND_WIDE {
                0 => data_type.bytes(),
                _ => accumulator,
            };
            // SAFETY: the piece is valid until the stream has passed its copy.
            let own = unsafe { DeviceSlice::new(span.address + start * width, count * width) };
            let offset = HEADER_BYTES + place as u64 * OPERAND_BYTES;
            span.address = allocation.host + offset;
            (own, on_device.slice(offset, own.bytes()))
        };

        let mut piece = Reduction { count, ..*whole };
        let sources = &mut piece.sources[..piece.source_count as usize];
        for (place, source) in sources.iter_mut().enumerate() {
            let (own, staged) = stage(source, place);
            self.device.copy(stream, staged, own)?;
        }
        if piece.arithmetic.scale_address != 0 {
            let (offset, bytes) = (offset_of!(Header, scale) as u64, data_type.bytes());
            // SAFETY: the scalar is an operand, and has the reduction's type.
            let scale = unsafe { DeviceSlice::new(piece.arithmetic.scale_address, bytes) };
            (self.device).copy(stream, on_device.slice(offset, bytes), scale)?;
            piece.arithmetic.scale_address = allocation.host + offset;
        }
        let destinations = piece.destinations[..piece.destination_count as usize].iter_mut();
        let results = Vec::from_iter(destinations.zip(MAX_OPERANDS..).map(|(d, at)| stage(d, at)));

        let number = self.pieces.fetch_add(1, Relaxed) + 1;
        let flag = |all: DeviceSlice, offset: usize| [all.slice(offset as u64, 8).flag(number)];
        let [arrived, reduced] = [offset_of!(Header, arrived), offset_of!(Header, reduced)];
        self.host.wait_flags(host_stream, &flag(on_host, arrived))?;
        // SAFETY: every operand lies in the block, and the flags keep the device away meanwhile.
        unsafe { self.host.reduce(host_stream, &piece) }?;
        self.host
            .write_flags(host_stream, &flag(on_host, reduced))?;
        self.device.write_flags(stream, &flag(on_device, arrived))?;
        self.device.wait_flags(stream, &flag(on_device, reduced))?;
        (results.into_iter()).try_for_each(|(own, staged)| self.device.copy(stream, own, staged))
    }
}

impl Drop for HostReducer {
    /// Work is left only after a failure, when the device may be far behind, or may never go on.
    fn drop(&mut self) {
        // SAFETY: the block starts with a header, and the stream lives as long as `self`.
        let (header, stream) = unsafe {
            let header = &*(self.memory.allocation.host as *const Header);
            (header, LiveStream::new(self.stream.raw()))
        };
        let mut backoff = Backoff::default();
        let is_marked = self.end.record(stream).is_ok();
        // The device may lower the flag again. Neither store publishes any data.
        header.arrived.store(FLAG_RELEASED, Release);
        while is_marked && self.end.is_reached() == Ok(false) {
            header.arrived.store(FLAG_RELEASED, Release);
            backoff.pause();
        }
        header.reduced.store(FLAG_RELEASED, Release);
    }
}
