// As much of HIP's kernel language as the plugin's source uses, on the CPU.

constexpr unsigned kWarp = WAVEFRONT;

#include "../../../plugins/kernel/tests/emulated/fibers.h"

#include <atomic>
#include <chrono>

#include "entry.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static thread_local

struct Index {
  unsigned x;
};

#define threadIdx (Index{fibers::self->thread})
#define blockDim (Index{fibers::self->threads})
#define blockIdx (Index{fibers::self->index})
#define gridDim (Index{fibers::self->blocks})

#define __syncthreads() fibers::barrier_or(false)
#define __syncthreads_or(mine) fibers::barrier_or(mine)
#define __shfl(word, lane, width) unsigned(fibers::exchange(word, lane))
#define wall_clock64() (std::chrono::steady_clock::now().time_since_epoch().count() / 10)
// Far longer than a GPU's, to leave the cores to whoever is being waited for.
#define __builtin_amdgcn_s_sleep(time) std::this_thread::sleep_for(std::chrono::microseconds(50))
#define __builtin_amdgcn_fence(order, scope) __atomic_thread_fence(order)

static std::atomic<void (*)(const void*)> expect_coherent;

template <class T>
T* coherent(T* address) {
  expect_coherent.load()(address);
  return address;
}

#define __atomic_load_n(address, order) __atomic_load_n(coherent(address), order)
#define __atomic_store_n(address, value, order) __atomic_store_n(coherent(address), value, order)

template <auto kKernel, class Arguments>
constexpr Entry entry_of(void (*)(Arguments)) {
  const auto run = [](const void* bytes, unsigned blocks, unsigned threads, auto check) {
    Arguments arguments;
    std::memcpy(&arguments, bytes, sizeof arguments);
    expect_coherent = check;
    fibers::launch(blocks, threads, [&] { kKernel(arguments); });
  };
  return {sizeof(Arguments), run};
}

#define ENTRY(name) extern "C" const Entry entry_##name = entry_of<anyccl::name>(anyccl::name);
#define ENTRIES ENTRY(anyccl_reduce) ENTRY(anyccl_execute) ENTRY(anyccl_serve) ENTRY(anyccl_flags)
