// A GPU's threads on the CPU. A block is a thread, and its GPU threads are fibers that run from one
// barrier to the next, now first to last and now last to first, so that a missing barrier shows. A
// fiber that spins for another never ends, as in a wavefront. The includer defines kWarp.

// The checked `longjmp` refuses to change stacks, and `swapcontext` costs a system call.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace fibers {

using Kernel = std::function<void()>;
using Offer = unsigned __int128;

constexpr size_t kStackBytes = 64 << 10;
constexpr unsigned kMostThreads = 1024;

// The fibers of one block. Making them is slow, so they serve one block after another.
struct Block {
  unsigned index, blocks, threads, made;
  const Kernel* kernel;
  jmp_buf scheduler, fibers[kMostThreads];
  unsigned thread, ended, exchanging;
  bool vote, result;
  Offer offered[kWarp], exchanged[kWarp];
};

static thread_local Block* self;

[[gnu::noinline]] static void pass(jmp_buf from, jmp_buf to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

static bool barrier_or(bool mine) {
  Block& block = *self;
  block.vote |= mine;
  pass(block.fibers[block.thread], block.scheduler);
  return block.result;
}

// What thread `source` of the warp offers. The warp calls as one.
static Offer exchange(Offer offer, unsigned source) {
  self->offered[self->thread % kWarp] = offer;
  self->exchanging++;
  barrier_or(false);
  return self->exchanged[source % kWarp];
}

static void run_fiber() {
  // A block moves between threads, so `self` is read only once.
  for (Block& block = *self;; block.ended++) {
    pass(block.fibers[block.thread], block.scheduler);
    (*block.kernel)();
  }
}

[[gnu::noinline]] static void make_fiber(Block& block) {
  ucontext_t fiber;
  getcontext(&fiber);
  fiber.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  fiber.uc_link = nullptr;
  makecontext(&fiber, run_fiber, 0);
  block.thread = block.made++;
  if (_setjmp(block.scheduler) == 0) setcontext(&fiber);
}

// Runs a warp to the next barrier, through any exchanges on the way.
static void run_warp(Block& block, unsigned first, bool forwards) {
  for (;;) {
    block.exchanging = 0;
    for (unsigned turn = first; turn < first + kWarp && turn < block.threads; turn++) {
      block.thread = forwards ? turn : block.threads - 1 - turn;
      pass(block.scheduler, block.fibers[block.thread]);
    }
    if (block.exchanging == 0) return;
    if (block.exchanging != kWarp) std::abort();
    std::memcpy(block.exchanged, block.offered, sizeof block.offered);
  }
}

static void run_block(unsigned index, unsigned blocks, unsigned threads, const Kernel* kernel) {
  static std::mutex mutex;
  static auto& idle = *new std::vector<Block*>;
  std::unique_lock lock(mutex);
  if (idle.empty()) idle.push_back(new Block());
  Block& block = *(self = idle.back());
  idle.pop_back();
  lock.unlock();

  while (block.made < threads) make_fiber(block);
  block.index = index, block.blocks = blocks, block.threads = threads;
  block.kernel = kernel, block.ended = 0;
  // A turn of the executor has two barriers, so the order changes with another period.
  for (unsigned long phase = 0; block.ended == 0; phase++) {
    for (unsigned first = 0; first < threads; first += kWarp) run_warp(block, first, phase % 3 == 0);
    block.result = block.vote;
    block.vote = false;
  }
  // Some threads are at a barrier that the others never reach.
  if (block.ended != threads) std::abort();
  lock.lock();
  idle.push_back(&block);
}

// Runs all blocks side by side, to their end.
static void launch(unsigned blocks, unsigned threads, const Kernel& kernel) {
  std::vector<std::thread> others;
  for (unsigned index = 1; index < blocks; index++) {
    others.emplace_back(run_block, index, blocks, threads, &kernel);
  }
  run_block(0, blocks, threads, &kernel);
  for (std::thread& other : others) other.join();
}

}  // namespace fibers
