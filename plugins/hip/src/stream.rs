//! Streams and events.

use std::ffi::c_int;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_gpu::{Capture, Context, Grid, Kernels, Streams, Verb, When, call};
use anyccl_plugin_api::abi::{Callback, Event, Flag, Stream};
use anyccl_plugin_api::{Error, Result};
use parking_lot::Mutex;

use crate::api::*;
use crate::capture::Point;
use crate::compiler::FLAG_BATCH;
use crate::context::{Entered, raw_stream};

/// A GPU's hardware queues for each priority, unless `GPU_MAX_HW_QUEUES` says otherwise.
const POOLED_QUEUES: usize = 4;

/// Our streams on pooled queues, with their GPUs.
static POOLED: Mutex<Vec<(c_int, Stream)>> = Mutex::new(Vec::new());

/// As `kernel.hip` declares it.
#[repr(C)]
struct FlagArguments {
    verb: Verb,
    count: u64,
    flags: [Flag; FLAG_BATCH],
}

/// What an `Event` points to.
struct Tracked {
    raw: hipEvent_t,
    /// The stream that it was last recorded on. It orders nothing.
    stream: AtomicUsize,
    /// Where in a capture that was, if it was in one.
    point: Mutex<Option<Point>>,
}

impl Streams for Entered<'_> {
    /// Streams that share a hardware queue hold each other up, which is a deadlock if one waits for
    /// the other. So ours take the queues of the highest priority, away from the application's
    /// ordinary streams. Once those are taken, only a stream with a mask of compute units gets a
    /// queue of its own, and the runtime orders such a stream against the default one.
    fn stream_create(&self) -> Result<Stream> {
        let queues = std::env::var("GPU_MAX_HW_QUEUES").unwrap_or_default();
        let queues = queues.parse().unwrap_or(POOLED_QUEUES);
        let own = self.agent.ordinal;
        let mut stream = null_mut();
        let mut pooled = POOLED.lock();
        if pooled.iter().filter(|&&(gpu, _)| gpu == own).count() >= queues {
            // Some GPUs report pairs of compute units, and the runtime ignores surplus bits.
            let words = (2 * self.agent.multiprocessors()?).div_ceil(32);
            let mask = vec![u32::MAX; words as usize];
            // SAFETY: the pointer is writable, and the mask has that many words.
            unsafe { call!(self.hipExtStreamCreateWithCUMask(&mut stream, words, mask.as_ptr())) }?;
            return Ok(Stream(stream.addr()));
        }
        let (mut lowest, mut highest) = (0, 0);
        // SAFETY: the pointers are writable.
        unsafe {
            call!(self.hipDeviceGetStreamPriorityRange(&mut lowest, &mut highest))?;
            call!(self.hipStreamCreateWithPriority(&mut stream, hipStreamNonBlocking, highest))?;
        }
        pooled.push((own, Stream(stream.addr())));
        Ok(Stream(stream.addr()))
    }

    unsafe fn stream_destroy(&self, stream: Stream) -> Result<()> {
        // Held throughout, so that the queue is free by the time that the list says so.
        let mut pooled = POOLED.lock();
        pooled.retain(|&(_, other)| other != stream);
        // SAFETY: the stream is from `stream_create`, and is not used again.
        unsafe { call!(self.hipStreamDestroy(raw_stream(stream))) }
    }

    unsafe fn stream_synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: the stream is a live one of this GPU's.
        unsafe { call!(self.hipStreamSynchronize(raw_stream(stream))) }
    }

    fn event_create(&self) -> Result<Event> {
        let mut raw = null_mut();
        // SAFETY: the pointer is writable.
        unsafe { call!(self.hipEventCreateWithFlags(&mut raw, hipEventDisableTiming)) }?;
        let stream = AtomicUsize::new(0);
        let tracked = Box::new(Tracked {
            raw,
            stream,
            point: Mutex::default(),
        });
        Ok(Event(Box::into_raw(tracked) as usize))
    }

    unsafe fn event_destroy(&self, event: Event) -> Result<()> {
        // SAFETY: it is the box of `event_create`, and the caller does not use it again.
        unsafe {
            let event = Box::from_raw(event.0 as *mut Tracked);
            call!(self.hipEventDestroy(event.raw))
        }
    }

    unsafe fn event_query(&self, event: Event) -> Result<bool> {
        // SAFETY: the event is a live one from `event_create`.
        let event = unsafe { tracked(event) };
        // ROCm 6 invalidates a capture if it is asked about an event of the captured stream, even
        // one recorded before the capture. Such an event counts as reached only after it.
        if self.is_captured(Stream(event.stream.load(Relaxed))) {
            return Ok(false);
        }
        // SAFETY: `event.raw` lives as long as its `Tracked`.
        let code = unsafe { (self.functions.hipEventQuery)(event.raw) };
        if code == hipErrorNotReady {
            self.forget_error();
            return Ok(false);
        }
        self.check("hipEventQuery", code).map(|()| true)
    }

    unsafe fn event_record(&self, event: Event, stream: Stream, when: When) -> Result<()> {
        // SAFETY: the event and the stream are live ones of this GPU's.
        unsafe {
            let event = tracked(event);
            if when == When::OnReplay {
                let add = self.functions.hipGraphAddEventRecordNode;
                return self.append(stream, event.raw, "hipGraphAddEventRecordNode", add);
            }
            event.stream.store(stream.0, Relaxed);
            *event.point.lock() = self.point(stream)?;
            call!(self.hipEventRecord(event.raw, raw_stream(stream)))
        }
    }

    unsafe fn event_wait(&self, event: Event, stream: Stream, when: When) -> Result<()> {
        // SAFETY: the event and the stream are live ones of this GPU's.
        unsafe {
            let event = tracked(event);
            match when {
                When::Now => {
                    let origin = Stream(event.stream.load(Relaxed));
                    self.wait(stream, event.raw, origin, event.point.lock().clone())
                }
                When::OnReplay => {
                    let add = self.functions.hipGraphAddEventWaitNode;
                    self.append(stream, event.raw, "hipGraphAddEventWaitNode", add)
                }
            }
        }
    }

    /// `hipStreamWaitValue64` is not used. It is in beta, spins in a kernel anyway, takes a launch
    /// for each flag, and in one of its modes refuses all memory but the runtime's own signals.
    unsafe fn enqueue_flags(&self, stream: Stream, verb: Verb, flags: &[Flag]) -> Result<()> {
        let kernel = self.agent.flags.get();
        let kernel = *kernel.ok_or_else(|| Error::failed("the kernels are not loaded"))?;
        let grid = Grid {
            blocks: 1,
            threads: 1,
        };
        flags.chunks(FLAG_BATCH).try_for_each(|batch| {
            let mut arguments = FlagArguments {
                verb,
                count: batch.len() as u64,
                flags: [batch[0]; FLAG_BATCH],
            };
            arguments.flags[..batch.len()].copy_from_slice(batch);
            // SAFETY: these are the kernel's arguments, the stream is live, and the flags' words
            // outlive the kernel.
            unsafe { self.launch(kernel, grid, stream, &arguments) }
        })
    }

    unsafe fn capture(&self, stream: Stream) -> Result<Option<Capture>> {
        let captured = self.captured(stream)?;
        if captured.status == hipStreamCaptureStatusNone {
            return Ok(None);
        }
        if captured.status != hipStreamCaptureStatusActive {
            return Err(Capture::invalidated());
        }
        // Nothing promises that the runtime's numbers leave zero out.
        let id = captured.id + 1;
        let graph = captured.graph.addr();
        Ok(Some(Capture { id, graph }))
    }

    unsafe fn retain(&self, capture: Capture, release: Callback) -> Result<()> {
        let mut object = null_mut();
        let graph = without_provenance_mut(capture.graph);
        let (Callback { function, data }, flags) = (release, hipUserObjectNoDestructorSync);
        // SAFETY: the graph is being captured, and any thread may call `release`. If the graph
        // refuses the object it is leaked, since releasing it would call `release`.
        unsafe {
            call!(self.hipUserObjectCreate(&mut object, data, function, 1, flags))?;
            call!(self.hipGraphRetainUserObject(graph, object, 1, hipGraphUserObjectMove))
        }
    }
}

/// # Safety
///
/// The event must come from `event_create`, and outlive the result.
unsafe fn tracked<'a>(event: Event) -> &'a Tracked {
    // SAFETY: `event_create` made the event of a `Box<Tracked>`, which only `event_destroy` frees.
    unsafe { &*(event.0 as *const Tracked) }
}
