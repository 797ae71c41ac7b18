/* Suspend and resume. */
#include "harness.h"

enum { COUNT = 4 << 20 };

static uint64_t statistic(ncclComm_t comm, ncclCommMemStat_t which) {
  uint64_t value;
  OK(ncclCommMemStats(comm, which, &value));
  return value;
}

/* The bytes of this process that are in memory, other than those of its files. */
static long resident(void) {
  FILE* status = fopen("/proc/self/status", "r");
  char line[256];
  long total = 0, kib;
  while (fgets(line, sizeof line, status)) {
    if (sscanf(line, "RssAnon: %ld", &kib) || sscanf(line, "RssShmem: %ld", &kib)) total += kib;
  }
  fclose(status);
  return total << 10;
}

/* Ranks that are processes. */
void check_suspension(Seat seat) {
  ncclComm_t comm = join(seat);
  char* data = malloc(COUNT);
  memset(data, 1, COUNT);
  check_sum(comm, 1, seat.size);
  REFUSED(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
  OK(ncclCommSuspend(comm, 0));
  CHECK(statistic(comm, ncclStatGpuMemSuspended) == 0);

  long before = resident();
  for (int lap = 0; lap < 8; lap++) OK(ncclAllReduce(data, data, COUNT, ncclInt8, ncclMax, comm, NULL));
  long taken = resident() - before;
  OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
  CHECK(taken > 1 << 20 && resident() - before < taken / 10);
  CHECK(statistic(comm, ncclStatGpuMemSuspended) == 1 && statistic(comm, ncclStatGpuMemTotal) == 0);
  REFUSED(ncclBcast(data, 1, ncclInt8, 0, comm, NULL), ncclInvalidUsage, "is suspended");
  REFUSED(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "is suspended");
  OK(ncclCommResume(comm));
  CHECK(statistic(comm, ncclStatGpuMemSuspended) == 0 && statistic(comm, ncclStatGpuMemSuspend) > 0);
  check_sum(comm, 2, 2 * seat.size);
  OK(ncclCommDestroy(comm));
  free(data);
}

void check_suspension_without_blocking(Seat seat) {
  ncclComm_t comm = join_without_blocking(seat);
  OK(settle(comm));
  int value = seat.rank == 0;
  /* A message that is yet to be received stands in the way, and no more. */
  if (seat.rank == 0) GIVES(ncclSend(&value, 1, ncclInt, 1, comm, NULL), ncclInProgress);
  OK(settle(comm));
  GIVES(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInProgress);
  REFUSED(settle(comm), ncclInvalidUsage, "yet to be received");
  if (seat.rank == 1) GIVES(ncclRecv(&value, 1, ncclInt, 0, comm, NULL), ncclInProgress);
  OK(settle(comm));

  GIVES(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInProgress);
  OK(settle(comm));
  REFUSED(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL), ncclInvalidUsage, "is suspended");
  GIVES(ncclCommResume(comm), ncclInProgress);
  OK(settle(comm));
  GIVES(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL), ncclInProgress);
  OK(settle(comm));
  CHECK(value == seat.size);
  OK(ncclCommDestroy(comm));
}

void check_suspension_from_one_thread(void) {
  ncclComm_t comms[2];
  OK(ncclCommInitAll(comms, 2, NULL));
  int values[] = {1, 2};
  for (int lap = 0; lap < 2; lap++) {
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) {
      OK(ncclAllReduce(&values[i], &values[i], 1, ncclInt, ncclSum, comms[i], NULL));
      OK(ncclCommSuspend(comms[i], NCCL_SUSPEND_MEM));
    }
    OK(ncclGroupEnd());
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) OK(ncclCommResume(comms[i]));
    OK(ncclGroupEnd());
  }
  CHECK(values[0] == 6 && values[1] == 6);

  /* The first rank to refuse must not disturb the other. */
  for (int lap = 0; lap < 20; lap++) {
    OK(ncclSend(&lap, 1, ncclInt, 1, comms[0], NULL));
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) OK(ncclCommSuspend(comms[i], NCCL_SUSPEND_MEM));
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "yet to be received");
    OK(ncclRecv(&values[1], 1, ncclInt, 0, comms[1], NULL));
    CHECK(values[1] == lap);
  }
  for (int i = 0; i < 2; i++) OK(ncclCommDestroy(comms[i]));
}
