/* Revoke, shrink and grow; calls that differ; encryption; forked children. */
#include <signal.h>
#include <sys/wait.h>

#include "harness.h"

static void check_regrouped(ncclComm_t comm, int rank, int size) {
  check_place(comm, rank, size);
  check_sum(comm, rank + 1, size * (size + 1) / 2);
}

/* Four ranks. Rank 0, which holds the meeting point and comes first in everything, dies. */
void check_shrink_after_death(Seat seat) {
  ncclComm_t comm = join(seat), smaller;
  check_sum(comm, 1, 4);
  meet();
  if (seat.rank == 0) _exit(0);

  int value = 1, dead = 0, absent = 7;
  REFUSED(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL), ncclRemoteError, "rank 0");
  REFUSED(ncclCommShrink(comm, &absent, 1, &smaller, NULL, 0), ncclInvalidArgument, "no rank 7");
  REFUSED(ncclCommShrink(comm, &seat.rank, 1, &smaller, NULL, 0), ncclInvalidArgument, "excluded");
  REFUSED(ncclCommShrink(comm, NULL, 1, &smaller, NULL, 0), ncclInvalidArgument, "NULL");
  REFUSED(ncclCommShrink(comm, &dead, 1, &smaller, NULL, 8), ncclInvalidArgument, "shrinkFlags");
  REFUSED(ncclCommShrink(comm, NULL, 0, &smaller, NULL, 0), ncclRemoteError, "rank 0");
  OK(ncclCommAbort(smaller));

  OK(ncclCommShrink(comm, &dead, 1, &smaller, NULL, NCCL_SHRINK_ABORT));
  OK(ncclCommAbort(comm));
  check_regrouped(smaller, seat.rank - 1, 3);
  OK(ncclCommDestroy(smaller));
}

/* Two ranks. Rank 0's call waits for one that rank 1 never makes. */
void check_revoke(Seat seat) {
  ncclComm_t comm = join_without_blocking(seat), child;
  OK(settle(comm));
  int value = 1;
  if (seat.rank == 0) {
    GIVES(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL), ncclInProgress);
  }
  meet();
  REFUSED(ncclCommRevoke(comm, 1), ncclInvalidArgument, "revokeFlags");
  GIVES(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT), ncclInProgress);
  OK(settle(comm));
  REFUSED(ncclBcast(&value, 1, ncclInt, 0, comm, NULL), ncclInvalidUsage, "revoked");
  REFUSED(ncclCommFinalize(comm), ncclInvalidUsage, "revoked");

  GIVES(ncclCommSplit(comm, 0, -seat.rank, &child, NULL), ncclInProgress);
  OK(settle(comm));
  OK(settle(child));
  OK(ncclCommDestroy(comm));
  check_regrouped(child, 1 - seat.rank, 2);
  OK(ncclCommDestroy(child));
}

/* Four ranks. Two leave in good order, and come back. */
void check_grow(Seat seat) {
  ncclComm_t all = join(seat), few = NULL, grown;
  int leaving[] = {3, 2};
  if (seat.rank < 2) {
    OK(ncclCommShrink(all, leaving, 2, &few, NULL, NCCL_SHRINK_DEFAULT));
    check_regrouped(few, seat.rank, 2);
    REFUSED(ncclCommGrow(few, 4, NULL, 0, &grown, NULL), ncclInvalidArgument, "-1");
    REFUSED(ncclCommGrow(few, 2, NULL, -1, &grown, NULL), ncclInvalidArgument, "cannot grow");
    OK(ncclCommAbort(grown));
  }
  ncclUniqueId id;
  if (seat.rank == 1) OK(ncclCommGetUniqueId(few, &id));
  OK(ncclBcast(&id, sizeof id, ncclChar, 1, all, NULL));
  OK(ncclCommDestroy(all));

  OK(ncclCommGrow(few, 4, seat.rank == 0 ? NULL : &id, few ? -1 : seat.rank, &grown, NULL));
  OK(ncclCommDestroy(few));
  check_regrouped(grown, seat.rank, 4);
  OK(ncclCommDestroy(grown));
}

