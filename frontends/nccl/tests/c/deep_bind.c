/* deep_bind LIBRARY: opens it with RTLD_DEEPBIND, and prints the error of its first call. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <nccl.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char** argv) {
  /* A program that names `environ`, as Python does, has its own copy of it. */
  void* library = argc == 2 && environ ? dlopen(argv[1], RTLD_NOW | RTLD_DEEPBIND) : NULL;
  if (!library) return 1;
  __typeof__(&ncclGetUniqueId) get_id = dlsym(library, "ncclGetUniqueId");
  __typeof__(&ncclGetLastError) last_error = dlsym(library, "ncclGetLastError");
  ncclUniqueId id;
  if (get_id(&id) != ncclSuccess) puts(last_error(NULL));
  return 0;
}
