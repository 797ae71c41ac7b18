// The device plugin `toy`: all that a device must have, and nothing more.
//
// Its "hardware" is host memory, with a thread for each stream. A real plugin keeps the shape of
// this file, and calls its own runtime where this one calls `enqueue`.

#define _DEFAULT_SOURCE
#include <anyccl_plugin.h>
#include <fenv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "reduce.h"

// One recording of an event. It lives on for as long as an event or a stream refers to it.
typedef struct {
  atomic_int references;
  _Atomic uint64_t reached;
} Mark;

typedef struct Work {
  enum { COPY, REDUCE, WRITE_FLAG, WAIT_FLAG, END } kind;
  uint64_t to, from, bytes;
  AnycclReduction reduction;
  AnycclFlag flag;
  // Set if the flag lies in a mark.
  Mark *mark;
  struct Work *next;
} Work;

typedef struct {
  pthread_t thread;
  pthread_cond_t changed;
  // The first stays queued while it runs.
  Work *first, *last;
} Stream;

typedef struct {
  Mark *mark;
} Event;

// Guards every stream's queue and every event. It is never held while work runs.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// ---- Errors

static _Thread_local char error_text[128];

static const char *last_error(void) { return error_text; }

static AnycclStatus fail(AnycclStatus status, const char *text) {
  snprintf(error_text, sizeof error_text, "%s", text);
  return status;
}

static AnycclStatus no_memory(void) { return fail(ANYCCL_STATUS_FAILED, "memory has run out"); }

// ---- The hardware

static void release(Mark *mark) {
  if (mark && --mark->references == 0) free(mark);
}

static void run(const Work *work) {
  _Atomic uint64_t *flag = (_Atomic uint64_t *)work->flag.address;
  if (work->kind == COPY) memcpy((void *)work->to, (void *)work->from, work->bytes);
  if (work->kind == REDUCE) run_reduction(&work->reduction);
  // The release publishes all that the stream has written, and the acquire sees it.
  if (work->kind == WRITE_FLAG) atomic_store_explicit(flag, work->flag.value, memory_order_release);
  if (work->kind == WAIT_FLAG)
    while (atomic_load_explicit(flag, memory_order_acquire) < work->flag.value) usleep(20);
  release(work->mark);
}

static void *serve(void *opaque) {
  Stream *stream = opaque;
  // The application may flush subnormals to zero, and a new thread inherits that.
  fesetenv(FE_DFL_ENV);
  pthread_mutex_lock(&lock);
  for (;;) {
    while (!stream->first) pthread_cond_wait(&stream->changed, &lock);
    Work *work = stream->first;
    pthread_mutex_unlock(&lock);
    if (work->kind == END) return NULL;
    run(work);
    pthread_mutex_lock(&lock);
    stream->first = work->next;
    free(work);
    if (!stream->first) pthread_cond_broadcast(&stream->changed);
  }
}

// The context of this plugin is just its default stream, which callers know as zero.
static Stream *find(void *context, AnycclStream stream) {
  return stream ? (Stream *)stream : context;
}

static void append(Stream *stream, Work *work) {
  pthread_mutex_lock(&lock);
  *(stream->first ? &stream->last->next : &stream->first) = work;
  stream->last = work;
  pthread_cond_broadcast(&stream->changed);
  pthread_mutex_unlock(&lock);
}

// Returns without waiting for the work, and keeps no pointer that the caller only lent.
static AnycclStatus enqueue(void *context, AnycclStream stream, Work work) {
  Work *kept = malloc(sizeof *kept);
  if (!kept) return release(work.mark), no_memory();
  *kept = work;
  append(find(context, stream), kept);
  return ANYCCL_STATUS_OK;
}

// ---- Streams and events

static AnycclStatus stream_create(void *context, AnycclStream *out) {
  Stream *stream = malloc(sizeof *stream);
  if (!stream) return no_memory();
  *stream = (Stream){.changed = PTHREAD_COND_INITIALIZER};
  if (pthread_create(&stream->thread, NULL, serve, stream) != 0)
    return free(stream), fail(ANYCCL_STATUS_FAILED, "cannot start a stream's thread");
  *out = (AnycclStream)stream;
  return ANYCCL_STATUS_OK;
}

