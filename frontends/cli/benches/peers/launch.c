/* launch: the least that CUDA takes for a call of two ranks that are threads on one GPU. Each
 * launches an empty kernel, and in every other round also records an event, as a library does to
 * keep its calls in order. It prints a line of JSON for each round. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { RANKS = 2, CALLS = 200, ROUNDS = 10, NON_BLOCKING = 1, DISABLE_TIMING = 2 };

static const char PTX[] =
    ".version 6.0\n.target sm_70\n.address_size 64\n"
    ".visible .entry empty() { ret; }";

static void *driver, *context, *kernel;
static atomic_int arrived;

static void require(int condition, const char* what) {
  if (!condition) fprintf(stderr, "%s failed\n", what), exit(1);
}

/* The driver's function of that name, with these parameters. */
#define FIND(name, ...)                  \
  int (*name)(__VA_ARGS__);              \
  *(void**)&name = dlsym(driver, #name); \
  require(name != NULL, "finding " #name)
#define CALL(name, ...) require(name(__VA_ARGS__) == 0, #name)

/* Waits for the other rank, and gives the time in microseconds. */
static double meet(void) {
  int all = (++arrived + RANKS - 1) / RANKS * RANKS;
  while (arrived < all) continue;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void* be_rank(void* prints) {
  FIND(cuCtxSetCurrent, void*);
  FIND(cuStreamCreate, void**, unsigned);
  FIND(cuEventCreate, void**, unsigned);
  FIND(cuLaunchKernel, void*, int, int, int, int, int, int, int, void*, void**, void**);
  FIND(cuEventRecord, void*, void*);
  FIND(cuStreamSynchronize, void*);
  void *stream, *event;
  CALL(cuCtxSetCurrent, context);
  CALL(cuStreamCreate, &stream, NON_BLOCKING);
  CALL(cuEventCreate, &event, DISABLE_TIMING);
  /* The first round warms up. */
  for (int round = 0; round <= ROUNDS; round++) {
    double start = meet();
    for (int call = 0; call < CALLS; call++) {
      CALL(cuLaunchKernel, kernel, 1, 1, 1, 32, 1, 1, 0, stream, NULL, NULL);
      if (round % 2 == 0) CALL(cuEventRecord, event, stream);
    }
    CALL(cuStreamSynchronize, stream);
    double micros = (meet() - start) / CALLS;
    if (prints && round > 0) {
      printf(
          "{\"library\": \"bare launch%s\", \"collective\": \"empty kernel\", "
          "\"type\": \"\", \"bytes\": 8, \"time_us\": %f}\n",
          round % 2 == 0 ? " and event" : "", micros);
    }
  }
  return NULL;
}

int main(void) {
  require((driver = dlopen("libcuda.so.1", RTLD_NOW)) != NULL, "loading libcuda.so.1");
  FIND(cuInit, unsigned);
  FIND(cuDevicePrimaryCtxRetain, void**, int);
  FIND(cuCtxSetCurrent, void*);
  FIND(cuModuleLoadData, void**, const void*);
  FIND(cuModuleGetFunction, void**, void*, const char*);
  void* module;
  CALL(cuInit, 0);
  CALL(cuDevicePrimaryCtxRetain, &context, 0);
  CALL(cuCtxSetCurrent, context);
  CALL(cuModuleLoadData, &module, PTX);
  CALL(cuModuleGetFunction, &kernel, module, "empty");
  pthread_t other;
  require(!pthread_create(&other, NULL, be_rank, NULL), "starting a thread");
  be_rank(&other);
  return pthread_join(other, NULL);
}
