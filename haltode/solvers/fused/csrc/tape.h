// The record of the forward pass that the backward pass reads.
#pragma once

#include <mutex>

#include "api.h"
#include "simd.h"

template <int kDegree>
HALTODE_INLINE void polynomial_at(float* out, const float* powers, int n, float theta) {
  for (int i = 0; i < n; i += kLanes) {
    Vec x = load(powers + kDegree * n + i);
    for (int j = kDegree - 1; j >= 0; --j) x = x * theta + load(powers + j * n + i);
    store(out + i, x);
  }
}

// A stretch of time, and a vector as a polynomial in the fraction of it that has passed.
struct Stretch {
  double start, end;

  // `powers` is (degree + 1, n).
  HALTODE_INLINE void read(float* out, const float* powers, int degree, int n, double t) const {
    const float theta = (t - start) / (end - start);
    switch (degree) {
      case 1: return polynomial_at<1>(out, powers, n, theta);
      case 2: return polynomial_at<2>(out, powers, n, theta);
      case 3: return polynomial_at<3>(out, powers, n, theta);
      case 4: return polynomial_at<4>(out, powers, n, theta);
    }
  }
};

// An accepted step, followed in memory by the powers of x. Only x is kept, because no derivative
// depends on A or on the mean.
struct Step : Stretch {
  const Step* previous;

  static constexpr int kFloats = padded(6);
  const float* powers() const { return reinterpret_cast<const float*>(this) + kFloats; }
};
static_assert(sizeof(Step) <= Step::kFloats * sizeof(float));

// One row's forward pass.
struct Path {
  const Step* last;
  int64_t steps;
  double stop;
  float direction;  // of time, 1 or -1
  float mass;       // A at the stop
  Status status;
};

// One thread's memory for steps, taken a chunk at a time so that it follows the steps made.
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