static AnycclStatus stream_destroy(void *context, AnycclStream handle) {
  if (!handle) return fail(ANYCCL_STATUS_INVALID, "the default stream cannot be destroyed");
  Stream *stream = (Stream *)handle;
  Work end = {.kind = END};
  append(stream, &end);
  pthread_join(stream->thread, NULL);
  free(stream);
  return ANYCCL_STATUS_OK;
}

static AnycclStatus stream_synchronize(void *context, AnycclStream handle) {
  Stream *stream = find(context, handle);
  pthread_mutex_lock(&lock);
  while (stream->first) pthread_cond_wait(&stream->changed, &lock);
  pthread_mutex_unlock(&lock);
  return ANYCCL_STATUS_OK;
}

static AnycclStatus event_create(void *context, AnycclEvent *out) {
  *out = (AnycclEvent)calloc(1, sizeof(Event));
  return *out ? ANYCCL_STATUS_OK : no_memory();
}

static AnycclStatus event_destroy(void *context, AnycclEvent event) {
  release(((Event *)event)->mark);
  free((Event *)event);
  return ANYCCL_STATUS_OK;
}

// A new reference to the event's last recording, or null if it has none.
static Mark *last_mark(AnycclEvent event) {
  pthread_mutex_lock(&lock);
  Mark *mark = ((Event *)event)->mark;
  if (mark) mark->references++;
  pthread_mutex_unlock(&lock);
  return mark;
}

static AnycclStatus event_record(void *context, AnycclEvent event, AnycclStream stream) {
  Mark *mark = malloc(sizeof *mark);
  if (!mark) return no_memory();
  *mark = (Mark){.references = 2};
  const Work work = {.kind = WRITE_FLAG, .flag = {(uint64_t)&mark->reached, 1}, .mark = mark};
  if (enqueue(context, stream, work) != ANYCCL_STATUS_OK) return release(mark), no_memory();
  pthread_mutex_lock(&lock);
  release(((Event *)event)->mark);
  ((Event *)event)->mark = mark;
  pthread_mutex_unlock(&lock);
  return ANYCCL_STATUS_OK;
}

static AnycclStatus event_query(void *context, AnycclEvent event) {
  Mark *mark = last_mark(event);
  const bool reached = !mark || mark->reached;
  release(mark);
  return reached ? ANYCCL_STATUS_OK : ANYCCL_STATUS_WOULD_BLOCK;
}

static AnycclStatus event_wait(void *context, AnycclEvent event, AnycclStream stream) {
  Mark *mark = last_mark(event);
  if (!mark) return ANYCCL_STATUS_OK;
  const Work work = {.kind = WAIT_FLAG, .flag = {(uint64_t)&mark->reached, 1}, .mark = mark};
  return enqueue(context, stream, work);
}

// ---- The four operations

static AnycclStatus copy(void *context, AnycclStream stream, uint64_t to, uint64_t from,
                         uint64_t bytes) {
  if (bytes == 0) return ANYCCL_STATUS_OK;
  return enqueue(context, stream, (Work){.kind = COPY, .to = to, .from = from, .bytes = bytes});
}

static AnycclStatus reduce(void *context, AnycclStream stream, const AnycclReduction *reduction) {
  if (reduction->source_count - 1 >= ANYCCL_MAX_OPERANDS ||
      reduction->destination_count - 1 >= ANYCCL_MAX_OPERANDS)
    return fail(ANYCCL_STATUS_INVALID, "a reduction needs 1 to 8 sources and destinations");
  return enqueue(context, stream, (Work){.kind = REDUCE, .reduction = *reduction});
}

static AnycclStatus write_flags(void *context, AnycclStream stream, const AnycclFlag *flags,
                                size_t count) {
  AnycclStatus status = ANYCCL_STATUS_OK;
  for (size_t i = 0; i < count && status == ANYCCL_STATUS_OK; i++)
    status = enqueue(context, stream, (Work){.kind = WRITE_FLAG, .flag = flags[i]});
  return status;
}

static AnycclStatus wait_flags(void *context, AnycclStream stream, const AnycclFlag *flags,
                               size_t count) {
  AnycclStatus status = ANYCCL_STATUS_OK;
  for (size_t i = 0; i < count && status == ANYCCL_STATUS_OK; i++)
    status = enqueue(context, stream, (Work){.kind = WAIT_FLAG, .flag = flags[i]});
  return status;
}

