// Streams and events. A hardware queue is a thread that runs its packets one after another, and
// streams share four of them for each priority.

#include <algorithm>
#include <cfenv>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <list>
#include <memory>
#include <set>
#include <thread>
#include <vector>

constexpr size_t kPooledQueues = 4;

using Work = std::function<void()>;
// Becomes ready when a packet has run. An empty one is ready.
using Signal = std::shared_future<void>;

struct Queue {
  std::deque<std::packaged_task<void()>> packets;
  std::condition_variable filled;
  int users = 0;
  bool closed = false;
};

struct ihipStream_t {
  std::shared_ptr<Queue> queue;
  int device;
  // Whether it is ordered against the default stream.
  bool blocking;
  bool pooled;
  Signal last = {};
  hipGraph_t capture = nullptr;
  std::vector<hipGraphNode_t> frontier = {};
  // Those that have waited for its events in this capture, but for the capture's origin.
  std::set<hipStream_t> forks = {};
};

struct ihipEvent_t {
  int device;
  Signal signal = {};
  // Where it was last recorded, and if that was captured, in which capture and after what.
  hipStream_t stream = nullptr;
  unsigned long long capture_id = 0;
  std::vector<hipGraphNode_t> frontier = {};
};

static auto& streams = *new std::set<hipStream_t>;
static auto& events = *new std::set<hipEvent_t>;
static hipStream_t default_streams[kDevices];

struct hipGraphNode {
  // Enqueues the node's work, when the graph is launched.
  std::function<void(hipStream_t)> enqueue;
  bool is_leaf = true;
};

// The graph that a stream is captured into.
struct ihipGraph {
  unsigned long long id;
  hipStream_t origin;
  hipStreamCaptureMode mode;
  std::thread::id thread;
  bool invalidated = false;
  std::list<hipGraphNode> nodes = {};
  std::vector<std::shared_ptr<void>> objects = {};
};

static thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;

static void refuse_in_capture(hipStream_t stream, hipError_t error) {
  if (!stream->capture) return;
  stream->capture->invalidated = true;
  throw error;
}

// For the calls that a capture forbids, unless the thread's mode is relaxed.
static void disturb_captures() {
  if (capture_mode == hipStreamCaptureModeRelaxed) return;
  for (hipStream_t stream : streams) {
    const hipGraph_t graph = stream->capture;
    if (!graph || graph->mode == hipStreamCaptureModeRelaxed) continue;
    const bool global =
        graph->mode == hipStreamCaptureModeGlobal && capture_mode == hipStreamCaptureModeGlobal;
    if (global || graph->thread == std::this_thread::get_id())
      refuse_in_capture(stream, hipErrorStreamCaptureUnsupported);
  }
}

static void await(const Signal& signal) {
  if (signal.valid()) signal.wait();
}

