/* Windows, puts and signals. */
#include "harness.h"

enum { COUNT = 300000 };

static ncclResult_t wait_for(int peer, int count, ncclComm_t comm) {
  ncclWaitSignalDesc_t signals = {.opCnt = count, .peer = peer};
  return ncclWaitSignal(1, &signals, comm, NULL);
}

static int* new_window(ncclComm_t comm, int count, ncclWindow_t* window) {
  int* memory;
  OK(ncclMemAlloc((void**)&memory, count * sizeof(int)));
  memset(memory, 0, count * sizeof(int));
  OK(ncclCommWindowRegister(comm, memory, count * sizeof(int), window, NCCL_WIN_COLL_SYMMETRIC));
  return memory;
}

/* Each rank puts to the next, and the process then exits without a destroy. */
void check_puts(Seat seat) {
  ncclComm_t comm = join(seat);
  ncclWindow_t source, target;
  int *from = new_window(comm, COUNT, &source), *to = new_window(comm, COUNT + 1, &target);
  void* found;
  OK(ncclWinGetUserPtr(comm, target, &found));
  CHECK(found == to);

  const int next = (seat.rank + 1) % seat.size, last = (seat.rank + seat.size - 1) % seat.size;
  REFUSED(ncclPutSignal(from, COUNT, ncclInt, next, target, 5, 0, 0, 0, comm, NULL),
          ncclInvalidArgument, "do not fit");
  REFUSED(ncclPutSignal(from, 1, ncclInt, next, NULL, 0, 0, 0, 0, comm, NULL), ncclInvalidArgument,
          "not a window");
  REFUSED(ncclPutSignal(NULL, 1, ncclInt, next, target, 0, 0, 0, 0, comm, NULL),
          ncclInvalidArgument, "no 4 bytes");
  REFUSED(ncclPutSignal(from, -1, ncclInt, next, target, 0, 0, 0, 0, comm, NULL),
          ncclInvalidArgument, "too large");
  REFUSED(ncclSignal(next, 0, 0, 1, comm, NULL), ncclInvalidArgument, "flags");
  REFUSED(ncclSignal(next, -1, 0, 0, comm, NULL), ncclInvalidArgument, "sigIdx");
  REFUSED(ncclWaitSignal(1, NULL, comm, NULL), ncclInvalidArgument, "NULL");
  REFUSED(wait_for(last, 0, comm), ncclInvalidArgument, "opCnt");
  REFUSED(wait_for(seat.size, 1, comm), ncclInvalidArgument, "there is no rank");

  for (int index = 0; index < COUNT; index++) from[index] = index + seat.rank;
  OK(ncclPutSignal(from, COUNT, ncclInt, next, target, 4, 0, 0, 0, comm, NULL));
  memset(from, 0, COUNT * sizeof(int));
  OK(ncclSignal(next, 0, 0, 0, comm, NULL));
  OK(wait_for(last, 2, comm));
  CHECK(to[0] == 0);
  for (int index = 0; index < COUNT; index++) CHECK(to[index + 1] == index + last);

  OK(ncclCommWindowDeregister(comm, source));
  REFUSED(ncclWinGetUserPtr(comm, source, &found), ncclInvalidArgument, "not a window");
  OK(ncclMemFree(to));
  REFUSED(ncclWinGetUserPtr(comm, target, &found), ncclInvalidArgument, "freed");
  OK(ncclCommWindowDeregister(comm, target));
}

/* In a group, rank 0 waits for rank 1, which passes on what it gets from rank 2. */
void check_puts_from_one_thread(void) {
  ncclComm_t comms[3];
  ncclWindow_t windows[3];
  int* memory[3];
  OK(ncclCommInitAll(comms, 3, NULL));
  OK(ncclGroupStart());
  for (int rank = 0; rank < 3; rank++) memory[rank] = new_window(comms[rank], 1, &windows[rank]);
  OK(ncclGroupEnd());
  *memory[2] = 42;
  OK(ncclGroupStart());
  for (int rank = 0; rank < 3; rank++) {
    if (rank < 2) OK(wait_for(rank + 1, 1, comms[rank]));
    if (rank == 0) continue;
    OK(ncclPutSignal(memory[rank], 1, ncclInt, rank - 1, windows[rank], 0, 0, 0, 0, comms[rank], NULL));
  }
  OK(ncclGroupEnd());
  CHECK(*memory[0] == 42);
  for (int rank = 0; rank < 3; rank++) OK(ncclCommDestroy(comms[rank]));
}

void check_wait_without_blocking(Seat seat) {
  if (seat.rank == 1) meet();
  ncclComm_t comm = join_without_blocking(seat);
  if (seat.rank == 0) {
    ncclWindow_t window;
    REFUSED(ncclCommWindowRegister(comm, &seat, 4, &window, 0), ncclInvalidArgument, "ready");
    meet();
  }
  OK(settle(comm));
  if (seat.rank == 1) meet();
  GIVES(seat.rank == 0 ? wait_for(1, 1, comm) : ncclSignal(0, 0, 0, 0, comm, NULL), ncclInProgress);
  if (seat.rank == 0) meet();
  OK(settle(comm));
  OK(ncclCommDestroy(comm));
}

void check_wait_for_the_dead(Seat seat) {
  ncclComm_t comm = join(seat);
  if (seat.rank == 1) OK(ncclSignal(0, 0, 0, 0, comm, NULL));
  else OK(wait_for(1, 1, comm));
  meet();
  if (seat.rank == 1) _exit(0);
  REFUSED(wait_for(1, 1, comm), ncclRemoteError, "rank 1");
  OK(ncclCommAbort(comm));
}
