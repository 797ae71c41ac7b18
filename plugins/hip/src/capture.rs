//! Captures in progress, and the ways round ROCm's handling of events in them.

use std::ptr::{null, null_mut, without_provenance_mut};

use anyccl_gpu::{Capture, call};
use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::Stream;

use crate::api::*;
use crate::context::{Entered, raw_stream};

/// Adds a node for an event to a graph, after some others.
type AddNode = unsafe extern "C" fn(
    *mut hipGraphNode_t,
    hipGraph_t,
    *const hipGraphNode_t,
    usize,
    hipEvent_t,
) -> hipError_t;

/// What the runtime says of a stream's capture.
pub(crate) struct Captured {
    pub status: hipStreamCaptureStatus,
    pub id: u64,
    pub graph: hipGraph_t,
    /// The nodes that the next one follows.
    last: *const hipGraphNode_t,
    last_count: usize,
}

/// The end of a captured stream at some moment.
#[derive(Clone)]
pub(crate) struct Point {
    capture: u64,
    nodes: Vec<usize>,
}

impl Entered<'_> {
    pub(crate) fn captured(&self, stream: Stream) -> Result<Captured> {
        let mut found = Captured {
            status: hipStreamCaptureStatusNone,
            id: 0,
            graph: null_mut(),
            last: null(),
            last_count: 0,
        };
        let stream = raw_stream(stream);
        // The default stream cannot be captured, and asking fails while a blocking stream is.
        if stream.is_null() {
            return Ok(found);
        }
        let Captured {
            status,
            id,
            graph,
            last,
            last_count,
        } = &mut found;
        // SAFETY: the pointers are writable, and the runtime looks the stream up before it uses it.
        unsafe {
            call!(self.hipStreamGetCaptureInfo_v2(stream, status, id, graph, last, last_count))
        }?;
        Ok(found)
    }

    /// Puts the node that `add` makes at the end of a captured stream. ROCm 6 has no flag that
    /// would make such nodes of an event's ordinary calls.
    ///
    /// # Safety
    ///
    /// The event must be live.
    pub(crate) unsafe fn append(
        &self,
        stream: Stream,
        event: hipEvent_t,
        name: &str,
        add: AddNode,
    ) -> Result<()> {
        let captured = self.captured(stream)?;
        let mut node = null_mut();
        if captured.status != hipStreamCaptureStatusActive {
            return Err(Capture::missing());
        }
        let Captured { graph, last, .. } = captured;
        // SAFETY: the graph and its last nodes are those of a capture in progress.
        let code = unsafe { add(&mut node, graph, last, captured.last_count, event) };
        self.check(name, code)?;
        let stream = raw_stream(stream);
        let how = hipStreamSetCaptureDependencies;
        // SAFETY: the node is in the graph that the stream is captured into.
        unsafe { call!(self.hipStreamUpdateCaptureDependencies(stream, &mut node, 1, how)) }
    }

    /// A stream that no longer exists is not.
    pub(crate) fn is_captured(&self, stream: Stream) -> bool {
        (self.captured(stream)).is_ok_and(|found| found.status == hipStreamCaptureStatusActive)
    }

    /// The present end of a stream, if that is being captured.
    pub(crate) fn point(&self, stream: Stream) -> Result<Option<Point>> {
        let found = self.captured(stream)?;
        // SAFETY: the runtime's array has that many nodes until the stream's next call.
        let node = |index| unsafe { *found.last.add(index) }.addr();
        Ok(
            (found.status == hipStreamCaptureStatusActive).then(|| Point {
                capture: found.id,
                nodes: (0..found.last_count).map(node).collect(),
            }),
        )
    }

    /// Makes `stream` wait for an event that was last recorded on `origin`, at `point` if that was
    /// in a capture.
    ///
    /// # Safety
    ///
    /// The event and the stream must be live.
    pub(crate) unsafe fn wait(
        &self,
        stream: Stream,
        event: hipEvent_t,
        origin: Stream,
        point: Option<Point>,
    ) -> Result<()> {
        let own = self.point(stream)?;
        let stream = raw_stream(stream);
        match (point, own) {
            // A wait would list this stream as forked from `origin`. The end of the capture follows
            // those lists, and for ever if they form a cycle.
            (Some(point), Some(own)) if point.capture == own.capture => {
                let new = point.nodes.iter().filter(|node| !own.nodes.contains(node));
                new.copied().try_for_each(|node| {
                    let (node, how) = (
                        &mut without_provenance_mut(node),
                        hipStreamAddCaptureDependencies,
                    );
                    // SAFETY: the node is in the graph that the stream is captured into.
                    unsafe { call!(self.hipStreamUpdateCaptureDependencies(stream, node, 1, how)) }
                })
            }
            // A record on an empty stream leaves the event with the nodes of an earlier capture.
            // SAFETY: the event and the stream are live, and no node is passed.
            (Some(point), None) if point.nodes.is_empty() => unsafe {
                call!(self.hipStreamWaitEvent(stream, event, 0))?;
                let how = hipStreamSetCaptureDependencies;
                call!(self.hipStreamUpdateCaptureDependencies(stream, null_mut(), 0, how))
            },
            // The runtime refuses a wait for an event whose stream has begun a capture since.
            // SAFETY: the event and the stream are live.
            (None, None) if self.is_captured(origin) => unsafe {
                self.wait_by_graph(stream, event)
            },
            // SAFETY: the event and the stream are live.
            _ => unsafe { call!(self.hipStreamWaitEvent(stream, event, 0)) },
        }
    }

    /// # Safety
    ///
    /// The event and the stream must be live.
    unsafe fn wait_by_graph(&self, stream: hipStream_t, event: hipEvent_t) -> Result<()> {
        let (mut graph, mut instance) = (null_mut(), null_mut());
        // SAFETY: the pointers are writable, and a launch keeps its instance until it has run.
        unsafe {
            call!(self.hipGraphCreate(&mut graph, 0))?;
            let made =
                call!(self.hipGraphAddEventWaitNode(&mut null_mut(), graph, null(), 0, event))
                    .and_then(|()| {
                        call!(self.hipGraphInstantiateWithFlags(&mut instance, graph, 0))
                    });
            made.and(call!(self.hipGraphDestroy(graph)))?;
            call!(self.hipGraphLaunch(instance, stream))
                .and(call!(self.hipGraphExecDestroy(instance)))
        }
    }
}
