/* Groups, splits, the ways to make a communicator, and the questions it answers. */
#include "harness.h"

static float estimate(ncclComm_t comm, int* buffer, size_t count) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart());
  OK(ncclAllReduce(buffer, buffer, count, ncclInt, ncclSum, comm, NULL));
  OK(ncclGroupSimulateEnd(&info));
  return info.estimatedTime;
}

void check_groups(Seat seat) {
  enum { COUNT = 1 << 21 };
  int rank = seat.rank, size = seat.size, next = (rank + 1) % size;
  int previous = (rank + size - 1) % size;
  ncclComm_t comm = join(seat), twin;
  OK(ncclCommSplit(comm, 0, rank, &twin, NULL));
  int *sent = malloc(COUNT * sizeof(int)), *received = malloc(COUNT * sizeof(int));
  for (int i = 0; i < COUNT; i++) sent[i] = i + rank;

  /* Everyone sends first, and more than a link holds. */
  int total = 1, largest = rank, from_self = -1;
  OK(ncclGroupStart());
  OK(ncclSend(sent, COUNT, ncclInt, next, comm, NULL));
  OK(ncclSend(NULL, 0, ncclInt, next, comm, NULL));
  OK(ncclGroupStart());
  OK(ncclAllReduce(&total, &total, 1, ncclInt, ncclSum, comm, NULL));
  OK(ncclAllReduce(&largest, &largest, 1, ncclInt, ncclMax, twin, NULL));
  OK(ncclSend(&rank, 1, ncclInt, rank, twin, NULL));
  OK(ncclRecv(&from_self, 1, ncclInt, rank, twin, NULL));
  OK(ncclGroupEnd());
  CHECK(total == 1);
  OK(ncclRecv(received, COUNT, ncclInt, previous, comm, NULL));
  OK(ncclRecv(NULL, 0, ncclInt, previous, comm, NULL));
  OK(ncclGroupEnd());
  CHECK(total == size && largest == size - 1 && from_self == rank);
  for (int i = 0; i < COUNT; i++) CHECK(received[i] == i + previous);

  /* One rank alone may simulate, since nothing runs. */
  if (rank == 0) {
    float small = estimate(comm, sent, 2);
    CHECK(0 < small && small < estimate(comm, sent, COUNT) && sent[1] == 1);
  }

  /* A refused call takes its whole group with it, and leaves the communicator usable. */
  OK(ncclGroupStart());
  OK(ncclAllReduce(&total, &total, 1, ncclInt, ncclSum, comm, NULL));
  GIVES(ncclSend(sent, 1, ncclInt, size, comm, NULL), ncclInvalidArgument);
  GIVES(ncclGroupEnd(), ncclInvalidArgument);
  CHECK(total == size);

  /* Finalizing follows the calls of the same group. */
  OK(ncclGroupStart());
  OK(ncclAllReduce(&total, &total, 1, ncclInt, ncclSum, comm, NULL));
  OK(ncclCommFinalize(comm));
  OK(ncclCommDestroy(twin));
  OK(ncclGroupEnd());
  CHECK(total == size * size);
  OK(ncclCommDestroy(comm));
  free(sent);
  free(received);
}

/* For four ranks. */
void check_splits(Seat seat) {
  ncclComm_t comm, pair, most, alone;
  ncclUniqueId ids[2] = {seat.id, seat.id};
  OK(ncclCommInitRankScalable(&comm, seat.size, seat.rank, 2, ids, NULL));
  /* Again, with ids that differ. */
  for (int i = 0; i < 2; i++) {
    if (seat.rank == 2 * i) OK(ncclGetUniqueId(&ids[i]));
    OK(ncclBcast(&ids[i], sizeof ids[i], ncclChar, 2 * i, comm, NULL));
  }
  OK(ncclCommDestroy(comm));
  OK(ncclCommInitRankScalable(&comm, seat.size, seat.rank, 2, ids, NULL));

  OK(ncclGroupStart());
  OK(ncclCommSplit(comm, seat.rank % 2, -seat.rank, &pair, NULL));
  OK(ncclCommSplit(comm, seat.rank ? 7 : NCCL_SPLIT_NOCOLOR, 0, &most, NULL));
  OK(ncclGroupEnd());
  OK(ncclCommDestroy(comm));

  check_place(pair, seat.rank < 2, 2);
  check_sum(pair, seat.rank, seat.rank % 2 ? 4 : 2);
  CHECK((most == NULL) == (seat.rank == 0));
  if (most) {
    check_place(most, seat.rank - 1, 3);
    check_sum(most, seat.rank, 6);
  }
  OK(ncclCommSplit(pair, seat.rank, 0, &alone, NULL));
  check_sum(alone, 5, 5);
  OK(ncclCommDestroy(alone));
  OK(ncclCommDestroy(most));
  OK(ncclCommDestroy(pair));
}

