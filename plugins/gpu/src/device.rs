//! The plugin interface, in terms of a runtime's calls.

use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_kernel::layout::{MAX_BLOCKS, ServeArguments};
use anyccl_kernel::{Program, ReduceArguments};
use anyccl_plugin_api::abi::{
    self, Allocation, Callback, DeviceProperties, Event, Flag, LaunchArguments, MemoryKind,
    Reduction, Relocation, Stream, Submission,
};
use anyccl_plugin_api::{
    Addresses, Device, DmaBuf, Error, Features, Float8, Fused, Graphs, Host, OneSided, Options,
    PluginOption, Prepared, Relocatable, Result, Vendor, VendorSuspension,
};
use anyccl_vendor::{Communicator, Library};

use crate::gpu::Gpu;
use crate::{Capture, Context, Memory, Streams, Verb, When, alloc};

/// An open GPU, with every capability.
pub struct GpuDevice<C: Context> {
    pub(crate) gpu: Arc<Gpu<C>>,
    blocks: u32,
    library: Library,
    native_float8: u32,
    /// Set before any work is enqueued, so relaxed ordering is enough.
    is_fnuz: AtomicBool,
}

/// Defines methods that are one call of the runtime's.
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $call:ident$passed:tt;)*) => {$(
        unsafe fn $name(&self, $($argument: $type),*) -> Result<$result> {
            // SAFETY: the handles are live ones of this GPU's, which is entered, and any address
            // outlives the work.
            unsafe { self.enter()?.$call$passed }
        }
    )*};
}

impl<C: Context> Device for GpuDevice<C> {
    fn count() -> Result<u32> {
        C::count()
    }

    fn current() -> Option<u32> {
        C::current()
    }

    fn is_loaded() -> bool {
        C::is_loaded()
    }

    fn open(host: &Host, ordinal: u32) -> Result<Self> {
        let most = MAX_BLOCKS as u32;
        let blocks = host.setting("blocks")?.unwrap_or(most);
        if !(1..=most).contains(&blocks) {
            return Err(Error::invalid(format!(
                "option blocks is {blocks}, but must be 1 to {most}"
            )));
        }
        let gpu = Gpu::<C>::open(host, ordinal)?;
        let blocks = blocks.min(gpu.multiprocessors);
        let own = gpu.clone();
        let library = Library::new(C::LIBRARY, host, move || own.context.make_current())?;
        Ok(Self {
            native_float8: gpu.context.native_float8(host)?,
            is_fnuz: AtomicBool::new(false),
            gpu,
            blocks,
            library,
        })
    }

    fn properties(&self) -> Result<DeviceProperties> {
        Ok(self.gpu.context.hardware()?.properties(self.blocks))
    }

    fn make_current(&self) -> Result<()> {
        self.gpu.context.make_current()
    }

    fn alloc(&self, kind: MemoryKind, bytes: u64) -> Result<Allocation> {
        let device = alloc(&self.enter()?, kind, bytes)?;
        let host = if kind == MemoryKind::Host { device } else { 0 };
        Ok(Allocation {
            device,
            host,
            bytes,
        })
    }

    unsafe fn map_host(&self, host: *mut c_void, bytes: u64) -> Result<u64> {
        let entered = self.enter()?;
        // SAFETY: the range stays mapped until `unmap_host`, and is unpinned here only if no work
        // can have seen it.
        let registered = unsafe {
            entered.register(host, bytes as usize).and_then(|()| {
                entered.registered_address(host).inspect_err(|_| {
                    let _ = entered.unregister(host);
                })
            })
        };
        registered.map_err(|error| {
            Error::failed(format!(
                "cannot pin {bytes} bytes of host memory for the GPU: {error}"
            ))
        })
    }

    fn stream_create(&self) -> Result<Stream> {
        self.enter()?.stream_create()
    }

    fn event_create(&self) -> Result<Event> {
        self.enter()?.event_create()
    }

