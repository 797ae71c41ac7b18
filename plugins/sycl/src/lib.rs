//! The `sycl` device: Intel's GPUs, or the CPU device of Intel's runtime.
//!
//! An address is a USM pointer, and a stream is a `sycl::queue*`. SYCL has no default queue, so
//! stream zero is one of the plugin's own.

mod bridge;
mod context;
mod kernels;
mod waits;

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use anyccl_plugin_api::abi::{
    Allocation, DEVICE_IS_TIME_SLICED, DataType, DeviceCosts, DeviceLimits, DeviceProperties,
    Event, FEATURE_WEIGHTS, Flag, LIMIT_NO_MAPPING, MemoryKind, Reduction, Stream, Text,
};
use anyccl_plugin_api::{
    Costs, Device, Error, Features, Host, Limits, Options, PluginOption, Result, export_device,
};
use parking_lot::Mutex;

use bridge::{Bridge, Handle};
use context::{Context, Marker, Queue};
use kernels::{Arguments, Kernel};
use waits::Waits;

export_device!("sycl", Sycl; context, costs, features, limits, options);

/// An open SYCL device.
pub struct Sycl {
    default_queue: Queue,
    waits: Waits,
    context: Arc<Context>,
    ordinal: u32,
    limits: DeviceLimits,
}

/// What an `Event` points to: its last recording. No runtime is called under the lock.
type Recording = Mutex<Option<Arc<Marker>>>;

/// A launch has a multiple of this many work-items, so that the runtime can make large groups.
const ITEMS_A_GROUP: u64 = 256;

impl Options for Sycl {
    const OPTIONS: &[PluginOption] = &[
        PluginOption::choice(
            c"f64",
            c"auto,off",
            c"`off` leaves reductions of f64 to the processor. Unset: `auto`, as the device allows",
        ),
        PluginOption::choice(
            c"mapping",
            c"auto,off",
            c"`off` keeps the device from memory that the runtime did not allocate, and so from \
              `shm`. Unset: `auto`, as the device allows",
        ),
        PluginOption::integer(
            c"waiting_streams",
            c"How many streams may wait for peers at once, from 2 up, or 0 for any number. \
              Unset: 2 on Level Zero, and 0 on OpenCL",
        ),
    ];
}

impl Features for Sycl {
    const FLAGS: u64 = FEATURE_WEIGHTS;
}

impl Limits for Sycl {
    fn limits(&self) -> Result<DeviceLimits> {
        Ok(self.limits)
    }
}

/// As on the CPU device, where each command takes about 10 us and a wait has several.
impl Costs for Sycl {
    fn costs(&self) -> Result<DeviceCosts> {
        Ok(DeviceCosts {
            launch_ns: 40_000,
            work_ns: 10_000,
            flags_ns: 25_000,
            ..DeviceCosts::default()
        })
    }
}

impl anyccl_plugin_api::Context for Sycl {
    unsafe fn open_in(host: &Host, ordinal: u32, native: NonNull<c_void>) -> Result<Self> {
        // SAFETY: the runtime's context is a `sycl::context`.
        let context = unsafe { Context::new(ordinal, Handle(native.as_ptr() as usize)) }?;
        Self::new(host, ordinal, context)
    }
}

impl Device for Sycl {
    fn count() -> Result<u32> {
        match Bridge::get()?.devices()? {
            (0, _) => Err(Error::unavailable(
                "the SYCL runtime finds no device; check the GPU's driver and \
                 ONEAPI_DEVICE_SELECTOR",
            )),
            (count, _) => Ok(count),
        }
    }

    /// SYCL programs name a device in each queue, and have no current one.
    fn current() -> Option<u32> {
        None
    }

    fn is_loaded() -> bool {
        Bridge::application_has_gpu()
    }

    fn open(host: &Host, ordinal: u32) -> Result<Self> {
        Self::new(host, ordinal, Context::shared(ordinal)?)
    }

    fn properties(&self) -> Result<DeviceProperties> {
        let device = &self.context.description;
        let [name, pci_address] = [device.name, device.pci_address].map(|bytes| Text { bytes });
        let id = match u128::from_be_bytes(device.uuid) {
            0 => format!("{name} {}", self.ordinal),
            uuid => format!("{uuid:032x}"),
        };
        // A GPU's are guesses: a small card's memory, and 16 lanes of PCIe 4.
        let (flags, lane_speed, host_speed) = match device.is_gpu {
            true => (DEVICE_IS_TIME_SLICED, 100_000_000_000, 20_000_000_000),
            false => (0, 4_000_000_000, 4_000_000_000),
        };
        Ok(DeviceProperties {
            name,
            id: id.as_str().into(),
            pci_address,
            flags,
            // Each launch takes the whole device.
            lanes: 1,
            lane_speed,
            host_speed,
            peer_speed: 0,
        })
    }

