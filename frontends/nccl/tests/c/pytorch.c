/* The calls of PyTorch's "nccl2" backend, the default from 2.15 on, in the order that it makes them. */
#include <stdatomic.h>

#include "harness.h"

/* Each group's watchdog polls for errors, and the allocator registers segments from any thread. */
typedef struct {
  ncclComm_t comm;
  pthread_t watchdog;
  atomic_bool stops, has_failed;
} Group;

static void register_segment(ncclComm_t comm) {
  static char segment[4096];
  void* handle;
  OK(ncclCommRegister(comm, segment, sizeof segment, &handle));
  OK(ncclCommDeregister(comm, handle));
}

static void* watch(void* argument) {
  Group* group = argument;
  for (ncclResult_t state; !group->stops; usleep(500)) {
    OK(ncclCommGetAsyncError(group->comm, &state));
    if (state != ncclSuccess && state != ncclInProgress) group->has_failed = true;
    register_segment(group->comm);
  }
  return NULL;
}

static ncclResult_t completion(ncclComm_t comm, ncclResult_t result) {
  return result == ncclInProgress ? settle(comm) : result;
}

/* Even after a success, it polls the parent, and then the child. */
static void wait_for_child(ncclComm_t parent, ncclComm_t child, ncclResult_t result) {
  CHECK(result == ncclSuccess || result == ncclInProgress);
  OK(settle(parent));
  if (child) OK(settle(child));
}

static void start(Group* group, ncclComm_t comm, int rank, int size) {
  *group = (Group){.comm = comm};
  check_place(comm, rank, size);
  register_segment(comm);
  CHECK(pthread_create(&group->watchdog, NULL, watch, group) == 0);
}

static void stop_watchdog(Group* group) {
  group->stops = true;
  pthread_join(group->watchdog, NULL);
}

static ncclConfig_t config_of(int blocking) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = blocking;
  config.commName = "default_pg:0";
  return config;
}

static void create(Group* group, Seat seat, int blocking) {
  ncclComm_t comm;
  ncclConfig_t config = config_of(blocking);
  ncclResult_t result = ncclCommInitRankConfig(&comm, seat.size, seat.id, seat.rank, &config);
  OK(completion(comm, result));
  start(group, comm, seat.rank, seat.size);
}

/* A pool of NCCL's memory, which is freed before it is deregistered. */
static void use_memory_pool(ncclComm_t comm, int size) {
  int* pool;
  void* handle;
  ncclWindow_t window = NULL;
  OK(ncclMemAlloc((void**)&pool, 1 << 21));
  OK(ncclCommRegister(comm, pool, 1 << 21, &handle));
  OK(ncclCommWindowRegister(comm, pool, 1 << 21, &window, NCCL_WIN_COLL_SYMMETRIC));
  CHECK(window != NULL);
  *pool = 1;
  OK(completion(comm, ncclAllReduce(pool, pool, 1, ncclInt, ncclSum, comm, NULL)));
  CHECK(*pool == size);
  OK(ncclMemFree(pool));
  OK(ncclCommWindowDeregister(comm, window));
  OK(ncclCommDeregister(comm, handle));
}

/* A lone send or receive is a group too. */
static void pass_message(ncclComm_t comm, int rank) {
  int value = rank == 0 ? 7 : 0;
  OK(ncclGroupStart());
  if (rank == 0) OK(ncclSend(&value, 1, ncclInt, 1, comm, NULL));
  if (rank == 1) OK(ncclRecv(&value, 1, ncclInt, 0, comm, NULL));
  OK(completion(comm, ncclGroupEnd()));
  CHECK(value == 7);
}

