//! Streams and events.

use std::ptr::{null_mut, without_provenance_mut};

use anyccl_gpu::{Capture, Streams, Verb, When, call};
use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::{Callback, Event, Flag, Stream};
use cudarc::driver::sys::{
    CUevent, CUevent_flags, CUevent_wait_flags, CUresult, CUstream_flags, CUuserObject_flags,
    CUuserObjectRetain_flags,
};

use crate::capture;
use crate::context::{Entered, raw_stream};
use crate::driver::Code;
use crate::flags::{BATCH, wait_operation, write_operation};

impl Streams for Entered<'_> {
    fn stream_create(&self) -> Result<Stream> {
        let mut stream = null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is writable.
        unsafe { call!(self.cuStreamCreate(&mut stream, flags)) }?;
        Ok(Stream(stream.addr()))
    }

    unsafe fn stream_destroy(&self, stream: Stream) -> Result<()> {
        // SAFETY: the stream is from `stream_create`, and is not used again.
        unsafe { call!(self.cuStreamDestroy_v2(raw_stream(stream))) }
    }

    unsafe fn stream_synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: the stream is a live one of this GPU's.
        unsafe { call!(self.cuStreamSynchronize(raw_stream(stream))) }
    }

    fn event_create(&self) -> Result<Event> {
        let mut event = null_mut();
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the pointer is writable.
        unsafe { call!(self.cuEventCreate(&mut event, flags)) }?;
        Ok(Event(event.addr()))
    }

    unsafe fn event_destroy(&self, event: Event) -> Result<()> {
        capture::forget(event);
        // SAFETY: the event is from `event_create`, and is not used again.
        unsafe { call!(self.cuEventDestroy_v2(raw_event(event))) }
    }

    unsafe fn event_query(&self, event: Event) -> Result<bool> {
        // SAFETY: the event is a live one from `event_create`.
        let code = unsafe { (self.functions.cuEventQuery)(raw_event(event)) };
        if code == CUresult::CUDA_ERROR_NOT_READY as Code {
            return Ok(false);
        }
        self.check("cuEventQuery", code).map(|()| true)
    }

    unsafe fn event_record(&self, event: Event, stream: Stream, when: When) -> Result<()> {
        // SAFETY: the event and the stream are live ones of this GPU's.
        unsafe {
            match when {
                When::Now => call!(self.cuEventRecord(raw_event(event), raw_stream(stream))),
                When::OnReplay => self.record_on_replay(event, stream),
            }
        }
    }

    unsafe fn event_wait(&self, event: Event, stream: Stream, when: When) -> Result<()> {
        let how = match when {
            When::Now => CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT,
            When::OnReplay => {
                // SAFETY: the stream is a live one of this GPU's.
                unsafe { self.follow_record(event, stream) }?;
                CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL
            }
        };
        let event = raw_event(event);
        let stream = raw_stream(stream);
        // SAFETY: the event and the stream are live ones of this GPU's.
        unsafe { call!(self.cuStreamWaitEvent(stream, event, how as u32)) }
    }

    unsafe fn enqueue_flags(&self, stream: Stream, verb: Verb, flags: &[Flag]) -> Result<()> {
        let mut operations = Vec::from_iter(flags.iter().map(|flag| match verb {
            Verb::Write => write_operation(flag),
            Verb::Wait => wait_operation(flag),
        }));
        operations.chunks_mut(BATCH).try_for_each(|batch| {
            let stream = raw_stream(stream);
            let count = batch.len() as u32;
            // SAFETY: the batch has `count` operations, whose addresses outlive them, and the
            // stream is live.
            unsafe { call!(self.cuStreamBatchMemOp_v2(stream, count, batch.as_mut_ptr(), 0)) }
        })
    }

    unsafe fn capture(&self, stream: Stream) -> Result<Option<Capture>> {
        // SAFETY: the stream is a live one of this GPU's.
        unsafe { self.captured(stream) }
    }

    unsafe fn retain(&self, capture: Capture, release: Callback) -> Result<()> {
        let unsynchronized = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let moved = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        let mut object = null_mut();
        let function = Some(release.function);
        let graph = without_provenance_mut(capture.graph);
        // SAFETY: the graph is being captured, and any thread may call `release`. If the graph
        // refuses the object it is leaked, since releasing it would call `release`.
        unsafe {
            call!(self.cuUserObjectCreate(&mut object, release.data, function, 1, unsynchronized))?;
            call!(self.cuGraphRetainUserObject(graph, object, 1, moved))
        }
    }
}

fn raw_event(event: Event) -> CUevent {
    without_provenance_mut(event.0)
}