    fn make_current(&self) -> Result<()> {
        Ok(())
    }

    fn alloc(&self, kind: MemoryKind, bytes: u64) -> Result<Allocation> {
        let device = self.context.alloc(kind, bytes)?;
        let host = if kind == MemoryKind::Host { device } else { 0 };
        Ok(Allocation {
            device,
            host,
            bytes,
        })
    }

    unsafe fn free(&self, _: MemoryKind, allocation: &Allocation) -> Result<()> {
        // SAFETY: `alloc` made the allocation, and no work uses it any more.
        unsafe { self.bridge().free(self.context.device, allocation.device) }
    }

    unsafe fn map_host(&self, host: *mut c_void, bytes: u64) -> Result<u64> {
        if self.must_register()? {
            // SAFETY: these are whole pages, which stay until `unmap_host`.
            unsafe { (self.bridge()).register_memory(self.context.device, host, bytes) }?;
        }
        Ok(host as u64)
    }

    unsafe fn unmap_host(&self, host: *mut c_void) -> Result<()> {
        if self.must_register()? {
            // SAFETY: `map_host` registered it, and no work uses it any more.
            unsafe { self.bridge().unregister_memory(self.context.device, host) }?;
        }
        Ok(())
    }

    fn stream_create(&self) -> Result<Stream> {
        Ok(Stream(ManuallyDrop::new(self.context.queue()?).1.0))
    }

    unsafe fn stream_destroy(&self, stream: Stream) -> Result<()> {
        if stream.0 == 0 {
            return Err(Error::invalid("the default stream cannot be destroyed"));
        }
        // SAFETY: `stream_create` made the queue, and the caller is done with it.
        unsafe { self.bridge().queue_destroy(Handle(stream.0)) }
    }

    /// Level Zero's `queue::wait` locks the queue, which would hold up other threads' calls.
    unsafe fn stream_synchronize(&self, stream: Stream) -> Result<()> {
        self.waits.status()?;
        // SAFETY: the stream is live, and so is the marker until the wait is over.
        unsafe {
            let end = self.context.mark(self.queue(stream)?)?;
            self.bridge().event_synchronize(end.1)
        }
    }

    fn event_create(&self) -> Result<Event> {
        Ok(Event(Box::into_raw(Box::<Recording>::default()) as usize))
    }

    unsafe fn event_destroy(&self, event: Event) -> Result<()> {
        // SAFETY: `event_create` made the box, and the caller is done with it.
        drop(unsafe { Box::from_raw(event.0 as *mut Recording) });
        Ok(())
    }

    unsafe fn event_record(&self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: the event and the stream are live.
        let (recording, marker) =
            unsafe { (recording(event), self.context.mark(self.queue(stream)?)?) };
        let earlier = recording.lock().replace(Arc::new(marker));
        drop(earlier);
        Ok(())
    }

    unsafe fn event_query(&self, event: Event) -> Result<bool> {
        self.waits.status()?;
        let mut is_reached = true;
        // SAFETY: the event is live, and the clone keeps its marker.
        unsafe {
            let marker = recording(event).lock().clone();
            if let Some(marker) = marker {
                self.bridge().event_query(marker.1, &mut is_reached)?;
            }
        }
        Ok(is_reached)
    }

    unsafe fn event_wait(&self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: the event and the stream are live, and the clone keeps the marker.
        unsafe {
            let (queue, marker) = (self.queue(stream)?, recording(event).lock().clone());
            marker.map_or(Ok(()), |marker| self.bridge().event_wait(queue, marker.1))
        }
    }

