// The record of the forward pass that the backward pass reads.
#pragma once

#include <mutex>

#include "api.h"
#include "simd.h"

// One row's accepted steps. Only x is kept, because no derivative depends on A or on the mean.
struct Path {
  struct Step {
    double start, end;
    const float* powers;  // (degree + 1, padded dim): x as a polynomial in the step's fraction
  };
  std::vector<Step> steps;
  double stop = 0;
  float mass = 0;  // A at the stop
  Status status = kReachedEnd;
};

// One thread's memory for polynomials, taken a chunk at a time so that it follows the steps made.
// Chunks are reused by later solves, up to a limit: fresh pages cost more than filling them does.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;

  ~Arena() {
    const std::lock_guard<std::mutex> lock(spares().mutex);
    for (Matrix& chunk : chunks_) {
      if (chunk.stride == kChunk && spares().count < kMostSpares) spares().chunks[spares().count++] = std::move(chunk);
    }
  }

  float* take(int floats) {
    if (chunks_.empty() || used_ + floats > chunks_.back().stride) {
      chunks_.push_back(new_chunk(floats));
      used_ = 0;
    }
    used_ += floats;
    return chunks_.back()[0] + used_ - floats;
  }

 private:
  static constexpr int kChunk = 1 << 16, kMostSpares = 256;  // 256 KiB each, 64 MiB in all

  struct Spares {
    std::mutex mutex;
    Matrix chunks[kMostSpares];
    int count = 0;
  };

  // Never destroyed, because Python may free a tape after static destructors have run.
  static Spares& spares() {
    static Spares* const instance = new Spares;
    return *instance;
  }

  static Matrix new_chunk(int floats) {
    if (floats <= kChunk) {
      const std::lock_guard<std::mutex> lock(spares().mutex);
      if (spares().count > 0) return std::move(spares().chunks[--spares().count]);
    }
    return Matrix(1, std::max(floats, kChunk));
  }

  std::vector<Matrix> chunks_;
  int used_ = 0;
};
