// Runs a kernel with one fiber per CUDA thread. A fiber yields only at a barrier, so nothing else orders two threads.
#pragma once

#include <ucontext.h>

struct Index {
  unsigned x;
};

extern "C" {
Index threadIdx, blockIdx;
}

namespace fibers {

constexpr int kThreads = 256, kWarpSize = 32;

using Kernel = void (*)(const void* parameters);
using JumpBuffer = void* [5];  // The buffer of __builtin_setjmp.

enum State { kDone, kReady, kAtBlockBarrier, kAtWarpBarrier };

struct Fiber {
  JumpBuffer jump_buffer;
  State state;
  unsigned long long shuffle_values[2];
  int shuffle_count;
};

inline Fiber fiber_pool[kThreads];
inline char stacks[kThreads][(1 << 16) + 192];  // The padding maps the stack tops to different cache sets.
inline JumpBuffer scheduler;
inline Kernel kernel;
inline const void* parameters;
inline bool are_fibers_started;

// swapcontext would make a system call for each switch. ASan would mistake these jumps for exceptions.
[[gnu::noinline, gnu::no_sanitize_address]] inline void jump(JumpBuffer to) { __builtin_longjmp(to, 1); }

[[gnu::noinline, gnu::no_sanitize_address]] inline void switch_context(JumpBuffer from, JumpBuffer to) {
  if (!__builtin_setjmp(from)) jump(to);
}

inline void yield_to_scheduler(State state) {
  fiber_pool[threadIdx.x].state = state;
  switch_context(fiber_pool[threadIdx.x].jump_buffer, scheduler);
}

inline void run_fiber_loop() {
  for (;;) {
    yield_to_scheduler(kDone);
    kernel(parameters);
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] inline void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
  makecontext(&context, run_fiber_loop, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

inline bool release_barrier(int first, int count, State barrier) {
  for (int i = first; i < first + count; ++i)
    if (fiber_pool[i].state != barrier) return false;
  for (int i = first; i < first + count; ++i) fiber_pool[i].state = kReady;
  return true;
}

inline bool run_block() {
  for (Fiber& fiber : fiber_pool) fiber.state = kReady, fiber.shuffle_count = 0;
  do {
    for (int warp = 0; warp < kThreads; warp += kWarpSize) {
      do {
        for (threadIdx.x = warp; threadIdx.x < unsigned(warp + kWarpSize); ++threadIdx.x)
          if (fiber_pool[threadIdx.x].state == kReady) switch_context(scheduler, fiber_pool[threadIdx.x].jump_buffer);
      } while (release_barrier(warp, kWarpSize, kAtWarpBarrier));
    }
  } while (release_barrier(0, kThreads, kAtBlockBarrier));
  return release_barrier(0, kThreads, kDone);
}

// Returns false on a deadlock: some threads wait at a barrier that others never reach.
inline bool run_grid(Kernel function, const void* kernel_parameters, unsigned blocks) {
  if (!are_fibers_started)
    for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x) start_fiber();
  kernel = function;
  parameters = kernel_parameters;
  // The blocks run in reverse order, since no kernel may rely on their order.
  for (blockIdx.x = blocks; blockIdx.x-- > 0;)
    if (!run_block()) return are_fibers_started = false;
  return are_fibers_started = true;
}

}  // namespace fibers

extern "C" {

void __syncthreads() { fibers::yield_to_scheduler(fibers::kAtBlockBarrier); }
void __syncwarp() { fibers::yield_to_scheduler(fibers::kAtWarpBarrier); }

unsigned long long emulator_shuffle(unsigned long long value, int lane_mask) {
  const int slot = fibers::fiber_pool[threadIdx.x].shuffle_count++ % 2;
  fibers::fiber_pool[threadIdx.x].shuffle_values[slot] = value;
  __syncwarp();
  return fibers::fiber_pool[threadIdx.x ^ lane_mask].shuffle_values[slot];
}

}  // extern "C"