    unsafe fn copy(&self, stream: Stream, destination: u64, source: u64, bytes: u64) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the stream is live, and the ranges are valid until the copy has run.
        unsafe { (self.bridge()).copy(self.queue(stream)?, destination, source, bytes) }
    }

    unsafe fn reduce(&self, stream: Stream, reduction: &Reduction) -> Result<()> {
        let data_type = reduction.arithmetic.data_type;
        if !self.limits.reduces(data_type) {
            let message = format!("this SYCL device has no {}", data_type.name());
            return Err(Error::unsupported(message));
        }
        let arguments = Arguments::new(reduction)?;
        // SAFETY: the stream is live, `Arguments` is that of each reducing kernel, and the operands
        // are valid until the reduction has run.
        unsafe {
            if let Some(mut copies) = arguments.copies() {
                return copies.try_for_each(|[to, from, bytes]| self.copy(stream, to, from, bytes));
            }
            let (queue, kernel) = (self.queue(stream)?, Kernel::reducing(data_type));
            arguments.launches().try_for_each(|part| {
                let items = part.count.next_multiple_of(ITEMS_A_GROUP);
                self.context.launch(queue, kernel, &part, items)
            })
        }
    }

    unsafe fn write_flags(&self, stream: Stream, flags: &[Flag]) -> Result<()> {
        // SAFETY: the stream is live, and the flags are valid until they are written.
        unsafe {
            let queue = self.queue(stream)?;
            self.context.store_flags(queue, flags)?;
            self.bridge().flush(queue)
        }
    }

    unsafe fn wait_flags(&self, stream: Stream, flags: &[Flag]) -> Result<()> {
        if flags.is_empty() {
            return Ok(());
        }
        // SAFETY: the stream is live, and the flags are valid until they are reached.
        unsafe { self.waits.enqueue(self.queue(stream)?, flags) }
    }
}

impl Sycl {
    fn new(host: &Host, ordinal: u32, context: Arc<Context>) -> Result<Self> {
        let device = &context.description;
        let can_map = device.reaches_all_memory || device.registers_memory;
        let (has_f64, maps) = (is_allowed(host, "f64")?, is_allowed(host, "mapping")?);
        // Level Zero waits in the GPU's engine, which a process's queues may share, so it gets the
        // fewest that the core can do with. OpenCL's drivers keep the commands on the host instead.
        let usual = if device.is_level_zero { 2 } else { 0 };
        let waiting_streams = host.setting("waiting_streams")?.unwrap_or(usual);
        if waiting_streams == 1 {
            return Err(Error::invalid(
                "option waiting_streams is 1, but must be 0, or 2 or more",
            ));
        }
        let limits = DeviceLimits {
            lacking_types: u64::from(!(has_f64 && device.has_f64)) << DataType::F64 as u32,
            flags: if maps && can_map { 0 } else { LIMIT_NO_MAPPING },
            waiting_streams,
        };
        Ok(Self {
            default_queue: context.queue()?,
            waits: Waits::new(context.clone())?,
            context,
            ordinal,
            limits,
        })
    }

    fn bridge(&self) -> &'static Bridge {
        self.context.bridge
    }

    /// Whether host memory must be registered before the device can reach it.
    fn must_register(&self) -> Result<bool> {
        match self.limits.maps_host() {
            true => Ok(!self.context.description.reaches_all_memory),
            false => Err(Error::unsupported(
                "this SYCL device reaches only host memory that the runtime has allocated",
            )),
        }
    }

    /// # Safety
    ///
    /// The stream must be zero or a live `sycl::queue`.
    unsafe fn queue(&self, stream: Stream) -> Result<Handle> {
        if stream.0 == 0 {
            return Ok(self.default_queue.1);
        }
        let (queue, mut fits) = (Handle(stream.0), false);
        // SAFETY: the queue is live.
        unsafe { (self.bridge()).queue_fits(self.context.device, queue, &mut fits) }?;
        fits.then_some(queue).ok_or_else(|| {
            Error::invalid(format!(
                "the sycl::queue is of another device or context than this rank's, sycl:{}; \
                 make it in the platform's default context, or open the device in the queue's",
                self.ordinal
            ))
        })
    }
}

fn is_allowed(host: &Host, option: &str) -> Result<bool> {
    match host.setting::<String>(option)?.as_deref() {
        None | Some("auto") => Ok(true),
        Some("off") => Ok(false),
        Some(other) => Err(Error::invalid(format!(
            "option {option} is {other:?}, but must be auto or off"
        ))),
    }
}

/// The state of a live event.
unsafe fn recording<'a>(event: Event) -> &'a Recording {
    // SAFETY: an event is the box that `event_create` made.
    unsafe { &*(event.0 as *const Recording) }
}
