// The kernels of every GPU plugin. They need no system header. A platform includes this file
// after "layout.h" and after it has defined:
//
//   DEVICE, OUTLINED, KERNEL, SHARED   an inlined function, one that is not, an entry, block memory
//   kWarp                              the threads that run in lockstep
//   thread_index, thread_count, block_index, block_count
//   barrier, barrier_or                every thread of the block takes part
//   from_next_thread                   the next thread's vector, round the warp, which calls as one
//   ticks                              a 32-bit clock that counts about once a nanosecond
//   rest                               a short pause in a long wait
//   forget                             makes the compiler forget what a variable holds
//   load_vector, store_vector          16 aligned bytes; the load passes the block's cache by
//   load<T>, store<T>                  plain, aligned accesses
//   load_flag, load_acquire, store_flag, store_counter, fence
//                                      atomics at system scope, relaxed unless the name says more
//   poll_pair, acquire_polled          two words at system scope; together they are an acquire
//   funnel(low, high, bits)            the low word of high:low shifted right by 0 to 31 bits
//   upper_halves(low, high)            the upper halves of two words, as one
//   from_half, to_half                 binary16; a NaN becomes 0x7fff
//   larger, smaller                    for floats, as `Operator` defines them
//
// It must be compiled without contraction into fused multiply-adds, and without flush to zero.

#include "number.h"
#include "bytes.h"
#include "plain.h"
#include "average.h"
#include "reduce.h"
#include "execute.h"
#include "serve.h"

KERNEL void anyccl_reduce(const ReduceArguments arguments) {
  SHARED u64 addresses[2 * kMaxOperands];
  SHARED u32 flags[kMaxOperands];
  if (thread_index() < 2 * kMaxOperands) {
    addresses[thread_index()] = arguments.addresses[thread_index()];
  }
  if (thread_index() < kMaxOperands) flags[thread_index()] = arguments.flags[thread_index()];
  barrier();
  reduce(arguments.recipe, addresses, flags, block_index(), block_count());
}

KERNEL void anyccl_execute(const ExecuteArguments arguments) {
  SHARED u64 nearby[kSharedWords];
  const u32 start = arguments.starts[block_index()];
  const u32 words = arguments.starts[block_index() + 1] - start;
  const bool fits = words <= kSharedWords;
  u64* segment = fits ? nearby : reinterpret_cast<u64*>(arguments.workspace) + start;

  if (arguments.staged == 0) {
    // A warp reads arguments one at a time, so each takes only a cache line of them in a turn.
    constexpr u32 kLineWords = 8;
    const u32 place = thread_index() % kWarp, stride = thread_count() / kWarp * kLineWords;
#pragma unroll 1
    for (u32 word = thread_index() / kWarp * kLineWords + place; place < kLineWords && word < words;
         word += stride) {
      nearby[word] = arguments.words[start + word];
    }
  } else {
    const u64 from = arguments.staged + kReceiptBytes + 8 * u64(start);
#pragma unroll 1
    for (u32 word = 2 * thread_index(); word < words; word += 2 * thread_count()) {
      const Vector pair = load_vector(from + 8 * word);
      segment[word] = u64(pair.word[1]) << 32 | pair.word[0];
      segment[word + 1] = u64(pair.word[3]) << 32 | pair.word[2];
    }
    barrier();
    const Changes& changes = arguments.changes;
#pragma unroll 1
    for (u32 index = changes.starts[block_index()] + thread_index();
         index < changes.starts[block_index() + 1]; index += thread_count()) {
      const u64 bits = load<u64>(arguments.staged + kReceiptBytes + 8 * u64(index));
      const Patch patch = {u32(bits), u32(bits >> 32)};
      if (patch.buffer == kSignature) {
        reinterpret_cast<Step*>(segment + patch.word)->signature = u32(changes.signature);
      } else {
        segment[patch.word] += patch.buffer == 0 ? changes.shifts[0] : changes.shifts[1];
      }
    }
  }
  barrier();

  const bool signs = arguments.staged != 0 && thread_index() == 0;
  const u64 receipt = arguments.staged + 4 * block_index();
  if (signs && fits) store_flag(receipt, 1);
  execute(segment);
  if (!fits) barrier();
  if (signs && !fits) {
    // Publishes that no store to the workspace is still on its way.
    fence();
    store_flag(receipt, 1);
  }
}

KERNEL void anyccl_serve(const ServeArguments arguments) { serve(arguments); }
