//! Captures in progress, and the events that their graphs record at each replay.
//!
//! An event's node between two kernels takes longer than a small call. Only an event's last record
//! has an effect, so a graph gets one node for it, beside the stream's work. Each further record
//! moves that node.

use std::collections::BTreeMap;
use std::ptr::{null, null_mut, without_provenance_mut as handle};

use anyccl_gpu::{Capture, call};
use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::{Event, Stream};
use cudarc::driver::sys::CUstreamCaptureStatus::*;
use cudarc::driver::sys::CUstreamUpdateCaptureDependencies_flags::*;
use parking_lot::Mutex;

use crate::context::{Entered, raw_stream};

/// `CU_STREAM_LEGACY`, the explicit name of stream zero.
const LEGACY: Stream = Stream(1);

/// The last record of each event that has been captured.
static RECORDS: Mutex<BTreeMap<usize, Record>> = Mutex::new(BTreeMap::new());

/// The address of a graph's node.
type Node = usize;

struct Record {
    /// The nodes are valid only while this capture goes on.
    capture: u64,
    node: Node,
    dependencies: Vec<Node>,
}

impl Entered<'_> {
    /// The capture that a stream is in, and the nodes that its next work follows.
    ///
    /// # Safety
    ///
    /// The stream must be a live one of this GPU's.
    pub unsafe fn captured(
        &self,
        stream: Stream,
        dependencies: Option<&mut Vec<Node>>,
    ) -> Result<Option<Capture>> {
        // The legacy stream cannot be captured, and asking fails while a blocking stream is.
        if stream == Stream(0) || stream == LEGACY {
            return Ok(None);
        }
        let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut id, mut graph, mut nodes, mut count) = (0, null_mut(), null(), 0);
        // Asking for the nodes fails behind an application's kernel with programmatic dependents.
        let (nodes_out, count_out) = match dependencies {
            Some(_) => (&raw mut nodes, &raw mut count),
            None => (null_mut(), null_mut()),
        };
        let stream = raw_stream(stream);
        // SAFETY: the pointers are writable, and the last two are optional. The driver's array is
        // valid until the next call on the stream.
        unsafe {
            call!(self.cuStreamGetCaptureInfo_v2(
                stream,
                &mut status,
                &mut id,
                &mut graph,
                nodes_out,
                count_out
            ))?;
            if let Some(dependencies) = dependencies {
                dependencies.extend((0..count).map(|index| (*nodes.add(index)).addr()));
            }
        }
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
    pub unsafe fn record_on_replay(&self, event: Event, stream: Stream) -> Result<()> {
        let mut dependencies = Vec::new();
        // SAFETY: the stream is live.
        let capture = unsafe { self.captured(stream, Some(&mut dependencies)) }?;
        let capture = capture.ok_or_else(Capture::missing)?;
        let graph = handle(capture.graph);
        let mut node = null_mut();
        // SAFETY: the event is live, and all nodes are those of the capture in progress.
        unsafe {
            if let Some(earlier) = take(event).filter(|each| each.capture == capture.id) {
                node = handle(earlier.node);
                for from in earlier.dependencies {
                    call!(self.cuGraphRemoveDependencies(graph, &handle(from), &node, 1))?;
                }
            } else {
                let event = handle(event.0);
                call!(self.cuGraphAddEventRecordNode(&mut node, graph, null(), 0, event))?;
            }
            for &from in &dependencies {
                call!(self.cuGraphAddDependencies(graph, &handle(from), &node, 1))?;
            }
        }
        let record = Record {
            capture: capture.id,
            node: node.addr(),
            dependencies,
        };
        RECORDS.lock().insert(event.0, record);
        Ok(())
    }

    /// Makes `stream` follow the record of `event` in its own capture, which then stays in place.
    ///
    /// # Safety
    ///
    /// The stream must be a live one of this GPU's.
    pub unsafe fn follow_record(&self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: the stream is live.
        let capture = unsafe { self.captured(stream, None) }?.ok_or_else(Capture::missing)?;
        let Some(record) = take(event).filter(|each| each.capture == capture.id) else {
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
}

/// Must come before an event is destroyed, since a new one may get its handle.
pub(crate) fn forget(event: Event) {
    take(event);
}

fn take(event: Event) -> Option<Record> {
    RECORDS.lock().remove(&event.0)
}
