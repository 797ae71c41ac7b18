/* Non-blocking communicators, aborts, and a peer that exits. Each scenario is for two ranks. */
#include "harness.h"

static void check_in_progress(ncclComm_t comm) {
  ncclResult_t state;
  OK(ncclCommGetAsyncError(comm, &state));
  CHECK(state == ncclInProgress);
}

/* Rank 1 starts each call only after rank 0's has returned, which a blocking call never would. */
#define STAGGERED(seat, comm, call) \
  do { \
    if ((seat).rank == 1) meet(); \
    call; \
    if ((seat).rank == 0) check_in_progress(comm), meet(); \
    OK(settle(comm)); \
  } while (0)

static void start_sum(ncclComm_t comm, int* value) {
  GIVES(ncclAllReduce(value, value, 1, ncclInt, ncclSum, comm, NULL), ncclInProgress);
}

static void start_exchange(ncclComm_t comm, const int* rank, int* received) {
  OK(ncclGroupStart());
  OK(ncclSend(rank, 1, ncclInt, 1 - *rank, comm, NULL));
  OK(ncclRecv(received, 1, ncclInt, 1 - *rank, comm, NULL));
  GIVES(ncclGroupEnd(), ncclInProgress);
  if (*rank == 0) REFUSED(ncclBcast(received, 1, ncclInt, 0, comm, NULL), ncclInvalidArgument, "ready");
}

/* It runs with NCCL_COMM_BLOCKING=0. */
void check_blocking_variable(Seat seat) {
  ncclComm_t comm;
  STAGGERED(seat, comm, GIVES(ncclCommInitRank(&comm, seat.size, seat.id, seat.rank), ncclInProgress));
  OK(ncclCommDestroy(comm));
}

void check_non_blocking(Seat seat) {
  ncclComm_t comm, child;
  STAGGERED(seat, comm, comm = join_without_blocking(seat));
  for (int round = 0; round < 2; round++) {
    int value = seat.rank + 1;
    STAGGERED(seat, comm, start_sum(comm, &value));
    CHECK(value == 3);
    STAGGERED(seat, comm, start_exchange(comm, &seat.rank, &value));
    CHECK(value == 1 - seat.rank);
  }

  STAGGERED(seat, comm, GIVES(ncclCommSplit(comm, 0, 0, &child, NULL), ncclInProgress));
  int value = 1;
  STAGGERED(seat, child, start_sum(child, &value));
  CHECK(value == 2);
  OK(ncclCommDestroy(child));

  GIVES(ncclCommFinalize(comm), ncclInProgress);
  OK(settle(comm));
  OK(ncclCommDestroy(comm));
}

/* The pause makes it likely that the other thread is blocked by then. Either order must work. */
static void* abort_soon(void* place) {
  ncclComm_t comm;
  do {
    usleep(200 * 1000);
  } while (!(comm = __atomic_load_n((ncclComm_t*)place, __ATOMIC_ACQUIRE)));
  ncclResult_t state;
  OK(ncclCommGetAsyncError(comm, &state));
  OK(ncclGroupStart());
  OK(ncclCommAbort(comm));
  OK(ncclGroupEnd());
  return NULL;
}

/* The call would block for ever, but another thread aborts the communicator in *place. */
#define ABORTED(place, call) \
  do { \
    pthread_t aborter; \
    CHECK(pthread_create(&aborter, NULL, abort_soon, place) == 0); \
    CHECK((call) != ncclSuccess); \
    pthread_join(aborter, NULL); \
  } while (0)

/* Rank 1 makes none of the calls that rank 0 waits in. */
void check_abort_of_call(Seat seat) {
  ncclConfig_t non_blocking = NCCL_CONFIG_INITIALIZER;
  non_blocking.blocking = 0;
  ncclComm_t comm = join(seat), comms[4];
  for (int i = 0; i < 4; i++) OK(ncclCommSplit(comm, 0, 0, &comms[i], i < 2 ? NULL : &non_blocking));
  check_sum(comms[0], 1, 2);
  check_sum(comms[2], 1, 2);
  meet();

  int values[2] = {1, 1};
  if (seat.rank == 0) {
    /* The first has its links, and the second waits to make them. */
    for (int i = 0; i < 2; i++) {
      ABORTED(&comms[i], ncclAllReduce(values, values, 1, ncclInt, ncclSum, comms[i], NULL));
    }
    /* Aborting one communicator of a group ends the whole group. */
    OK(ncclGroupStart());
    OK(ncclAllReduce(&values[0], &values[0], 1, ncclInt, ncclSum, comms[2], NULL));
    OK(ncclAllReduce(&values[1], &values[1], 1, ncclInt, ncclSum, comms[3], NULL));
    GIVES(ncclGroupEnd(), ncclInProgress);
    OK(ncclCommAbort(comms[2]));
    CHECK(settle(comms[3]) != ncclSuccess);
    OK(ncclCommAbort(comms[3]));
  }
  meet();
  if (seat.rank == 1) {
    GIVES(ncclRecv(values, 1, ncclInt, 0, comms[0], NULL), ncclRemoteError);
    OK(ncclGroupStart());
    for (int i = 0; i < 4; i++) OK(ncclCommAbort(comms[i]));
    OK(ncclGroupEnd());
  }
  check_sum(comm, 1, 2);
  OK(ncclCommDestroy(comm));
}

void check_abort_of_split(Seat seat) {
  ncclComm_t comm = join_without_blocking(seat), blocking, child;
  OK(settle(comm));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  GIVES(ncclCommSplit(comm, 0, 0, &blocking, &config), ncclInProgress);
  OK(settle(comm));
  meet();
  if (seat.rank == 0) {
    ABORTED(&blocking, ncclCommSplit(blocking, 0, 0, &child, NULL));
    OK(ncclCommAbort(child));

    GIVES(ncclCommSplit(comm, 0, 0, &child, NULL), ncclInProgress);
    OK(ncclCommAbort(comm));
    CHECK(settle(child) != ncclSuccess);
    OK(ncclCommDestroy(child));
  }
  meet();
  if (seat.rank == 1) {
    OK(ncclCommAbort(blocking));
    OK(ncclCommAbort(comm));
  }
}

/* The second rank never comes. */
void check_abort_of_init(void) {
  Seat seat = {.rank = 0, .size = 2};
  OK(ncclGetUniqueId(&seat.id));
  ncclComm_t comm = join_without_blocking(seat);
  usleep(100 * 1000);
  check_in_progress(comm);
  OK(ncclCommAbort(comm));

  comm = NULL;
  OK(ncclGetUniqueId(&seat.id));
  ABORTED(&comm, ncclCommInitRank(&comm, 2, seat.id, 0));

  OK(ncclGetUniqueId(&seat.id));
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&comm, 2, seat.id, 0));
  OK(ncclCommAbort(comm));
  CHECK(ncclGroupEnd() != ncclSuccess);
}

void check_peer_exit(Seat seat) {
  ncclComm_t comm = join(seat);
  check_sum(comm, 1, 2);
  meet();
  if (seat.rank == 1) _exit(0);

  int value = 1;
  REFUSED(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL), ncclRemoteError, "rank 1");
  REFUSED(settle(comm), ncclRemoteError, "rank 1");
  OK(ncclCommDeregister(comm, NULL));
  OK(ncclCommDestroy(comm));
}
