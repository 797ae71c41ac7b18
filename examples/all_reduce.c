/* Four processes add up their numbers through NCCL's interface, on the CPU.
 * $PREFIX is where `make install` put anyccl.
 *
 *   cc examples/all_reduce.c -I$PREFIX/include -L$PREFIX/lib -Wl,-rpath,$PREFIX/lib -lnccl
 *   ./a.out
 */
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 4 };

static void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "%s\n", ncclGetLastError(NULL));
  exit(1);
}

int main(void) {
  int rank = 0, ids[2];
  if (pipe(ids)) return 1;
  for (int child = 1; child < RANKS && rank == 0; child++) {
    if (fork() == 0) rank = child;
  }

  /* Rank 0 makes the id. Any way of handing it to the others will do. */
  ncclUniqueId id;
  if (rank == 0) {
    check(ncclGetUniqueId(&id));
    for (int child = 1; child < RANKS; child++) {
      if (write(ids[1], &id, sizeof id) != sizeof id) return 1;
    }
  } else if (close(ids[1]) || read(ids[0], &id, sizeof id) != sizeof id) {
    return 1;
  }

  ncclComm_t comm;
  check(ncclCommInitRank(&comm, RANKS, id, rank));
  /* With host memory and no stream, the result is there when the call returns. */
  float number = rank + 1;
  check(ncclAllReduce(&number, &number, 1, ncclFloat, ncclSum, comm, NULL));
  printf("rank %d: %g\n", rank, number);
  check(ncclCommDestroy(comm));

  int status = 0;
  while (status == 0 && wait(&status) > 0) continue;
  return status != 0;
}
