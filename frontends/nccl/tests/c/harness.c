/* The test program: `ranks SCENARIO` runs one scenario on CPU ranks. */
#include "harness.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { DEADLINE_SECONDS = 120 };

static struct {
  pthread_barrier_t barrier;
  ncclUniqueId id;
  int size;
  void (*body)(Seat);
}* shared;

void fail(const char* file, int line, const char* condition) {
  fprintf(stderr, "%s:%d: %s is false; the last error is \"%s\"\n", file, line, condition,
          ncclGetLastError(NULL));
  _exit(1);
}

void meet(void) { pthread_barrier_wait(&shared->barrier); }

static void prepare(int size, void (*body)(Seat)) {
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(shared != MAP_FAILED);
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&shared->barrier, &attributes, size);
  shared->size = size;
  shared->body = body;
}

static void* be_rank(void* rank) {
  if (!rank) OK(ncclGetUniqueId(&shared->id));
  meet();
  shared->body((Seat){(int)(intptr_t)rank, shared->size, shared->id});
  return NULL;
}

void in_processes(int size, void (*body)(Seat)) {
  prepare(size, body);
  for (intptr_t rank = 0; rank < size; rank++) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      be_rank((void*)rank);
      exit(0);
    }
  }
  for (int status; wait(&status) > 0;) {
    if (WIFSIGNALED(status)) fprintf(stderr, "a rank died of signal %d\n", WTERMSIG(status));
    if (status != 0) exit(1);
  }
}

void in_threads(int size, void (*body)(Seat)) {
  prepare(size, body);
  pthread_t threads[MAX_RANKS];
  for (intptr_t rank = 0; rank < size; rank++) {
    CHECK(pthread_create(&threads[rank], NULL, be_rank, (void*)rank) == 0);
  }
  for (int rank = 0; rank < size; rank++) pthread_join(threads[rank], NULL);
}

ncclComm_t join(Seat seat) {
  ncclComm_t comm;
  OK(ncclCommInitRank(&comm, seat.size, seat.id, seat.rank));
  return comm;
}

ncclComm_t join_without_blocking(Seat seat) {
  ncclComm_t comm;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  GIVES(ncclCommInitRankConfig(&comm, seat.size, seat.id, seat.rank, &config), ncclInProgress);
  return comm;
}

ncclResult_t settle(ncclComm_t comm) {
  for (ncclResult_t state;; usleep(200)) {
    OK(ncclCommGetAsyncError(comm, &state));
    if (state != ncclInProgress) return state;
  }
}

void check_place(ncclComm_t comm, int rank, int size) {
  int found;
  OK(ncclCommUserRank(comm, &found));
  CHECK(found == rank);
  OK(ncclCommCount(comm, &found));
  CHECK(found == size);
}

void check_sum(ncclComm_t comm, int value, int expected) {
  ncclResult_t result = ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL);
  OK(result == ncclInProgress ? settle(comm) : result);
  CHECK(value == expected);
}

static const struct {
  const char* name;
  void (*alone)(void);
  void (*each_rank)(Seat);
} SCENARIOS[] = {
    {"collectives", NULL, check_collectives},
    {"operators", NULL, check_operators},
    {"groups", NULL, check_groups},
    {"splits", NULL, check_splits},
    {"queries", NULL, check_queries},
    {"non-blocking", NULL, check_non_blocking},
    {"blocking-variable", NULL, check_blocking_variable},
    {"abort-call", NULL, check_abort_of_call},
    {"abort-split", NULL, check_abort_of_split},
    {"puts", NULL, check_puts},
    {"puts-from-one-thread", check_puts_from_one_thread, NULL},
    {"wait-without-blocking", NULL, check_wait_without_blocking},
    {"wait-for-the-dead", NULL, check_wait_for_the_dead},
    {"peer-exit", NULL, check_peer_exit},
    {"shrink", NULL, check_shrink_after_death},
    {"revoke", NULL, check_revoke},
    {"grow", NULL, check_grow},
    {"suspension", NULL, check_suspension},
    {"suspension-without-blocking", NULL, check_suspension_without_blocking},
    {"suspension-from-one-thread", check_suspension_from_one_thread, NULL},
    {"mismatch", NULL, check_mismatch},
    {"unreceived", NULL, check_unreceived},
    {"encryption", NULL, check_encryption},
    {"forks", NULL, check_forks},
    {"pinned-order", NULL, check_pinned_order},
    {"pytorch-life", NULL, check_pytorch_life},
    {"pytorch-reconfigure", NULL, check_pytorch_reconfigure},
    {"parameters", check_parameters, NULL},
    {"abort-init", check_abort_of_init, NULL},
    {"one-thread", check_one_thread, NULL},
    {"bad-arguments", check_bad_arguments, NULL},
};

/* ranks SCENARIO [processes|threads COUNT] */
int main(int argc, char** argv) {
  alarm(DEADLINE_SECONDS);
  for (size_t i = 0; i < sizeof SCENARIOS / sizeof *SCENARIOS; i++) {
    if (argc < 2 || strcmp(argv[1], SCENARIOS[i].name)) continue;
    if (SCENARIOS[i].alone) {
      SCENARIOS[i].alone();
      return 0;
    }
    CHECK(argc == 4 && atoi(argv[3]) <= MAX_RANKS);
    (strcmp(argv[2], "threads") ? in_processes : in_threads)(atoi(argv[3]), SCENARIOS[i].each_rank);
    return 0;
  }
  CHECK(!"the scenario exists");
}
