// The shared kernels for AMD GPUs, and one for flags. The plugin defines WAVEFRONT and FLAG_BATCH.
//
// The threads of a wavefront cannot wait for each other. The shared source never asks them to: its
// polls are bounded, and every thread of a block reaches the same barriers.

// hiprtc declares much of HIP's library in the global namespace.
namespace anyccl {

#include "layout.h"

#define DEVICE __device__ __forceinline__
#define OUTLINED static __device__ __attribute__((noinline))
#define KERNEL extern "C" __global__ __launch_bounds__(kMaxThreads)
#define SHARED __shared__
#define HAS_FNUZ
#define GLOBAL __attribute__((address_space(1)))

using u128 = unsigned __int128;

constexpr u32 kWarp = WAVEFRONT;

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 thread_count() { return blockDim.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }

// On gfx9 a barrier lets a wavefront's accesses stay in flight, and a fence waits only for those
// of its own wavefront. But one thread publishes what the whole block has stored.
DEVICE void drain() {
#ifdef __GFX9__
  __asm__ __volatile__("s_waitcnt vmcnt(0)" ::: "memory");
#endif
}

DEVICE void barrier() {
  drain();
  __syncthreads();
}

DEVICE bool barrier_or(bool mine) {
  drain();
  return __syncthreads_or(mine);
}

DEVICE Vector from_next_thread(Vector v) {
#pragma unroll
  for (u32& word : v.word) word = __shfl(word, (thread_index() + 1) % kWarp, kWarp);
  return v;
}

// This clock runs at 25 to 100 MHz. The faster one has only 20 bits on some GPUs.
DEVICE u32 ticks() { return u32(wall_clock64()) * 16; }
DEVICE void rest() { __builtin_amdgcn_s_sleep(1); }

DEVICE void forget(u32& value) {
#ifdef __AMDGCN__
  __asm__ __volatile__("" : "+v"(value));
#endif
}

template <class T>
DEVICE T load(u64 address) {
  return *(const GLOBAL T*)address;
}

template <class T>
DEVICE void store(u64 address, T value) {
  *(GLOBAL T*)address = value;
}

// A plain load will do, since an acquire empties every cache that could hold an old copy.
DEVICE Vector load_vector(u64 address) {
  const u128 bits = load<u128>(address);
  return {{u32(bits), u32(bits >> 32), u32(bits >> 64), u32(bits >> 96)}};
}

DEVICE void store_vector(u64 address, const Vector& v) {
  store(address, u128(v.word[3]) << 96 | u128(v.word[2]) << 64 | u128(v.word[1]) << 32 | v.word[0]);
}

// Only loads and stores: PCIe does not always carry other atomics. These have system scope.
template <class T>
DEVICE T load_relaxed(u64 address) {
  return __atomic_load_n((GLOBAL T*)address, __ATOMIC_RELAXED);
}

template <class T>
DEVICE void store_relaxed(u64 address, T value) {
  __atomic_store_n((GLOBAL T*)address, value, __ATOMIC_RELAXED);
}

DEVICE u32 load_flag(u64 address) { return load_relaxed<u32>(address); }
DEVICE void store_flag(u64 address, u32 value) { store_relaxed(address, value); }
DEVICE void store_counter(u64 address, u64 value) { store_relaxed(address, value); }

// The empty name is that of system scope.
DEVICE void acquire_polled() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }

DEVICE void fence() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "");
  // ROCm 6.3's compiler does not always wait for the cache's write-back before the next store.
  drain();
}

// It does not acquire, which would empty the caches of the application's kernels at every poll.
DEVICE Pair poll_pair(u64 address) {
  return {load_relaxed<u64>(address), load_relaxed<u64>(address + 8)};
}

DEVICE u64 load_acquire(u64 address) {
  const u64 value = load_relaxed<u64>(address);
  acquire_polled();
  return value;
}

DEVICE u32 funnel(u32 low, u32 high, u32 bits) { return u32((u64(high) << 32 | low) >> bits % 32); }
DEVICE u32 upper_halves(u32 low, u32 high) { return low >> 16 | (high & 0xffff0000); }

DEVICE float from_half(u32 half) { return float(__builtin_bit_cast(_Float16, u16(half))); }

DEVICE u32 to_half(float value) {
  // Otherwise a product and this conversion become one instruction, which rounds once.
  u32 bits = __builtin_bit_cast(u32, value);
  forget(bits);
  const _Float16 half = _Float16(__builtin_bit_cast(float, bits));
  return value != value ? 0x7fff : __builtin_bit_cast(u16, half);
}

// The hardware's own maximum treats signalling NaNs differently from one generation to the next.
DEVICE bool is_negative(float value) { return __builtin_bit_cast(i32, value) < 0; }
DEVICE bool is_negative(double value) { return __builtin_bit_cast(i64, value) < 0; }

template <class Float>
DEVICE Float larger(Float a, Float b) {
  return a != a || b > a || (a == b && is_negative(a)) ? b : a;
}

template <class Float>
DEVICE Float smaller(Float a, Float b) {
  return a != a || b < a || (a == b && is_negative(b)) ? b : a;
}

#include "kernel.h"

struct FlagArguments {
  u64 waits;
  u64 count;
  struct {
    u64 address;
    u64 value;
  } flags[FLAG_BATCH];
};

// One thread runs it.
KERNEL void anyccl_flags(const FlagArguments arguments) {
#pragma unroll 1
  for (u32 index = 0; index < arguments.count; index++) {
    const u64 address = arguments.flags[index].address, value = arguments.flags[index].value;
    if (arguments.waits) {
      while (load_relaxed<u64>(address) < value) rest();
      // Acquires all that was written before the flag, for the next flag and later kernels.
      acquire_polled();
    } else {
      // Publishes the work of earlier kernels, and the flags before this one.
      fence();
      store_counter(address, value);
    }
  }
}

}  // namespace anyccl
