// A CPU thread's memory for records, and its share of time.
#pragma once

#include <sys/mman.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include "../lanes.h"

inline int64_t fetch_add(int64_t* counter, int64_t count) {
  return __atomic_fetch_add(counter, count, __ATOMIC_RELAXED);
}

// Vectors that start as zeros.
class Buffer {
 public:
  explicit Buffer(size_t vectors = 0) : storage_(vectors) {}
  Vec* data() { return reinterpret_cast<Vec*>(storage_.data()); }
  Real* numbers() { return reinterpret_cast<Real*>(storage_.data()); }
  size_t size() const { return storage_.size(); }

 private:
  struct alignas(kVectorBytes) Aligned {
    Vec value;
  };
  std::vector<Aligned> storage_;
};

// The chunks of memory that arenas take and give back. Fresh pages would cost more than filling
// them does, and with small pages the backward pass, whose lanes read far apart, would wait for
// addresses.
class ChunkPool {
 public:
  static constexpr size_t kChunkBytes = 1 << 18;
  static inline std::mutex mutex;

  // Never destroyed, because Python may free a tape after static destructors have run.
  static ChunkPool& instance() {
    static ChunkPool* const pool = new ChunkPool;
    return *pool;
  }

  // Null if none is left.
  char* take() {
    const std::lock_guard<std::mutex> lock(mutex);
    return count_ ? spare_[--count_] : nullptr;
  }

  void give_back(char* chunk) {
    const std::lock_guard<std::mutex> lock(mutex);
    spare_[count_++] = chunk;
  }

 private:
  static constexpr size_t kChunks = 256,
                          kLargePage = 1 << 21;  // 64 MiB, of which only what gets used is resident

  ChunkPool()
      : memory_(
            static_cast<char*>(operator new(kChunks * kChunkBytes, std::align_val_t{kLargePage}))) {
#ifdef MADV_HUGEPAGE
    madvise(memory_, kChunks * kChunkBytes, MADV_HUGEPAGE);
#endif
    for (; count_ < kChunks; ++count_)
      spare_[count_] = memory_ + (kChunks - 1 - count_) * kChunkBytes;
  }

  char* const memory_;
  char* spare_[kChunks];
  size_t count_ = 0;
};

// One thread's memory for records, taken a chunk at a time so that it follows the steps made.
class Arena {
 public:
  // So many bytes, of which those after the first `header` are aligned to the `unit`. The `spare`
  // bytes after them may be written too, but are handed out again.
  char* take(size_t bytes, size_t spare, size_t header, size_t unit) {
    if (bytes + spare + unit > left_) grow(bytes + spare + unit);
    const size_t gap = -(reinterpret_cast<uintptr_t>(next_) + header) & (unit - 1);
    left_ -= gap + bytes;
    return std::exchange(next_, next_ + gap + bytes) + gap;
  }

 private:
  using Chunk = std::unique_ptr<char, void (*)(char*)>;

  HALTODE_NOINLINE void grow(size_t bytes) {
    const size_t size = std::max(bytes, ChunkPool::kChunkBytes);
    Chunk chunk(size == ChunkPool::kChunkBytes ? ChunkPool::instance().take() : nullptr,
                [](char* x) { ChunkPool::instance().give_back(x); });
    if (!chunk) chunk = Chunk(new char[size], [](char* x) { delete[] x; });
    chunks_.push_back(std::move(chunk));
    next_ = chunks_.back().get();
    left_ = size;
  }

  std::vector<Chunk> chunks_;
  char* next_ = nullptr;
  size_t left_ = 0;
};

// The end of a pass's turn, after which Python gets a chance to answer Ctrl-C.
class Deadline {
 public:
  bool passed() {
    // Reading the clock would be a good part of a small step, so quick steps share a reading.
    if (--calls_left_ > 0) return false;
    const auto now = Clock::now();
    calls_left_ = calls_ =
        now - last_ < std::chrono::microseconds(100) ? std::min(2 * calls_, 64) : 1;
    last_ = now;
    return now > end_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point last_ = Clock::now(), end_ = last_ + std::chrono::milliseconds(50);
  int calls_ = 1, calls_left_ = 1;
};
