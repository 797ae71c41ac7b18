//! The device `recorder`: `cpu`, as if it were a GPU with nothing optional.
//!
//! A call that would take a stream past `STREAM_DEPTH` blocks, as the ABI allows. So a job ends
//! only if the core can bear that.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use anyccl_cpu::Cpu;
use anyccl_plugin_api::abi::*;
use anyccl_plugin_api::{Device, Host, Result, export_device};

use super::Peak;

export_device!("recorder", Recorder);

pub static FLAGS: Peak = Peak::new();
pub static OPERANDS: Peak = Peak::new();
pub static STREAMS: Peak = Peak::new();
/// Those that have a wait which they have not passed.
pub static WAITING_STREAMS: Peak = Peak::new();
pub static EVENTS: Peak = Peak::new();
pub static ALLOCATIONS: Peak = Peak::new();
pub static MAPPINGS: Peak = Peak::new();
pub static PENDING: Peak = Peak::new();

struct Recorder {
    cpu: Cpu,
    ordinal: u32,
    streams: Mutex<HashMap<Stream, Progress>>,
    events: AtomicUsize,
    allocations: AtomicUsize,
    mappings: AtomicUsize,
}

/// Counts a stream's operations.
#[derive(Default)]
struct Progress {
    enqueued: u64,
    /// The count at its last wait.
    last_wait: u64,
    /// A flag that the stream stores after each call.
    done: Box<AtomicU64>,
}

impl Recorder {
    /// Makes a call that adds that many operations to a stream of the recorder's.
    fn enqueue(
        &self,
        stream: Stream,
        (operations, waits): (usize, bool),
        call: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        loop {
            let mut streams = self.streams.lock().unwrap();
            let own = streams.get_mut(&stream).expect("a stream that was made");
            let pending = (own.enqueued - own.done.load(Relaxed)) as usize + operations;
            if pending > STREAM_DEPTH {
                drop(streams);
                std::thread::sleep(Duration::from_micros(200));
                continue;
            }
            PENDING.note(pending);
            own.enqueued += operations as u64;
            if waits {
                own.last_wait = own.enqueued;
            }
            let (address, value) = (own.done.as_ptr() as u64, own.enqueued);
            let is_waiting = |each: &&Progress| each.done.load(Relaxed) < each.last_wait;
            WAITING_STREAMS.note(streams.values().filter(is_waiting).count());
            call()?;
            // SAFETY: the stream is live, and the flag lives as long.
            return unsafe { self.cpu.write_flags(stream, &[Flag { address, value }]) };
        }
    }
}

fn count(live: &AtomicUsize, peak: &Peak) {
    peak.note(live.fetch_add(1, Relaxed) + 1);
}

#[expect(
    clippy::undocumented_unsafe_blocks,
    reason = "each passes its caller's arguments on"
)]
impl Device for Recorder {
    fn count() -> Result<u32> {
        Ok(8)
    }

    fn current() -> Option<u32> {
        None
    }

    fn open(host: &Host, ordinal: u32) -> Result<Self> {
        Ok(Self {
            cpu: Cpu::open(host, 0)?,
            ordinal,
            streams: Mutex::default(),
            events: AtomicUsize::new(0),
            allocations: AtomicUsize::new(0),
            mappings: AtomicUsize::new(0),
        })
    }

    fn properties(&self) -> Result<DeviceProperties> {
        Ok(DeviceProperties {
            id: format!("recorder{}", self.ordinal).as_str().into(),
            flags: 0,
            lanes: 32,
            ..self.cpu.properties()?
        })
    }

    fn make_current(&self) -> Result<()> {
        Ok(())
    }

    fn alloc(&self, kind: MemoryKind, bytes: u64) -> Result<Allocation> {
        count(&self.allocations, &ALLOCATIONS);
        self.cpu.alloc(kind, bytes)
    }

    unsafe fn free(&self, kind: MemoryKind, allocation: &Allocation) -> Result<()> {
        self.allocations.fetch_sub(1, Relaxed);
        unsafe { self.cpu.free(kind, allocation) }
    }

    unsafe fn map_host(&self, host: *mut c_void, bytes: u64) -> Result<u64> {
        count(&self.mappings, &MAPPINGS);
        unsafe { self.cpu.map_host(host, bytes) }
    }

    unsafe fn unmap_host(&self, host: *mut c_void) -> Result<()> {
        self.mappings.fetch_sub(1, Relaxed);
        unsafe { self.cpu.unmap_host(host) }
    }

    fn stream_create(&self) -> Result<Stream> {
        let stream = self.cpu.stream_create()?;
        let mut streams = self.streams.lock().unwrap();
        streams.insert(stream, Progress::default());
        STREAMS.note(streams.len());
        Ok(stream)
    }

    unsafe fn stream_destroy(&self, stream: Stream) -> Result<()> {
        let _flag = self.streams.lock().unwrap().remove(&stream);
        unsafe { self.cpu.stream_destroy(stream) }
    }

    unsafe fn stream_synchronize(&self, stream: Stream) -> Result<()> {
        unsafe { self.cpu.stream_synchronize(stream) }
    }

    fn event_create(&self) -> Result<Event> {
        count(&self.events, &EVENTS);
        self.cpu.event_create()
    }

    unsafe fn event_destroy(&self, event: Event) -> Result<()> {
        self.events.fetch_sub(1, Relaxed);
        unsafe { self.cpu.event_destroy(event) }
    }

    unsafe fn event_record(&self, event: Event, stream: Stream) -> Result<()> {
        self.enqueue(stream, (1, false), || unsafe {
            self.cpu.event_record(event, stream)
        })
    }

    unsafe fn event_query(&self, event: Event) -> Result<bool> {
        unsafe { self.cpu.event_query(event) }
    }

    unsafe fn event_wait(&self, event: Event, stream: Stream) -> Result<()> {
        self.enqueue(stream, (1, true), || unsafe {
            self.cpu.event_wait(event, stream)
        })
    }

    unsafe fn copy(&self, stream: Stream, to: u64, from: u64, bytes: u64) -> Result<()> {
        self.enqueue(stream, (1, false), || unsafe {
            self.cpu.copy(stream, to, from, bytes)
        })
    }

    unsafe fn reduce(&self, stream: Stream, reduction: &Reduction) -> Result<()> {
        OPERANDS.note(reduction.source_count.max(reduction.destination_count) as usize);
        self.enqueue(stream, (1, false), || unsafe {
            self.cpu.reduce(stream, reduction)
        })
    }

    unsafe fn write_flags(&self, stream: Stream, flags: &[Flag]) -> Result<()> {
        FLAGS.note(flags.len());
        self.enqueue(stream, (flags.len(), false), || unsafe {
            self.cpu.write_flags(stream, flags)
        })
    }

    unsafe fn wait_flags(&self, stream: Stream, flags: &[Flag]) -> Result<()> {
        FLAGS.note(flags.len());
        self.enqueue(stream, (flags.len(), true), || unsafe {
            self.cpu.wait_flags(stream, flags)
        })
    }
}
