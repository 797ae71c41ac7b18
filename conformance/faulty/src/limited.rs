//! A device that lacks all that the table `limits` can name, and fails when it is asked for more.
//!
//! It has no `f16` or `f64`, maps no host memory, and can hold two streams. Its streams are those of
//! the `cpu` device, and any handle but null is a context for it.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_cpu::Cpu;
use anyccl_plugin_api::abi::*;
use anyccl_plugin_api::{Context, Costs, Device, Error, Host, Limits, Result, export_device};

use crate::Fault::*;

export_device!("limited", Limited; context, costs, limits);

const WAITING_STREAMS: u32 = 2;

struct Limited {
    cpu: Cpu,
    ordinal: u32,
    default_stream: Stream,
    /// Streams that have been given a wait, each with an event that follows its last.
    waiting: Mutex<Vec<(Stream, Event)>>,
    /// The address of the application's context, or zero.
    native: usize,
}

/// Defines methods that pass the call on, with the default stream replaced.
macro_rules! delegate {
    ($(
        [$($safety:tt)?] $name:ident($($before:ident: $first:ty,)* $(@$stream:ident)?
            $(, $after:ident: $last:ty)*) -> $result:ty;
    )*) => {$(
        $($safety)? fn $name(&self, $($before: $first,)* $($stream: Stream,)? $($after: $last),*)
        -> Result<$result> {
            // SAFETY: the handles and addresses are the inner CPU device's own.
            $($safety)? { self.cpu.$name($($before,)* $(self.inner($stream),)? $($after),*) }
        }
    )*};
}

impl Device for Limited {
    fn count() -> Result<u32> {
        Ok(2)
    }

    fn current() -> Option<u32> {
        None
    }

    fn open(host: &Host, ordinal: u32) -> Result<Self> {
        Self::new(host, ordinal, 0)
    }

    fn properties(&self) -> Result<DeviceProperties> {
        let mut properties = self.cpu.properties()?;
        properties.flags &= !DEVICE_IS_HOST;
        properties.name = format!("limited in context {:#x}", self.native)
            .as_str()
            .into();
        properties.id = self.ordinal.to_string().as_str().into();
        Ok(properties)
    }

    unsafe fn map_host(&self, _: *mut c_void, _: u64) -> Result<u64> {
        Err(Error::unsupported("it maps no host memory"))
    }

    unsafe fn unmap_host(&self, _: *mut c_void) -> Result<()> {
        Err(Error::unsupported("it maps no host memory"))
    }

    unsafe fn reduce(&self, stream: Stream, reduction: &Reduction) -> Result<()> {
        match self.limits()?.reduces(reduction.arithmetic.data_type) {
            // SAFETY: the stream is live, and the operands outlive the reduction.
            true => unsafe { self.cpu.reduce(self.inner(stream), reduction) },
            false if skips_what_it_lacks.is_on() => Ok(()),
            false => Err(Error::unsupported("it lacks that type")),
        }
    }

    unsafe fn wait_flags(&self, stream: Stream, flags: &[Flag]) -> Result<()> {
        let stream = self.inner(stream);
        let mut waiting = self.waiting.lock().unwrap();
        // SAFETY: the stream is live, the flags outlive the wait, and the list owns its events.
        unsafe {
            let is_over = |&mut (other, event): &mut _| {
                other == stream || self.cpu.event_query(event) == Ok(true)
            };
            for (_, event) in waiting.extract_if(.., is_over) {
                self.cpu.event_destroy(event)?;
            }
            if waiting.len() == WAITING_STREAMS as usize {
                return Err(Error::invalid("two other streams are waiting already"));
            }
            self.cpu.wait_flags(stream, flags)?;
            let event = self.cpu.event_create()?;
            waiting.push((stream, event));
            self.cpu.event_record(event, stream)
        }
    }

    delegate! {
        [] make_current() -> ();
        [] alloc(kind: MemoryKind, bytes: u64,) -> Allocation;
        [unsafe] free(kind: MemoryKind, allocation: &Allocation,) -> ();
        [] stream_create() -> Stream;
        [unsafe] stream_destroy(@stream) -> ();
        [unsafe] stream_synchronize(@stream) -> ();
        [] event_create() -> Event;
        [unsafe] event_destroy(event: Event,) -> ();
        [unsafe] event_record(event: Event, @stream) -> ();
        [unsafe] event_query(event: Event,) -> bool;
        [unsafe] event_wait(event: Event, @stream) -> ();
        [unsafe] copy(@stream, to: u64, from: u64, bytes: u64) -> ();
        [unsafe] write_flags(@stream, flags: &[Flag]) -> ();
    }
}

impl Limits for Limited {
    fn limits(&self) -> Result<DeviceLimits> {
        let integer = u64::from(lacks_an_integer.is_on()) << DataType::I64 as u32;
        Ok(DeviceLimits {
            lacking_types: 1 << DataType::F16 as u32 | 1 << DataType::F64 as u32 | integer,
            flags: LIMIT_NO_MAPPING,
            waiting_streams: WAITING_STREAMS + u32::from(overstates_its_streams.is_on()),
        })
    }
}

impl Costs for Limited {
    fn costs(&self) -> Result<DeviceCosts> {
        static NOISE: AtomicU32 = AtomicU32::new(0);
        Ok(DeviceCosts {
            work_ns: 200_000 + NOISE.fetch_add(measures_its_costs.is_on().into(), Relaxed),
            flags_ns: 100_000,
            ..DeviceCosts::default()
        })
    }
}

impl Context for Limited {
    unsafe fn open_in(host: &Host, ordinal: u32, native: NonNull<c_void>) -> Result<Self> {
        Self::new(host, ordinal, native.addr().get())
    }
}

impl Limited {
    fn new(host: &Host, ordinal: u32, native: usize) -> Result<Self> {
        if ordinal >= Self::count()? {
            return Err(Error::invalid("there is no such device"));
        }
        let cpu = Cpu::open(host, 0)?;
        Ok(Self {
            default_stream: cpu.stream_create()?,
            waiting: Mutex::default(),
            cpu,
            ordinal,
            native,
        })
    }

    fn inner(&self, stream: Stream) -> Stream {
        match stream {
            Stream(0) => self.default_stream,
            other => other,
        }
    }
}

impl Drop for Limited {
    fn drop(&mut self) {
        // SAFETY: the device's work is done, and it owns these.
        unsafe {
            _ = self.cpu.stream_destroy(self.default_stream);
            for (_, event) in self.waiting.get_mut().unwrap().drain(..) {
                _ = self.cpu.event_destroy(event);
            }
        }
    }
}

/// The `open` of a `context` table that does not look at the handle.
pub unsafe extern "C" fn open_without_context(
    host: *const HostTable,
    ordinal: u32,
    _native: *mut c_void,
    context: *mut *mut c_void,
) -> Status {
    let open = anyccl_plugin_api::export::device::table::<Limited>().open;
    // SAFETY: these are the host's own arguments.
    unsafe { open(host, ordinal, context) }
}
