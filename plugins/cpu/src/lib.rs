//! The `cpu` device: host memory, vector kernels, and streams that are threads.
//!
//! Work on stream zero runs at once, on the calling thread. Every other stream has a thread.
//!
//! The option `instructions` forces one set of kernels: `portable`, `avx2`, `avx512` or `neon`. By
//! default the widest that the processor has is used. All give the same bits.

mod float_mode;
mod kernels;
mod memory;
mod reduce;
mod stream;
mod work;

use std::ffi::c_void;

use anyccl_plugin_api::abi::{
    Allocation, DEVICE_IS_HOST, DeviceProperties, Event, FEATURE_WEIGHTS, Flag, MAX_OPERANDS,
    MemoryKind, Reduction, Stream,
};
use anyccl_plugin_api::{
    Device, Error, Features, Host, Options, PluginOption, Result, abi, export_device,
};
use parking_lot::Mutex;

use kernels::{Instructions, Kernels};
use stream::Queue;
use work::{Marker, Work};

export_device!("cpu", Cpu; features, options);

impl Options for Cpu {
    const OPTIONS: &[PluginOption] = &[PluginOption::choice(
        c"instructions",
        c"portable,avx2,avx512,neon",
        c"`portable`, `avx2`, `avx512` or `neon`. Unset: the widest that the processor has",
    )];
    const ROLES: u32 = abi::ROLE_DEFAULT_DEVICE;
}

/// The host's processors, as one device.
pub struct Cpu {
    kernels: &'static Kernels,
}

/// An estimate of the bytes a second that one thread moves through memory.
const THREAD_SPEED: u64 = 8_000_000_000;

/// Any thread can run a lane. The core takes as many as the rank has cores.
const MOST_THREADS: u32 = 32;

/// What an `Event` points to: its last recording, unless that was reached at once.
type Recording = Mutex<Option<Marker>>;

impl Features for Cpu {
    const FLAGS: u64 = FEATURE_WEIGHTS;
}

impl Device for Cpu {
    fn count() -> Result<u32> {
        Ok(1)
    }

    fn current() -> Option<u32> {
        None
    }

    fn open(host: &Host, ordinal: u32) -> Result<Self> {
        if ordinal != 0 {
            return Err(Error::invalid(format!(
                "there is no cpu device {ordinal}: all of a host's processors are device 0"
            )));
        }
        let forced = host.setting("instructions")?;
        let instructions = forced.unwrap_or_else(Instructions::widest);
        let kernels = instructions.kernels().ok_or_else(|| {
            Error::unavailable(format!(
                "this processor lacks {instructions}: unset the cpu plugin's option instructions"
            ))
        })?;
        host.info(format_args!("using {instructions} kernels"));
        Ok(Self { kernels })
    }

    fn properties(&self) -> Result<DeviceProperties> {
        Ok(DeviceProperties {
            name: model_name().as_deref().unwrap_or("CPU").into(),
            id: "cpu".into(),
            flags: DEVICE_IS_HOST,
            lanes: MOST_THREADS,
            lane_speed: THREAD_SPEED,
            host_speed: THREAD_SPEED,
            ..DeviceProperties::default()
        })
    }

    fn make_current(&self) -> Result<()> {
        Ok(())
    }

    fn alloc(&self, _: MemoryKind, bytes: u64) -> Result<Allocation> {
        memory::alloc(bytes)
    }

    unsafe fn free(&self, _: MemoryKind, allocation: &Allocation) -> Result<()> {
        // SAFETY: `alloc` made the allocation, and no work uses it any more.
        unsafe { memory::free(allocation) }
    }

    unsafe fn map_host(&self, host: *mut c_void, _: u64) -> Result<u64> {
        Ok(host as u64)
    }

    unsafe fn unmap_host(&self, _: *mut c_void) -> Result<()> {
        Ok(())
    }

    fn stream_create(&self) -> Result<Stream> {
        Ok(Stream(Box::into_raw(Box::<Queue>::default()) as usize))
    }

    unsafe fn stream_destroy(&self, stream: Stream) -> Result<()> {
        if stream.0 == 0 {
            return Err(Error::invalid("the default stream cannot be destroyed"));
        }
        // SAFETY: `stream_create` made the box, and the caller is done with it.
        drop(unsafe { Box::from_raw(stream.0 as *mut Queue) });
        Ok(())
    }

