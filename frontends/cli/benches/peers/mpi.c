/* mpi COLLECTIVE SIZE,SIZE: one round of an f32 collective, timed and checked as `anyccl bench`
 * does it. Rank 0 prints a line of JSON for each size. */
#include <dirent.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum Kind { ALL_REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, KINDS };
static const char* NAMES[] = {"all-reduce", "broadcast", "all-gather", "reduce-scatter",
                              "all-to-all"};

static int rank, ranks;
static enum Kind kind;
static float *input, *output;

/* Random, and small enough for sums to be exact. */
static float value(int of, long index) {
  unsigned long bits = (index * ranks + of + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
  return ((long)bits >> 39) / ranks;
}

/* A library that MPI only starts replaces the weak functions. */
__attribute__((weak)) void release(float* buffer) { free(buffer); }

/* In huge pages, as the buffers of `anyccl bench` are. */
__attribute__((weak)) float* allocate(long bytes) {
  void* start;
  if (posix_memalign(&start, 2 << 20, bytes)) MPI_Abort(MPI_COMM_WORLD, 1);
  if (bytes >= 2 << 20) madvise(start, bytes, MADV_HUGEPAGE);
  return start;
}

__attribute__((weak)) void join(void) {}
__attribute__((weak)) void all_reduce(const float* from, float* to, int count) {
  MPI_Allreduce(from, to, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

/* `count` is that of a block. */
static void call(int count) {
  MPI_Comm all = MPI_COMM_WORLD;
  MPI_Datatype type = MPI_FLOAT;
  if (kind == ALL_REDUCE) all_reduce(input, output, count);
  if (kind == BROADCAST) MPI_Bcast(rank == 0 ? input : output, count, type, 0, all);
  if (kind == ALL_GATHER) MPI_Allgather(input, count, type, output, count, type, all);
  if (kind == REDUCE_SCATTER) MPI_Reduce_scatter_block(input, output, count, type, MPI_SUM, all);
  if (kind == ALL_TO_ALL) MPI_Alltoall(input, count, type, output, count, type, all);
}

static long count_wrong(long count) {
  long wrong = 0, total = kind == ALL_GATHER || kind == ALL_TO_ALL ? count * ranks : count;
  for (long i = 0; i < total && (kind != BROADCAST || rank != 0); i++) {
    long own = kind == REDUCE_SCATTER || kind == ALL_TO_ALL ? rank * count : 0;
    float expected = value(i / count, own + i % count);
    for (int of = 1; of < ranks && (kind == ALL_REDUCE || kind == REDUCE_SCATTER); of++)
      expected += value(of, own + i);
    wrong += output[i] != expected;
  }
  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
  return wrong;
}

/* The seconds of one call on the slowest rank, and the cores that all ranks keep busy. */
static double timed(int count, int calls, double* cores) {
  MPI_Barrier(MPI_COMM_WORLD);
  clock_t start = clock();
  double seconds = -MPI_Wtime();
  for (int i = 0; i < calls; i++) call(count);
  seconds += MPI_Wtime();
  double busy = (double)(clock() - start) / CLOCKS_PER_SEC;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  MPI_Allreduce(MPI_IN_PLACE, &busy, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  *cores = busy / seconds;
  return seconds / calls;
}

/* Besides the caller's. */
static int count_threads(void) {
  DIR* tasks = opendir("/proc/self/task");
  int count = -1;
  for (struct dirent* task; tasks && (task = readdir(tasks));) count += task->d_name[0] != '.';
  if (tasks) closedir(tasks);
  return count;
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  join();
  while (argc == 3 && kind < KINDS && strcmp(argv[1], NAMES[kind])) kind++;
  if (argc != 3 || kind == KINDS) MPI_Abort(MPI_COMM_WORLD, 2);
  for (char* size = strtok(argv[2], ","); size; size = strtok(NULL, ",")) {
    long bytes = atol(size), count = bytes / sizeof(float) / (kind >= ALL_GATHER ? ranks : 1);
    input = allocate(bytes), output = allocate(bytes);
    for (long i = 0; i < bytes / (long)sizeof(float); i++)
      input[i] = value(rank, i), output[i] = -1;
    double cores, first = timed(count, 1, &cores);
    long wrong = count_wrong(count);
    double fitting = 0.05 / timed(count, bytes > 1 << 20 ? 1 : 5, &cores);
    double seconds = timed(count, fitting < 2 ? 2 : fitting > 200 ? 200 : fitting, &cores);
    if (rank == 0) {
      printf(
          "{\"collective\": \"%s\", \"type\": \"f32\", \"bytes\": %ld, \"time_us\": %f, \"wrong\": "
          "%ld, \"cores\": %f, \"first_us\": %f}\n",
          NAMES[kind], bytes, seconds * 1e6, wrong, cores, first * 1e6);
    }
    release(input), release(output);
  }
  if (rank == 0) {
    printf("{\"collective\": \"threads\", \"type\": \"\", \"bytes\": 0, \"time_us\": %d}\n",
           count_threads());
  }
  return MPI_Finalize();
}
