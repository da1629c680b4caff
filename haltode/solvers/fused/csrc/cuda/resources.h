// A GPU worker's memory for records. No kernel can ask for more, so each launch is given a heap. A
// worker that finds no room in that is suspended, and the host resumes it with another.
#pragma once

#include "../lanes.h"

// For a whole worker, which gets the counter's value before.
HALTODE_INLINE int64_t fetch_add(int64_t* counter, int64_t count) {
  using Word = unsigned long long;
  const Word before = thread_of_worker() == 0 ? atomicAdd((Word*)counter, Word(count)) : 0;
  return across_worker(before, [](Word a, Word b) { return a + b; });
}

class Arena {
 public:
  // Makes room for a turn that takes at most so many bytes. False if the heap has none.
  HALTODE_INLINE bool reserve(const Launch& launch, int64_t bytes) {
    if (end_ - next_ >= bytes) return true;
    const int64_t chunk = kTurnsInAChunk * bytes,
                  first = fetch_add(&launch.report->heap_used, chunk);
    put(launch.report->chunk_bytes, chunk);
    if (first + chunk > launch.heap_bytes) return false;
    next_ = launch.heap + first;
    end_ = next_ + chunk;
    return true;
  }

  // As on a CPU. One lane needs no spare bytes, and no more alignment than its records have.
  char* take(size_t bytes, size_t, size_t, size_t) { return std::exchange(next_, next_ + bytes); }

 private:
  static constexpr int kTurnsInAChunk = 6;
  char *next_ = nullptr, *end_ = nullptr;
};