    unsafe fn stream_synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: the stream is live.
        if let Some(end) = unsafe { mark_end(stream) }? {
            end.wait();
        }
        Ok(())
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
        unsafe { *recording(event).lock() = mark_end(stream)? };
        Ok(())
    }

    unsafe fn event_query(&self, event: Event) -> Result<bool> {
        // SAFETY: the event is live.
        let marker = unsafe { recording(event) }.lock();
        Ok(marker.as_ref().is_none_or(|marker| marker.get().is_some()))
    }

    unsafe fn event_wait(&self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: the event is live.
        let marker = unsafe { recording(event) }.lock().clone();
        // SAFETY: the stream is live.
        unsafe { submit(stream, marker.map(Work::WaitMarker)) }
    }

    #[inline]
    unsafe fn copy(&self, stream: Stream, destination: u64, source: u64, bytes: u64) -> Result<()> {
        // SAFETY: the stream is live, and the ranges are valid until the copy has run.
        unsafe {
            let Some(queue) = queue(stream) else {
                memory::copy(destination, source, bytes);
                return Ok(());
            };
            queue.push([Work::Copy {
                destination,
                source,
                bytes,
            }])
        }
    }

    #[inline]
    unsafe fn reduce(&self, stream: Stream, reduction: &Reduction) -> Result<()> {
        let allowed = |count| (1..=MAX_OPERANDS as u32).contains(&count);
        if !allowed(reduction.source_count) || !allowed(reduction.destination_count) {
            return Err(wrong_operand_count(reduction));
        }
        // SAFETY: the stream is live, and the operands are valid until the reduction has run.
        unsafe {
            let Some(queue) = queue(stream) else {
                reduce::run(self.kernels, reduction);
                return Ok(());
            };
            queue.push([Work::Reduce(self.kernels, Box::new(*reduction))])
        }
    }

    unsafe fn write_flags(&self, stream: Stream, flags: &[Flag]) -> Result<()> {
        // SAFETY: the stream is live, and the flags are valid until they are written.
        unsafe { submit(stream, flags.iter().copied().map(Work::WriteFlag)) }
    }

    unsafe fn wait_flags(&self, stream: Stream, flags: &[Flag]) -> Result<()> {
        // SAFETY: the stream is live, and the flags are valid until they are reached.
        unsafe { submit(stream, flags.iter().copied().map(Work::WaitFlag)) }
    }
}

/// The queue of a live stream. Stream zero has none.
unsafe fn queue<'a>(stream: Stream) -> Option<&'a Queue> {
    // SAFETY: a stream other than zero is the box that `stream_create` made.
    unsafe { (stream.0 as *const Queue).as_ref() }
}

/// The state of a live event.
unsafe fn recording<'a>(event: Event) -> &'a Recording {
    // SAFETY: an event is the box that `event_create` made.
    unsafe { &*(event.0 as *const Recording) }
}

/// Marks the present end of a live stream, unless it is plain that no work is left.
unsafe fn mark_end(stream: Stream) -> Result<Option<Marker>> {
    // SAFETY: the stream is zero or a live one from `stream_create`.
    unsafe { queue(stream) }.map_or(Ok(None), Queue::mark_end)
}

/// Runs or enqueues work whose addresses stay valid, on a live stream.
unsafe fn submit(stream: Stream, works: impl IntoIterator<Item = Work>) -> Result<()> {
    // SAFETY: the stream is zero or live, and the work's addresses stay valid until it has run.
    unsafe {
        let Some(queue) = queue(stream) else {
            works.into_iter().for_each(|work| work.run());
            return Ok(());
        };
        queue.push(works)
    }
}

#[cold]
fn wrong_operand_count(reduction: &Reduction) -> Error {
    Error::invalid(format!(
        "a reduction has {} sources and {} destinations, but needs 1 to {MAX_OPERANDS} of each",
        reduction.source_count, reduction.destination_count
    ))
}

fn model_name() -> Option<String> {
    use std::io::BufRead;

    // The kernel makes the file as it is read, which is slow for hundreds of processors.
    let file = std::io::BufReader::new(std::fs::File::open("/proc/cpuinfo").ok()?);
    file.lines().map_while(Result::ok).find_map(|line| {
        let (_, name) = line.strip_prefix("model name")?.split_once(':')?;
        Some(name.trim().to_owned())
    })
}
