/* Four processes fit a line by gradient descent. One is killed halfway, and the others go on.
 * $PREFIX is where `make install` put anyccl.
 *
 *   cc examples/lose_a_rank.c -I$PREFIX/include -L$PREFIX/lib -Wl,-rpath,$PREFIX/lib -lnccl
 *   ./a.out
 */
#include <nccl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 4, VICTIM = 2, STEPS = 400, SAMPLES = 1200 };

/* What the launcher shares with the ranks. NCCL's interface leaves it to the launcher to say which
 * ranks are to be excluded, so that all survivors agree. */
static struct {
  ncclUniqueId id;
  atomic_int has_id, dead_rank;
}* launcher;

typedef struct {
  double slope, offset, step;
} Model;

static void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "%s\n", ncclGetLastError(NULL));
  exit(1);
}

/* One step on this rank's share of the samples of y = 3x - 1. A failed step changes nothing. */
static ncclResult_t train(ncclComm_t comm, Model* model, double* loss) {
  int rank, size;
  check(ncclCommUserRank(comm, &rank));
  check(ncclCommCount(comm, &size));
  double sums[3] = {0};
  for (int sample = rank; sample < SAMPLES; sample += size) {
    double x = 2.0 * sample / SAMPLES - 1;
    double error = model->slope * x + model->offset - (3 * x - 1);
    sums[0] += error * x, sums[1] += error, sums[2] += error * error;
  }
  ncclResult_t result = ncclAllReduce(sums, sums, 3, ncclDouble, ncclSum, comm, NULL);
  if (result != ncclSuccess) return result;
  model->slope -= 0.1 * sums[0] / SAMPLES;
  model->offset -= 0.1 * sums[1] / SAMPLES;
  model->step++;
  *loss = sums[2] / SAMPLES;
  return ncclSuccess;
}

static ncclComm_t recover(ncclComm_t comm, Model* model) {
  while (launcher->dead_rank < 0) usleep(1000);
  int dead = launcher->dead_rank;
  ncclComm_t smaller;
  check(ncclCommShrink(comm, &dead, 1, &smaller, NULL, NCCL_SHRINK_ABORT));
  check(ncclCommDestroy(comm));
  /* The last call may have succeeded on some ranks only, so all take one rank's model. */
  check(ncclBcast(model, sizeof *model, ncclChar, 0, smaller, NULL));
  return smaller;
}

static void be_rank(int rank) {
  if (rank == 0) {
    check(ncclGetUniqueId(&launcher->id));
    launcher->has_id = 1;
  }
  while (!launcher->has_id) usleep(1000);
  ncclComm_t comm;
  check(ncclCommInitRank(&comm, RANKS, launcher->id, rank));

  Model model = {0};
  double loss = 0;
  while (model.step < STEPS) {
    if (rank == VICTIM && model.step == STEPS / 2) raise(SIGKILL);
    if (train(comm, &model, &loss) == ncclSuccess) continue;
    printf("rank %d at step %g: %s\n", rank, model.step, ncclGetLastError(NULL));
    comm = recover(comm, &model);
  }
  int size;
  check(ncclCommCount(comm, &size));
  printf("rank %d ends among %d ranks with y = %.3fx %+.3f and loss %.1e\n", rank, size,
         model.slope, model.offset, loss);
  check(ncclCommDestroy(comm));
}

int main(void) {
  launcher = mmap(NULL, sizeof *launcher, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (launcher == MAP_FAILED) return 1;
  launcher->dead_rank = -1;
  pid_t processes[RANKS];
  for (int rank = 0; rank < RANKS; rank++) {
    if ((processes[rank] = fork()) != 0) continue;
    be_rank(rank);
    return 0;
  }
  int status, failures = 0;
  for (pid_t ended; (ended = wait(&status)) > 0; failures += status != 0) {
    for (int rank = 0; rank < RANKS; rank++) {
      if (processes[rank] == ended && status != 0) launcher->dead_rank = rank;
    }
  }
  return failures != 1;
}
