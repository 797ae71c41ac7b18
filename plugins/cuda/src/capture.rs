//! Captures in progress, and the events that their graphs record at each replay.
//!
//! An event's node between two kernels takes longer than a small call. Only an event's last record
//! has an effect, so a graph gets one node for it, beside the stream's work. Each further record
//! moves that node.

use std::ptr::{null, null_mut, without_provenance_mut as handle};

use anyccl_gpu::{Capture, call};
use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::{Event, Stream};
use cudarc::driver::sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL;
use cudarc::driver::sys::CUresult::CUDA_ERROR_LOSSY_QUERY;
use cudarc::driver::sys::CUstreamCaptureStatus::*;
use cudarc::driver::sys::CUstreamUpdateCaptureDependencies_flags::*;
use parking_lot::Mutex;

use crate::context::{Entered, raw_stream};
use crate::driver::Code;

/// `CU_STREAM_LEGACY`, the explicit name of stream zero.
const LEGACY: Stream = Stream(1);
/// Nothing tells when a capture ends, so only so many of the latest records are kept.
const KEPT: usize = 1024;

/// Oldest first.
static RECORDS: Mutex<Vec<Record>> = Mutex::new(Vec::new());

/// The address of a graph's node.
type Node = usize;

/// The last record of an event in a capture. The nodes are valid only while that goes on.
struct Record {
    event: Event,
    capture: u64,
    node: Node,
    dependencies: Vec<Node>,
}

impl Entered<'_> {
    /// The capture that a stream is in.
    ///
    /// # Safety
    ///
    /// The stream must be a live one of this GPU's.
    pub(crate) unsafe fn captured(&self, stream: Stream) -> Result<Option<Capture>> {
        // The legacy stream cannot be captured, and asking fails while a blocking stream is.
        if stream == Stream(0) || stream == LEGACY {
            return Ok(None);
        }
        let (mut status, mut id, mut graph) = (CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
        let stream = raw_stream(stream);
        // SAFETY: the pointers are writable, and the last two are optional.
        unsafe {
            call!(self.cuStreamGetCaptureInfo_v2(
                stream,
                &mut status,
                &mut id,
                &mut graph,
                null_mut(),
                null_mut()
            ))
        }?;
        let graph = graph.addr();
        match status {
            CU_STREAM_CAPTURE_STATUS_NONE => Ok(None),
            CU_STREAM_CAPTURE_STATUS_ACTIVE => Ok(Some(Capture { id, graph })),
            CU_STREAM_CAPTURE_STATUS_INVALIDATED => Err(Capture::invalidated()),
        }
    }

    /// Has each replay record `event` after what is now in `stream`.
    ///
    /// # Safety
    ///
    /// The event and the stream must be live ones of this GPU's.
    pub(crate) unsafe fn record_on_replay(&self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: the event and the stream are live, and all nodes are those of its capture.
        unsafe {
            let capture = self.captured(stream)?.ok_or_else(Capture::missing)?;
            let Some(last) = self.last_nodes(stream)? else {
                self.follow_record(event, stream)?;
                let (event, how) = (handle(event.0), CU_EVENT_RECORD_EXTERNAL as u32);
                return call!(self.cuEventRecordWithFlags(event, raw_stream(stream), how));
            };
            let graph = handle(capture.graph);
            let (mut node, mut dependencies) = (null_mut(), Vec::new());
            match take(event, capture) {
                Some(earlier) => {
                    (node, dependencies) = (handle(earlier.node), earlier.dependencies)
                }
                None => {
                    let event = handle(event.0);
                    call!(self.cuGraphAddEventRecordNode(&mut node, graph, null(), 0, event))?;
                }
            }
            // A graph that allocates memory refuses to lose an edge, which does no harm.
            while let Some(&from) = dependencies.last()
                && call!(self.cuGraphRemoveDependencies(graph, &handle(from), &node, 1)).is_ok()
            {
                dependencies.pop();
            }
            for from in last {
                if !dependencies.contains(&from) {
                    call!(self.cuGraphAddDependencies(graph, &handle(from), &node, 1))?;
                    dependencies.push(from);
                }
            }
            let mut records = RECORDS.lock();
            if records.len() == KEPT {
                records.remove(0);
            }
            records.push(Record {
                event,
                capture: capture.id,
                node: node.addr(),
                dependencies,
            });
        }
        Ok(())
    }

    /// Makes `stream` follow the record of `event` in its own capture, which then stays in place.
    ///
    /// # Safety
    ///
    /// The stream must be a live one of this GPU's.
    pub(crate) unsafe fn follow_record(&self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: the stream is live.
        let capture = unsafe { self.captured(stream) }?.ok_or_else(Capture::missing)?;
        let Some(record) = take(event, capture) else {
            return Ok(());
        };
        let (stream, how) = (
            raw_stream(stream),
            CU_STREAM_ADD_CAPTURE_DEPENDENCIES as u32,
        );
        // SAFETY: the node is in the graph that the stream is captured into.
        unsafe {
            call!(self.cuStreamUpdateCaptureDependencies(stream, &mut handle(record.node), 1, how))
        }
    }

    /// The nodes that a captured stream's next work follows, unless it does so by special edges.
    ///
    /// # Safety
    ///
    /// The stream must be a live one of this GPU's.
    unsafe fn last_nodes(&self, stream: Stream) -> Result<Option<Vec<Node>>> {
        let (mut status, mut nodes, mut count) = (CU_STREAM_CAPTURE_STATUS_NONE, null(), 0);
        let (ask, stream) = (self.functions.cuStreamGetCaptureInfo_v2, raw_stream(stream));
        // SAFETY: the pointers are writable or optional, and the driver's array is valid until the
        // stream's next call.
        unsafe {
            let code = ask(
                stream,
                &mut status,
                null_mut(),
                null_mut(),
                &mut nodes,
                &mut count,
            );
            if code == CUDA_ERROR_LOSSY_QUERY as Code {
                return Ok(None);
            }
            self.check("cuStreamGetCaptureInfo_v2", code)?;
            Ok(Some(
                (0..count).map(|index| (*nodes.add(index)).addr()).collect(),
            ))
        }
    }
}

/// Must come before an event is destroyed, since a new one may get its handle.
pub(crate) fn forget(event: Event) {
    RECORDS.lock().retain(|record| record.event != event);
}

fn take(event: Event, capture: Capture) -> Option<Record> {
    let mut records = RECORDS.lock();
    let is_it = |record: &Record| (record.event, record.capture) == (event, capture.id);
    let place = records.iter().rposition(is_it)?;
    Some(records.remove(place))
}
