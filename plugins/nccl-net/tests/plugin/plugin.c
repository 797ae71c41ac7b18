// An NCCL network plugin for tests, over Unix sockets, of the version in -DVERSION. <net.h> is the
// header beside it, or NCCL's own.
//
// It aborts when its caller breaks a rule of NCCL's, and is as awkward as NCCL allows: it puts off
// connections and requests, cuts a long message short without a word, never notices that its peer
// has gone, and holds data for device memory back until a flush.
//
// -DMEMORY= gives its kinds of memory, and -DFAULT= names a function that fails.

#define _GNU_SOURCE
#define JOIN(a, b, c) a##b##c
#define EXPAND(a, b, c) JOIN(a, b, c)
#define VERSIONED(a, b) EXPAND(a, VERSION, b)

#include <fcntl.h>
#include <net.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#ifndef MEMORY
#define MEMORY (NCCL_PTR_HOST | NCCL_PTR_CUDA | NCCL_PTR_DMABUF)
#endif
#ifndef DEVICE_TYPE
#define DEVICE_TYPE 0
#endif
#ifndef FAULT
#define FAULT ""
#endif

#define SAY(level, ...) logger(level, 1, __FILE__, __LINE__, __VA_ARGS__)
#define REQUIRE(rule) \
  if (!(rule)) fprintf(stderr, "%s: broken rule: %s\n", __func__, #rule), abort()
#define MAY_FAIL() \
  if (!strcmp(FAULT, __func__)) return SAY(NCCL_LOG_WARN, "%s has fault %d", FAULT, 7), ncclSystemError
// Lasts until the function returns.
#define ALONE()                                             \
  REQUIRE(!atomic_exchange(&busy, true));                   \
  __attribute__((cleanup(leave), unused)) int alone = 0

#if VERSION >= 11
#define CONTEXT void *context,
#define CHECK_CONTEXT() REQUIRE(context == &logger)
#else
#define CONTEXT
#define CHECK_CONTEXT()
#endif
#if VERSION >= 10
#define SINCE_10(...) __VA_ARGS__,
#else
#define SINCE_10(...)
#endif
#if VERSION >= 7
#define SINCE_7(...) __VA_ARGS__
#else
#define SINCE_7(...)
#endif
#if VERSION >= 8
typedef size_t RegionSize;
#else
typedef int RegionSize;
#endif
#if VERSION >= 9
typedef size_t Size;
#else
typedef int Size;
#endif
typedef VERSIONED(ncclNetProperties_v, _t) Properties;
typedef ncclNetDeviceHandle_v7_t Offload;

typedef struct {
  struct sockaddr_un address;
  // Of a `connect` that is under way.
  int tries;
} Handle;

typedef struct {
  int socket;
  bool has_served;
} Listener;

typedef struct {
  char *start;
  size_t bytes;
  // What has arrived for device memory.
  char *held;
  size_t held_from, held_to;
} Region;

typedef struct {
  struct Comm *comm;
  char *data;
  Region *region;
  size_t capacity, moved;
  uint64_t length;
} Request;

typedef struct Comm {
  int socket, regions, calls, unconsumed;
  bool sends;
  unsigned posted, done;
  Request requests[NCCL_NET_MAX_REQUESTS], flush;
} Comm;

static ncclDebugLogger_t logger;
static atomic_bool busy;

static void leave(int *alone) { busy = false; }

#if VERSION >= 11
static ncclResult_t init(void **context, uint64_t id, VERSIONED(ncclNetCommConfig_v, _t) * config,
                         ncclDebugLogger_t log, ncclProfilerCallback_t profiler) {
  REQUIRE(config->trafficClass == -1 && profiler);
  *context = &logger;
#elif VERSION == 10
static ncclResult_t init(ncclDebugLogger_t log, ncclProfilerCallback_t profiler) {
  REQUIRE(profiler);
#else
static ncclResult_t init(ncclDebugLogger_t log) {
#endif
  REQUIRE(!logger);
  logger = log;
  SAY(NCCL_LOG_INFO, "%s plugin of version %d", "test", VERSION);
  for (int port = 0; port < 20; port++) SAY(NCCL_LOG_WARN, "no GDRCopy, which is harmless");
  if (!strcmp(FAULT, "no fabric") || !strcmp(FAULT, "no device")) SAY(NCCL_LOG_WARN, FAULT " is up");
  if (!strcmp(FAULT, "no fabric")) return SAY(NCCL_LOG_WARN, "init failed"), ncclSystemError;
  MAY_FAIL();
  return ncclSuccess;
}

static ncclResult_t devices(int *count) {
  return *count = strcmp(FAULT, "no device") != 0, ncclSuccess;
}

static ncclResult_t properties(int device, Properties *out) {
  *out = (Properties){.name = "unix0", .ptrSupport = MEMORY, .speed = 1000 * VERSION, .latency = 4,
                      .maxComms = 1000, .maxRecvs = 8, SINCE_7(.netDeviceType = DEVICE_TYPE)};
#if VERSION >= 9
  out->maxP2pBytes = out->maxCollBytes = (size_t)VERSION << 24;
#endif
  return ncclSuccess;
}

static ncclResult_t start_listening(CONTEXT int device, void *opaque, void **out) {
  ALONE();
  CHECK_CONTEXT();
  MAY_FAIL();
  static int serial;
  Handle *handle = opaque;
  *handle = (Handle){.address.sun_family = AF_UNIX};
  sprintf(handle->address.sun_path + 1, "anyccl-test-%d-%p-%d", getpid(), (void *)&serial, serial++);
  const int own = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (bind(own, (void *)&handle->address, sizeof handle->address) || listen(own, 1))
    return close(own), ncclSystemError;
  Listener *listener = *out = malloc(sizeof *listener);
  *listener = (Listener){.socket = own};
  return ncclSuccess;
}

static Comm *new_comm(int socket, bool sends) {
  Comm *comm = malloc(sizeof *comm);
  *comm = (Comm){.socket = socket, .sends = sends};
  return comm;
}

static ncclResult_t start_sending(CONTEXT int device,
#if VERSION == 10
                                  ncclNetCommConfig_v10_t *config,
#endif
                                  void *opaque, void **out SINCE_7(, Offload **offload)) {
  ALONE();
  CHECK_CONTEXT();
#if VERSION == 10
  REQUIRE(config->trafficClass == -1);
#endif
  SINCE_7(REQUIRE(offload && !*offload);)
  Handle *handle = opaque;
  if (++handle->tries < 3) return *out = NULL, ncclSuccess;
  REQUIRE(handle->tries == 3);
  const int own = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (connect(own, (void *)&handle->address, sizeof handle->address))
    return close(own), ncclSystemError;
  return *out = new_comm(own, true), ncclSuccess;
}

static ncclResult_t start_receiving(void *opaque, void **out SINCE_7(, Offload **offload)) {
  ALONE();
  Listener *listener = opaque;
  REQUIRE(SINCE_7(offload && !*offload &&) !listener->has_served);
  const int own = accept4(listener->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
  listener->has_served = own >= 0;
  return *out = own < 0 ? NULL : new_comm(own, false), ncclSuccess;
}

static ncclResult_t add_region(void *comm, void *data, RegionSize bytes, int kind, void **out) {
  ALONE();
  REQUIRE(kind == NCCL_PTR_HOST || kind == NCCL_PTR_CUDA);
  Region *region = *out = malloc(sizeof *region);
  *region = (Region){data, bytes, kind == NCCL_PTR_CUDA ? malloc(bytes) : NULL, bytes, 0};
  if (region->held) memcpy(region->held, data, bytes);
  ((Comm *)comm)->regions++;
  return ncclSuccess;
}

static ncclResult_t add_dma_buf(void *comm, void *data, size_t bytes, int kind, uint64_t offset,
                                int file, void **out) {
  REQUIRE(MEMORY & NCCL_PTR_DMABUF && kind == NCCL_PTR_CUDA && fcntl(file, F_GETFD) >= 0);
  return add_region(comm, data, bytes, kind, out);
}

static ncclResult_t remove_region(void *comm, void *region) {
  ALONE();
  REQUIRE(((Comm *)comm)->regions-- > 0);
  return free(((Region *)region)->held), free(region), ncclSuccess;
}

static ncclResult_t post(Comm *comm, char *data, size_t bytes, int tag, Region *region, void **out) {
  ALONE();
  REQUIRE(tag == 0 && !*out && comm->posted - comm->done < NCCL_NET_MAX_REQUESTS);
  REQUIRE(region->start <= data && data + bytes <= region->start + region->bytes);
  if (++comm->calls % 3 == 0) return ncclSuccess;
  Request *request = *out = &comm->requests[comm->posted++ % NCCL_NET_MAX_REQUESTS];
  *request = (Request){comm, data, region, .capacity = bytes, .length = bytes};
  return ncclSuccess;
}

static ncclResult_t isend(void *comm, void *data, Size bytes, int tag, void *region,
                          SINCE_10(void *event) void **out) {
  REQUIRE(((Comm *)comm)->sends);
  MAY_FAIL();
  return post(comm, data, bytes, tag, region, out);
}

static ncclResult_t irecv(void *comm, int count, void **data, Size *bytes, int *tags,
                          void **regions, SINCE_10(void **events) void **out) {
#if VERSION >= 10
  REQUIRE(!events[0]);
#endif
  REQUIRE(!((Comm *)comm)->sends && count == 1);
  return post(comm, data[0], bytes[0], tags[0], regions[0], out);
}

static ncclResult_t iflush(void *opaque, int count, void **data, int *bytes, void **regions,
                           void **out) {
  ALONE();
  Comm *comm = opaque;
  REQUIRE(count == 1 && bytes[0] > 0 && !comm->flush.comm && ((Region *)regions[0])->held);
  comm->flush = (Request){comm, data[0], regions[0]};
  return *out = &comm->flush, ncclSuccess;
}

// On the wire a message is its length and then its bytes.
static bool move(Request *request) {
  const Comm *comm = request->comm;
  Region *region = request->region;
  const size_t head = sizeof request->length, offset = request->data - region->start;
  char *data = region->held && !comm->sends ? region->held + offset : request->data, spill[4096];
  while (request->moved < head + request->length) {
    const size_t at = request->moved - head;
    char *place = data + at;
    size_t bytes = request->length - at, room = request->capacity - at;
    if (request->moved < head)
      place = (char *)&request->length + request->moved, bytes = room = head - request->moved;
    else if (at >= request->capacity)
      place = spill, room = sizeof spill;
    if (bytes > room) bytes = room;
    const ssize_t moved = comm->sends ? send(comm->socket, place, bytes, MSG_NOSIGNAL)
                                      : recv(comm->socket, place, bytes, 0);
    if (moved <= 0) return false;
    request->moved += moved;
  }
  if (request->length > request->capacity) request->length = request->capacity;
  if (offset < region->held_from) region->held_from = offset;
  if (offset + request->length > region->held_to) region->held_to = offset + request->length;
  return true;
}

static ncclResult_t test(void *opaque, int *done, int *bytes) {
  ALONE();
  Request *request = opaque;
  Comm *comm = request->comm;
  REQUIRE(comm);
  if (request == &comm->flush) {
    Region *region = request->region;
    if (!(*done = ++request->moved == 3)) return ncclSuccess;
    const size_t from = region->held_from, to = region->held_to;
    if (from < to) memcpy(region->start + from, region->held + from, to - from);
    region->held_from = region->bytes, region->held_to = 0;
  } else {
    REQUIRE(request == &comm->requests[comm->done % NCCL_NET_MAX_REQUESTS] && !comm->unconsumed);
    if (!(*done = move(request))) return ncclSuccess;
    *bytes = request->length, comm->done++ SINCE_7(, comm->unconsumed = !comm->sends);
  }
  return request->comm = NULL, ncclSuccess;
}

#if VERSION >= 7
static ncclResult_t consumed(void *comm, int count, void *request) {
  REQUIRE(count == 1 && ((Comm *)comm)->unconsumed-- == 1);
  return ncclSuccess;
}
#endif

static ncclResult_t close_comm(Comm *comm, bool sends) {
  ALONE();
  REQUIRE(comm->sends == sends && comm->regions == 0);
  return close(comm->socket), free(comm), ncclSuccess;
}

static ncclResult_t close_sender(void *comm) { return close_comm(comm, true); }
static ncclResult_t close_receiver(void *comm) { return close_comm(comm, false); }

static ncclResult_t close_listener(void *listener) {
  ALONE();
  return close(((Listener *)listener)->socket), free(listener), ncclSuccess;
}

const VERSIONED(ncclNet_v, _t) VERSIONED(ncclNetPlugin_v, ) = {
    .name = "Test",
    .init = init,
    .devices = devices,
    .getProperties = properties,
    .listen = start_listening,
    .connect = start_sending,
    .accept = start_receiving,
    .regMr = add_region,
    .regMrDmaBuf = add_dma_buf,
    .deregMr = remove_region,
    .isend = isend,
    .irecv = irecv,
    .iflush = iflush,
    .test = test,
    .closeSend = close_sender,
    .closeRecv = close_receiver,
    .closeListen = close_listener,
    SINCE_7(.irecvConsumed = consumed)
};