/* Three ranks, of which one has a size that gets another plan. */
void check_mismatch(Seat seat) {
  ncclComm_t comm = join(seat);
  static float data[1 << 20];
  size_t count = seat.rank == 1 ? 1 << 20 : 4;
  REFUSED(ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, NULL), ncclInvalidUsage,
          "all-reduce (sum) of 1048576 f32");
  CHECK(strstr(ncclGetLastError(NULL), "all-reduce (sum) of 4 f32"));
  CHECK(strstr(ncclGetLastError(NULL), "rank 1 on host"));
  OK(ncclCommDestroy(comm));
}

/* Two ranks, of which the sender is destroyed first. */
void check_unreceived(Seat seat) {
  ncclComm_t comm = join(seat);
  int value = 7;
  if (seat.rank == 0) {
    for (int i = 0; i < 2; i++) OK(ncclSend(&value, 1, ncclInt, 1, comm, NULL));
    OK(ncclCommDestroy(comm));
  } else {
    OK(ncclRecv(&value, 1, ncclInt, 0, comm, NULL));
  }
  meet();
  if (seat.rank == 1) REFUSED(ncclCommDestroy(comm), ncclInvalidUsage, "never received");
}

static ncclComm_t join_with_key(Seat seat, ncclComm_t plain, const char* key, ncclResult_t result) {
  ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  config.mode = NCCL_ENCRYPTION_MODE_PSK;
  config.psk = key;
  OK(ncclSetEncryption(&config));
  if (seat.rank == 0) OK(ncclGetUniqueId(&seat.id));
  OK(ncclBcast(&seat.id, sizeof seat.id, ncclChar, 0, plain, NULL));
  ncclComm_t comm = join_without_blocking(seat);
  if (result == ncclSuccess || seat.rank == 1) GIVES(settle(comm), result);
  return comm;
}

/* Two processes. */
void check_encryption(Seat seat) {
  ncclComm_t plain = join(seat);
  ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  config.mode = NCCL_ENCRYPTION_MODE_PSK;
  REFUSED(ncclSetEncryption(&config), ncclInvalidArgument, "psk");
  config.mode = 9;
  REFUSED(ncclSetEncryption(&config), ncclInvalidArgument, "mode");
  REFUSED(ncclSetEncryption(NULL), ncclInvalidArgument, "NULL");

  const char* keys[] = {"the first key, which is long enough to do",
                        "another key, which is as long as need be"};
  ncclComm_t comm = join_with_key(seat, plain, keys[0], ncclSuccess);
  check_sum(comm, 1, 2);
  OK(ncclCommDestroy(comm));
  comm = join_with_key(seat, plain, keys[seat.rank], ncclRemoteError);
  CHECK(seat.rank == 0 || strstr(ncclGetLastError(NULL), "does not let this rank in"));
  meet();
  OK(ncclCommAbort(comm));

  config.mode = NCCL_ENCRYPTION_MODE_NONE;
  OK(ncclSetEncryption(&config));
  check_sum(plain, 1, 2);
  OK(ncclCommDestroy(plain));
}

/* Two processes, each with children such as a data loader has. */
void check_forks(Seat seat) {
  ncclComm_t comm = join(seat);
  check_sum(comm, 1, 2);
  int value = 1, status;
  if (fork() == 0) {
    REFUSED(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL), ncclInvalidUsage, "forked");
    OK(ncclCommAbort(comm));
    /* Communicators of its own work. */
    ncclComm_t own[2];
    OK(ncclCommInitAll(own, 2, NULL));
    int values[] = {1, 2};
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) OK(ncclAllReduce(&values[i], &values[i], 1, ncclInt, ncclSum, own[i], NULL));
    OK(ncclGroupEnd());
    CHECK(values[0] == 3 && values[1] == 3);
    for (int i = 0; i < 2; i++) OK(ncclCommDestroy(own[i]));
    exit(0);
  }
  CHECK(wait(&status) > 0 && status == 0);
  check_sum(comm, 1, 2);

  /* Rank 1's child outlives it, until rank 0 has noticed. */
  meet();
  if (seat.rank == 1) {
    if (fork() == 0) alarm(60), meet();
    _exit(0);
  }
  REFUSED(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL), ncclRemoteError, "rank 1");
  CHECK(strstr(ncclGetLastError(NULL), "died"));
  meet();
  OK(ncclCommDestroy(comm));
}
