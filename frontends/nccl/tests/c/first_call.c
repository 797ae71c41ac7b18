/* A GPU program whose first call is NCCL's, and not its runtime's. It is built for CUDA, or with
 * -DROCM for HIP.
 *
 *   first_call init-all|init-rank|mem-alloc   must get ranks on the GPU
 *   first_call cpu-rank                       with ANYCCL_DEVICE=cpu, must be refused the GPU's memory
 *   first_call fnuz|ocp                       must have its 8-bit floats added in that format
 */
#include <assert.h>
#include <nccl.h>
#include <string.h>
#include <unistd.h>

#ifdef ROCM
#include <hip/hip_runtime_api.h>
#define GPU(name) hip##name
#else
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#endif

enum { RANKS = 2, BYTES = 4 };

static ncclComm_t comms[RANKS];
static void* buffers[RANKS];

static void init_each(void) {
  ncclUniqueId id;
  assert(!ncclGetUniqueId(&id) && !ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) assert(!ncclCommInitRank(&comms[rank], RANKS, id, rank));
  assert(!ncclGroupEnd());
}

static void copy(void* to, const void* from) {
  assert(!GPU(MemcpyAsync)(to, from, BYTES, GPU(MemcpyDefault), 0) && !GPU(StreamSynchronize)(0));
}

static void check_sum(ncclDataType_t type, const char* first, const char* second, const char* sum) {
  copy(buffers[0], first);
  copy(buffers[1], second);
  assert(!ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) {
    assert(!ncclAllReduce(buffers[rank], buffers[rank], BYTES, type, ncclSum, comms[rank], 0));
  }
  assert(!ncclGroupEnd());
  for (int rank = 0; rank < RANKS; rank++) {
    char found[BYTES];
    copy(found, buffers[rank]);
    assert(memcmp(found, sum, BYTES) == 0);
  }
}

static void check_refused(ncclResult_t result) {
  assert(result == ncclInvalidArgument && strstr(ncclGetLastError(NULL), "is on the CPU"));
}

static void check_cpu_rank(void) {
  char host[BYTES] = {0};
  ncclRedOp_t op;
  GPU(Stream_t) stream;
  assert(!GPU(StreamCreateWithPriority)(&stream, 0, 0));
  /* The same call has passed before, with the host's memory. */
  assert(!ncclGroupStart());
  assert(!ncclSend(host, BYTES, ncclInt8, 0, comms[0], 0));
  assert(!ncclRecv(host, BYTES, ncclInt8, 0, comms[0], 0));
  assert(!ncclGroupEnd());
  check_refused(ncclSend(buffers[0], BYTES, ncclInt8, 0, comms[0], 0));
  check_refused(ncclAllReduce(buffers[0], host, BYTES, ncclInt8, ncclSum, comms[0], 0));
  check_refused(ncclBroadcast(host, (char*)buffers[1] + 1, 1, ncclInt8, 1, comms[0], 0));
  check_refused(ncclAllReduce(host, host, BYTES, ncclInt8, ncclSum, comms[0], stream));
  check_refused(ncclRedOpCreatePreMulSum(&op, buffers[0], ncclInt8, ncclScalarDevice, comms[0]));
}

int main(int argc, char** argv) {
  alarm(300);
  assert(argc == 2);
  const char* scenario = argv[1];
  const int first_gpu[RANKS] = {0};
  if (strcmp(scenario, "mem-alloc") == 0) assert(!ncclMemAlloc(&buffers[0], BYTES));
  if (strcmp(scenario, "init-rank") == 0) init_each();
  else assert(!ncclCommInitAll(comms, RANKS, first_gpu));
  for (int rank = 0; rank < RANKS; rank++) {
    if (!buffers[rank]) assert(!GPU(Malloc)(&buffers[rank], BYTES));
  }

  if (strcmp(scenario, "cpu-rank") == 0) {
    check_cpu_rank();
  } else if (strcmp(scenario, "fnuz") == 0) {
    /* 1 + 1, NaN + 1, a sum that is too large, and the largest less itself. */
    check_sum(ncclFloat8e4m3, "\x40\x80\x78\x7f", "\x40\x40\x78\xff", "\x48\x80\x7f\x00");
    check_sum(ncclFloat8e5m2, "\x40\x80\x7c\x7f", "\x40\x40\x7c\xff", "\x44\x80\x7f\x00");
  } else if (strcmp(scenario, "ocp") == 0) {
    /* The same bits: 2 + 2, -0 + 2, a sum that is too large, and NaNs. */
    check_sum(ncclFloat8e4m3, "\x40\x80\x78\x7f", "\x40\x40\x78\xff", "\x48\x40\x7e\x7f");
  } else {
    check_sum(ncclInt8, "\1\2\3\4", "\4\4\4\3", "\5\6\7\7");
  }
  for (int rank = 0; rank < RANKS; rank++) assert(!ncclCommDestroy(comms[rank]));
  return 0;
}
