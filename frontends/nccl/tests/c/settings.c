/* The parameter calls, and the variables that programs change while they run. */
#include "harness.h"

#define INVALID(call, words) REFUSED(call, ncclInvalidArgument, words)

static ncclParamHandle_t bind(const char* key) {
  ncclParamHandle_t handle;
  OK(ncclParamBind(&handle, key));
  return handle;
}

static void check_value(const char* key, const char* expected) {
  const char* value;
  int length;
  OK(ncclParamGetParameter(key, &value, &length));
  CHECK(strcmp(value, expected) == 0 && length == (int)strlen(expected));
  OK(ncclParamGetStr(bind(key), &value));
  CHECK(strcmp(value, expected) == 0);
}

#define CHECK_INTEGER(suffix, type, key, expected) \
  do { \
    type values[2] = {0, 7}; \
    OK(ncclParamGet##suffix(bind(key), values)); \
    CHECK(values[0] == (expected) && values[1] == 7); \
  } while (0)

static void check_integers(void) {
  CHECK_INTEGER(I8, int8_t, "NCCL_IB_TC", 106);
  CHECK_INTEGER(U8, uint8_t, "NCCL_P2P_DISABLE", 0);
  CHECK_INTEGER(I16, int16_t, "ANYCCL_STOPPED_TIMEOUT", 600);
  CHECK_INTEGER(U16, uint16_t, "ANYCCL_IB_TC", 106);
  CHECK_INTEGER(I32, int32_t, "ANYCCL_CHUNK_BYTES", 256 << 10);
  CHECK_INTEGER(U32, uint32_t, "ANYCCL_CHUNK_BYTES", 256 << 10);
  CHECK_INTEGER(I64, int64_t, "ANYCCL_MEMORY_LIMIT", 8LL << 30);
  CHECK_INTEGER(U64, uint64_t, "ANYCCL_MEMORY_LIMIT", 8ULL << 30);
  int32_t small;
  INVALID(ncclParamGetI32(bind("ANYCCL_MEMORY_LIMIT"), &small), "no i32");
  INVALID(ncclParamGetI32(bind("NCCL_SOCKET_IFNAME"), &small), "\"lo\"");
  INVALID(ncclParamGetI32(bind("ANYCCL_SECRET"), &small), "hidden");
  INVALID(ncclParamGetI32(NULL, &small), "ncclParamBind");
  INVALID(ncclParamGetI32((ncclParamHandle_t)&small, &small), "ncclParamBind");
  INVALID(ncclParamGetI32(bind("NCCL_IB_TC"), NULL), "NULL");
}

static void check_context(void) {
  void* memory;
  anycclSetDeviceContext(&memory);
  REFUSED(ncclMemAlloc(&memory, 8), ncclInvalidUsage, "takes no context");
  anycclSetDeviceContext(NULL);
  OK(ncclMemAlloc(&memory, 8));
  OK(ncclMemFree(memory));
}

static void check_bytes(void) {
  char bytes[] = "....";
  int length;
  INVALID(ncclParamGet(bind("NCCL_SOCKET_IFNAME"), bytes, 2, &length), "3 bytes");
  CHECK(length == 0 && bytes[0] == '.');
  OK(ncclParamGet(bind("NCCL_SOCKET_IFNAME"), bytes, 3, &length));
  CHECK(length == 3 && memcmp(bytes, "lo\0.", 4) == 0);
}

static void check_keys(void) {
  const char **keys, *value;
  int count, length, found = 0;
  OK(ncclParamGetAllParameterKeys(&keys, &count));
  for (int i = 0; i < count; i++) {
    OK(ncclParamGetParameter(keys[i], &value, &length));
    found += !strcmp(keys[i], "NCCL_DEBUG") || !strcmp(keys[i], "ANYCCL_DEBUG");
  }
  CHECK(found == 2);
  INVALID(ncclParamGetParameter("NCCL_NVLS_ENABLE", &value, &length), "not a setting");
  CHECK(value == NULL && length == 0);
  INVALID(ncclParamGetParameter(NULL, &value, &length), "key is NULL");
}

void check_parameters(void) {
  /* Asking does not fix the settings. */
  check_value("NCCL_IB_TC", "");
  setenv("NCCL_IB_TC", "0x6a", 1);
  setenv("ANYCCL_CHUNK_BYTES", "256K", 1);
  setenv("ANYCCL_SECRET", "12345", 1);
  check_value("ANYCCL_IB_TC", "106");
  check_value("ANYCCL_SECRET", "(hidden)");

  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  check_integers();
  check_bytes();
  check_context();
  check_keys();
  ncclParamDumpAll();

  setenv("NCCL_ALGO", "ring", 1);
  setenv("NCCL_P2P_DISABLE", "1", 1);
  unsetenv("NCCL_IB_TC");
  unsetenv("ANYCCL_SECRET");
  check_value("NCCL_ALGO", "ring");
  check_value("NCCL_P2P_DISABLE", "0");
  setenv("NCCL_NO_CACHE", "NCCL_PROTO,NCCL_P2P_DISABLE", 1);
  check_value("NCCL_P2P_DISABLE", "1");
  check_value("NCCL_IB_TC", "106");
  setenv("NCCL_NO_CACHE", "ALL", 1);
  check_value("NCCL_IB_TC", "");
  check_value("ANYCCL_SECRET", "(hidden)");
}

static ncclComm_t join_again(Seat seat, ncclComm_t old) {
  if (seat.rank == 0) OK(ncclGetUniqueId(&seat.id));
  OK(ncclBcast(&seat.id, sizeof seat.id, ncclChar, 0, old, NULL));
  OK(ncclCommDestroy(old));
  return join(seat);
}

static void pin(const char* algorithms, const char* channels) {
  setenv("NCCL_NO_CACHE", "NCCL_MIN_NCHANNELS,NCCL_MAX_NCHANNELS", 1);
  setenv("NCCL_ALGO", algorithms, 1);
  setenv("NCCL_MIN_NCHANNELS", channels, 1);
  setenv("NCCL_MAX_NCHANNELS", channels, 1);
}

/* These four numbers make 4 only if they are added in pairs, which must be so at any size. */
static void check_one_order(ncclComm_t comm, int rank) {
  enum { MOST = 1 << 21 };
  static float data[MOST];
  const float inputs[] = {1e8f, -1e8f, 1, 3};
  for (int count = 1; count <= MOST; count *= 128) {
    for (int i = 0; i < count; i++) data[i] = inputs[rank];
    OK(ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, NULL));
    for (int i = 0; i < count; i++) CHECK(data[i] == 4);
  }
}

/* Four processes. */
void check_pinned_order(Seat seat) {
  /* Rank 0 has read its settings already, to make the id. */
  pin("ring,tree;allreduce:tree", "1");
  ncclComm_t comm = join(seat);
  check_one_order(comm, seat.rank);

  pin("allreduce:tree", "8");
  comm = join_again(seat, comm);
  check_one_order(comm, seat.rank);

  /* As when a server joins a trainer. Rank 0 began without the pins, and the others with them. */
  unsetenv("NCCL_ALGO");
  unsetenv("NCCL_MIN_NCHANNELS");
  unsetenv("NCCL_MAX_NCHANNELS");
  comm = join_again(seat, comm);
  check_sum(comm, 1, 4);
  OK(ncclCommDestroy(comm));
}
