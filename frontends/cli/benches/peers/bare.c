/* bare shm|tcp RANKS BYTES: what the hardware does with no collective library, for each of so many
 * ranks at once. It prints a line of JSON for each of five rounds.
 *
 * shm: each rank copies a buffer of its own, which an all-reduce must at least do.
 * tcp: each rank sends one over loopback and receives one, on the best number of streams.
 */
#include <arpa/inet.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MOST_THREADS = 256, PIECE = 256 << 10 };

static struct Job {
  pthread_t thread;
  enum { COPY, SEND, RECEIVE } kind;
  int socket;
  char *from, *to;
  size_t bytes;
} jobs[MOST_THREADS];

static void require(int condition, const char* what) {
  if (!condition) perror(what), exit(1);
}

static void* work(void* argument) {
  struct Job* job = argument;
  if (job->kind == COPY) return memcpy(job->to, job->from, job->bytes);
  for (size_t done = 0; done < job->bytes;) {
    size_t most = job->bytes - done < PIECE ? job->bytes - done : PIECE;
    /* A library's ring stays in the cache, and so may this. */
    ssize_t moved =
        job->kind == SEND ? write(job->socket, job->from, most) : read(job->socket, job->to, most);
    require(moved > 0, "transfer");
    done += moved;
  }
  return NULL;
}

struct Timing {
  double micros, cores;
};

static struct Timing timed(int count) {
  struct timespec start, end;
  clock_t before = clock();
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (int i = 0; i < count; i++)
    require(!pthread_create(&jobs[i].thread, NULL, work, &jobs[i]), "thread");
  for (int i = 0; i < count; i++) pthread_join(jobs[i].thread, NULL);
  clock_gettime(CLOCK_MONOTONIC, &end);
  double micros = (end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3;
  return (struct Timing){micros, (clock() - before) * 1e6 / CLOCKS_PER_SEC / micros};
}

static char* touched(size_t bytes) {
  char* memory = malloc(bytes);
  require(memory != NULL, "malloc");
  return memset(memory, 1, bytes);
}

static struct Timing over_tcp(int streams, size_t bytes) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  struct sockaddr* any = (struct sockaddr*)&address;
  socklen_t length = sizeof address;
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  require(
      !bind(listener, any, length) && !listen(listener, 1) && !getsockname(listener, any, &length),
      "listen");
  for (struct Job* job = jobs; job < jobs + 2 * streams; job += 2) {
    job[0] = (struct Job){.kind = SEND,
                          .socket = socket(AF_INET, SOCK_STREAM, 0),
                          .from = touched(PIECE),
                          .bytes = bytes};
    require(!connect(job[0].socket, any, length), "connect");
    job[1] = (struct Job){.kind = RECEIVE,
                          .socket = accept(listener, NULL, NULL),
                          .to = touched(PIECE),
                          .bytes = bytes};
  }
  struct Timing timing = timed(2 * streams);
  for (struct Job* job = jobs; job < jobs + 2 * streams; job++)
    close(job->socket), free(job->from), free(job->to);
  close(listener);
  return timing;
}

int main(int argc, char** argv) {
  require(argc == 4 && atoi(argv[2]) > 0 && atoi(argv[2]) <= 16, "usage");
  int is_tcp = !strcmp(argv[1], "tcp"), ranks = atoi(argv[2]);
  size_t bytes = atol(argv[3]);
  for (int i = 0; i < ranks && !is_tcp; i++)
    jobs[i] = (struct Job){.from = touched(bytes), .to = touched(bytes), .bytes = bytes};
  for (int round = 0; round < 5; round++) {
    struct Timing best = is_tcp ? (struct Timing){.micros = 1e18} : timed(ranks);
    for (int each = 1; is_tcp && each <= 8; each *= 2) {
      struct Timing timing = over_tcp(ranks * each, bytes / each);
      if (timing.micros < best.micros) best = timing;
    }
    printf(
        "{\"library\": \"bare %s\", \"collective\": \"copy\", \"type\": \"\", \"bytes\": %zu, "
        "\"time_us\": %f, \"cores\": %f}\n",
        is_tcp ? "TCP" : "memcpy", bytes, best.micros, best.cores);
  }
  return 0;
}
