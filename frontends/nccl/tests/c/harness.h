/* Assertions, and ways to run a function as every rank of a communicator. */
#ifndef HARNESS_H
#define HARNESS_H

#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_RANKS = 4 };

#define CHECK(condition) \
  do { \
    if (!(condition)) fail(__FILE__, __LINE__, #condition); \
  } while (0)
#define GIVES(call, code) CHECK((call) == (code))
#define OK(call) GIVES(call, ncclSuccess)
/* The call must fail with that code, and with a text that has these words in it. */
#define REFUSED(call, code, words) \
  do { \
    GIVES(call, code); \
    CHECK(strstr(ncclGetLastError(NULL), words)); \
  } while (0)

/* A rank that has yet to join. */
typedef struct {
  int rank, size;
  ncclUniqueId id;
} Seat;

_Noreturn void fail(const char* file, int line, const char* condition);

void in_processes(int size, void (*body)(Seat));
void in_threads(int size, void (*body)(Seat));
/* Waits for all ranks, without the library. */
void meet(void);

ncclComm_t join(Seat seat);
ncclComm_t join_without_blocking(Seat seat);
/* Polls until the communicator has nothing in progress, and gives its state. */
ncclResult_t settle(ncclComm_t comm);
/* Checks what the communicator says of its rank and size. */
void check_place(ncclComm_t comm, int rank, int size);
/* Checks that the sum of the value that each rank gives is as expected. */
void check_sum(ncclComm_t comm, int value, int expected);

void check_collectives(Seat seat);
void check_operators(Seat seat);
void check_groups(Seat seat);
void check_splits(Seat seat);
void check_one_thread(void);
void check_non_blocking(Seat seat);
void check_blocking_variable(Seat seat);
void check_abort_of_call(Seat seat);
void check_abort_of_split(Seat seat);
void check_abort_of_init(void);
void check_peer_exit(Seat seat);
void check_shrink_after_death(Seat seat);
void check_revoke(Seat seat);
void check_grow(Seat seat);
void check_suspension(Seat seat);
void check_suspension_without_blocking(Seat seat);
void check_suspension_from_one_thread(void);
void check_puts(Seat seat);
void check_puts_from_one_thread(void);
void check_wait_without_blocking(Seat seat);
void check_wait_for_the_dead(Seat seat);
void check_mismatch(Seat seat);
void check_unreceived(Seat seat);
void check_encryption(Seat seat);
void check_forks(Seat seat);
void check_bad_arguments(void);
void check_queries(Seat seat);
void check_parameters(void);
void check_pinned_order(Seat seat);
void check_pytorch_life(Seat seat);
void check_pytorch_reconfigure(Seat seat);

#endif
