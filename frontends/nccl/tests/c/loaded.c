/* Both libraries in one process, opened by path.
 *
 *   loaded local|global LIBNCCL LIBRCCL   makes a communicator with a rank in each
 *   loaded refuse LIBRARY NAME...         calls each function, and prints what it said
 *   loaded late LIBRARY                   opens it only after two ranks have joined
 */
#include <assert.h>
#include <dlfcn.h>
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define IN(library, name) ((__typeof__(&name))dlsym(library, #name))

static void* libraries[2];
static ncclComm_t comms[2];
static ncclUniqueId id;

static void* be_rank(void* number) {
  int rank = number != NULL, value = rank + 1;
  void* library = libraries[rank];
  assert(!IN(library, ncclCommInitRank)(&comms[rank], 2, id, rank));
  assert(!IN(library, ncclGroupStart)());
  assert(!IN(library, pncclAllReduce)(&value, &value, 1, ncclInt, ncclSum, comms[rank], NULL));
  assert(!IN(library, ncclGroupEnd)());
  assert(value == 3);
  return NULL;
}

static void use_both(int scope, char** paths) {
  for (int i = 0; i < 2; i++) assert((libraries[i] = dlopen(paths[i], RTLD_NOW | scope)));
  assert(!IN(libraries[1], ncclGetUniqueId)(&id));
  pthread_t other;
  assert(!pthread_create(&other, NULL, be_rank, &id));
  be_rank(NULL);
  pthread_join(other, NULL);
  for (int i = 0; i < 2; i++) {
    assert(IN(libraries[1 - i], ncclCommDestroy)(comms[i]) == ncclInvalidArgument);
    assert(!IN(libraries[i], ncclCommDestroy)(comms[i]));
    assert(!dlclose(libraries[i]) && dlopen(paths[i], RTLD_NOW | RTLD_NOLOAD));
  }
}

static void open_late(const char* path) {
  void* preloaded = dlopen("libnccl.so.2", RTLD_NOW);
  assert(!IN(preloaded, ncclGetUniqueId)(&id));
  int rank = fork() == 0, status = 0;
  assert(!IN(preloaded, ncclCommInitRank)(comms, 2, id, rank));
  assert(dlopen(path, RTLD_NOW) == preloaded);
  assert(!IN(preloaded, ncclCommDestroy)(comms[0]));
  assert(rank == 1 || (wait(&status) > 0 && status == 0));
}

static void call_each(const char* path, char** names) {
  void* library = dlopen(path, RTLD_NOW);
  assert(library);
  for (; *names; names++) {
    int result = ((int (*)(void))dlsym(library, *names))();
    printf("%d %s\n", result, IN(library, ncclGetLastError)(NULL));
  }
}

int main(int argc, char** argv) {
  alarm(120);
  assert(argc >= 3);
  if (strcmp(argv[1], "late") == 0) {
    open_late(argv[2]);
  } else if (strcmp(argv[1], "refuse") == 0) {
    call_each(argv[2], argv + 3);
  } else {
    use_both(strcmp(argv[1], "global") ? RTLD_LOCAL : RTLD_GLOBAL, argv + 2);
  }
}