static void drive_all(ncclComm_t* comms, int size) {
  int values[MAX_RANKS];
  OK(ncclGroupStart());
  for (int rank = 0; rank < size; rank++) {
    check_place(comms[rank], rank, size);
    values[rank] = 1 << rank;
    OK(ncclAllReduce(&values[rank], &values[rank], 1, ncclInt, ncclSum, comms[rank], NULL));
  }
  OK(ncclGroupEnd());
  for (int rank = 0; rank < size; rank++) {
    CHECK(values[rank] == (1 << size) - 1);
    OK(ncclCommDestroy(comms[rank]));
  }
}

static ncclComm_t kept_until_exit[2];

static void drive_at_exit(void) { drive_all(kept_until_exit, 2); }

void check_one_thread(void) {
  ncclComm_t comms[3], children[3];
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  OK(ncclGroupStart());
  for (int rank = 0; rank < 3; rank++) OK(ncclCommInitRank(&comms[rank], 3, id, rank));
  OK(ncclGroupEnd());

  OK(ncclGroupStart());
  for (int rank = 0; rank < 3; rank++) OK(ncclCommSplit(comms[rank], 0, 0, &children[rank], NULL));
  OK(ncclGroupEnd());
  drive_all(comms, 3);
  drive_all(children, 3);

  OK(ncclCommInitAll(comms, 3, NULL));
  drive_all(comms, 3);

  /* Static destructors run after the thread's own, and still use the library. */
  OK(ncclCommInitAll(kept_until_exit, 2, (int[]){0, 0}));
  atexit(drive_at_exit);
}

void check_queries(Seat seat) {
  int found;
  OK(ncclGetVersion(&found));
  CHECK(found == NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH) && found == NCCL_VERSION_CODE);
  for (ncclResult_t code = 0; code < ncclNumResults; code++) {
    CHECK(strcmp(ncclGetErrorString(code), ncclGetErrorString(code + 1)));
  }

  /* An old release's config ends early. What follows it is garbage. */
  ncclComm_t comm;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.size = offsetof(ncclConfig_t, netName);
  memset(&config.netName, 0xee, sizeof config - config.size);
  OK(ncclCommInitRankConfig(&comm, seat.size, seat.id, seat.rank, &config));
  check_place(comm, seat.rank, seat.size);
  OK(ncclCommCuDevice(comm, &found));
  CHECK(found == 0);

  ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
  properties.size = offsetof(ncclCommProperties_t, railedGinType);
  properties.deviceApiSupport = true;
  properties.railedGinType = 77;
  OK(ncclCommQueryProperties(comm, &properties));
  CHECK(properties.rank == seat.rank && properties.nRanks == seat.size);
  CHECK(!properties.deviceApiSupport && properties.hostRmaSupport);
  CHECK(properties.railedGinType == 77);

  ncclTeam_t world = ncclTeamWorld(comm);
  CHECK(world.nRanks == seat.size && world.rank == seat.rank && world.stride == 1);
  CHECK(ncclTeamRankToWorld(comm, world, 1) == 1);

  int value = 1;
  void* handle;
  ncclWindow_t window;
  OK(ncclCommRegister(comm, &value, sizeof value, &handle));
  OK(ncclCommWindowRegister(comm, &value, sizeof value, &window, NCCL_WIN_COLL_SYMMETRIC));
  OK(pncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL));
  CHECK(value == seat.size);
  OK(ncclCommDeregister(comm, handle));
  REFUSED(ncclCommDeregister(comm, handle), ncclInvalidArgument, "not a registration");
  OK(ncclCommWindowDeregister(comm, window));

  uint64_t held, suspendable;
  OK(ncclCommMemStats(comm, ncclStatGpuMemTotal, &held));
  OK(ncclCommMemStats(comm, ncclStatGpuMemSuspend, &suspendable));
  CHECK(held > 0 && suspendable == held);
  OK(ncclCommDestroy(comm));
}
