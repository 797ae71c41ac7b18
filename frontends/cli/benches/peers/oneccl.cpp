// Has mpi.c measure oneCCL's all-reduce.
#include <mpi.h>

#include <oneapi/ccl.hpp>

// Its archive lacks the hooks for Intel's profiler, which are null when none is attached.
#define HOOK(name) void* __itt_##name##_ptr__3_0;
HOOK(domain_create) HOOK(event_create) HOOK(event_end) HOOK(event_start) HOOK(metadata_add)
HOOK(string_handle_create) HOOK(task_begin) HOOK(task_end) HOOK(thread_set_name)

static ccl::communicator* communicator;

extern "C" void join() {
  int rank, ranks;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  ccl::init();
  ccl::shared_ptr_class<ccl::kvs> store;
  ccl::kvs::address_type address;
  if (rank == 0) address = (store = ccl::create_main_kvs())->get_address();
  MPI_Bcast(address.data(), address.size(), MPI_BYTE, 0, MPI_COMM_WORLD);
  if (rank != 0) store = ccl::create_kvs(address);
  communicator = new ccl::communicator(ccl::create_communicator(ranks, rank, store));
}

extern "C" void all_reduce(const float* from, float* to, int count) {
  ccl::allreduce(from, to, count, ccl::reduction::sum, *communicator).wait();
}