/* split_group([2, 0]): the color is the lowest rank, and the key is the place in the list. */
static void split_and_destroy(Group* world, int rank, int blocking) {
  int place = (int[]){1, -1, 0}[rank];
  ncclComm_t comm = NULL;
  ncclConfig_t config = config_of(blocking);
  ncclResult_t result = place < 0
                            ? ncclCommSplit(world->comm, NCCL_SPLIT_NOCOLOR, rank, &comm, &config)
                            : ncclCommSplit(world->comm, 0, place, &comm, &config);
  wait_for_child(world->comm, comm, result);
  CHECK((comm == NULL) == (place < 0));
  if (!comm) return;
  Group child;
  start(&child, comm, place, 2);
  check_sum(comm, rank, 2);
  pass_message(comm, place);
  stop_watchdog(&child);
  CHECK(!child.has_failed);
  /* It does not finalize, and could not poll a handle that is gone. */
  OK(ncclCommDestroy(comm));
}

/* Three ranks. */
void check_pytorch_life(Seat seat) {
  for (int blocking = 1; blocking >= 0; blocking--) {
    Group world;
    create(&world, seat, blocking);
    if (seat.rank == 0) OK(ncclGetUniqueId(&seat.id));
    ncclResult_t result = ncclBcast(&seat.id, sizeof seat.id, ncclChar, 0, world.comm, NULL);
    OK(completion(world.comm, result));
    use_memory_pool(world.comm, seat.size);
    split_and_destroy(&world, seat.rank, blocking);
    check_sum(world.comm, 1, seat.size);
    meet();
    stop_watchdog(&world);
    CHECK(!world.has_failed);

    /* After a timeout, it aborts with the call still waiting. */
    int value = 1;
    if (!blocking && seat.rank == 0) {
      GIVES(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, world.comm, NULL), ncclInProgress);
    }
    meet();
    OK(ncclCommAbort(world.comm));
  }
}

/* Shrinks `*comm` if `dead` is a rank, and else grows it. It aborts the old communicator. */
static void replace(ncclComm_t* comm, int dead) {
  ncclComm_t child = NULL;
  ncclConfig_t config = config_of(0);
  /* No old rank passes the id, not even the one that made it. */
  ncclResult_t result = dead < 0
                            ? ncclCommGrow(*comm, 3, NULL, -1, &child, &config)
                            : ncclCommShrink(*comm, &dead, 1, &child, &config, NCCL_SHRINK_ABORT);
  wait_for_child(*comm, child, result);
  OK(ncclCommAbort(*comm));
  *comm = child;
}

/* Four processes. Of the three that begin, rank 2 dies, and the fourth takes its place. */
void check_pytorch_reconfigure(Seat seat) {
  /* It stands for PyTorch's store. */
  ncclComm_t all = join(seat), store, comm;
  OK(ncclCommSplit(all, seat.rank == 2 ? NCCL_SPLIT_NOCOLOR : 0, 0, &store, NULL));
  if (seat.rank == 0) OK(ncclGetUniqueId(&seat.id));
  OK(ncclBcast(&seat.id, sizeof seat.id, ncclChar, 0, all, NULL));
  OK(ncclCommDestroy(all));

  Group group;
  if (seat.rank < 3) {
    create(&group, (Seat){seat.rank, 3, seat.id}, 0);
    check_sum(comm = group.comm, 1, 3);
  }
  meet();
  if (seat.rank == 2) _exit(0);
  if (seat.rank < 2) {
    while (!group.has_failed) usleep(1000);
    OK(completion(comm, ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT)));
    stop_watchdog(&group);
    replace(&comm, 2);
    check_place(comm, seat.rank, 2);
  }
  if (seat.rank == 0) OK(ncclCommGetUniqueId(comm, &seat.id));
  OK(ncclBcast(&seat.id, sizeof seat.id, ncclChar, 0, store, NULL));
  if (seat.rank < 2) {
    replace(&comm, -1);
  } else {
    ncclConfig_t config = config_of(0);
    GIVES(ncclCommGrow(NULL, 3, &seat.id, 2, &comm, &config), ncclInProgress);
    OK(settle(comm));
  }
  start(&group, comm, seat.rank < 2 ? seat.rank : 2, 3);
  check_sum(comm, seat.rank, 4);
  stop_watchdog(&group);
  OK(ncclCommDestroy(comm));
  OK(ncclCommDestroy(store));
}
