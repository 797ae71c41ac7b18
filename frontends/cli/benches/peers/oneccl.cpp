// Has mpi.c measure oneCCL's all-reduce: on the host, or with CCL_ENABLE_SYCL on SYCL's CPU device.
#include <mpi.h>

#include <oneapi/ccl.hpp>

#ifdef CCL_ENABLE_SYCL
static sycl::queue& queue =
    *new sycl::queue(sycl::cpu_selector_v, sycl::property::queue::in_order());
static ccl::stream* stream;

// On that device the host can fill and check device memory.
extern "C" float* allocate(long bytes) { return (float*)sycl::malloc_device(bytes, queue); }
extern "C" void release(float* buffer) { sycl::free(buffer, queue); }
#else
// Its archive lacks the hooks for Intel's profiler, which are null when none is attached.
#define HOOK(name) void* __itt_##name##_ptr__3_0;
HOOK(domain_create)
HOOK(event_create) HOOK(event_end) HOOK(event_start) HOOK(metadata_add) HOOK(string_handle_create)
    HOOK(task_begin) HOOK(task_end) HOOK(thread_set_name)
#endif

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
#ifdef CCL_ENABLE_SYCL
  auto device = ccl::create_device(queue.get_device());
  auto context = ccl::create_context(queue.get_context());
  communicator =
      new ccl::communicator(ccl::create_communicator(ranks, rank, device, context, store));
  stream = new ccl::stream(ccl::create_stream(queue));
#else
  communicator = new ccl::communicator(ccl::create_communicator(ranks, rank, store));
#endif
}

extern "C" void all_reduce(const float* from, float* to, int count) {
#ifdef CCL_ENABLE_SYCL
  ccl::allreduce(from, to, count, ccl::reduction::sum, *communicator, *stream).wait();
#else
  ccl::allreduce(from, to, count, ccl::reduction::sum, *communicator).wait();
#endif
}
