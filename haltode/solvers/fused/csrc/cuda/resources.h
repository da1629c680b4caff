// A GPU thread's memory. No kernel can ask for more, so each launch is given a heap. If that runs
// out, the threads that need more end at once, and the host launches again with a larger one.
#pragma once

// A worker runs the solver on a tile. It is any thread, or else the leader of a block that has helpers.
#if HALTODE_HELPERS
constexpr int kBlockThreads = kFirstHelper + kHelpers, kWorkersInABlock = 1;
#else
constexpr int kBlockThreads = 64, kWorkersInABlock = kBlockThreads;
inline void dismiss_helpers() {}
#endif

// The start of a heap, which begins as zeros. heap.py reads the first three, to size the next heap.
struct HeapHeader {
  std::atomic<int64_t> used;     // bytes in all
  std::atomic<int64_t> working;  // those of them that are working memory, and not the rows' records
  int64_t fixed;                 // those of the working memory that all workers share
  std::atomic<int64_t> next_row;
  const void* root;  // what the heap was made for: the program, or the solve
};

struct Heap {
  HeapHeader* header;
  int64_t bytes;  // after the header

  bool exhausted() const { return int64_t(header->used.value) > bytes; }
};

// A thread has no variables of its own outside a function, so each has an entry here.
struct ThreadMemory {
  Heap heap;
  char *next, *end;  // of its fast memory
};
__shared__ ThreadMemory memory_of_threads[kWorkersInABlock];

inline char* take_from_heap(size_t bytes) {
  const Heap heap = memory_of_threads[threadIdx.x].heap;
  const int64_t size = (bytes + 7) / 8 * 8, first = heap.header->used.fetch_add(size);
  if (first + size > heap.bytes) dismiss_helpers(), exit_thread();
  return reinterpret_cast<char*>(heap.header + 1) + first;
}

// Working memory, which is the fast kind while that lasts.
HALTODE_NOINLINE char* allocate(size_t bytes) {
  ThreadMemory& own = memory_of_threads[threadIdx.x];
  const ptrdiff_t size = (bytes + 7) / 8 * 8;
  if (size <= own.end - own.next) return std::exchange(own.next, own.next + size);
  own.heap.header->working.fetch_add(size);
  return take_from_heap(size);
}

// Records outlive their thread, so they are always in the heap.
struct Arena {
  char* take(size_t bytes, size_t, size_t) { return take_from_heap(bytes); }
};

// A launch runs to its end.
struct Deadline {
  bool passed() { return false; }
};