// ---- Memory

static AnycclStatus alloc(void *context, AnycclMemoryKind kind, uint64_t bytes,
                          AnycclAllocation *out) {
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return no_memory();
  const uint64_t address = (uint64_t)memory, host = kind == AnycclMemoryKind_Host ? address : 0;
  *out = (AnycclAllocation){.device = address, .host = host, .bytes = bytes};
  return ANYCCL_STATUS_OK;
}

static AnycclStatus free_memory(void *context, AnycclMemoryKind kind, const AnycclAllocation *it) {
  if (munmap((void *)it->device, it->bytes) == 0) return ANYCCL_STATUS_OK;
  return fail(ANYCCL_STATUS_INVALID, "this is not an allocation");
}

static AnycclStatus map_host(void *context, void *host, uint64_t bytes, uint64_t *device) {
  *device = (uint64_t)host;
  return ANYCCL_STATUS_OK;
}

static AnycclStatus unmap_host(void *context, void *host) { return ANYCCL_STATUS_OK; }

// ---- The device

static AnycclStatus count_devices(uint32_t *out) {
  *out = 1;
  return ANYCCL_STATUS_OK;
}

// No application has a runtime of this device, so ranks choose it by ANYCCL_DEVICE.
static AnycclStatus current(int32_t *ordinal) {
  *ordinal = ANYCCL_RUNTIME_UNUSED;
  return ANYCCL_STATUS_OK;
}

// ANYCCL_TOY_SPEED sets it.
static _Atomic uint64_t host_speed = 1000000000;

static AnycclStatus open_device(const AnycclHostTable *host, uint32_t ordinal, void **context) {
  if (ordinal != 0) return fail(ANYCCL_STATUS_INVALID, "there is only device 0");
  for (size_t i = 0; i < host->setting_count; i++) {
    if (strcmp(host->settings[i].name, "speed") != 0) continue;
    char *end;
    const long long speed = strtoll(host->settings[i].value, &end, 10);
    if (*end || speed <= 0) return fail(ANYCCL_STATUS_INVALID, "option speed must be 1 or more");
    host_speed = speed;
  }
  host->log(ANYCCL_LOG_INFO, "opening the toy device");
  AnycclStream stream = 0;
  const AnycclStatus status = stream_create(NULL, &stream);
  *context = (void *)stream;
  return status;
}

static void close_device(void *context) { stream_destroy(context, (AnycclStream)context); }

static AnycclStatus properties(void *context, AnycclDeviceProperties *out) {
  *out = (AnycclDeviceProperties){
      .name = {"Toy"}, .id = {"toy0"}, .lanes = 1, .lane_speed = 1e8, .host_speed = host_speed};
  return ANYCCL_STATUS_OK;
}

static AnycclStatus make_current(void *context) { return ANYCCL_STATUS_OK; }

// The optional tables stay null.
static const AnycclDeviceTable table = {
    .count = count_devices,
    .current = current,
    .open = open_device,
    .close = close_device,
    .properties = properties,
    .make_current = make_current,
    .alloc = alloc,
    .free = free_memory,
    .map_host = map_host,
    .unmap_host = unmap_host,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_synchronize = stream_synchronize,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_query = event_query,
    .event_wait = event_wait,
    .copy = copy,
    .reduce = reduce,
    .write_flags = write_flags,
    .wait_flags = wait_flags,
};

// The name after `anyccl_plugin_` is the one in the file's name, libanyccl_toy.so.
const AnycclPlugin *anyccl_plugin_toy(uint32_t level) {
  static const AnycclPlugin plugin = {
      .level = 1, .version = "1.0", .last_error = last_error, .device = &table};
  return level >= plugin.level ? &plugin : NULL;
}

// Optional. With it, `anyccl info --schema` has the option, and a misspelt one gets a warning.
const void *anyccl_extension_toy(const char *name, uint32_t version) {
  static const AnycclOptionEntry speed = {
      .name = "speed",
      .kind = ANYCCL_OPTION_INTEGER,
      .description = "The bytes a second that the planner is told to expect. Unset: 1000000000"};
  static const AnycclOptionTable options = {
      .bytes = sizeof options, .options = &speed, .option_count = 1};
  return strcmp(name, "options") == 0 && version == 1 ? &options : NULL;
}