    unsafe fn copy(&self, stream: Stream, destination: u64, source: u64, bytes: u64) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let entered = self.enter()?;
        let to = entered.kernel_address(destination)?;
        // Our kernel copies wherever it can. A runtime blocks the caller on a copy between host
        // buffers, loads its own kernels lazily, and shares its copy queues between streams.
        if let Some((to, from)) = to.zip(entered.kernel_address(source)?) {
            let arguments = ReduceArguments::copy(to, from, bytes);
            // SAFETY: the stream is live, and both ranges stay valid until the copy has run. The
            // kernel gets the same ranges by their device addresses.
            return unsafe { self.gpu.reduce(&entered, stream, &arguments) };
        }
        // SAFETY: the stream is live, and both ranges stay valid until the copy has run.
        unsafe { entered.copy(stream, destination, source, bytes as usize) }
    }

    unsafe fn reduce(&self, stream: Stream, reduction: &Reduction) -> Result<()> {
        let Some(mut arguments) = ReduceArguments::new(reduction)? else {
            return Ok(());
        };
        if self.is_fnuz.load(Relaxed) {
            arguments.recipe.use_fnuz();
        }
        // SAFETY: the stream is live, and the arguments hold only the reduction's addresses, which
        // outlive it.
        unsafe { self.gpu.reduce(&self.enter()?, stream, &arguments) }
    }

    forward! {
        free(kind: MemoryKind, allocation: &Allocation) -> () = free(kind, allocation.device);
        unmap_host(host: *mut c_void) -> () = unregister(host);
        stream_destroy(stream: Stream) -> () = stream_destroy(stream);
        stream_synchronize(stream: Stream) -> () = stream_synchronize(stream);
        event_destroy(event: Event) -> () = event_destroy(event);
        event_record(event: Event, stream: Stream) -> () = event_record(event, stream, When::Now);
        event_query(event: Event) -> bool = event_query(event);
        event_wait(event: Event, stream: Stream) -> () = event_wait(event, stream, When::Now);
        write_flags(stream: Stream, flags: &[Flag]) -> () = enqueue_flags(stream, Verb::Write, flags);
        wait_flags(stream: Stream, flags: &[Flag]) -> () = enqueue_flags(stream, Verb::Wait, flags);
    }
}

impl<C: Context> Vendor for GpuDevice<C> {
    type Library = Library;

    fn library(&self) -> &Library {
        &self.library
    }
}

impl<C: Context> VendorSuspension for GpuDevice<C> {
    fn suspend(communicator: &Communicator) -> Result<()> {
        communicator.suspend()
    }

    fn resume(communicator: &Communicator) -> Result<()> {
        communicator.resume()
    }
}

impl<C: Context> Fused for GpuDevice<C> {
    unsafe fn launch(&self, stream: Stream, submission: &Submission) -> Result<()> {
        // SAFETY: with no relocations, the two contracts are the same.
        unsafe { self.launch_relocatable(stream, submission, &[]) }
    }
}

impl<C: Context> Relocatable for GpuDevice<C> {
    unsafe fn launch_relocatable(
        &self,
        stream: Stream,
        submission: &Submission,
        relocations: &[Relocation],
    ) -> Result<()> {
        // SAFETY: the submission's arrays have the lengths that it states, its addresses outlive
        // the kernel, and the stream is live.
        unsafe {
            let program = self.program(submission, relocations, &[])?;
            self.gpu.execute(stream, &program)
        }
    }
}

impl<C: Context> Prepared for GpuDevice<C> {
    type Launch = Program;

    unsafe fn prepare(&self, submission: &Submission, buffers: &[u8]) -> Result<Program> {
        // SAFETY: the submission's arrays have the lengths that it states.
        unsafe { self.program(submission, &[], buffers) }
    }

