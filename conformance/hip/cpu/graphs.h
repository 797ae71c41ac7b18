// Capture and replay. A replay runs the nodes in the order in which they were added.

struct hipUserObject {
  std::shared_ptr<void> reference;
};

struct hipGraphExec {
  ihipGraph graph;
};

static hipGraphNode_t add_node(hipGraph_t graph, const hipGraphNode_t* after, size_t count,
                               std::function<void(hipStream_t)> enqueue) {
  require(!graph->invalidated, hipErrorStreamCaptureInvalidated);
  for (size_t index = 0; index < count; index++) {
    const auto is_it = [&](hipGraphNode& node) { return &node == after[index]; };
    require(std::any_of(graph->nodes.rbegin(), graph->nodes.rend(), is_it));
    after[index]->is_leaf = false;
  }
  return &graph->nodes.emplace_back(hipGraphNode{enqueue});
}

// Enqueues work, or captures it.
static void submit(hipStream_t stream, Work work) {
  if (!stream->capture) return void(push(stream, work));
  stream->frontier = {add_node(stream->capture, stream->frontier.data(), stream->frontier.size(),
                               [work](hipStream_t target) { push(target, work); })};
}

hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void* data)
    LOCKED_API(submit(valid(stream), [=] { function(data); }))

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) LOCKED_API({
  valid(event)->stream = stream = valid(stream);
  event->capture_id = stream->capture ? stream->capture->id : 0;
  if (!stream->frontier.empty()) event->frontier = stream->frontier;
  if (!stream->capture) record_now(event, stream);
})

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) LOCKED_API({
  require(flags == 0);
  stream = valid(stream);
  const hipGraph_t graph = valid(event)->stream ? event->stream->capture : nullptr;
  if (!graph) {
    refuse_in_capture(stream, hipErrorStreamCaptureIsolation);
    return wait_now(event, stream);
  }
  require(graph->id == event->capture_id, hipErrorStreamCaptureIsolation);
  require(!stream->capture || stream->capture == graph, hipErrorStreamCaptureMerge);
  require(stream != default_streams[stream->device], hipErrorInvalidHandle);
  stream->capture = graph;
  if (stream != graph->origin) event->stream->forks.insert(stream);
  stream->frontier.insert(stream->frontier.end(), event->frontier.begin(), event->frontier.end());
})

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode)
    API(std::swap(*mode, capture_mode))

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) LOCKED_API({
  static unsigned long long captures;
  require(stream != nullptr, hipErrorStreamCaptureUnsupported);
  require(!(stream = valid(stream))->capture, hipErrorIllegalState);
  stream->capture = new ihipGraph{++captures, stream, mode, std::this_thread::get_id()};
})

static void follow_forks(hipStream_t stream, size_t depth) {
  if (depth > streams.size()) undefined("the end of a capture overflows the stack");
  for (hipStream_t fork : stream->forks) follow_forks(fork, depth + 1);
  stream->forks.clear();
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* out) LOCKED_API({
  const hipGraph_t graph = (stream = valid(stream))->capture;
  require(graph && graph->origin == stream, hipErrorStreamCaptureUnmatched);
  for (hipGraphNode_t node : stream->frontier) node->is_leaf = false;
  follow_forks(stream, 0);
  for (hipStream_t other : streams) {
    if (other->capture == graph) other->capture = nullptr, other->frontier.clear();
  }
  require(!graph->invalidated, hipErrorStreamCaptureInvalidated);
  for (hipGraphNode& node : graph->nodes) require(!node.is_leaf, hipErrorStreamCaptureUnjoined);
  *out = graph;
})

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status,
                                      unsigned long long* id, hipGraph_t* graph,
                                      const hipGraphNode_t** last, size_t* count) LOCKED_API({
  *status = hipStreamCaptureStatusNone;
  if (!(stream = valid(stream))->capture) return;
  *status = hipStreamCaptureStatusInvalidated;
  if (stream->capture->invalidated) return;
  *status = hipStreamCaptureStatusActive;
  *id = stream->capture->id;
  *graph = stream->capture;
  *last = stream->frontier.data();
  *count = stream->frontier.size();
})

hipError_t hipStreamUpdateCaptureDependencies(hipStream_t stream, hipGraphNode_t* nodes,
                                              size_t count, unsigned flags) LOCKED_API({
  require((stream = valid(stream))->capture, hipErrorIllegalState);
  if (flags == hipStreamSetCaptureDependencies) stream->frontier.clear();
  stream->frontier.insert(stream->frontier.end(), nodes, nodes + count);
})

hipError_t hipGraphAddEventRecordNode(hipGraphNode_t* out, hipGraph_t graph,
                                      const hipGraphNode_t* after, size_t count, hipEvent_t event)
LOCKED_API(*out = add_node(graph, after, count, [event](hipStream_t to) { record_now(event, to); }))

hipError_t hipGraphAddEventWaitNode(hipGraphNode_t* out, hipGraph_t graph,
                                    const hipGraphNode_t* after, size_t count, hipEvent_t event)
LOCKED_API(*out = add_node(graph, after, count, [event](hipStream_t to) { wait_now(event, to); }))

hipError_t hipUserObjectCreate(hipUserObject_t* out, void* data, hipHostFn_t destroy,
                               unsigned references, unsigned flags) API({
  require(references == 1 && flags == hipUserObjectNoDestructorSync);
  const auto destructor = [destroy](void* data) {
    in_destructor = true;
    destroy(data);
    in_destructor = false;
  };
  *out = new hipUserObject{{data, destructor}};
})

hipError_t hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned count,
                                    unsigned flags) LOCKED_API({
  require(count == 1 && flags <= hipGraphUserObjectMove);
  graph->objects.push_back(object->reference);
  if (flags == hipGraphUserObjectMove) delete object;
})

hipError_t hipGraphCreate(hipGraph_t* out, unsigned flags) API(require(flags == 0); *out = new ihipGraph{})

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* out, hipGraph_t graph, unsigned long long)
    API(*out = new hipGraphExec{*graph})

hipError_t hipGraphLaunch(hipGraphExec_t instance, hipStream_t stream) LOCKED_API({
  refuse_in_capture(stream = valid(stream), hipErrorStreamCaptureUnsupported);
  for (hipGraphNode& node : instance->graph.nodes) node.enqueue(stream);
  push(stream, [kept = instance->graph.objects] {});
})

hipError_t hipGraphDestroy(hipGraph_t graph) API(delete graph)
hipError_t hipGraphExecDestroy(hipGraphExec_t instance) API(delete instance)
