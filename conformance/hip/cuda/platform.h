// What HIP's kernel language has and CUDA's lacks, as far as the plugin's source uses it.

struct Half {
  unsigned short bits;

  Half() = default;
  __device__ explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }

  __device__ explicit operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

// Only the newest NVRTC has this one.
#define __builtin_offsetof(Type, field) ((unsigned long)&((Type*)0)->field)
#define __builtin_clz __clz
#define _Float16 Half
#define address_space(number)
#define __shfl(word, lane, width) __shfl_sync(~0u, word, lane, width)
#define wall_clock64() (clock64() / 16)
#define __builtin_amdgcn_s_sleep(time) __nanosleep(20)
#define __builtin_amdgcn_fence(order, scope) __threadfence_system()

// A volatile access is a relaxed one at system scope.
template <class T>
__device__ volatile T& at_system_scope(T* address) {
  return *address;
}

#define __atomic_load_n(address, order) at_system_scope(address)
#define __atomic_store_n(address, value, order) (at_system_scope(address) = value)

// AMD's barriers are met by whole wavefronts, which CUDA's threads need not be.
#define __syncthreads() (__syncwarp(), __syncthreads())
#define __syncthreads_or(mine) (__syncwarp(), __syncthreads_or(mine))