    unsafe fn launch_prepared(
        &self,
        stream: Stream,
        program: &mut Program,
        arguments: &LaunchArguments,
    ) -> Result<()> {
        program.set(arguments);
        // SAFETY: the shifted addresses outlive the kernel, and the stream is live.
        unsafe { self.gpu.execute(stream, program) }
    }
}

impl<C: Context> GpuDevice<C> {
    /// # Safety
    ///
    /// The submission's arrays must have the lengths that it states.
    unsafe fn program(
        &self,
        submission: &Submission,
        relocations: &[Relocation],
        buffers: &[u8],
    ) -> Result<Program> {
        // A busy block fills a multiprocessor.
        let room = self.gpu.multiprocessors / submission.sharers.max(1);
        let (blocks, is_fnuz) = (self.blocks.min(room), self.is_fnuz.load(Relaxed));
        // SAFETY: the arrays have their lengths.
        unsafe { Program::new(submission, relocations, buffers, blocks, is_fnuz) }
    }
}

impl<C: Context> OneSided for GpuDevice<C> {
    unsafe fn serve(&self, stream: Stream, mailbox: u64, health: u64, ticket: u64) -> Result<()> {
        let arguments = ServeArguments {
            mailbox,
            health,
            ticket,
        };
        // SAFETY: the stream is live, and the core keeps all that the call uses.
        unsafe { self.gpu.serve(stream, &arguments) }
    }
}

impl<C: Context> Addresses for GpuDevice<C> {
    fn is_device_memory(address: u64) -> bool {
        C::is_device_memory(address)
    }
}

impl<C: Context> Float8 for GpuDevice<C> {
    fn use_native(&self) -> Result<u32> {
        let format = self.native_float8;
        self.is_fnuz.store(format == abi::FLOAT8_FNUZ, Relaxed);
        Ok(format)
    }
}

impl<C: Context> Options for GpuDevice<C> {
    const OPTIONS: &[PluginOption] = C::OPTIONS;
}

impl<C: Context> Features for GpuDevice<C> {
    const FLAGS: u64 = anyccl_kernel::FEATURES | abi::FEATURE_CAPTURES_WAITS;
}

impl<C: Context> Graphs for GpuDevice<C> {
    unsafe fn capture_id(&self, stream: Stream) -> Result<u64> {
        // SAFETY: the stream is a live one of this GPU's.
        let capture = unsafe { self.enter()?.capture(stream) }?;
        Ok(capture.map_or(0, |capture| capture.id))
    }

    unsafe fn retain(&self, stream: Stream, release: Callback) -> Result<()> {
        let entered = self.enter()?;
        // SAFETY: the stream is a live one of this GPU's.
        let capture = unsafe { entered.capture(stream) }?.ok_or_else(Capture::missing)?;
        // SAFETY: the capture is in progress, and any thread may call a `Callback`.
        unsafe { entered.retain(capture, release) }
    }

    forward! {
        record_on_replay(event: Event, stream: Stream) -> () =
            event_record(event, stream, When::OnReplay);
        wait_on_replay(event: Event, stream: Stream) -> () =
            event_wait(event, stream, When::OnReplay);
    }
}

impl<C: Context> DmaBuf for GpuDevice<C> {
    fn export(&self, address: u64, bytes: u64) -> Result<(OwnedFd, u64)> {
        if bytes == 0 || address.checked_add(bytes).is_none_or(|end| end > 1 << 63) {
            return Err(Error::invalid(format!(
                "{bytes} bytes at {address:#x} are no range to export"
            )));
        }
        let exported = self.enter()?.dma_buf(address, bytes as usize);
        exported.map_err(|error| {
            Error::failed(format!(
                "cannot export {bytes} bytes at {address:#x} as a dma-buf: {error}; \
                 it takes device memory, and a kernel driver with dma-buf support"
            ))
        })
    }
}

impl<C: Context> GpuDevice<C> {
    pub(crate) fn enter(&self) -> Result<C::Entered<'_>> {
        self.gpu.context.enter()
    }
}
