// Running workers in parallel.
#pragma once

#include <pthread.h>

#include <atomic>
#include <system_error>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "resources.h"

// A forked child has only the thread that forked. It would wait for ever for OpenMP's others, or
// for one that held the pool's lock. So the former end here, to be started again when next needed.
static void before_fork() {
#ifdef _OPENMP
  omp_pause_resource_all(omp_pause_soft);
#endif
  ChunkPool::mutex.lock();
}
static void after_fork() { ChunkPool::mutex.unlock(); }
[[maybe_unused]] static const int kForkHandlers =
    pthread_atfork(before_fork, after_fork, after_fork);

// Calls work(0), ..., work(count - 1). Each returns whether it has finished, and so does this.
template <class Work>
bool in_parallel(int count, Work work) {
  if (count == 1) return work(0);
  std::atomic<bool> exhausted{false}, finished{true};
  auto guarded = [&](int worker) {
    try {
      if (!work(worker)) finished = false;
    } catch (const std::bad_alloc&) {
      exhausted = true;
    }
  };
#ifdef _OPENMP
  // These are torch's own threads, which spin between its operations. Threads of ours would have
  // to fight them for the cores.
#pragma omp parallel for num_threads(count) schedule(static, 1)
  for (int worker = 0; worker < count; ++worker) guarded(worker);
#else
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int worker = 1; worker < count; ++worker) {
    try {
      threads.emplace_back(guarded, worker);
    } catch (const std::system_error&) {
      guarded(worker);
    }
  }
  guarded(0);
  for (std::thread& thread : threads) thread.join();
#endif
  if (exhausted) throw std::bad_alloc();
  return finished;
}