static bool is_ready(const Signal& signal) {
  return !signal.valid() || signal.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

static void serve(std::shared_ptr<Queue> queue) {
  // A GPU does not inherit the application's flush to zero, as a thread does.
  std::fesetenv(FE_DFL_ENV);
  for (;;) {
    std::unique_lock lock(state);
    queue->filled.wait(lock, [&] { return queue->closed || !queue->packets.empty(); });
    if (queue->packets.empty()) return;
    auto packet = std::move(queue->packets.front());
    queue->packets.pop_front();
    lock.unlock();
    packet();
  }
}

static std::shared_ptr<Queue> new_queue() {
  auto queue = std::make_shared<Queue>();
  std::thread(serve, queue).detach();
  return queue;
}

// A queue without users, else a new one while there may be more, else the least used.
static std::shared_ptr<Queue> pooled_queue(int priority) {
  static auto* pools = new std::vector<std::shared_ptr<Queue>>[kDevices][3];
  auto& pool = pools[current_device][1 + std::clamp(priority, -1, 1)];
  auto least = std::min_element(pool.begin(), pool.end(),
                                [](auto& a, auto& b) { return a->users < b->users; });
  if (least != pool.end() && ((*least)->users == 0 || pool.size() == kPooledQueues)) return *least;
  return pool.emplace_back(new_queue());
}

static hipStream_t new_stream(std::shared_ptr<Queue> queue, bool blocking, bool pooled) {
  queue->users++;
  return *streams.insert(new ihipStream_t{queue, current_device, blocking, pooled}).first;
}

static hipStream_t valid(hipStream_t stream) {
  static thread_local hipStream_t per_thread[kDevices];
  if (stream == nullptr || stream == hipStreamPerThread) {
    hipStream_t& own = (stream ? per_thread : default_streams)[current_device];
    return own ? own : own = new_stream(pooled_queue(0), true, true);
  }
  require(streams.count(stream), hipErrorContextIsDestroyed);
  return stream;
}

static hipEvent_t valid(hipEvent_t event) {
  if (!events.count(event)) undefined("an event is used that does not exist");
  return event;
}

static Signal push(hipStream_t stream, Work work) {
  std::vector<Signal> earlier;
  const hipStream_t legacy = default_streams[stream->device];
  for (hipStream_t other : streams) {
    const bool ordered = other->device == stream->device && other->blocking && stream->blocking &&
                         (stream == legacy || other == legacy);
    if (ordered && !is_ready(other->last)) earlier.push_back(other->last);
  }
  auto& packet = stream->queue->packets.emplace_back([earlier, work = std::move(work)]() mutable {
    std::for_each(earlier.begin(), earlier.end(), await);
    std::exchange(work, nullptr)();
    earlier.clear();
  });
  stream->queue->filled.notify_one();
  return stream->last = packet.get_future();
}

static void record_now(hipEvent_t event, hipStream_t stream) {
  require(valid(event)->device == stream->device, hipErrorInvalidHandle);
  event->signal = push(stream, [] {});
}

static void wait_now(hipEvent_t event, hipStream_t stream) {
  push(stream, [signal = valid(event)->signal] { await(signal); });
}

// As every call does that frees something.
static void wait_for_all_streams() {
  std::vector<Signal> all;
  std::unique_lock lock(state);
  disturb_captures();
  for (hipStream_t stream : streams) all.push_back(stream->last);
  lock.unlock();
  std::for_each(all.begin(), all.end(), await);
}

hipError_t hipDeviceGetStreamPriorityRange(int* lowest, int* highest)
    API(*lowest = 1, *highest = -1)

hipError_t hipStreamCreateWithPriority(hipStream_t* out, unsigned flags, int priority) LOCKED_API({
  require(flags <= hipStreamNonBlocking);
  *out = new_stream(pooled_queue(priority), flags != hipStreamNonBlocking, true);
})

hipError_t hipExtStreamCreateWithCUMask(hipStream_t* out, uint32_t words, const uint32_t* mask)
LOCKED_API({
  require(words != 0 && mask[0] != 0);
  *out = new_stream(new_queue(), true, false);
})

hipError_t hipStreamDestroy(hipStream_t stream) LOCKED_API({
  require(streams.erase(stream), hipErrorInvalidHandle);
  stream->queue->users--;
  stream->queue->closed = !stream->pooled;
  stream->queue->filled.notify_one();
  for (hipEvent_t event : events) {
    if (event->stream == stream) event->stream = nullptr;
  }
  delete stream;
})

hipError_t hipStreamSynchronize(hipStream_t stream) LOCKED_API({
  refuse_in_capture(stream = valid(stream), hipErrorStreamCaptureUnsupported);
  disturb_captures();
  const Signal last = stream->last;
  lock.unlock();
  await(last);
})

hipError_t hipEventCreateWithFlags(hipEvent_t* out, unsigned flags) LOCKED_API({
  require((flags & ~(hipEventDisableTiming | hipEventBlockingSync)) == 0);
  events.insert(*out = new ihipEvent_t{current_device});
})

hipError_t hipEventDestroy(hipEvent_t event) LOCKED_API({
  events.erase(valid(event));
  delete event;
})

// It is enough that the event's stream is being captured now, as in ROCm 6.
hipError_t hipEventQuery(hipEvent_t event) LOCKED_API({
  if (valid(event)->stream) refuse_in_capture(event->stream, hipErrorCapturedEvent);
  disturb_captures();
  require(is_ready(event->signal), hipErrorNotReady);
})
