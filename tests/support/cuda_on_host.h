// Just enough of CUDA for csrc/cuda to run on a CPU. Blocks run one after another, from the last to
// the first, and so do lone threads. The threads of a warp are coroutines, each of which runs on
// to its next `__syncwarp` before the next one starts: in one order in even blocks, and in the
// other in odd ones. So a write that lacks a barrier on either side is read too early or too late.
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <vector>

#define __global__
#define __launch_bounds__(threads, blocks)

static struct {
  unsigned x;
} blockIdx, blockDim, threadIdx;
static HALTODE_REAL* shared_frame;

constexpr unsigned kWarp = HALTODE_WORKER_THREADS;
static ucontext_t host, threads[kWarp];
static unsigned ended;
static std::function<void()> kernel_call;

static unsigned next_thread() { return (threadIdx.x + (blockIdx.x % 2 ? 1 : kWarp - 1)) % kWarp; }

static void __syncwarp() {
  if (ended) __builtin_trap();  // A thread has left while others still wait for it.
  ucontext_t* const own = &threads[threadIdx.x];
  threadIdx.x = next_thread();
  swapcontext(own, &threads[threadIdx.x]);
}

template <class T>
static T __shfl_xor_sync(unsigned, T value, int distance) {
  static T values[kWarp];
  values[threadIdx.x] = value;
  __syncwarp();
  const T other = values[threadIdx.x ^ distance];
  __syncwarp();
  return other;
}

template <class T>
static T atomicAdd(T* total, T term) {
  return (*total += term) - term;
}
template <class T>
static void atomicMax(T* most, T value) {
  *most = value > *most ? value : *most;
}

static void run_thread() {
  kernel_call();
  threadIdx.x = next_thread();
  setcontext(++ended == kWarp ? &host : &threads[threadIdx.x]);
}

static void run_warp() {
  static std::vector<char> stacks(kWarp << 20);
  for (unsigned thread = 0; thread < kWarp; ++thread) {
    getcontext(&threads[thread]);
    threads[thread].uc_stack = {&stacks[thread << 20], 0, 1 << 20};
    makecontext(&threads[thread], run_thread, 0);
    threads[thread].uc_stack = {};  // Otherwise ASan goes over the whole stack at every switch.
  }
  ended = 0;
  threadIdx.x = blockIdx.x % 2 ? 0 : kWarp - 1;
  swapcontext(&host, &threads[threadIdx.x]);
}

template <class Launch>
void run_grid(void (*kernel)(Launch), const void* argument, size_t bytes, unsigned blocks,
              unsigned block, size_t shared_bytes) {
  if (bytes != sizeof(Launch)) __builtin_trap();
  kernel_call = [=] { kernel(*static_cast<const Launch*>(argument)); };
  blockDim.x = block;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    std::vector<HALTODE_REAL> memory(shared_bytes / sizeof(HALTODE_REAL), NAN);
    shared_frame = memory.data();
    if (shared_bytes) {
      run_warp();
    } else {
      for (threadIdx.x = block; threadIdx.x-- > 0;) kernel_call();
    }
  }
}

// This follows the kernels.
#define ON_HOST(name)                                                                \
  extern "C" void launch_##name(const void* argument, size_t bytes, unsigned blocks, \
                                unsigned block, size_t shared_bytes) {               \
    run_grid(haltode_##name, argument, bytes, blocks, block, shared_bytes);          \
  }
